"""HDF5 and netCDF files. One that is open for reading is opened again, and must be unchanged."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterator
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.rebuild import libraries as rebuild
from safepickle.rebuild.files import unchanged_path
from safepickle.rebuild.functions import same
from safepickle.rebuild.instances import fill_raw
from safepickle.rebuild.names import provided
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import LEFT_TO_PICKLE, Call, Reduction, two_phase, value_after
from safepickle.reducers.context import Context
from safepickle.reducers.instances import raw_attributes
from safepickle.reducers.stdlib.files import path_of

builtin = Family(Holds.VIEW)

_WRITING = "a file that is open for writing cannot be shared; close it, and send its path"
_CLOSED = "its file is closed; send the path, or the values"
_NOT_ON_DISK = "its file cannot be found on disk; send the values"
_H5PY_OPTIONS = {
    "get_alignment": ("alignment_threshold", "alignment_interval"),
    "get_file_locking": ("locking",),
    "get_meta_block_size": ("meta_block_size",),
    "get_page_buffer_size": ("page_buf_size", "min_meta_keep", "min_raw_keep"),
}
_VARIABLE_SETTINGS = ("mask", "scale", "always_mask", "chartostring")


@builtin("h5py._hl.files.File")
def reduce_h5py_file(file: Any, context: Context) -> Reduction:
    arguments = type(file), _h5py_handle(file, context)
    return two_phase(rebuild.h5py_file, arguments, fill_raw, _added(file, file.file))


@builtin("h5py._hl.group.Group", "h5py._hl.dataset.Dataset", "h5py._hl.datatype.Datatype")
def reduce_h5py_member(member: Any, context: Context) -> Reduction:
    """A group, a dataset or a named type."""
    handle = _h5py_handle(member, context)
    settings = _dataset_settings(member)
    if settings and member.name and member.name in member.file:
        again = rebuild.h5py_dataset(member.file, member.name, settings)
    else:
        again = member.name and member.file.get(member.name)
    if again is None or again.id != member.id:
        raise UnpicklableError("it has no name in its file; send the values")
    state = _added(member, again)
    opened = Call(operator.getitem, handle, member.name)
    if settings:
        opened = Call(rebuild.h5py_dataset, handle, member.name, settings)
    if type(member) is type(again):
        return two_phase(opened.function, opened.arguments, fill_raw, state)
    return two_phase(rebuild.h5py_file, (type(member), opened), fill_raw, state)


def _dataset_settings(member: Any) -> dict[str, tuple[Any, ...]]:
    """How a dataset was opened, as far as that is not how its file would open it."""
    import h5py

    if not isinstance(member, h5py.Dataset):
        return {}
    access, default = member.id.get_access_plist(), h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    settings = {}
    if member.chunks and access.get_chunk_cache() != _file_cache(member.file):
        settings["chunk_cache"] = access.get_chunk_cache()
    names = ["efile_prefix"] if member.external else []
    if member.is_virtual:
        names += ["virtual_prefix", "virtual_view", "virtual_printf_gap"]
    for name in names:
        if (value := getattr(access, f"get_{name}")()) != getattr(default, f"get_{name}")():
            settings[name] = (value,)
    return settings


def _file_cache(file: Any) -> tuple[Any, ...]:
    return tuple(file.id.get_access_plist().get_cache()[1:])


@builtin("h5py._objects.ObjectID", over_hooks=True)
def reduce_h5py_id(identifier: Any, context: Context) -> Reduction:
    """The handle inside attributes, dimensions and the like. Its own hook writes just a number."""
    import h5py

    if not identifier.valid:
        raise UnpicklableError(_CLOSED)
    if isinstance(identifier, h5py.h5f.FileID):
        return getattr, (_h5py_handle(h5py.File(identifier), context), "id")
    if isinstance(identifier, h5py.h5t.TypeID) and identifier.committed():
        return getattr, (h5py.Datatype(identifier), "id")
    if isinstance(identifier, (h5py.h5t.TypeID, h5py.h5s.SpaceID)):
        return LEFT_TO_PICKLE  # h5py encodes these
    for kind, member in (h5py.h5g.GroupID, h5py.Group), (h5py.h5d.DatasetID, h5py.Dataset):
        if isinstance(identifier, kind):
            return getattr, (member(identifier), "id")
    raise UnpicklableError("a handle of the HDF5 library stays here; send what it is made from")


@builtin("h5py.h5.H5PYConfig")
def reduce_h5py_config(config: Any, context: Context) -> Reduction:
    import h5py

    is_shared = config is h5py.get_config() and context.is_sending
    return (provided, (h5py.get_config,)) if is_shared else NotImplemented


@builtin("h5py.h5r.Reference", over_hooks=True)
def refuse_h5py_reference(reference: Any, context: Context) -> Reduction:
    raise UnpicklableError("it does not know its file; send what it refers to, file[it]")


def _h5py_handle(member: Any, context: Context) -> Call:
    """The open file, which a `File` shares with its members, so that closing it closes them."""
    if not member.id.valid:
        raise UnpicklableError(_CLOSED)
    file = member.file
    return context.shared(("h5py", file.id.id), file, lambda: _opened_again(file))


def _opened_again(file: Any) -> Call:
    if file.mode != "r":
        raise UnpicklableError(_WRITING)
    if file.driver != "sec2":
        raise UnpicklableError(f"its driver {file.driver!r} cannot be set up again; send the path")
    path = path_of(file.filename, file.id.get_vfd_handle())
    if path is None:
        raise UnpicklableError(_NOT_ON_DISK)
    # A file that is read in single-writer mode is meant to grow.
    return Call(rebuild.h5py_reader, path if file.swmr_mode else _unchanged(path), _options(file))


def _options(file: Any) -> dict[str, Any]:
    """The arguments of `File`. Those that not every HDF5 takes are named only if they were set."""
    import h5py

    access, default = file.id.get_access_plist(), h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    options = dict(zip(("rdcc_nslots", "rdcc_nbytes", "rdcc_w0"), _file_cache(file), strict=True))
    for getter, names in _H5PY_OPTIONS.items():
        if (
            hasattr(access, getter)
            and (value := getattr(access, getter)()) != getattr(default, getter)()
        ):
            options.update(zip(names, value if len(names) > 1 else [value], strict=True))
    if "locking" in options:
        is_used, is_optional = options["locking"]
        options["locking"] = "best-effort" if is_used and is_optional else bool(is_used)
    if access.get_libver_bounds() != (h5py.h5f.LIBVER_EARLIEST, h5py.h5f.LIBVER_LATEST):
        options["libver"] = file.libver
    return {"swmr": file.swmr_mode, **options}


def _added(obj: Any, fresh: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The attributes that h5py neither sets when it opens an object, nor caches later."""
    own = {*vars(fresh), *dir(type(fresh))}
    variables, slots = raw_attributes(obj)
    return {name: value for name, value in variables.items() if name not in own}, slots


