"""Maps a task over two workers of the library that is named, and prints the results."""

import logging
import os
import sys


def with_pathos(task, items):
    from pathos.pools import ProcessPool

    return ProcessPool(2).map(task, items)


def with_mpire(task, items, use_dill=False):
    from mpire import WorkerPool

    with WorkerPool(2, start_method="spawn", use_dill=use_dill) as pool:
        return pool.map(task, items)


def with_mpire_and_dill(task, items):
    return with_mpire(task, items, use_dill=True)


def with_pebble(task, items):
    from pebble import ProcessPool

    with ProcessPool(2) as pool:
        return list(pool.map(task, items).result())


def with_tqdm(task, items):
    from tqdm.contrib.concurrent import process_map

    return process_map(task, items, max_workers=2, disable=True)


class Scaler:
    def __init__(self, factor):
        self.factor = factor
        self.log = logging.Logger("scaler", logging.ERROR)
        self.parent = os.getpid()

    def scale(self, number):
        assert os.getpid() != self.parent and self.log.level == logging.ERROR
        return number * self.factor


OFFSET = 1

if __name__ == "__main__":
    run = globals()[f"with_{sys.argv[1]}"]
    print(run(Scaler(10).scale, [1, 2]))
    print(run(lambda number: number + OFFSET, [1, 2]))
