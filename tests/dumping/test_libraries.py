"""Libraries' objects, where a corpus case cannot show the fault."""

import datetime
import os
import ssl

import pytest
from support import run_python

import safepickle


@pytest.mark.parametrize("kind", ["rsa", "ec"])
@pytest.mark.parametrize("newest", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("library", ["ssl", "truststore"])
def test_only_a_context_with_a_certificate_is_refused(library, newest, kind, tmp_path):
    httpx2 = pytest.importorskip("httpx2")
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives import serialization as s
    from cryptography.hazmat.primitives.asymmetric import ec, rsa

    context = pytest.importorskip(library).SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.maximum_version = newest
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    client = httpx2.Client(base_url="https://127.0.0.1", verify=context, trust_env=False)
    assert safepickle.copy(client)._transport._pool._ssl_context.maximum_version == newest

    if kind == "rsa":
        key = rsa.generate_private_key(65537, 2048)
    else:
        key = ec.generate_private_key(ec.SECP256R1())
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.datetime(2020, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, day, day)
    public = builder.sign(key, hashes.SHA256()).public_bytes(s.Encoding.PEM)
    secret = key.private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption())
    (tmp_path / "me.pem").write_bytes(public + secret)
    context.load_cert_chain(tmp_path / "me.pem")
    with pytest.raises(safepickle.UnpicklableError, match="private key"):
        safepickle.dumps(client)


def test_an_hdf5_file_that_changed_since_the_dump_is_not_opened(tmp_path):
    h5py = pytest.importorskip("h5py")
    h5py.File(tmp_path / "d.h5", "w").close()
    with h5py.File(tmp_path / "d.h5") as file:
        payload = safepickle.dumps(file)
    os.utime(tmp_path / "d.h5", ns=(0, 0))
    with pytest.raises(safepickle.LoadError, match="has changed"):
        safepickle.loads(payload)


OTHER_ORDER = """
import functools, gc, io, itertools, queue, sys, threading, safepickle

class Local(threading.local):
    def __init__(self, *arguments, **keywords):
        pass

objects = [queue.SimpleQueue(), Local(1, b=2), functools.cmp_to_key(max)(1)]
objects.append(io.TextIOWrapper(io.BytesIO(), "ascii"))
if sys.version_info >= (3, 14):
    objects.append(itertools.compress("ab", [0, 1]))
real = gc.get_referents
gc.get_referents = lambda *objects: real(*objects)[:0:-1][1:]
for obj in objects:
    try:
        safepickle.dumps(obj)
    except safepickle.UnpicklableError as error:
        assert "this build of Python" in str(error), error
    else:
        sys.exit(f"dumped {obj}")
"""


def test_a_python_that_lays_objects_out_otherwise_gets_a_refusal(tmp_path):
    run_python("-c", OTHER_ORDER, cwd=tmp_path)


def test_a_fingerprint_sees_the_settings_of_a_service():
    matplotlib = pytest.importorskip("matplotlib")
    before = safepickle.fingerprint(matplotlib.rcParams)
    with matplotlib.rc_context({"lines.linewidth": 9}):
        assert safepickle.fingerprint(matplotlib.rcParams) != before
