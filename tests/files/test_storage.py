"""`local_path`, and `dump` and `load` with a path or a URL."""

# ruff: noqa: F811

import os
import re
import socket
import stat
import struct
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hosts.stores import gs, s3  # noqa: F401
from support import run_script, write_files

import safepickle
from safepickle import local_path


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture(params=["path", "file", "memory", "s3", "gs"])
def store(request, tmp_path):
    """A folder's URL and its storage options."""
    if request.param == "path":
        return str(tmp_path), {}
    pytest.importorskip("fsspec")
    if request.param in ("file", "memory"):
        return f"{request.param}://{tmp_path}", {}
    options = request.getfixturevalue(request.param)
    return f"{request.param}://bucket/{tmp_path.name}", options


def read(url, options):
    with local_path(url, "r", **options) as path:
        if os.path.isfile(path):
            return Path(path).read_text()
        files = (file for file in Path(path).rglob("*") if file.is_file())
        return {file.relative_to(path).as_posix(): file.read_text() for file in files}


def write(url, options, text):
    with local_path(url, "w", **options) as path:
        Path(path).write_text(text)
    return path


def test_a_file_is_written_and_replaced(store, scratch):
    root, options = store
    for text in ("first", "second"):
        path = write(f"{root}/a b.txt", options, text)
        assert path.endswith("a b.txt") and not os.path.exists(path)
        assert read(f"{root}/a b.txt", options) == text
    assert read(root, options) == {"a b.txt": "second"} and not os.listdir(scratch)


def test_parts_join_those_in_the_folder(store, scratch):
    root, options = store
    for parts in ({"p0": "old", "year=1/p1": "one"}, {"p0": "old", "year=1/p2": "two"}):
        with local_path(f"{root}/table/", "a", **options) as path:
            write_files(path, parts)
    assert read(f"{root}/table", options) == {"p0": "old", "year=1/p1": "one", "year=1/p2": "two"}
    assert not os.listdir(scratch)


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_failed_block_changes_nothing(store, scratch, failure):
    root, options = store
    write(f"{root}/kept", options, "old")
    with pytest.raises(failure), local_path(f"{root}/kept", "w", **options) as path:
        Path(path).write_text("half")
        raise failure
    assert read(root, options) == {"kept": "old"}
    assert not os.path.exists(os.path.dirname(path)) and not os.listdir(scratch)


def test_nothing_to_write_or_to_read(store, scratch):
    root, options = store
    with pytest.raises(FileNotFoundError, match="wrote nothing"):  # noqa: SIM117
        with local_path(f"{root}/absent", "w", **options):
            pass
    with pytest.raises(FileNotFoundError):
        read(f"{root}/absent", options)
    assert not os.listdir(scratch)


def test_dump_and_load(store):
    root, options = store
    url = f"{root}/state.pkl"
    safepickle.dump({"lock": threading.Lock(), "step": 1}, url, storage_options=options)
    with socket.socket() as sock, pytest.raises(safepickle.UnpicklableError):
        safepickle.dump([bytes(200_000), sock], url, storage_options=options)
    assert safepickle.load(url, storage_options=options)["step"] == 1
    safepickle.save([2], url, storage_options=options, key="secret")
    assert safepickle.load(url, storage_options=options, key="secret") == [2]


def test_a_failed_upload_says_where_the_copy_is(s3):
    with pytest.raises(OSError, match="finished copy is at") as caught:
        write("s3://no-such-bucket/result.txt", s3, "hours of work")
    place = re.search(r"copy is at (\S+result\.txt)", str(caught.value))[1]
    assert Path(place).read_text() == "hours of work"


def test_a_file_does_not_replace_a_folder(tmp_path):
    write_files(tmp_path, {"table/part": "kept"})
    with pytest.raises(IsADirectoryError, match="finished copy is at"):
        write(tmp_path / "table", {}, "new")
    assert read(tmp_path / "table", {}) == {"part": "kept"}


