"""Libraries that call plain pickle or `deepcopy`. Each fails unpatched, and works patched."""

import contextlib
import socket
import subprocess
import sys
import threading
import time

import pytest

import safepickle


def model():
    return {"lock": threading.Lock(), "scale": lambda n: n * 2}


def assert_whole(found):
    assert found["lock"].acquire(False) and found["scale"](2) == 4


@pytest.mark.parametrize("padding", [0, 100_000], ids=["in the database", "in a file"])
def test_diskcache(tmp_path, padding):
    import diskcache

    value = {**model(), "padding": bytes(padding)}
    with diskcache.Cache(tmp_path) as cache:
        with pytest.raises(TypeError):
            cache["model"] = value
        with safepickle.patch("pickle"):
            cache["model"] = value
        assert_whole(cache["model"])


def test_streamlits_cache_data():
    import streamlit
    from streamlit.runtime.caching.cache_errors import UnserializableReturnValueError

    calls = []

    @streamlit.cache_data
    def load():
        calls.append(1)
        return model()

    with pytest.raises(UnserializableReturnValueError):
        load()
    with safepickle.patch("pickle"):
        load()
        assert_whole(load())
    assert len(calls) == 2


def test_lightnings_hyperparameters(tmp_path):
    import lightning.pytorch as lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self, settings):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    with pytest.raises(TypeError):
        Module(model())
    with safepickle.patch("copy", "pickle", "torch"):
        trainer = lightning.Trainer(
            max_steps=1, logger=False, accelerator="cpu", default_root_dir=tmp_path
        )
        trainer.fit(Module(model()), torch.utils.data.DataLoader(torch.ones(1, 1)))
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        loaded = Module.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=False)
    assert_whole(loaded.hparams.settings)


@contextlib.contextmanager
def running(*command, cwd):
    with subprocess.Popen(command, cwd=cwd) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture
def redis_url(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = "--bind", "127.0.0.1", "--port", str(port), "--save", ""
    with running("redis-server", *options, cwd=tmp_path) as server:
        while server.poll() is None:
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        assert server.poll() is None
        yield f"redis://127.0.0.1:{port}"


TASKS = """
import celery

app = celery.Celery("tasks", broker={url!r}, backend={url!r})
app.conf.update(task_serializer="pickle", result_serializer="pickle", accept_content=["pickle"])

@app.task(name="apply")
def apply(model, number):
    return model["scale"](number), model
"""


def test_celery(tmp_path, redis_url, monkeypatch):
    from kombu.exceptions import EncodeError

    source, tasks = TASKS.format(url=redis_url), {"__name__": "tasks"}
    exec(source, tasks)
    with pytest.raises(EncodeError):
        tasks["apply"].delay(model(), 3)
    (tmp_path / "tasks.py").write_text(f"{source}\nimport safepickle\nsafepickle.patch('pickle')")
    monkeypatch.setenv("C_FORCE_ROOT", "1")  # in a container, celery would refuse pickle otherwise
    worker = "-m celery -A tasks worker -c 1 -n test@127.0.0.1 --without-mingle --without-gossip"
    with running(sys.executable, *worker.split(), cwd=tmp_path), safepickle.patch("pickle"):
        number, returned = tasks["apply"].delay(model(), 3).get(timeout=90)
    assert number == 6
    assert_whole(returned)
