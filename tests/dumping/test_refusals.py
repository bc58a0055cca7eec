import collections
import functools
import pickle
import socket
import traceback
import types

import pytest

import safepickle
from safepickle.errors import noted_refusal, rerooted


@pytest.fixture
def link():
    with socket.socket() as link:
        yield link


def paths(obj):
    with pytest.raises(safepickle.UnpicklableError) as caught:
        safepickle.dumps(obj)
    return [culprit.path for culprit in caught.value.culprits]


def test_the_error_names_path_type_reason_and_fix(link):
    job = types.SimpleNamespace(links={"main": [0, link]}, rows=(x for x in ()))
    with pytest.raises(pickle.PicklingError) as caught:
        safepickle.dumps(job)
    assert isinstance(caught.value, TypeError)
    lines = [" ".join(line.split()) for line in str(caught.value).splitlines()]
    assert lines[1] == (
        "job.links['main'][1] socket.socket a connection cannot move; send its address instead"
    )
    assert lines[2].startswith("job.rows generator")
    assert pickle.loads(pickle.dumps(caught.value)).culprits == caught.value.culprits


def test_paths_through_code(link):
    class Job:
        __slots__ = ("slot",)

        def run(self): ...

    class Holder:
        shared = link

    class Renaming:
        def __getstate__(self):
            return {"inner": link}

    job = Job()
    job.slot = link
    scope = {"LINK": link}
    exec("def task(): return LINK", scope)
    assert paths(lambda: link) == ["obj.<closure>.link"]
    assert paths(scope["task"]) == ["obj.<globals>.LINK"]
    assert paths(lambda a, b=link: 0) == ["obj.<defaults>.b"]
    assert paths(functools.partial(len, to=link)) == ["obj.keywords['to']"]
    assert paths(job.run) == ["obj.__self__.slot"]
    assert paths(Holder()) == ["obj.__class__.shared"]
    assert paths(collections.namedtuple("Pair", "a b")(1, {link})) == ["obj.b.<item>"]
    assert len(paths(Renaming())) == 1


def test_an_error_from_a_hook_keeps_its_type_and_gains_the_path():
    class Busy:
        def __getstate__(self):
            raise LookupError("still training")

    model = {"layers": [Busy()]}
    with pytest.raises(LookupError, match="still training") as caught:
        safepickle.dumps(model)
    assert "model['layers'][0]" in "".join(traceback.format_exception(caught.value))


def test_many_deep_culprits_are_all_found_and_shortly_told():
    node = None
    for _ in range(3_000):
        node = types.SimpleNamespace(rows=(x for x in ()), rest=node)
    with pytest.raises(safepickle.UnpicklableError) as caught:
        safepickle.dumps(node)
    assert len(caught.value.culprits) == 3_000 and len(str(caught.value)) < 30_000
    assert "more steps" in caught.value.culprits[-1].path


def test_endless_reducers_are_refused():
    class Selfish:
        def __reduce__(self):
            return list, ([self, self],)

    class Lost:
        def __getattribute__(self, name):
            return getattr(self, name)

    for cls in (Selfish, Lost):
        with pytest.raises(pickle.PicklingError, match="deep recursion"):
            safepickle.dumps(cls())


def test_keys_cannot_drive_the_terminal(link):
    holder = types.SimpleNamespace(**{"\x1b[2J": link})
    with pytest.raises(TypeError) as caught:
        safepickle.dumps(holder)
    assert "\x1b" not in str(caught.value)


def test_nothing_is_consumed(tmp_path):
    (tmp_path / "rows").write_text("a\nb\nc\n")
    rows = (x for x in range(2))
    with open(tmp_path / "rows") as file:
        next(file)
        assert paths([file, rows]) == ["obj[1]"]
        assert list(file) == ["b\n", "c\n"] and list(rows) == [0, 1]


def test_a_client_certificate_is_not_dropped_silently(tmp_path):
    httpx = pytest.importorskip("httpx")
    x509 = pytest.importorskip("cryptography.x509")
    import datetime
    import ssl

    from cryptography.hazmat.primitives import serialization as s
    from cryptography.hazmat.primitives.asymmetric import ed25519

    key, day = ed25519.Ed25519PrivateKey.generate(), datetime.datetime(2020, 1, 1)
    name = x509.Name.from_rfc4514_string("CN=test")
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, day, day).sign(key, None)
    secret = key.private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption())
    (tmp_path / "me.pem").write_bytes(certificate.public_bytes(s.Encoding.PEM) + secret)
    context = ssl.create_default_context()
    context.load_cert_chain(tmp_path / "me.pem")
    with pytest.raises(TypeError, match="private key"):
        safepickle.dumps(httpx.Client(verify=context, trust_env=False))


def test_a_refusal_gets_a_new_root_whatever_its_message_says(link):
    with pytest.raises(safepickle.UnpicklableError) as caught:
        safepickle.dumps([link])
    error = pickle.loads(pickle.dumps(caught.value))
    error.args = ("reworded",)
    for root in "result", "task":
        rerooted(error, root)
        assert (error.root, error.culprits[0].path) == (root, f"{root}[0]")


def test_a_refusal_that_was_stored_without_a_root_loads():
    error = pickle.loads(
        b"csafepickle.errors\nUnpicklableError\n(Vcannot pickle obj\n"
        b"(csafepickle.errors\nCulprit\n(Vobj[0]\nVsocket\nVit is open\ntRltR."
    )
    assert (str(error), error.root) == ("cannot pickle obj", "")
    assert error.culprits == [("obj[0]", "socket", "it is open")]


class Faulty:
    def __getstate__(self):
        raise KeyError("bug")


@pytest.mark.parametrize("dumps", [pickle.dumps, safepickle.dumps])
def test_a_hooks_error_has_every_culprit_and_is_pickled_with_a_plain_note(dumps):
    with pytest.raises(KeyError) as caught:
        safepickle.dumps([Faulty() for _ in range(60)])
    assert noted_refusal(caught.value).culprits[-1].path == "obj[59]"
    assert list(vars(caught.value)) == ["__notes__"]
    (note,) = pickle.loads(dumps(caught.value)).__notes__
    assert type(note) is str and note.startswith("cannot pickle obj:")
