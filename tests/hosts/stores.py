"""Object stores on loopback, as fixtures that give their storage options. Each has "bucket"."""

import socket

import pytest


@pytest.fixture(scope="module")
def s3():
    s3fs = pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    options = {"key": "test", "secret": "test", "endpoint_url": endpoint}
    s3fs.S3FileSystem(**options).makedirs("bucket", exist_ok=True)
    yield options
    server.stop()


@pytest.fixture(scope="module")
def gs():
    gcsfs = pytest.importorskip("gcsfs")
    emulator = pytest.importorskip("gcp_storage_emulator.server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = emulator.create_server("127.0.0.1", port, in_memory=True)
    server.start()
    options = {"token": "anon", "project": "test", "endpoint_url": f"http://127.0.0.1:{port}"}
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("STORAGE_EMULATOR_HOST", options["endpoint_url"])
        gcsfs.GCSFileSystem(**options).mkdir("bucket")
        yield options
    server.stop()
