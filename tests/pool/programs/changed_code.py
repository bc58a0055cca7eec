"""Changes code between calls. The argument is `sync_globals`, True or False."""

import sys

from safepickle import Pool

SYNC = sys.argv[1] == "True"


def make():
    count = 1

    def read():
        return count

    def write(value):
        nonlocal count
        count = value

    return read, write


read, write = make()


class Rates(__import__("abc").ABC):
    base = 1


class Known:
    __names__ = []  # noqa: RUF012


def known():
    return Known.__names__


def helper(a=1, *, b=1):
    return a, b, helper.c


helper.c, K, TABLE = 1, 1, [1]


def task():
    return helper(), read(), Rates.base, K, len("a"), issubclass(int, Rates)


def first():
    return TABLE[0]


with Pool(1, sync_globals=SYNC) as pool:
    for change in [
        "helper.__defaults__ = (True,)",
        "helper.__kwdefaults__['b'] = 2",
        "helper.c = 3",
        "write(4)",
        "Rates.base = 5",
        "K = 1.0",
        "len = ord",
        "del len",
        "Rates.register(int)",
        "helper.__code__ = (lambda a, *, b: 0).__code__",
    ]:
        for _ in "ab":
            assert repr(pool.apply(task)) == repr(task()), change
        exec(change)
    assert pool.apply(task) == task()
    pool.apply(known), Known.__names__.append(1)
    assert pool.apply(known) == [1] or not SYNC
    seen = [pool.apply(first), pool.apply(first)]
    TABLE[0] = 2
    seen.append(pool.apply(first))
    TABLE = [3]
    print(*seen, pool.apply(first))