def test_a_link_and_its_permissions_stay(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    write(link, {}, "new")
    assert link.is_symlink() and target.read_text() == "new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_pipe_is_written_to(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    writer = threading.Thread(target=safepickle.dump, args=([1], pipe))
    writer.start()
    assert safepickle.load(pipe) == [1] and pipe.is_fifo()
    writer.join()


def test_files_beside_the_path_and_linked_folders_arrive(store, tmp_path_factory):
    root, options = store
    with local_path(f"{root}/model.onnx", "w", **options) as path:
        write_files(Path(path).parent, {"model.onnx": "graph", "model.onnx.data": "weights"})
    assert read(root, options) == {"model.onnx": "graph", "model.onnx.data": "weights"}
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    write_files(elsewhere, {"vocabulary": "words"})
    with local_path(f"{root}/run", "w", **options) as path:
        write_files(path, {"step-3/weights": "third"})
        os.symlink(f"{path}/step-3", f"{path}/best")
        os.symlink(elsewhere, f"{path}/shared")
    assert read(f"{root}/run/best/weights", options) == "third"
    assert read(f"{root}/run/shared/vocabulary", options) == "words"


def test_a_writer_that_adds_a_suffix_loses_nothing(store):
    root, options = store
    with pytest.raises(FileNotFoundError, match="wrote nothing") as caught:  # noqa: SIM117
        with local_path(f"{root}/array", "w", **options) as path:
            Path(f"{path}.npy").write_text("hours of work")
    assert Path(re.search(r"copy is at (\S+npy)", str(caught.value))[1]).exists()


def test_a_link_never_empties_the_folder_that_it_points_to(tmp_path):
    write_files(tmp_path, {"run/best/old": "old", "source/weights": "new"})
    with pytest.raises(OSError, match="finished copy"), local_path(tmp_path / "run", "w") as path:
        os.mkdir(path)
        os.symlink(tmp_path / "source", f"{path}/best")
    assert read(tmp_path / "source", {}) == {"weights": "new"}


def test_a_loop_of_links_is_not_uploaded():
    pytest.importorskip("fsspec")
    with pytest.raises(OSError, match="that it is in"), local_path("memory://loop", "w") as path:
        os.mkdir(path)
        os.symlink(path, f"{path}/again")


def test_a_folder_does_not_replace_a_file(store):
    root, options = store
    write(f"{root}/out", options, "old")
    with pytest.raises(NotADirectoryError), local_path(f"{root}/out", "w", **options) as path:
        write_files(path, {"part": "new"})
    assert read(f"{root}/out", options) == "old"


def test_tasks_add_parts_to_a_new_folder_at_once(tmp_path):
    barrier = threading.Barrier(4)

    def add(number):
        for turn in range(15):
            with local_path(tmp_path / str(turn), "a") as path:
                write_files(path, {f"inner/part{number}": ""})
                barrier.wait(10)

    with ThreadPoolExecutor(4) as tasks:
        list(tasks.map(add, range(4)))
    assert len(read(tmp_path, {})) == 60


def test_a_file_is_synced_before_it_replaces_another(tmp_path, monkeypatch):
    write(tmp_path / "state", {}, "old")
    seen = []

    def note(descriptor):
        seen.append((os.fstat(descriptor).st_ino, (tmp_path / "state").read_text()))

    monkeypatch.setattr(os, "fsync", note)
    write(tmp_path / "state", {}, "new")
    assert seen == [((tmp_path / "state").stat().st_ino, "old"), (tmp_path.stat().st_ino, "new")]


@pytest.mark.skipif(os.name == "nt" or os.getuid() != 0, reason="only root can give a file away")
def test_the_owner_and_group_stay(tmp_path):
    write(tmp_path / "state", {}, "old")
    os.chown(tmp_path / "state", 1234, 4321)
    write(tmp_path / "state", {}, "new")
    status = (tmp_path / "state").stat()
    assert (status.st_uid, status.st_gid) == (1234, 4321)


def test_a_file_behind_a_descriptor_is_written_in_place(tmp_path):
    script = "import safepickle as s; s.dump(1, '/dev/stdout'); s.dump(2, '/dev/stdout')"
    with open(tmp_path / "out", "w+b", 0) as out:
        subprocess.run([sys.executable, "-c", script], stdout=out, check=True, timeout=60)
        out.seek(0)
        assert [safepickle.load(out), safepickle.load(out)] == [1, 2]
        safepickle.dump(3, f"/dev/fd/{out.fileno()}")
        out.seek(0)
        assert safepickle.load(out) == 3


def test_a_presigned_address_loads(s3):
    safepickle.save([1], "s3://bucket/signed.zip", storage_options=s3)
    system = pytest.importorskip("s3fs").S3FileSystem(**s3)
    assert safepickle.load(system.sign("bucket/signed.zip") + "&pad=" + "x" * 300) == [1]


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="mode must be"), local_path(tmp_path, "x"):
        pass
    with pytest.raises(FileNotFoundError, match="missing/file"):
        write(tmp_path / "missing/file", {}, "text")


def test_a_stored_name_cannot_leave_the_download(scratch):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.pipe("/odd/../../escaped", b"text")
    with pytest.raises(ValueError, match="leads out of its folder"):
        read("memory://odd", {})
    assert not os.listdir(scratch)


