"""numpy: scalars with their exact type and bits, arrays with their flags and attributes."""

from __future__ import annotations

import pickle
import sys
from types import FunctionType
from typing import Any

import numpy as np

from safepickle.introspect import collector
from safepickle.rebuild import arrays as rebuild
from safepickle.rebuild import instances
from safepickle.rebuild.constants import HEAP_TYPE
from safepickle.rebuild.functions import same
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.by_name import settings
from safepickle.reducers.calls import (
    LEFT_TO_PICKLE,
    Call,
    Recipe,
    Reduction,
    two_phase,
    value_after,
)
from safepickle.reducers.context import Context
from safepickle.reducers.instances import attributes_of, with_attributes, with_changes

builtin = Family(Holds.VALUE)

_from_buffer = np.zeros(1).__reduce_ex__(5)[0]
# Integer types that share a size with another. numpy writes the size alone, so `longlong` would
# load as `int64`, and on Windows `intc` as `long`. Each of these has one size on every system.
_TWINS = "".join(char for char in "iIqQ" if np.dtype(np.dtype(char).str).char != char)
_NUMBERS = frozenset("?bBhHiIlLqQefdFD") - set(_TWINS)


@builtin("numpy.float64", "numpy.float32", subclasses=False)
def reduce_float(value: Any, context: Context) -> Reduction:
    # A Python float holds every other value exactly, and is quicker than bytes both ways.
    return (type(value), (float(value),)) if value == value else reduce_scalar(value, context)


@builtin("numpy.int64", "numpy.int32", subclasses=False)
def reduce_integer(value: Any, context: Context) -> Reduction:
    return type(value), (int(value),)


@builtin("numpy.generic")
def reduce_scalar(value: Any, context: Context) -> Reduction:
    cls = type(value)
    make: Any
    if isinstance(value, (np.str_, np.bytes_)):
        plain = str.__getitem__ if isinstance(value, str) else bytes.__getitem__
        make, arguments = rebuild.text, (cls, plain(value, slice(None)))
    elif cls is value.dtype.type and value.dtype.kind in "biu":
        return cls, (value.item(),)
    elif value.dtype.hasobject:
        holder = np.empty((), value.dtype)
        holder[()] = value
        make, arguments = rebuild.record, (holder,)  # type: ignore[assignment]
    elif value.dtype.isbuiltin == 2:  # another package's dtype, such as bfloat16
        return LEFT_TO_PICKLE
    else:
        make, arguments = rebuild.scalar, (cls, value.dtype, np.asarray(value).tobytes())  # type: ignore[assignment]
    state = attributes_of(value) if cls.__flags__ & HEAP_TYPE and cls is not np.record else None
    return two_phase(make, arguments, instances.fill, state)


@builtin("numpy.dtypes.LongLongDType", "numpy.dtypes.ULongLongDType")
@builtin(*(["numpy.dtypes.IntDType", "numpy.dtypes.UIntDType"] if sys.platform == "win32" else []))
def reduce_dtype(dtype: Any, context: Context) -> Reduction:
    if dtype.char not in _TWINS or dtype.metadata or dtype.fields:
        return LEFT_TO_PICKLE
    return np.dtype, (dtype.byteorder + dtype.char,)


@builtin("numpy.ndarray", "numpy.ma.MaskedArray", "numpy.ma.core.MaskedArray")
def reduce_array(array: Any, context: Context) -> Reduction:
    cls, flags = type(array), array.flags
    dtype = array.dtype if cls is np.ndarray else np.ndarray.dtype.__get__(array)
    if cls is np.ndarray:
        is_number = dtype.isbuiltin == 1 and dtype.char in _NUMBERS
        if is_number and context.protocol >= 5 and flags.c_contiguous and array.size:
            # numpy's own form, less the dtype object. As a buffer it keeps its writeable flag.
            return _from_buffer, (pickle.PickleBuffer(array), dtype.str, array.shape, "C")
        if flags.writeable and (dtype.isnative or dtype.hasobject):
            return LEFT_TO_PICKLE
    return _array_with(None if cls is np.ndarray else with_changes(array), array, context)


