"""Changes each thing that a function's pickle rests on, and prints those that a worker misses."""

import html.parser  # noqa: F401
import wsgiref.headers
import xml

import rates

import safepickle


def make():
    value = None

    def read():
        try:
            return value
        except NameError:
            return "empty"

    def forget():
        nonlocal value
        del value

    return read, forget


read, forget = make()


class Row:
    a: int


def one(a: int):
    "Before."


def other():
    pass


one.mark, package, part = 1, xml, "__doc__"


def about():
    return one.__name__, one.__qualname__, one.__doc__, one.__module__


def hints():
    return one.__annotations__, Row.__annotations__


def marks():
    return vars(one), vars(other)


def has_parser():
    return hasattr(package, "parser")


def has_part():
    return bool(getattr(wsgiref, part, None))


def rate():
    return rates.RATE


with safepickle.Pool(1) as pool:
    for task, change in [
        (marks, "other.mark = vars(one).pop('mark')"),
        (hints, "one.__annotations__['a'] = str"),
        (hints, "one.__annotations__ = {}"),
        (hints, "Row.__annotations__['b'] = str"),
        (about, "one.__name__ = 'a'"),
        (about, "one.__qualname__ = 'b'"),
        (about, "one.__doc__ = 'c'"),
        (about, "one.__module__ = 'd'"),
        (read, "forget()"),
        (has_parser, "package = html"),
        (has_part, "part = 'headers'"),
        (rate, "rates.RATE = 2; safepickle.register_pickle_by_value(rates)"),
    ]:
        for _ in "abc":
            pool.apply(task)
        exec(change)
        if pool.apply(task) != task():
            print(change)
