"""Sends classes both by our pickler and by joblib's own cloudpickle."""

import enum

import safepickle


class Colour(enum.Enum):
    RED = 1


class Refused(Exception):
    pass


safepickle.dumps(Colour)  # it has a key of ours before joblib's cloudpickle is imported
import joblib  # noqa: E402
import pytest  # noqa: E402

safepickle.patch()


@joblib.wrap_non_picklable_objects
def check(colour):
    if colour is None:
        raise Refused
    return colour is Colour.RED, Colour.RED


with pytest.raises(Refused):
    joblib.Parallel(2)([joblib.delayed(check)(None)])
assert joblib.Parallel(2)([joblib.delayed(check)(Colour.RED)]) == [(True, Colour.RED)]