def _unchanged(path: str) -> Call:
    status = os.stat(path)
    return Call(unchanged_path, path, status.st_size, status.st_mtime_ns)


@builtin("netCDF4._netCDF4.Dataset", subclasses=False)
def reduce_netcdf_dataset(dataset: Any, context: Context) -> Reduction:
    if not dataset.isopen():
        raise UnpicklableError(_CLOSED)
    path = os.path.abspath(dataset.filepath())
    modes = set(_modes_in_which_open(path))
    if modes != {os.O_RDONLY}:
        raise UnpicklableError(_WRITING if modes else _NOT_ON_DISK)
    options = {"keepweakref": dataset.keepweakref}
    if getattr(dataset, "auto_complex", False):
        options["auto_complex"] = True
    variables = dict(_variables(dataset))
    settings = {k: tuple(getattr(v, s) for s in _VARIABLE_SETTINGS) for k, v in variables.items()}
    reader = Call(rebuild.netcdf_reader, _unchanged(path), options, settings)
    steps = [
        Call(setter, Call(operator.getitem, reader, name))
        for name, variable in variables.items()
        for setter in _tuning(variable, dataset)
    ]
    return same, (value_after(steps, reader),)


def _tuning(variable: Any, dataset: Any) -> Iterator[operator.methodcaller]:
    """The calls that give a variable its way of reading."""
    yield operator.methodcaller("use_nc_get_vars", variable._use_get_vars)
    if dataset.disk_format == "HDF5" and variable.chunking() != "contiguous":
        yield operator.methodcaller("set_var_chunk_cache", *variable.get_var_chunk_cache())


def _modes_in_which_open(path: str) -> Iterator[int]:
    """netCDF4 tells neither its mode nor its descriptor, so look at every open one."""
    if not os.path.isdir("/dev/fd") or not os.path.exists(path):
        return
    import fcntl

    status = os.stat(path)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # closed since, as that of the listing is
            if os.path.samestat(os.fstat(descriptor), status):
                yield fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE


def _variables(group: Any) -> Iterator[tuple[str, Any]]:
    for name, variable in group.variables.items():
        yield f"{group.path}/{name}", variable
    for inner in group.groups.values():
        yield from _variables(inner)


@builtin("netCDF4._netCDF4.Group")
def reduce_netcdf_group(group: Any, context: Context) -> Reduction:
    return operator.getitem, (Call(getattr, group.parent, "groups"), group.name)


@builtin("netCDF4._netCDF4.Variable")
def reduce_netcdf_variable(variable: Any, context: Context) -> Reduction:
    return operator.getitem, (Call(getattr, variable.group(), "variables"), variable._name)


@builtin("netCDF4._netCDF4.Dimension")
def reduce_netcdf_dimension(dimension: Any, context: Context) -> Reduction:
    return operator.getitem, (Call(getattr, dimension.group(), "dimensions"), dimension._name)
