"""dask and distributed, on real clusters."""

import importlib.util
import json
import re
import shutil
from pathlib import Path

import pytest
from hosts.stores import s3  # noqa: F401
from support import read_program, run_python, run_script, write_files

pytest.importorskip("distributed")

HERE = Path(__file__).parent
CHECKS = re.findall(r"^def (check_\w+)", (HERE / "dask_checks.py").read_text(), re.MULTILINE)
NEEDS = {
    "check_a_shuffled_frame_is_written_to_the_store": ["moto"],
    "check_xgboost": ["xgboost", "sklearn"],
    "check_lightgbm": ["lightgbm", "sklearn"],
}


@pytest.fixture(scope="module", params=["local", "commands"])
def outcomes(request, tmp_path_factory):
    pytest.importorskip("pyarrow")
    store = request.getfixturevalue("s3") if importlib.util.find_spec("moto") else None
    folder = tmp_path_factory.mktemp(request.param)
    run_python(HERE / "dask_checks.py", request.param, json.dumps(store), cwd=folder, timeout=280)
    return json.loads((folder / "outcomes.json").read_text())


@pytest.mark.timeout(300)
@pytest.mark.xdist_group("dask")
@pytest.mark.parametrize("check", CHECKS)
def test_on_a_cluster(outcomes, check):
    for library in NEEDS.get(check, ()):
        pytest.importorskip(library)
    assert outcomes[check] is None, outcomes[check]


@pytest.fixture
def folder(tmp_path):
    shutil.copy(HERE / "clusters.py", tmp_path)
    return tmp_path


def test_a_preload_and_a_worker_without_a_nanny(folder):
    script = """
    import logging, threading, time
    import clusters, safepickle, safepickle.dask

    safepickle.patch("dask")
    with clusters.Commands() as commands:
        commands.scheduler("--preload", "safepickle.dask")
        commands.worker("--preload", "safepickle.dask", "--no-nanny")
        client = commands.client(1)
        assert not client.submit(lambda lock: lock, threading.Lock()).result(30).locked()

        def dawdle():
            time.sleep(2)

        safepickle.dask.install(client, stall_warning=0.3)
        client.submit(dawdle).result(30)
    """
    write_files(folder, {"script.py": script})
    assert " in dawdle\n" in run_python("script.py", cwd=folder).stderr


def test_install_names_the_process_that_is_at_fault(folder):
    lacking = "import sys; sys.modules['safepickle'] = None"
    # Only the version that it reports differs, so no second Python with dask is needed.
    older = "import sys; sys.version_info = (3, 9, *sys.version_info[2:])"
    script = f"""
    import clusters, safepickle.dask

    with clusters.Commands() as commands:
        commands.scheduler()
        commands.worker("--no-nanny", "--preload", {lacking!r})
        client = commands.client(1)
        client.run_on_scheduler(exec, {older!r})
        try:
            safepickle.dask.install(client)
        except RuntimeError as error:
            print(error)

        def increase(n):
            return n + 1

        assert client.submit(lambda n: increase(n), 1).result(30) == 2  # nothing stayed patched
    """
    output = run_script(script, folder)
    assert re.search(r"the worker at tcp://127.0.0.1:\d+ cannot import safepickle", output)
    assert re.search(r"the scheduler at tcp://127.0.0.1:\d+ runs Python 3.9", output)


def test_an_asynchronous_client_and_the_serializer_family(tmp_path):
    script = read_program(__file__, "dask_asynchronous_client")
    run_script(script, tmp_path)


def test_the_processes_scheduler_and_tokens(tmp_path):
    script = read_program(__file__, "dask_processes_and_tokens")
    run_script(script, tmp_path)
