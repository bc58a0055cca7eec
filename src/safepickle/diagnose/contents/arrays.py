"""The shapes and dtypes of numpy's arrays and torch's tensors, read from a sketch."""

from __future__ import annotations

import math
import re
import struct
from typing import Any, NamedTuple

from safepickle.diagnose.contents.sketch import (
    Node,
    argument,
    bytes_of,
    entry,
    is_made_by,
    item,
    items_of,
    maker_of,
    search,
    state_of,
)
from safepickle.loading import other_formats
from safepickle.loading.opcodes import Name

_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
_CODE_BY_LETTER = {"q": "i8", "Q": "u8", "i": "i4", "I": "u4"}
_FORMATS = {"bool": "?", "float16": "e", "float32": "f", "float64": "d"}
_FORMATS |= {"int8": "b", "int16": "h", "int32": "i", "int64": "q"}
_FORMATS |= {"uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q"}
_DTYPE_BY_STORAGE = {"Float": "float32", "Double": "float64", "Half": "float16", "Byte": "uint8"}
_DTYPE_BY_STORAGE |= {"Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64"}
_DTYPE_BY_STORAGE |= {"ComplexFloat": "complex64", "ComplexDouble": "complex128"}
_TENSOR_MAKERS = "_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor"
_PARAMETER_MAKERS = "_rebuild_parameter", "_rebuild_parameter_with_state"


class Dtype(NamedTuple):
    """An element's type. Its size is None where the file does not tell."""

    name: str
    size: int | None = None
    has_objects: bool = False
    byte_order: str = "<"


class Array(NamedTuple):
    """An array or a tensor."""

    type: str
    shape: tuple[int, ...]
    dtype: Dtype
    data: Any = None

    @property
    def size(self) -> int | None:
        """The bytes of its elements. Those of Python objects are not known."""
        if self.dtype.size is None or self.dtype.has_objects:
            return None
        return math.prod(self.shape) * self.dtype.size

    def values(self) -> list[Any]:
        """Its first elements, as far as the sketch kept them."""
        if self.dtype.has_objects:
            return items_of(self.data)
        if self.dtype.name not in _FORMATS:
            return []
        layout, data = self.dtype.byte_order + _FORMATS[self.dtype.name], bytes_of(self.data)
        whole = data[: len(data) - len(data) % struct.calcsize(layout)]
        return [value for (value,) in struct.iter_unpack(layout, whole)]


def is_joblib_wrapper(name: Name) -> bool:
    """Whether joblib writes an array's bytes after this class, and not in another file."""
    return name.qualname == "NumpyArrayWrapper" and other_formats.is_joblibs_wrapper(*name)


def array_of(value: Any) -> Array | None:
    """The array or tensor that a value is, if it is one."""
    if type(value) is not Node:
        return None
    state, first = value.state, argument(value, 0)
    if is_joblib_wrapper(maker_of(value)):
        if value.items:  # an array of objects, which is a pickle of its own
            return _numpy_array(value.items[0])
        fields = (entry(state, key) for key in ("subclass", "shape", "dtype"))
        return _array(*fields)
    if maker_of(value).qualname == "ZNDArrayWrapper":
        cls, inner = item(entry(state, "init_args"), 0), entry(state, "state")
        return _array(cls, item(inner, 1), item(inner, 2))
    if is_made_by(value, "torch", *_PARAMETER_MAKERS):
        return _tensor("torch.nn.Parameter", first)
    return _tensor("torch.Tensor", value) or _numpy_array(value)


def _numpy_array(value: Any) -> Array | None:
    state, first = state_of(value), argument(value, 0)
    if is_made_by(value, "numpy", "_frombuffer"):
        return _array(None, argument(value, 2), argument(value, 1), first)
    if is_made_by(value, "safepickle", "array"):
        return _array(first, argument(value, 1), argument(value, 2), argument(value, 4))
    if is_made_by(value, "safepickle", "blank_array"):
        state = item(state, 0)
    elif not is_made_by(value, "numpy", "_reconstruct", "_mareconstruct"):
        return None
    return _array(first, item(state, 1), item(state, 2), item(state, 4))


