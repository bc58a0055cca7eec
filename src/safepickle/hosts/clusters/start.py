"""A worker's first step. This source travels in payloads, and runs where safepickle may not be."""

from __future__ import annotations

import importlib
import importlib.util
import io
import os
import sys
import tempfile
import zipfile


def start(host: str, archive: str | None, settings: tuple[object, ...]) -> None:
    try:
        if archive is not None and importlib.util.find_spec("safepickle") is None:
            _unpack(archive, *(_from_ray if host == "ray" else _from_spark)(archive))
        cluster = importlib.import_module(f"safepickle.hosts.{host}").CLUSTER
    except (ImportError, OSError) as error:
        raise ImportError(
            f"the driver called safepickle.patch({host!r}), but the worker's Python, "
            f"{sys.executable}, cannot import that safepickle: {error}. "
            "Install the driver's release of safepickle there, or do without the patch"
        ) from error
    cluster.arrive(*settings)


def _from_ray(archive: str) -> tuple[str, bytes]:
    import ray
    from ray.experimental.internal_kv import _internal_kv_get

    folder = ray._private.worker.global_worker.node.get_session_dir_path()
    contents = _internal_kv_get(archive, namespace="safepickle")
    if contents is None:
        raise FileNotFoundError(f"Ray's key-value store has no {archive}")
    return folder, contents


def _from_spark(archive: str) -> tuple[str, bytes]:
    from pyspark import SparkFiles

    with open(SparkFiles.get(archive), "rb") as file:
        return SparkFiles.getRootDirectory(), file.read()


def _unpack(archive: str, parent: str, contents: bytes) -> None:
    folder = os.path.join(parent, archive.removesuffix(".zip"), "site-packages")
    if not os.path.isdir(folder):
        os.makedirs(os.path.dirname(folder), exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            unpacked = os.path.join(scratch, "unpacked")
            zipfile.ZipFile(io.BytesIO(contents)).extractall(unpacked)
            try:
                os.rename(unpacked, folder)
            except OSError:
                if not os.path.isdir(folder):  # or another worker was quicker
                    raise
    lacking = [name for name in os.listdir(folder) if importlib.util.find_spec(name) is None]
    paths = [os.path.join(folder, name) for name in lacking]
    sys.path += paths
    # A task may hand what it has pickled to a Python of its own, as TorchDistributor does.
    inherited = [os.environ.get("PYTHONPATH"), *paths]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, inherited))
