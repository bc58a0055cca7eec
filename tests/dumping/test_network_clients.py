"""The copy of a network client lacks only its connections, and is never less strict."""

import datetime
import http.server
import ipaddress
import os
import ssl
import threading

import pytest

import safepickle
from safepickle import UnpicklableError

NOWHERE = "https://127.0.0.1:9"
WRONG_PIN = "aa" * 32


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """The paths of a self-signed `leaf`, an `authority`, each with its key, and a `crl`."""
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives import serialization as s
    from cryptography.hazmat.primitives.asymmetric import ec

    folder, key = tmp_path_factory.mktemp("pem"), ec.generate_private_key(ec.SECP256R1())
    secret = key.private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption())
    span = datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    for kind in ("leaf", "authority"):
        name = x509.Name.from_rfc4514_string(f"CN={kind}")
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *span)
        builder = builder.add_extension(x509.BasicConstraints(kind == "authority", None), True)
        signed = builder.add_extension(host, False).sign(key, hashes.SHA256())
        (folder / kind).write_bytes(signed.public_bytes(s.Encoding.PEM) + secret)
    crl = x509.CertificateRevocationListBuilder(name, *span).sign(key, hashes.SHA256())
    (folder / "crl").write_bytes(crl.public_bytes(s.Encoding.PEM))
    return {path.name: str(path) for path in folder.iterdir()}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def url(pem):
    """A server that has the self-signed certificate, and speaks TLS 1.2 at most."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem["leaf"])
    tls.maximum_version = ssl.TLSVersion.TLSv1_2
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"https://127.0.0.1:{server.server_port}/"
        server.shutdown()
        thread.join()


@pytest.fixture
def tls(pem):
    return ssl.create_default_context(cafile=pem["authority"])


def copy_in_client(tls):
    client = pytest.importorskip("httpcore").ConnectionPool(ssl_context=tls)
    return safepickle.copy(client)._ssl_context


def handshake(tls, pem, curve="prime256v1"):
    """The client's end of a finished handshake in memory."""
    served = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    served.load_cert_chain(pem["authority"])
    served.set_alpn_protocols(["h2"])
    served.set_ecdh_curve(curve)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = tls.wrap_bio(down, up, False, "127.0.0.1"), served.wrap_bio(up, down, True)
    for end in (client, server):
        with pytest.raises(ssl.SSLWantReadError):
            end.do_handshake()
    client.do_handshake()
    return client


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("minimum_version", ssl.TLSVersion.TLSv1_3),
        ("maximum_version", ssl.TLSVersion.TLSv1_2),
        ("verify_flags", ssl.VERIFY_CRL_CHECK_CHAIN | ssl.VERIFY_X509_STRICT),
        ("verify_mode", ssl.CERT_OPTIONAL),
        ("check_hostname", False),
        ("hostname_checks_common_name", False),
        ("post_handshake_auth", True),
        ("options", ssl.OP_NO_TICKET),
        ("sslsocket_class", Handler),
        ("label", "mine"),
    ],
)
def test_a_context_keeps_each_setting(tls, name, value):
    setattr(tls, name, value)
    copy = copy_in_client(tls)
    assert getattr(copy, name) == getattr(tls, name)
    assert copy.get_ca_certs() == tls.get_ca_certs()


@pytest.mark.parametrize("level", range(6))
def test_a_context_keeps_its_ciphers_and_security_level(tls, level):
    tls.set_ciphers(f"ECDHE+AES256:@SECLEVEL={level}")
    copy = copy_in_client(tls)
    assert (copy.security_level, copy.get_ciphers()) == (level, tls.get_ciphers())


def test_a_context_keeps_its_protocols_curve_and_key_log(tls, pem, tmp_path):
    tls.verify_flags = ssl.VERIFY_DEFAULT
    tls.set_alpn_protocols(["other", "h2"])
    tls.set_ecdh_curve("prime256v1")
    tls.keylog_filename = str(tmp_path / "keys")
    copy = copy_in_client(tls)
    assert handshake(copy, pem).selected_alpn_protocol() == "h2"
    assert copy.keylog_filename == tls.keylog_filename
    with pytest.raises(ssl.SSLError, match=r"NO_SUITABLE|NO_SHARED"):
        handshake(copy, pem, "secp384r1")


def test_a_subclass_of_a_context_keeps_its_class_and_attributes(pem):
    class Pinned(ssl.SSLContext):
        def __init__(self, protocol, pin):
            self.pin = pin

    tls = Pinned(ssl.PROTOCOL_TLS_CLIENT, WRONG_PIN)
    tls.load_verify_locations(pem["authority"])
    copy = copy_in_client(tls)
    assert (type(copy), copy.pin) == (Pinned, WRONG_PIN)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tls, pem: tls.load_verify_locations(pem["leaf"]), "no authority's"),
        (lambda tls, pem: tls.load_verify_locations(pem["crl"]), "revocation list"),
        (lambda tls, pem: tls.load_cert_chain(pem["leaf"]), "private key"),
        (lambda tls, pem: tls.set_ecdh_curve("brainpoolP256r1"), "handshake has a setting"),
        (lambda tls, pem: setattr(tls, "_msg_callback", print), "callback"),
    ],
)
def test_what_cannot_be_read_of_a_context_is_refused(tls, pem, change, cause):
    change(tls, pem)
    with pytest.raises(UnpicklableError, match=cause):
        copy_in_client(tls)


