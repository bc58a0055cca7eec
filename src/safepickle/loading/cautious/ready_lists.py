"""Ready lists for `allow=`. They hold names, so that nothing is imported."""

from __future__ import annotations


def _names(names_by_modules: dict[str, str]) -> frozenset[str]:
    return frozenset(
        f"{module}.{name}"
        for modules, names in names_by_modules.items()
        for module in modules.split()
        for name in names.split()
    )


# How pickle writes bytes and complex numbers, which arrays and scalars are made of.
_BASICS = _names({"builtins": "bytes bytearray complex", "_codecs": "encode"})

STDLIB_NAMES = _BASICS | _names(
    {
        "builtins": "bool int float str tuple list dict set frozenset range slice object "
        "Ellipsis NotImplemented",
        "array": "array _array_reconstructor",
        "collections": "ChainMap Counter OrderedDict UserDict UserList UserString "
        "defaultdict deque",
        "copyreg": "_reconstructor",
        "datetime": "date datetime time timedelta timezone",
        "decimal": "Decimal",
        "fractions": "Fraction",
        "ipaddress": "IPv4Address IPv4Interface IPv4Network IPv6Address IPv6Interface IPv6Network",
        "pathlib pathlib._local": "Path PosixPath WindowsPath PurePath PurePosixPath "
        "PureWindowsPath",
        "re": "_compile",
        "time": "struct_time",
        "types": "MappingProxyType SimpleNamespace",
        "uuid": "SafeUUID UUID",
        "zoneinfo": "ZoneInfo ZoneInfo._unpickle",
    }
)

# numpy.memmap is left out, since calling it writes to a file.
NUMPY_NAMES = _BASICS | _names(
    {
        "numpy": "dtype ndarray matrix recarray record bool bool_ bytes_ str_ void object_ "
        "int8 int16 int32 int64 intc longlong uint8 uint16 uint32 uint64 uintc ulonglong "
        "float16 float32 float64 longdouble complex64 complex128 clongdouble "
        "datetime64 timedelta64",
        "numpy.core.multiarray numpy._core.multiarray": "_reconstruct scalar",
        "numpy.core.numeric numpy._core.numeric": "_frombuffer",
        "numpy._core._internal": "_convert_to_stringdtype_kwargs",
        "numpy.ma numpy.ma.core": "MaskedArray MaskedConstant _mareconstruct",
        "numpy.rec": "recarray",
    }
)
