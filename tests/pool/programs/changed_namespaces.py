"""Changes the namespaces and modules that travel with a function."""

import types

import rates

import safepickle

namespace = {"LIMIT": 1, "SEEN": []}
exec("def limit(): return LIMIT", namespace)
exec("def seen(): return SEEN", namespace)
limit, seen = namespace["limit"], namespace["seen"]
settings = types.ModuleType("settings")
settings.SIZE = 1
safepickle.register_pickle_by_value(rates)


def by_limit():
    return limit()


def by_seen():
    return seen()


def by_settings():
    return settings.SIZE


def by_import():
    import rates

    return rates.RATE


with safepickle.Pool(1) as pool:
    for task, change in [
        (by_limit, "namespace['LIMIT'] = 2"),
        (by_seen, "namespace['SEEN'].append(2)"),
        (by_settings, "settings.SIZE = 2"),
        (by_import, "rates.RATE = 2"),
    ]:
        for _ in "abc":
            pool.apply(task)
        exec(change)
        print(pool.apply(task))
