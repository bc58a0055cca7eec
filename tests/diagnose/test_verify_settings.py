"""`verify` reads for itself what a reducer rebuilds, so it sees what any reducer loses."""

import sqlite3
import ssl
import threading
import weakref

import pytest

from safepickle import Registry, verify


def paths(report):
    return {difference.path for difference in report.differences}


def losing(cls, reducer):
    registry = Registry()
    registry.register(cls, reducer)
    return registry


def test_tls_settings():
    parts = [ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) for _ in range(6)]
    parts[4].set_alpn_protocols(["h2"])
    parts[5].set_ecdh_curve("secp384r1")
    parts[1].minimum_version = ssl.TLSVersion.TLSv1_3
    parts[2].set_ciphers("ECDHE+AESGCM")
    parts[3].verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF
    registry = losing(ssl.SSLContext, lambda context: (ssl.SSLContext, (context.protocol,)))
    found = paths(verify(parts, registry=registry))
    assert found >= {"parts[1].minimum_version", "parts[2].get_ciphers()", "parts[3].verify_flags"}
    assert found >= {"parts[4].<ALPN protocols>", "parts[5].<curves>"}
    assert not any(path.startswith("parts[0]") for path in found)


def test_a_certificates_pin():
    requests = pytest.importorskip("requests")
    parts = [requests.Session(), requests.Session()]
    parts[1].adapters["https://"].init_poolmanager(10, 10, assert_fingerprint="aa" * 32)
    adapter = requests.adapters.HTTPAdapter
    report = verify(parts, registry=losing(adapter, lambda _: (adapter, ())))
    pin = "parts[1].adapters['https://'].poolmanager.connection_pool_kw['assert_fingerprint']"
    assert paths(report) == {pin}


def test_an_engines_driver_file_and_listeners(tmp_path, monkeypatch):
    sa = pytest.importorskip("sqlalchemy")
    monkeypatch.chdir(tmp_path)
    url = f"sqlite:///{tmp_path / 'a.db'}"
    options = [{}, {"module": sqlite3}, {"pool_recycle": 5}, {"isolation_level": "AUTOCOMMIT"}, {}]
    parts = [sa.create_engine(url, **chosen) for chosen in options]
    parts.append(sa.create_engine("sqlite:///b.db"))
    sa.event.listen(parts[4], "checkout", lambda *_: None)
    parts[0].connect().close()
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path / "other")
    registry = losing(sa.engine.Engine, lambda engine: (sa.create_engine, (engine.url,)))
    found = paths(verify(parts, registry=registry))
    parts[0].dispose()
    assert {"parts[1].dialect.dbapi", "parts[2].pool._recycle"} <= found
    assert {path[6] for path in found} == set("12345"), found


def test_state_behind_a_dict_property():
    class Masked:
        __dict__ = property(lambda self: {})

        def __reduce__(self):
            return type(self), ()

    masked = Masked()
    masked.lost = 1
    assert paths(verify(masked)) == {"masked.lost"}


def test_an_attribute_of_a_rebuilt_object():
    event = threading.Event()
    event.reason = "done"
    registry = losing(threading.Event, lambda _: (threading.Event, ()))
    assert paths(verify(event, registry=registry)) == {"event.reason"}


def test_weak_references_that_arrive_dead():
    class Target:
        def method(self):
            pass

    class Holder:
        """Its copy has the references, and nothing that keeps their target alive."""

        def __init__(self, target):
            self.ref, self.proxy = weakref.ref(target), weakref.proxy(target)
            self.method, self.items = weakref.WeakMethod(target.method), weakref.WeakSet([target])
            self.keys = weakref.WeakKeyDictionary({target: 1})
            self.values = weakref.WeakValueDictionary(a=target)

        def __reduce__(self):
            return type(self), (self.ref(),)

    target = Target()
    holder = Holder(target)
    ends = "ref()", "proxy", "method()", "items.<item>", "keys[<Target>]", "values['a']"
    assert paths(verify(holder)) == {f"holder.{end}" for end in ends}


def test_no_dropped_value_is_shown():
    class Client:
        def __getstate__(self):
            return {"blanked": None, "masked": "***", "pin": 0, "pair": ("user", "")}

    client = Client()
    vars(client).update(gone="hunter2", blanked="hunter2", masked="hunter2", pin=2468)
    client.pair = "user", "hunter2"
    report = verify(client)
    assert len(report.differences) == 5
    assert "hunter2" not in str(report) and "2468" not in str(report)


def test_unordered_items_are_paired_rightly():
    class Listener:
        def __init__(self, number):
            self.settings, self.address = {"number": number}, id(self)

        def __reduce__(self):
            return type(self), (self.settings["number"],)

    listeners = [Listener(number) for number in range(200)]
    parts = [listeners, weakref.WeakSet(listeners), set(listeners)]
    assert (report := verify(parts)).ok, report
