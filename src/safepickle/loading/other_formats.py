"""Files that are mistaken for pickles, each known by its first bytes, and what reads them."""

from __future__ import annotations

import pickle
import re
from collections.abc import Collection

from safepickle.errors import LoadError

TORCH = "this file was written by torch.save: read it with torch.load(path, weights_only=False)"
JOBLIB = (
    "this was written by joblib.dump: read it with safepickle.load, from a path or an io.BytesIO, "
    "and without allow=, which cannot check such a file"
)
CRLF = (
    "this pickle's line ends were changed to CRLF, by a file in text mode or by git on Windows: "
    r'load its bytes with safepickle.loads(data.replace(b"\r\n", b"\n"))'
)
_BOM = rb"(?:\xef\xbb\xbf)?"
# Its header's length comes first, and may look like the start of anything else.
_SAFETENSORS = re.compile(rb'...[\x00-\x05]\0{4}\{\s*["}]', re.DOTALL)
_FORMATS = {
    _SAFETENSORS.pattern: "a safetensors file. Read it with safetensors.torch.load_file, "
    "or safetensors.numpy.load_file",
    rb"\x1f\x8b": "a gzip file. Give its path to safepickle.load",
    rb"\xfd7zXZ": "an xz file. Give its path to safepickle.load",
    rb"BZh[1-9]1AY": "a bz2 file. Give its path to safepickle.load",
    rb"\x28\xb5\x2f\xfd|P\*M\x18": "a zstd file. Give its path to safepickle.load",
    rb"x[\x01^\x9c\xda]|]\0\0|\x04\x22\x4d\x18|ZF0x": "a compressed file of joblib's. "
    "Give its path to safepickle.load",
    rb"PK\x03\x04": "a zip archive, for safepickle.load, torch.load or numpy.load",
    rb"\x93NUMPY": "a .npy file. Read it with numpy.load",
    rb"PAR1": "a Parquet file. Read it with pandas.read_parquet",
    rb"ARROW1|FEA1": "a Feather or Arrow file. Read it with pandas.read_feather",
    rb"\x89HDF": "an HDF5 file. Open it with h5py.File, or pandas.read_hdf if pandas wrote it",
    rb"MATLAB 5": "a MATLAB file. Read it with scipy.io.loadmat",
    rb"MATLAB 7": "a MATLAB file in HDF5. Open it with h5py.File",
    rb"SQLite format 3": "an SQLite database. Open it with sqlite3.connect",
    rb"GGUF[\x01-\x03]\0\0\0": "a GGUF model. Open it with gguf.GGUFReader",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    rb"gA[JNSW][A-Za-z0-9+/]{4}": "a pickle in base64. Load it with "
    "safepickle.loads(base64.b64decode(data))",
    _BOM + rb"\s*[{\[]": "JSON. Read it with json.load",
    _BOM + rb"\s*<": "HTML or XML. If it was downloaded, that is a page about the file, or a login "
    "or error page: download the raw file",
    rb"\xef\xbb\xbf|\xff\xfe|\xfe\xff": "text with a byte-order mark. If it was a pickle, "
    "an editor or PowerShell has encoded it again: copy the original as bytes",
}
_ANY_FORMAT = re.compile(b"|".join(b"(%s)" % pattern for pattern in _FORMATS), re.DOTALL)
# Opcodes of protocol 0 up to its first memo index, after which a sound pickle has no CR.
_CRLF_TEXT = re.compile(rb"(?:[(dltN]|[VSILF][^\n]*\r\n|[ci][\w.]+\r\n[\w.]+\r\n)*p\d+\r\n")


class OtherFormatError(LoadError):
    """A file that something else reads, or that has to be converted first."""


def described(head: bytes) -> str | None:
    """Why a file with these first bytes cannot be loaded as a pickle, if they tell."""
    if match := _ANY_FORMAT.match(head):
        kind = list(_FORMATS.values())[(match.lastindex or 0) - 1]
        return f"this is not a pickle: it looks like {kind}"
    return CRLF if _CRLF_TEXT.match(head) else None


def refuse(head: bytes) -> None:
    """Raise if these bytes start another format. Some would load: with CRLF, text gains a CR."""
    if not head.startswith(pickle.PROTO) and (description := described(head)):
        raise OtherFormatError(description)


def refuse_crlf(head: bytes) -> None:
    if _CRLF_TEXT.match(head):
        raise OtherFormatError(CRLF)


def is_joblibs_wrapper(module: str, name: str) -> bool:
    """Whether a name is that of a class that stands for an array in joblib's files."""
    module = module.removeprefix("sklearn.externals.")  # scikit-learn once had its own joblib
    return module.startswith("joblib.numpy_pickle") and name.endswith("ArrayWrapper")


def torch_pickle_among(members: Collection[str]) -> str | None:
    """The name of the pickle among a zip's members, if they are those of `torch.save`."""
    folder = next(iter(members), "").partition("/")[0]  # torch goes by its first member's folder
    has_version = any(f"{folder}/{name}" in members for name in ("version", ".data/version"))
    name = f"{folder}/data.pkl"
    return name if has_version and name in members else None


def is_safetensors(head: bytes) -> bool:
    return bool(_SAFETENSORS.match(head))
