"""Logs from workers. The arguments are the class of the pool and the start method."""

import logging
import logging.handlers
import sys

import library
import multiprocess

import safepickle.pool


def task():
    library.logger.warning("library")
    logging.warning("root")


def relay(records):
    logging.root.handlers[:] = [logging.handlers.QueueHandler(records)]


def nest():
    with safepickle.Pool(1, context="fork") as inner:
        inner.apply(logging.warning, ("nested",))


if __name__ == "__main__":
    from safepickle.hosts import multiprocess_pool

    make, context = getattr(multiprocess_pool, sys.argv[1]), sys.argv[2]
    logging.basicConfig(stream=sys.stdout, format="parent's %(message)s")
    memory = logging.handlers.BufferingHandler(100)
    library.logger.addHandler(memory)
    with make(1, context=context) as pool:
        pool.apply(task)
        pool.apply(nest)
    records = multiprocess.get_context(context).Queue()
    with make(1, relay, (records,), context=context) as pool:
        pool.apply(logging.warning, ("relayed",))
        logging.root.handle(records.get())
    print(len(memory.buffer), "in memory")