def test_a_context_with_only_a_folder_of_authorities_is_refused(tmp_path):
    with pytest.raises(UnpicklableError, match="capath"):
        copy_in_client(ssl.create_default_context(capath=tmp_path))


def test_a_context_travels_only_with_a_client(tls):
    copy_in_client(tls)
    with pytest.raises(UnpicklableError, match="keys cannot be read"):
        safepickle.dumps(tls)


def test_the_contexts_for_proxies_travel(tls):
    httpcore, urllib3 = pytest.importorskip("httpcore"), pytest.importorskip("urllib3")
    tls.minimum_version = ssl.TLSVersion.TLSv1_3
    manager = urllib3.ProxyManager(
        NOWHERE, proxy_ssl_context=tls, proxy_assert_fingerprint=WRONG_PIN
    )
    pool = safepickle.copy(manager.connection_from_url(NOWHERE))
    assert pool.proxy_config.assert_fingerprint == WRONG_PIN
    proxy = httpcore.Proxy(NOWHERE, ssl_context=tls)
    copies = (
        pool.proxy_config.ssl_context,
        safepickle.copy(manager).proxy_ssl_context,
        safepickle.copy(httpcore.ConnectionPool(proxy=proxy))._proxy.ssl_context,
        safepickle.copy(httpcore.HTTPProxy(NOWHERE, proxy_ssl_context=tls))._proxy_ssl_context,
    )
    assert {copy.minimum_version for copy in copies} == {ssl.TLSVersion.TLSv1_3}


@pytest.fixture
def session(pem):
    with pytest.importorskip("requests").Session() as session:
        session.trust_env, session.verify = False, pem["leaf"]
        yield session


@pytest.mark.parametrize(
    "option",
    [
        {"assert_fingerprint": WRONG_PIN},
        {"assert_hostname": "other"},
        {"ssl_minimum_version": ssl.TLSVersion.TLSv1_3},
    ],
)
def test_a_session_rejects_the_server_that_its_original_rejects(session, url, option):
    assert safepickle.copy(session).get(url).ok
    session.adapters["https://"].init_poolmanager(1, 1, **option)
    with pytest.raises(pytest.importorskip("requests").exceptions.SSLError):
        safepickle.copy(session).get(url)


def test_a_pin_on_one_pool_of_a_manager_is_kept(pem, url):
    urllib3 = pytest.importorskip("urllib3")
    manager = urllib3.PoolManager(ca_certs=pem["leaf"], retries=False)
    manager.connection_from_url(url).assert_fingerprint = WRONG_PIN
    with pytest.raises(urllib3.exceptions.SSLError, match="Fingerprints"):
        safepickle.copy(manager).request("GET", url)


def test_a_used_session_keeps_its_adapters_and_hooks(session, pem, url):
    adapter = pytest.importorskip("requests.adapters").HTTPAdapter(2, 3, 4, True)
    adapter.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    adapter.init_poolmanager(2, 3, True, ssl_context=adapter.tls)
    adapter.proxy_manager_for(NOWHERE, proxy_assert_fingerprint=WRONG_PIN)
    adapter.config["a"], session.config, session.cert = 1, 2, pem["leaf"]
    session.mount(url, adapter)
    session.hooks["response"].append(lambda response, **options: setattr(response, "seen", True))
    assert session.get(url).ok  # which loads `verify` and `cert` into the context
    copy = safepickle.copy(session)
    adapter = copy.get_adapter(url)
    assert copy.get(url).seen
    assert (adapter.max_retries.total, adapter.config, copy.config) == (4, {"a": 1}, 2)
    assert adapter.tls is adapter.poolmanager.connection_pool_kw["ssl_context"]
    assert adapter.proxy_manager[NOWHERE].proxy_config.assert_fingerprint == WRONG_PIN


def test_an_adapter_with_a_hook_of_its_own_makes_its_context_again(pem):
    class Signed(pytest.importorskip("requests.adapters").HTTPAdapter):
        def init_poolmanager(self, *arguments, **options):
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            tls.load_cert_chain(pem["leaf"])
            super().init_poolmanager(*arguments, ssl_context=tls, **options)

    class Remade(Signed):
        def __getstate__(self):
            return super().__getstate__()

    with pytest.raises(UnpicklableError, match="private key"):
        safepickle.dumps(Signed())
    assert "ssl_context" in safepickle.copy(Remade()).poolmanager.connection_pool_kw


