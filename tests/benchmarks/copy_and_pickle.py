"""Time what `deepcopy` and pickle can do unpatched, with and without their patches.

    python tests/benchmarks/copy_and_pickle.py

A figure is the median ratio of CPU times, over rounds that take turns. The target is 1.3.
"""

import copy
import dataclasses
import io
import pickle
import statistics
import sys
import tempfile
import time
import timeit

import safepickle

TARGET = 1.3
ROUNDS = 11


@dataclasses.dataclass
class Record:
    number: int
    name: str
    tags: list


OBJECTS = {
    "one number": 1,
    "one record": Record(1, "a", ["b", "c"]),
    "2,000 dicts": [{"number": n, "name": str(n), "tags": [n]} for n in range(2000)],
    "2,000 records": [Record(n, str(n), [n]) for n in range(2000)],
}


def dump_to_file(obj):
    with tempfile.TemporaryFile("wb") as file:
        pickle.dump(obj, file)


def dump_to_end(obj):
    with tempfile.TemporaryFile("ab") as file:
        pickle.dump(obj, file)


CALLS = {
    "deepcopy": lambda obj: copy.deepcopy(obj),
    "dumps": lambda obj: pickle.dumps(obj),
    "dump to a file": dump_to_file,
    "dump to memory": lambda obj: pickle.dump(obj, io.BytesIO()),
    "dump to its end": dump_to_end,
}


def measure(call, obj):
    timer = timeit.Timer(lambda: call(obj), timer=time.process_time)
    number = 2 if type(obj) is list else 300
    return min(timer.repeat(3, number)) / number


def main():
    cases = [(call, obj) for call in CALLS for obj in OBJECTS]
    stock, patched = ({case: [] for case in cases} for _ in range(2))
    for _ in range(ROUNDS):
        for times in stock, patched:
            if times is patched:
                safepickle.patch("copy", "pickle")
            for call, obj in cases:
                times[call, obj].append(measure(CALLS[call], OBJECTS[obj]))
            safepickle.unpatch()
    met = True
    for case in cases:
        ratio = statistics.median(b / a for a, b in zip(stock[case], patched[case], strict=True))
        met &= ratio <= TARGET
        print(f"{case[0]:15} {case[1]:14} {ratio:5.2f}x of {min(stock[case]) * 1e6:9,.2f} us")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
