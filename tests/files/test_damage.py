"""A damaged archive never loads wrongly, and a killed writer never damages one."""

import io
import json
import mmap
import random
import subprocess
import sys
import time
import tracemalloc
import zipfile
import zlib

import pytest
from files.archives import RAN, Noted

from safepickle import UnpicklingError, dump, load, save

np = pytest.importorskip("numpy")
DATA = [np.arange(2100.0), np.arange(2100.0)[::-1].copy()]


def archive_bytes(**options):
    file = io.BytesIO()
    save([Noted(), *DATA], file, **options)
    return file.getvalue()


def damaged_copies(whole, count):
    """Half of the flips are near the ends, where the headers and the directory are."""
    chance = random.Random(0)
    for turn in range(count):
        if turn % 5 == 0:
            yield whole[: chance.randrange(len(whole))]
        else:
            copy = bytearray(whole)
            at = chance.randrange(-400, 700) if turn % 2 else chance.randrange(len(whole))
            copy[at] ^= 1 << chance.randrange(8)
            yield copy


@pytest.mark.parametrize(
    ("compress", "count"), [(False, 1000), (True, 200), ("bz2", 100), ("xz", 100), ("zstd", 200)]
)
def test_flips_and_cuts(compress, count):
    refused = 0
    for copy in damaged_copies(archive_bytes(compress=compress), count):
        RAN.clear()
        try:
            _, *arrays = load(io.BytesIO(copy))
        except UnpicklingError as error:
            assert not RAN and ("damaged" in str(error) or "truncated" in str(error))
            refused += 1
        else:  # padding, a date or another field that means nothing
            assert np.array_equal(arrays, DATA)
    assert refused > count * 0.6


def test_a_signature_covers_every_bit():
    RAN.clear()
    for copy in damaged_copies(archive_bytes(key="secret"), 500):
        with pytest.raises(UnpicklingError, match="signature"):
            load(io.BytesIO(copy), key="secret")
    assert not RAN


@pytest.mark.parametrize("size", range(5))
def test_a_file_cut_to_almost_nothing(tmp_path, size):
    (tmp_path / "cut").write_bytes(archive_bytes()[:size])
    with pytest.raises(UnpicklingError, match="truncated"):
        load(tmp_path / "cut")


@pytest.mark.filterwarnings("ignore::safepickle.LoadWarning")
def test_a_damaged_header_does_not_shift_a_mapped_array(tmp_path):
    whole = bytearray(archive_bytes())
    whole[whole.index(b"buffers/0") - 2] ^= 64  # the length of the padding
    (tmp_path / "shifted").write_bytes(whole)
    with pytest.raises(UnpicklingError, match="damaged"):
        load(tmp_path / "shifted", mmap_mode="r")


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_member_is_not_expanded_past_its_declared_size(method):
    with zipfile.ZipFile(io.BytesIO(archive_bytes())) as real:
        manifest = json.loads(real.read("manifest.json")) | {"pickle": 100, "buffers": []}
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as bomb:
        bomb.writestr("manifest.json", json.dumps(manifest), zipfile.ZIP_STORED)
        bomb.writestr("payload.pkl", bytes(16 << 20))
        bomb.getinfo("payload.pkl").file_size = 100
    file.seek(0)
    tracemalloc.start()
    try:
        with pytest.raises(UnpicklingError, match="larger than it declares"):
            load(file)
        assert tracemalloc.get_traced_memory()[1] < 12 << 20  # LZMA's dictionary takes 8
    finally:
        tracemalloc.stop()


def test_a_killed_writer_leaves_a_whole_file(tmp_path):
    script = """if True:
        import itertools, safepickle
        for step in itertools.count():
            safepickle.save([step, bytes([step % 256]) * 2_000_000], "state")
            print(flush=True)
    """
    for delay in (0, 0.003, 0.007, 0.012, 0.03):
        command = [sys.executable, "-c", script]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            time.sleep(delay)
            writer.kill()
        step, data = load(tmp_path / "state")
        assert data == bytes([step % 256]) * 2_000_000


@pytest.mark.parametrize("options", [{}, {"compress": True}, {"key": "secret"}])
def test_a_lack_of_memory_is_not_damage(tmp_path, monkeypatch, options):
    def refuse(*arguments, **keywords):
        raise OSError(12, "Cannot allocate memory")

    save(np.zeros(100_000), tmp_path / "sound", **options)
    monkeypatch.setattr(mmap, "mmap", refuse)
    with pytest.raises(MemoryError):
        load(tmp_path / "sound", key=options.get("key"))


def test_a_false_size_is_damage_and_no_lack_of_memory():
    with zipfile.ZipFile(io.BytesIO(archive_bytes())) as real:
        manifest = json.loads(real.read("manifest.json")) | {"pickle": 1 << 62, "buffers": []}
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as false:
        false.writestr("manifest.json", json.dumps(manifest))
        false.writestr("payload.pkl", b"N.")
        false.getinfo("payload.pkl").file_size = 1 << 62
    with pytest.raises(UnpicklingError, match="smaller than it declares"):
        load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("error", [MemoryError(), zlib.error("Error -4 while decompressing data")])
def test_a_codec_that_ran_out_of_memory_reports_no_damage(tmp_path, error):
    class Starved(io.FileIO):
        """Loses one piece of the file, as a codec does that fails in the middle of it."""

        errors = iter([error])

        def read(self, size=-1):
            data = super().read(size)
            if self.tell() > 500_000 and (failure := next(self.errors, None)):
                raise failure
            return data

    dump(random.Random(0).randbytes(1_000_000), tmp_path / "sound.gz")
    with Starved(tmp_path / "sound.gz") as file, pytest.raises(MemoryError):
        load(file)