def number_of(value: Any) -> Any:
    """The number that one of numpy's scalars holds, or None."""
    if not is_made_by(value, "numpy", "scalar"):
        return None
    values = Array("", (), dtype_of(argument(value, 0)), bytes_of(argument(value, 1))[:8]).values()
    return values[0] if values and isinstance(values[0], (int, float)) else None


def text_of(value: Any) -> str | None:
    """The text of a `numpy.str_`, as far as the sketch kept it, or None."""
    if not is_made_by(value, "numpy", "scalar"):
        return None
    dtype = dtype_of(argument(value, 0))
    if not dtype.name.startswith("U"):
        return None
    encoding = "utf-32-be" if dtype.byte_order == ">" else "utf-32-le"
    return bytes_of(argument(value, 1)).decode(encoding, "replace")


def _array(cls: Any, sizes: Any, dtype: Any, data: Any = None) -> Array | None:
    shape, name = _shape(sizes), str(cls) if type(cls) is Name else "numpy.ndarray"
    return None if shape is None else Array(name, shape, dtype_of(dtype), data)


def _shape(value: Any) -> tuple[int, ...] | None:
    if type(value) is not Node or value.kind != "tuple" or value.count > 64:
        return None
    shape = tuple(value.items)
    is_sound = all(type(size) is int and 0 <= size < 1 << 63 for size in shape)
    return shape if is_sound and math.prod(shape) < 1 << 63 else None


def dtype_of(value: Any) -> Dtype:
    """A numpy dtype, from its own pickle or from a string such as "<f8"."""
    if is_made_by(value, "numpy", "_convert_to_stringdtype_kwargs"):
        return Dtype("StringDType", has_objects=True)
    code = argument(value, 0) if is_made_by(value, "numpy", "dtype") else value
    state = state_of(value)
    stated, flags = item(state, 5), item(state, 7)
    size = stated if type(stated) is int and 0 <= stated < 1 << 63 else None
    if type(code) is Name:  # another package's, such as bfloat16
        return Dtype(code.qualname, size)
    found = re.fullmatch(r"([<>|=]?)(\w)([0-9]{0,12})", code) if type(code) is str else None
    if not found:
        return Dtype("unknown dtype")
    code = found[2] + found[3] if found[3] else _CODE_BY_LETTER.get(found[2], "?0")
    kind, digits = code[0], code[1:]
    if kind == "O" or (type(flags) is int and flags & 1):  # numpy's NPY_ITEM_HASOBJECT
        return Dtype("object" if kind == "O" else "record", has_objects=True)
    if size is None and kind != "?":
        size = int(digits) * (4 if kind == "U" else 1)
    name = {"b": "bool", "V": "record"}.get(kind, kind + digits)
    if kind in _KINDS:
        name = f"{_KINDS[kind]}{8 * int(digits)}"
    elif kind in "Mm":
        unit = bytes_of(item(item(item(state, 8), 1), 0)).decode("latin-1")
        name = f"{'datetime64' if kind == 'M' else 'timedelta64'}[{unit}]"
    return Dtype(name, size, False, ">" if ">" in (found[1], item(state, 1)) else "<")


def _tensor(name: str, value: Any) -> Array | None:
    shape = _shape(argument(value, 2)) if is_made_by(value, "torch", *_TENSOR_MAKERS) else None
    if shape is None:
        return None
    stated = argument(value, 6)
    dtype = stated.qualname if type(stated) is Name else search(argument(value, 0), _storage_dtype)
    dtype = dtype or "unknown dtype"
    bits = re.search("[0-9]{1,3}", "8" if dtype == "bool" else dtype)
    return Array(name, shape, Dtype(dtype, max(1, int(bits[0]) // 8) if bits else None))


def _storage_dtype(storage: Any) -> str | None:
    if is_made_by(storage, "safepickle", "tensor_storage"):
        return dtype if type(dtype := argument(storage, 1)) is str else None
    if is_made_by(storage, "torch", "_load_from_bytes"):  # a whole file of torch's legacy format
        found = re.search(rb"torch\n(\w{1,20})Storage\n", bytes_of(argument(storage, 0)))
        kind = found[1].decode() if found else None
    else:
        cls = item(argument(storage, 0), 1)
        is_stored = type(cls) is Name and storage.kind == "persistent id"
        kind = cls.qualname.removesuffix("Storage") if is_stored else None
    return kind and _DTYPE_BY_STORAGE.get(kind, kind.lower())