def test_a_path_needs_no_fsspec_and_a_url_says_that_it_does(tmp_path):
    script = """
    import sys
    sys.modules["fsspec"] = None
    import safepickle

    safepickle.dump([1], "state.pkl")
    assert safepickle.load("state.pkl") == [1]
    try:
        safepickle.dump([1], "s3://bucket/state.pkl")
    except ImportError as error:
        print(error.__notes__)
    """
    assert "pip install fsspec" in run_script(script, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["script.py", "state.pkl"]


def test_a_forked_worker_writes_after_its_parent(s3, tmp_path):
    script = f"""
    import multiprocessing
    import safepickle

    def write(number):
        safepickle.dump(number, "s3://bucket/forked.pkl", storage_options={s3})

    write(1)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(write, (2,)).get(60)
    assert safepickle.load("s3://bucket/forked.pkl", storage_options={s3}) == 2
    """
    run_script(script, tmp_path)


def test_a_link_gives_the_writer_its_own_name(tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs/abc").write_text("old")
    link = tmp_path / "model.onnx"
    link.symlink_to("blobs/abc")
    with safepickle.local_path(link, "w") as path:
        assert os.path.basename(path) == "model.onnx"
        for name in path, f"{path}.data":
            with open(name, "w") as file:
                file.write("new")
    assert link.is_symlink() and os.listdir(tmp_path / "blobs") == ["abc"]
    assert link.read_text() == (tmp_path / "model.onnx.data").read_text() == "new"


def write_folder(url, options, parts, mode="w", **more):
    with local_path(url, mode, **more, **options) as path:
        write_files(path, parts)


def test_a_folder_is_not_mixed_with_other_files(store):
    root, options = store
    old = {"meta": "old", "c/0": "old", "c/1": "old"}
    write_folder(f"{root}/array", options, dict.fromkeys(old, "older"))
    write_folder(f"{root}/array", options, old)
    with pytest.raises(FileExistsError, match=r"replace=True.*c.1") as caught:
        write_folder(f"{root}/array", options, {"meta": "new", "c/0": "new"})
    assert read(f"{root}/array", options) == old
    kept = re.search(r"copy is at (\S+array)", str(caught.value))[1]
    assert read(kept, {}) == {"meta": "new", "c/0": "new"}


def test_replace_leaves_only_the_new_folder(store):
    root, options = store
    write(f"{root}/run-2", options, "a neighbour")
    with local_path(f"{root}/run", "w", replace=True, **options) as path:
        write_files(path, {"p[0]": "", "p0": "", "gone/p": "", "folder/p": "", "file": ""})
        os.mkdir(f"{path}/empty")
    new = {"p0": "new", "folder": "a file", "file/p": "in a folder"}
    write_folder(f"{root}/run", options, new, replace=True)
    with local_path(root, **options) as path:
        assert sorted(os.listdir(path)) == ["run", "run-2"]
        assert sorted(os.listdir(f"{path}/run")) == ["file", "folder", "p0"]
        assert read(f"{path}/run", {}) == new


def test_a_failed_replacement_puts_the_old_folder_back(tmp_path, monkeypatch):
    write_files(tmp_path, {"run/old": "old"})
    rename = os.rename

    def fail_for_the_new(source, target):
        if os.path.exists(f"{source}/new"):
            raise OSError("the disk failed")
        rename(source, target)

    monkeypatch.setattr(os, "rename", fail_for_the_new)
    with pytest.raises(OSError, match="finished copy"):
        write_folder(tmp_path / "run", {}, {"new": "new"}, replace=True)
    assert read(tmp_path / "run", {}) == {"old": "old"}


def test_adding_never_replaces_a_file_or_stops_half_way(store):
    root, options = store
    write(f"{root}/log", options, "old")
    with pytest.raises(FileExistsError), local_path(f"{root}/log", "a", **options) as path:
        Path(path).write_text("more")
    assert read(f"{root}/log", options) == "old"
    write_folder(f"{root}/run", options, {"log": "old", "z/part": "old"}, "a")
    with pytest.raises(IsADirectoryError):
        write_folder(f"{root}/run", options, {"log": "old", "new": "new", "z": "new"}, "a")
    assert read(f"{root}/run", options) == {"log": "old", "z/part": "old"}
    with pytest.raises(ValueError, match="replace=True"):
        write_folder(f"{root}/run", options, {}, "r", replace=True)


@pytest.mark.parametrize("text", ["tue", "longer"])
def test_a_part_is_overwritten_only_on_request(store, text):
    root, options = store
    url, parts = f"{root}/table", {"a": "new", "in/part": text}
    write_folder(url, options, {"in/part": "mon", "other": ""}, "a")
    with pytest.raises(FileExistsError, match="replace=True") as caught:
        write_folder(url, options, parts, "a")
    assert read(re.search(r"copy is at (.*?)\)", caught.value.strerror)[1], {}) == parts
    assert read(url, options) == {"in/part": "mon", "other": ""}
    write_folder(url, options, parts, "a", replace=True)
    assert read(url, options) == {**parts, "other": ""}


@pytest.mark.parametrize("has_links", [True, False])
def test_a_part_that_arrives_at_the_last_moment_stays(tmp_path, monkeypatch, has_links):
    link = os.link

    def after_another_task(local, target):
        if target.endswith("taken"):
            Path(target).write_text("theirs")
        if not has_links:
            raise PermissionError
        link(local, target)

    monkeypatch.setattr(os, "link", after_another_task)
    (table := tmp_path / "table").mkdir()
    write_folder(table, {}, {"free": "ours"}, "a")
    with pytest.raises(FileExistsError, match="finished copy"):
        write_folder(table, {}, {"taken": "ours"}, "a")
    assert read(table, {}) == {"free": "ours", "taken": "theirs"}


@pytest.mark.parametrize("folder", [".", ".."])
def test_the_working_directory_is_not_replaced(tmp_path, monkeypatch, folder):
    write_files(tmp_path, {"out/inner/old": ""})
    monkeypatch.chdir(tmp_path / "out/inner")
    with pytest.raises(OSError, match="working directory"):
        write_folder(folder, {}, {"new": ""}, "w", replace=True)
    assert os.listdir() == ["old"]


def test_empty_folders_survive(store):
    root, options = store
    with local_path(f"{root}/empty", "w", **options) as path:
        os.mkdir(path)
    with local_path(f"{root}/model", "w", **options) as path:
        os.makedirs(f"{path}/assets/inner")
    with local_path(f"{root}/empty", **options) as path:
        assert os.listdir(path) == []
    with local_path(f"{root}/model/", **options) as path:
        assert os.listdir(f"{path}/assets/inner") == []
    write_folder(f"{root}/empty", options, {"part": "new"})
    assert read(f"{root}/empty", options) == {"part": "new"}


def test_what_open_would_refuse_is_refused(store):
    root, options = store
    before = {"notes": "precious", "run/part": "rows"}
    write_folder(root, options, before)
    for name in "notes/", "notes/.", "notes/x", "missing/../notes", "out/", "run", "run/":
        with pytest.raises(OSError):
            safepickle.save(1, f"{root}/{name}", storage_options=options)
    with pytest.raises(NotADirectoryError):
        safepickle.load(f"{root}/notes/", storage_options=options)
    assert read(root, options) == before
    with pytest.raises(IsADirectoryError, match="finished copy"):
        write(f"{root}/out/", options, "a file")


@pytest.mark.parametrize("target", ["link", "missing/../notes", "out/"])
def test_a_link_that_open_would_refuse_is_refused(tmp_path, target):
    write_files(tmp_path, {"notes": "precious"})
    os.symlink(target, tmp_path / "link")
    with pytest.raises(OSError):
        safepickle.dump(1, tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and read(tmp_path, {}) == {"notes": "precious"}


def test_a_folder_behind_an_object_of_its_name_can_be_read(s3):
    system = pytest.importorskip("s3fs").S3FileSystem(**s3)
    system.pipe({"bucket/hidden": b"", "bucket/hidden/p0": b"old"})
    write("s3://bucket/hidden/p1", s3, "new")
    assert read("s3://bucket/hidden/", s3) == {"p0": "old", "p1": "new"}


def test_a_file_address_is_decoded(tmp_path):
    target = tmp_path / "my models" / "100% #1 \N{SNOWMAN}.pkl"
    safepickle.dump(1, target.as_uri())
    assert safepickle.load(target) == safepickle.load(target.as_uri()) == 1
    assert safepickle.load(target.as_uri().replace("://", "://localhost")) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="access lists are copied only on Linux")
def test_the_access_list_stays(tmp_path):
    def access_list(user):
        rows = (1, 7, -1), (2, 6, user), (4, 0, -1), (16, 6, -1), (32, 0, -1)
        return b"\2\0\0\0" + b"".join(struct.pack("<HHi", *row) for row in rows)

    name, run = "system.posix_acl_access", tmp_path / "run"
    write_files(run, {"listed": "", "plain": ""})
    try:
        os.setxattr(tmp_path, "system.posix_acl_default", access_list(999))
    except OSError:
        pytest.skip("this file system has no access lists")
    for path in run, run / "listed":
        os.setxattr(path, name, access_list(12345))
    write_folder(run, {}, {"listed": "new", "plain": "new"}, replace=True)
    for path in run.iterdir():
        safepickle.save(1, path)
    assert os.getxattr(run, name) == os.getxattr(run / "listed", name) == access_list(12345)
    assert name not in os.listxattr(run / "plain")
