"""Loading from a web server on loopback."""

import http.server
import pickle
import threading

import pytest

import safepickle

pytest.importorskip("fsspec")
pytest.importorskip("aiohttp")
SIGNED = "/day%3D1/12%3A30.pkl?Credential=me%40project%2Fauto&Signature=a%7eb::c/"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status = self.path[1:4]
        if status.isdigit():
            self.send_response(int(status))
        else:
            self.send_response(200 if self.path in (SIGNED, "/a%20b%25.pkl") else 403)
        self.send_header("Location", SIGNED)
        self.end_headers()
        self.wfile.write(pickle.dumps(7))

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def site():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("path", [SIGNED, "/302", "/a b%.pkl"])
def test_an_address_is_sent_as_given(site, path):
    assert safepickle.load(site + path) == 7


@pytest.mark.parametrize("chain", ["", "simplecache::", "zip://model.pkl::"])
@pytest.mark.parametrize(
    ("status", "kind"),
    [(401, PermissionError), (403, PermissionError), (404, FileNotFoundError), (503, OSError)],
)
def test_only_a_missing_file_is_not_found(site, chain, status, kind):
    with pytest.raises(OSError) as caught:
        safepickle.load(f"{chain}{site}/{status}/checkpoint.zip?Signature=secret")
    assert type(caught.value) is kind
    assert status == 404 or (str(status) in str(caught.value) and "secret" not in str(caught.value))