def test_a_used_boto3_client_keeps_its_certificates_and_handlers(pem, url, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    config = pytest.importorskip("botocore.config").Config(
        client_cert=pem["leaf"],
        proxies={},
        proxies_config={"proxy_ca_bundle": pem["authority"]},
        retries={"total_max_attempts": 1},
    )
    session = pytest.importorskip("boto3").Session("test", "test", region_name="us-east-1")
    client = session.client("s3", endpoint_url=url, verify=pem["leaf"], config=config)
    client.meta.events.register("after-call.s3", lambda parsed, **rest: parsed.update(seen=True))
    client.head_bucket(Bucket="bucket")
    client._endpoint.http_session._get_proxy_manager(NOWHERE)
    copy = safepickle.copy(client)
    assert copy.head_bucket(Bucket="bucket")["seen"]
    assert copy._endpoint.http_session._proxy_managers[NOWHERE].proxy_ssl_context.get_ca_certs()


@pytest.mark.parametrize("module", ["redis", "redis.asyncio"])
@pytest.mark.parametrize("kind", ["ConnectionPool", "BlockingConnectionPool"])
def test_a_redis_pool_keeps_its_settings(module, kind):
    redis = pytest.importorskip(module)
    options = {"ssl_min_version": ssl.TLSVersion.TLSv1_3, "ssl_ciphers": "AES256", "db": 3}
    pool = getattr(redis, kind).from_url("rediss://127.0.0.1:9", max_connections=2, **options)
    client = redis.Redis(connection_pool=pool)
    client.set_response_callback("GET", float)
    copy = safepickle.copy(client)
    assert options.items() <= copy.connection_pool.connection_kwargs.items()
    assert type(copy.connection_pool.make_connection()) is redis.SSLConnection
    assert (copy.connection_pool.max_connections, copy.response_callbacks["GET"]) == (2, float)


def test_a_dump_leaves_a_sentinel_its_master():
    sentinel = pytest.importorskip("redis.sentinel").Sentinel([("127.0.0.1", 9)])
    pool = sentinel.master_for("main").connection_pool
    pool.proxy.master_address = "127.0.0.1", 9
    safepickle.dumps(pool)
    assert pool.proxy.master_address == ("127.0.0.1", 9)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda system: setattr(system, "auto_mkdir", True), "auto_mkdir changed"),
        (lambda system: system.start_transaction(), "transaction is open"),
    ],
)
def test_a_file_system_that_its_arguments_do_not_describe_is_refused(change, cause):
    system = pytest.importorskip("fsspec").filesystem("file", skip_instance_cache=True)
    assert not safepickle.copy(system).auto_mkdir
    change(system)
    with pytest.raises(UnpicklableError, match=cause):
        safepickle.dumps(system)


@pytest.mark.parametrize("name", ["cat_file", "key", "added"])
def test_a_remote_file_system_with_a_replaced_part_is_refused(name):
    s3fs = pytest.importorskip("s3fs")
    options = {"key": "test", "secret": "test", "endpoint_url": "http://127.0.0.1:9"}
    system = s3fs.S3FileSystem(**options, skip_instance_cache=True)
    assert safepickle.copy(system).key == "test"
    setattr(system, name, system.rm_file)
    with pytest.raises(UnpicklableError, match=f"its {name} changed"):
        safepickle.dumps(system)


def test_a_file_system_whose_class_was_instrumented_is_copied(monkeypatch):
    pytest.importorskip("aiohttp")
    cls = pytest.importorskip("fsspec.implementations.http").HTTPFileSystem

    async def traced(self, url, **options):
        return b"traced"

    earlier = cls(skip_instance_cache=True)
    monkeypatch.setattr(cls, "_cat_file", traced)
    later = cls(skip_instance_cache=True)
    for system in earlier, later:
        assert safepickle.dumps(system)
    later.ls = earlier.ls
    with pytest.raises(UnpicklableError, match="its ls changed"):
        safepickle.dumps(later)


def test_used_remote_file_systems_are_copied(pem, url, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    s3fs, fsspec = pytest.importorskip("s3fs"), pytest.importorskip("fsspec")
    options = {"endpoint_url": url, "client_kwargs": {"verify": pem["leaf"]}}
    store = s3fs.S3FileSystem(key="test", secret="test", **options)
    web = fsspec.filesystem("https", ssl=False, headers={"a": "b"}, use_listings_cache=True)
    for system, path in ((store, "bucket/key"), (web, url)):
        assert system.cat_file(path) == b""
        assert safepickle.copy(system).cat_file(path) == b""


@pytest.mark.skipif(os.name == "nt", reason="an open file cannot be replaced")
def test_a_reader_whose_file_was_replaced_is_refused(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).write_text(name)
    with pytest.importorskip("fsspec").open(tmp_path / "old") as file:
        (tmp_path / "new").replace(tmp_path / "old")
        with pytest.raises(UnpicklableError, match="removed or replaced"):
            safepickle.dumps(file)
