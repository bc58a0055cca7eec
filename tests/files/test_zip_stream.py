"""An archive can be read from its start to its end, with no look at the directory."""

import io
import shutil
import struct
import subprocess
import zipfile
import zlib

import pytest

from safepickle import load, save

np = pytest.importorskip("numpy")
DATA = np.arange(600_000.0)


def streamed(data):
    """Each member, read by the rules of Java's ZipInputStream."""
    while data.startswith(b"PK\3\4"):
        flags, method, crc, size, name, extra = struct.unpack_from("<6x2H4xL4xL2H", data)
        data = data[30 + name + extra :]
        if method == zipfile.ZIP_STORED:
            assert not flags & 8, "only a deflated member may have a descriptor"
            member, data = data[:size], data[size:]
        else:
            expander = zlib.decompressobj(-zlib.MAX_WBITS)
            member = expander.decompress(data)
            crc, size = struct.unpack_from("<4xL4xL", expander.unused_data)
            data = expander.unused_data[16:]
        assert (zlib.crc32(member), len(member)) == (crc, size)
        yield member


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize("options", [{}, {"compress": 1}, {"key": "secret"}])
@pytest.mark.parametrize("mode", [None, "wb", "ab"])
def test_members_can_be_streamed(tmp_path, mode, options):
    path = tmp_path / "model.zip"
    if mode is None:
        save(DATA, path, **options)
    else:
        with open(path, mode) as file:
            save(DATA, file, **options)
    _, _, buffer = streamed(path.read_bytes())
    assert buffer == DATA.tobytes()
    mmap_mode = None if "compress" in options else "r"
    assert np.array_equal(load(path, key=options.get("key"), mmap_mode=mmap_mode), DATA)


@pytest.mark.skipif(not shutil.which("jar"), reason="it needs a JDK")
@pytest.mark.parametrize("compress", [False, True])
def test_java_lists_the_members(compress):
    save(DATA, file := io.BytesIO(), compress=compress)
    listed = subprocess.check_output(["jar", "t"], input=file.getvalue(), timeout=60)
    assert listed.split() == [b"manifest.json", b"payload.pkl", b"buffers/0"]
