"""Importable tasks, so that the standard library's pool can run the same work."""

import time


def increment(number):
    return number + 1


def echo(value):
    return value


def corners(array):
    return float(array[0] + array[-1])


def look_up(table, key):
    return table[key]


def total_with_pandas(count):
    import pandas as pd

    return int(pd.Series(range(count)).sum())


def ramp(size):
    import numpy as np

    return np.arange(size // 8)


def echo_or_nap(number):
    if number % 100 == 0:
        time.sleep(0.005)
    return number