def _array_with(attributes: Any, array: Any, context: Context) -> Recipe:
    cls, flags, dtype = type(array), array.flags, np.ndarray.dtype.__get__(array)
    plain = np.ndarray.view(array, np.ndarray)
    if dtype.hasobject or not dtype.itemsize or dtype.isbuiltin == 2:
        state = np.ndarray.__reduce__(plain)[2], flags.writeable, attributes
        return two_phase(rebuild.blank_array, (cls,), rebuild.fill_array, state)
    order = "F" if flags.fnc else "C"
    raw = plain.ravel(order).view(np.uint8)
    data = pickle.PickleBuffer(raw) if context.protocol >= 5 else bytearray(raw.data)
    arguments = cls, plain.shape, dtype, order, data
    return two_phase(
        rebuild.array, arguments, rebuild.fill_array, (None, flags.writeable, attributes)
    )


@builtin("numpy.memmap")
def reduce_memmap(array: Any, context: Context) -> Reduction:
    """A memmap's values travel, tied to no file."""
    attributes = with_changes(array, _mmap=None, filename=None, offset=None, mode=None)
    return _array_with(attributes, array, context)


@builtin("numpy.ufunc")
def reduce_ufunc(ufunc: Any, context: Context) -> Reduction:
    """One from `frompyfunc` has no importable name, and only the collector sees its function."""
    parts = collector.referents(ufunc)
    if not ufunc.__name__.endswith(" (vectorized)") or not parts:
        return LEFT_TO_PICKLE
    identity = () if ufunc.identity is None else (ufunc.identity,)
    arguments = parts[0], ufunc.nin, ufunc.nout, *identity
    return rebuild.ufunc, arguments, getattr(ufunc, "__dict__", None) or None


def _loses_seeds(bits: Any) -> bool:
    """numpy 1 pickles only the state, so a copy would spawn other streams than the original."""
    has_seeds = _is_numpys(type(bits)) and bits._seed_seq is not None
    return has_seeds and isinstance(bits.__getstate__(), dict)


def _is_numpys(cls: type) -> bool:
    return cls.__module__.startswith("numpy.")


def _reduce_subclass(obj: Any, base: type, source: Any, *native: Any) -> Reduction:
    """numpy's hooks give the base, or call the subclass with no arguments."""
    arguments = type(obj), base, (source,)
    if type(getattr(type(obj), "__getstate__", None)) is not FunctionType:
        return with_attributes(obj, instances.derived, arguments, *native)
    made = Call(instances.derived, *arguments)
    steps = [Call(instances.fill_remade, made, (*native, {}, (False, True)))] if native else []
    return two_phase(same, (value_after(steps, made),), instances.fill, attributes_of(obj))


@builtin("numpy.random.bit_generator.BitGenerator")
def reduce_bit_generator(bits: Any, context: Context) -> Reduction:
    base = next(cls for cls in type(bits).__mro__ if _is_numpys(cls))
    if base is not type(bits) and base is not np.random.BitGenerator:
        state = vars(base)["state"]
        return _reduce_subclass(bits, base, bits._seed_seq, state.__get__(bits), state.__set__)
    return (type(bits), (bits._seed_seq,), bits.state) if _loses_seeds(bits) else NotImplemented


@builtin("numpy.random._generator.Generator")
def reduce_generator(generator: Any, context: Context) -> Reduction:
    bits = generator.bit_generator
    if type(generator) is not np.random.Generator:
        return _reduce_subclass(generator, np.random.Generator, bits)
    return (type(generator), (bits,)) if _loses_seeds(bits) else NotImplemented


@builtin("numpy.random.mtrand.RandomState")
def reduce_random_state(state: Any, context: Context) -> Reduction:
    if state is np.random.mtrand._rand:
        return settings.reduce_global_generator(state, context)
    base = np.random.RandomState
    if type(state) is not base:
        native = base.get_state(state, legacy=False), Call(getattr, base, "set_state")
        return _reduce_subclass(state, base, state._bit_generator, *native)
    return LEFT_TO_PICKLE
