"""A notebook is saved in one real kernel, and goes on in another."""

import contextlib
import os
import tempfile
import textwrap

import pytest

for library in ("ipykernel", "matplotlib", "pandas", "sklearn"):
    pytest.importorskip(library)
pytestmark = pytest.mark.skipif(os.name == "nt", reason="the kernels listen on Unix sockets")

FIRST_CELLS = [
    "%load_ext safepickle",
    """
    from numpy import *
    import dataclasses, inspect, joblib, safepickle, socket
    import matplotlib.pyplot as plt, pandas as pd, sklearn.linear_model, sklearn.pipeline
    import sklearn.preprocessing
    safepickle.patch(fingerprints=True)
    """,
    """
    RATE, _2020 = 2, 7
    @dataclasses.dataclass
    class Scorer:
        model: object
        def score(self, rows):
            return float(self.model.predict(rows[["a", "b"]]).mean()) * RATE
    len("only in the history")
    """,
    """
    generator = random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(500_000, 2)), columns=["a", "b"])
    frame["label"] = where(frame.a > 0, "up", "down")
    model = sklearn.pipeline.make_pipeline(
        sklearn.preprocessing.FunctionTransformer(lambda rows: rows * RATE),
        sklearn.linear_model.Ridge(),
    ).fit(frame[["a", "b"]], frame.a + 1)
    scorer, tables = Scorer(model), {"train": frame}
    """,
    "figure, axes = plt.subplots()\naxes.plot(frame.a[:5]);",
    "link = {'socket': socket.socket()}\nbatches = (frame[i::10] for i in range(10))",
    """
    def summary(rows):
        print("computing")
        return scorer.score(rows)
    joblib.Memory("cache", verbose=0).cache(summary)(frame)
    """,
]
LAST_CELLS = [
    "print(joblib.Memory('cache', verbose=0).cache(summary)(frame))",
    "RATE = 100\nprint(scorer.score(frame), isinstance(scorer, Scorer), scorer.model is model)",
    "frame.loc[0, 'a'] = 7\nprint(tables['train'].a[0], frame.groupby('label').b.sum())",
    "print(generator.random(), r_[1:3], _2020, sklearn.linear_model.Lasso())",
    "axes.set_title('t')\nprint(axes.figure is figure, figure.axes[0].lines[0].get_ydata())",
    "print(inspect.getsource(summary))",
    "print(safepickle.dump_module('again', portable=True, exclude=['link', 'batches']).skipped)",
]


@contextlib.contextmanager
def kernel(folder):
    """Gives a function that runs a cell, and returns what it wrote to each stream."""
    from jupyter_client import KernelManager

    def run(cell, status="ok"):
        output = {"stdout": "", "stderr": "", "result": ""}

        def collect(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                output[content["name"]] += content["text"]
            elif message["msg_type"] == "execute_result":
                output["result"] += content["data"]["text/plain"]

        reply = client.execute_interactive(textwrap.dedent(cell), output_hook=collect, timeout=200)
        assert reply["content"]["status"] == status, "\n".join(reply["content"]["traceback"])
        return output

    with tempfile.TemporaryDirectory() as home:  # a socket's path must be short
        files = {"ip": os.path.join(home, "ipc"), "connection_file": os.path.join(home, "json")}
        manager = KernelManager(transport="ipc", **files)
        manager.start_kernel(cwd=folder, env={**os.environ, "IPYTHONDIR": home})
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(timeout=100)
            yield run
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


@pytest.mark.timeout(400)
def test_the_remaining_cells_give_what_an_unbroken_run_gives(tmp_path):
    with kernel(tmp_path) as run:
        assert "computing" in [run(cell) for cell in FIRST_CELLS][-1]["stdout"]
        saving = run("%dump_module 'my state'#1.zip")
        unbroken = [run(cell)["stdout"] for cell in LAST_CELLS]
        assert "link['socket']" in run("%explain link")["result"]
        run("%dump_module", status="error")
    assert saving["stderr"].count("RuntimeWarning") == 1
    assert "link: link['socket']" in saving["stderr"] and "batches: batches" in saving["stderr"]
    assert "largest: frame" in saving["stdout"]
    assert b"only in the history" not in (tmp_path / "my state#1.zip").read_bytes()

    with kernel(tmp_path) as run:
        run("%load_ext safepickle\nimport safepickle\nsafepickle.patch(fingerprints=True)")
        restoring = run("%load_module 'my state#1.zip'")
        assert run("print(len(In), len(Out), '_i7' in dir())")["stdout"] == "4 1 False\n"
        resumed = [run(cell)["stdout"] for cell in LAST_CELLS]
    assert "not in the file: batches, link\n" in restoring["stdout"] and not restoring["stderr"]
    assert resumed == unbroken and all(resumed) and "computing" not in resumed[0]


def test_a_fingerprint_of_all_globals_leaves_out_the_history(tmp_path):
    with kernel(tmp_path) as run:
        run("import safepickle\nK = 1\nfind = lambda name: globals()[name]")
        first, second = (run("safepickle.fingerprint(find)")["result"] for _ in range(2))
        assert first == second != run("K = 2\nsafepickle.fingerprint(find)")["result"]
