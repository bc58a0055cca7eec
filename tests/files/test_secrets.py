"""A file holds a credential only in the user's own data."""

import copyreg
import io
import os
import pickle
import shelve
import sys
import threading
import traceback
import types
import urllib.parse

import pytest
from support import needs_dill, run_script

import safepickle

SECRET = "dummy-sécret/123\\x"
URL = "http://127.0.0.1:9"


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", SECRET)


def module_of(source, **variables):
    module = types.ModuleType("made_up")
    vars(module).update(variables)
    exec(source, vars(module))
    return module


def holding(value):
    return lambda: value


def refusal(obj, write=safepickle.save, **options):
    file = io.BytesIO()
    with pytest.raises(safepickle.UnpicklableError) as caught:
        write(obj, file, **options)
    assert not file.getvalue()
    told = "".join(traceback.format_exception(caught.value)) + repr(vars(caught.value))
    assert "cret/123" not in told
    return caught.value


def paths(obj, **options):
    error = refusal(obj, **options)
    return [culprit.path.removeprefix(error.root) for culprit in error.culprits]


def reloaded(obj, write=safepickle.save, **options):
    file = io.BytesIO()
    write(obj, file, **options)
    file.seek(0)
    return safepickle.load(file)


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@pytest.mark.parametrize(
    ("source", "path"),
    [
        ("obj = lambda: T", ".<globals>.T"),
        ("obj = (lambda t: lambda: t)(T)", ".<closure>.t"),
        ("def obj(t=T): pass", ".<defaults>.t"),
        ("class obj: t = T", ".t"),
        ("class C:\n def f(self): return T\nobj = C()", ".__class__.f.<globals>.T"),
        ("H = {'a': [('Bearer ' + T).encode()]}; obj = lambda: H", ".<globals>.H['a'][0]"),
        ("L = 'x' * 200_000 + T; obj = lambda: L", ".<globals>.L"),
        ("D = {(1, 'y' * 50 + T + 'z' * 25): T}; obj = lambda: D", ".<globals>.D"),
        (f"obj = [lambda: {SECRET!r}]", "[0]"),
        ("import types; obj = types.ModuleType('m'); obj.t = T", ".t"),
    ],
)
def test_a_secret_in_code_is_refused_by_its_path(source, path):
    assert paths(module_of(source, T=SECRET).obj) == [path]


@pytest.mark.parametrize("write", [safepickle.save, safepickle.dump])
@pytest.mark.parametrize(
    "options",
    [{}, {"protocol": 0}, {"protocol": 2}, {"backend": "dill"}, {"portable": True}],
    ids=str,
)
def test_every_option_refuses_until_it_is_asked(write, options):
    for value in SECRET, SECRET.encode(), f"db://me:{urllib.parse.quote_plus(SECRET)}@host":
        assert paths(holding(value), write=write, **options) == [".<closure>.value"]
        assert reloaded(holding(value), write, secrets=True, **options)() == value


def test_a_refused_dump_keeps_the_old_file(tmp_path):
    path = tmp_path / "model.pkl.gz"
    safepickle.dump(1, path)
    with pytest.raises(safepickle.UnpicklableError, match=r"\$HUB_TOKEN.*secrets=True"):
        safepickle.dump(holding(SECRET), path, standalone=True)
    assert safepickle.load(path) == 1


@pytest.mark.parametrize("write", [safepickle.save, safepickle.dump])
def test_what_pickle_writes_is_the_users_choice(write):
    assert reloaded({"key": SECRET}, write) == {"key": SECRET}
    assert reloaded(Plain(key=SECRET), write).key == SECRET
    assert paths(Plain(key=SECRET, lock=threading.Lock()), write=write) == [".key"]
    assert reloaded([dict(os.environ), holding(1), threading.Lock()], write)[0] == os.environ
    assert reloaded(Plain(key=SECRET, f=holding(1)), write).key == SECRET
    assert paths([Plain(), Plain(f=holding(SECRET))], write=write) == ["[1].f.<closure>.value"]


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_short_password_counts_as_a_whole_string(monkeypatch, protocol):
    monkeypatch.setenv("DB_PASSWORD", "tiger")
    assert paths(holding("tiger"), protocol=protocol) == [".<closure>.value"]
    assert "DB_PASSWORD" in str(refusal(lambda: "tiger", protocol=protocol))
    assert reloaded(holding("tigers"), protocol=protocol)() == "tigers"
    assert reloaded(["tiger", holding(1)], protocol=protocol)[0] == "tiger"


@pytest.mark.parametrize(
    ("value", "part"),
    [
        ('{"project": "shop-2024", "private_key": "dummy\\n123"}', "dummy\n123"),
        ('{"first": ["dummy-123"]}', "dummy-123"),
        ("dummy-123, dummy-456", "dummy-456"),
        ("dummy\\n123", "dummy\n123"),
    ],
)
def test_a_part_of_a_variable(monkeypatch, value, part):
    monkeypatch.setenv("SERVICE_KEY", value)
    assert paths(holding(part)) == [".<closure>.value"]
    assert reloaded(holding("shop-2024"))() == "shop-2024"


def test_a_payload_that_is_no_file_carries_it():
    assert pickle.loads(safepickle.dumps(holding(SECRET)))() == SECRET
    assert pickle.loads(safepickle.dumps([os.environ]))[0] is os.environ


@pytest.mark.parametrize(
    "name",
    [
        *("OPENAI_API_KEY", "PGPASSWORD", "MYSQL_PWD", "SECRET_KEY_BASE", "api_key_2"),
        *("githubToken", "DB_PASS", "DB_PW", "APP_SECRETS", "DB_PASSWORDS", "OPENAIAPIKEY"),
        *("DBPASS", "SSHPASS", "OPENAIKEY", "API_TOKENS", "SECRET_WEBHOOK_URL"),
    ],
)
def test_names_that_mark_a_secret(monkeypatch, name):
    assert reloaded(holding("hunter2"))() == "hunter2"
    monkeypatch.setenv(name, "hunter2\n")
    assert name.upper() in str(refusal(holding("hunter2"))).upper()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PAD_TOKEN", "<pad>"),
        ("END_TOKEN", "<|endoftext|>"),
        ("TOKENIZERS_PARALLELISM", "false-for-now"),
        ("MAX_TOKENS", "100000000"),
        ("PWD", "/a/folder/that/is/gone"),
        ("SSH_KEY_PATH", "keys/id_ed25519"),
        ("SSH_KEY", __file__),
        ("SORT_KEY", "customer_id"),
        ("MONKEY", "capuchin-1"),
        ("METRIC_KEY", "accuracy"),
        ("ID_KEY", "customer_id"),
        ("S3_KEY", "data/train.csv"),
        ("START_TOKEN", "startseq"),
        ("API_KEY", "test"),
        ("USE_SECRET", "true"),
        ("DB_PASSWORD", "password"),
    ],
)
def test_no_false_alarm(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert reloaded(holding(value))() == value


@pytest.mark.parametrize("write", [safepickle.save, safepickle.dump])
@pytest.mark.parametrize("kind", [bytes, bytearray, io.BytesIO, pickle.PickleBuffer])
def test_large_binary_data_is_searched(write, kind):
    data = bytes((1 << 20) - 5) + SECRET.encode()
    [path] = paths(holding(kind(data)), write=write)
    assert path.startswith(".<closure>.value")
    assert reloaded([data], write) == [data]


def test_a_large_column_of_text_is_searched(tmp_path):
    table = pytest.importorskip("pyarrow").table({"text": ["row"] * 50_000 + [SECRET]})
    for write in safepickle.save, safepickle.dump:
        assert paths(holding(table), write=write)[0].startswith(".<closure>.value")
        assert reloaded(table, write) == table
    path, module = tmp_path / "saved", module_of("after = [1]", table=table)
    with pytest.warns(RuntimeWarning):
        assert safepickle.dump_module(path, module).skipped.keys() == {"table"}
    assert SECRET.encode() not in path.read_bytes()
    assert safepickle.load_module(path).after == [1]


# Each makes a client that logs in with `pw`, which is in no variable of the environment.
CLIENTS = [
    ("boto3", "client('s3', endpoint_url=URL, aws_access_key_id=pw, aws_secret_access_key=pw)"),
    ("s3fs", "S3FileSystem(key=pw, secret=pw, endpoint_url=URL)"),
    ("sqlalchemy", "make_url('postgresql://127.0.0.1:9/db').set(password=pw)"),
    ("sqlalchemy", "create_engine('sqlite:///db', connect_args={'password': pw})"),
    ("redis", "Redis('127.0.0.1', 9, password=pw)"),
    ("redis", "Redis('127.0.0.1', 9, ssl=True, ssl_password=pw)"),
    ("requests", "Request('GET', URL, auth=pw and ('me', pw)).prepare()"),
    ("requests", "Request('GET', URL, cookies=pw and {'session': pw}).prepare()._cookies"),
    ("requests.auth", "HTTPBasicAuth('me', pw)"),
    ("httpx", "Client(base_url=URL, auth=pw and ('me', pw))"),
    ("httpx", "Client(base_url=URL, headers=pw and {'X-Api-Key': pw})"),
    ("httpx", "URL(URL, username='me', password=pw)"),
    ("urllib3", "PoolManager(key_password=pw)"),
    ("openai", "OpenAI(base_url=URL, api_key=pw or str)"),
    ("pydantic", "SecretStr(pw or '')"),
]


@pytest.mark.parametrize(("library", "call"), CLIENTS)
def test_a_clients_credential(library, call):
    def make(pw):
        return eval(
            f"library.{call}", {"library": pytest.importorskip(library), "URL": URL, "pw": pw}
        )

    client = make("pw1")
    error = refusal(holding(client))
    assert [culprit.path for culprit in error.culprits] == [f"{error.root}.<closure>.value"]
    assert "a credential" in str(error) and "pw1" not in str(error)
    try:
        pickle.dumps(client)
    except (TypeError, AttributeError, pickle.PicklingError):
        assert paths([client]) == ["[0]"]
    assert type(reloaded(holding(client), secrets=True)()).__name__ == type(client).__name__
    if library != "boto3":  # which finds one in the environment
        assert type(reloaded(holding(make(None)))()) is type(client)


def test_arrows_file_system():
    system = pytest.importorskip("pyarrow.fs").S3FileSystem(
        access_key="me", secret_key="pw1", region="us-east-1", endpoint_override=URL
    )
    assert paths(holding(system)) == [".<closure>.value"]
    assert reloaded([system, holding(1)])[0] == system


def test_a_client_that_pickle_writes():
    session = pytest.importorskip("requests").Session()
    session.auth = "me", "pw1"
    assert reloaded(session, safepickle.dump).auth == ("me", "pw1")
    assert paths(holding(session), write=safepickle.dump) == [".<closure>.value"]
    assert reloaded(Plain(), safepickle.dump)  # the next dump has met no client


def test_a_client_without_a_credential_is_saved():
    boto3, botocore = pytest.importorskip("boto3"), pytest.importorskip("botocore.config")
    config = botocore.Config(signature_version=pytest.importorskip("botocore").UNSIGNED)
    client = boto3.Session().client("s3", endpoint_url=URL, config=config)
    assert reloaded(client).meta.endpoint_url == URL


@pytest.mark.parametrize("write", [safepickle.save, safepickle.dump])
@pytest.mark.parametrize("secrets", [False, True])
def test_the_environment_as_data(write, secrets):
    error = refusal(Plain(env=os.environ), write, secrets=secrets)
    assert error.culprits[0].path.endswith(".env") and "dict(os.environ)" in str(error)
    assert reloaded(Plain(env=dict(os.environ)), write, secrets=secrets).env == os.environ
    assert reloaded(holding(os.environ), write, secrets=secrets)() is os.environ


def test_dump_module_skips_the_variables_that_hold_one(tmp_path):
    source = "shared = [1]; config = {'a': shared, 'b': key}; after = shared\ndef f(): return key"
    module, path = module_of(source, key=SECRET), tmp_path / "saved"
    with pytest.warns(RuntimeWarning, match=r"config\['b'\]") as warned:
        report = safepickle.dump_module(path, module)
    assert report.skipped.keys() == {"key", "config"}
    assert not any(SECRET in str(warning.message) for warning in warned)
    assert SECRET.encode() not in path.read_bytes()
    loaded = safepickle.load_module(path)
    assert loaded.after is loaded.shared and loaded.f and not hasattr(loaded, "key")
    safepickle.dump_module(path, module, secrets=True)
    assert safepickle.load_module(path).f() == SECRET


def test_dump_module_skips_a_client(tmp_path):
    login = pytest.importorskip("requests.auth").HTTPBasicAuth("me", "test")
    module = module_of("both = [login]; split = 'test'", login=login)
    with pytest.warns(RuntimeWarning):
        assert safepickle.dump_module(tmp_path / "saved", module).skipped.keys() == {
            "both",
            "login",
        }


def put_on_shelf(obj, path):
    values = {}
    shelve.Shelf(values)["key"] = obj
    path.write_bytes(values[b"key"])


@pytest.fixture(params=["joblib.dump", "torch.save", "pandas.to_pickle", "shelve.put"])
def store(request, monkeypatch):
    library, name = request.param.split(".")
    write = getattr(pytest.importorskip(library), name, put_on_shelf)
    if library == "joblib":  # if a test imported dill first, joblib has copied dill's writers
        pickler = sys.modules["joblib.numpy_pickle"].NumpyPickler
        own = {cls: f for cls, f in pickler.dispatch.items() if f.__module__ == "pickle"}
        own |= {types.FunctionType: pickler.save_global, type: pickler.save_type}
        monkeypatch.setattr(pickler, "dispatch", own | {dict: pickler.save_dict})
    with safepickle.patch(library):
        yield write


def test_a_patched_store(store, tmp_path):
    path, array = tmp_path / "stored", pytest.importorskip("numpy").arange(100_000)
    login = pytest.importorskip("requests.auth").HTTPBasicAuth("me", "pw1")
    for value, advice in (SECRET, "secrets=True"), (login, "secrets=True"), ([os.environ], "dict"):
        with pytest.raises(safepickle.UnpicklableError, match=rf"\[1\].<closure>.value.*{advice}"):
            store([array, holding(value)], path)
        assert not path.exists() or SECRET.encode() not in path.read_bytes()
    store([array, holding(1)], path)
    store([array, Plain(key=SECRET), login, holding(1)], path)
    assert SECRET.encode() in path.read_bytes()


def test_a_store_that_works_unpatched_leaves_out_what_would_leak(store, tmp_path, monkeypatch):
    # Once dask is imported, tblib has plain pickle write the cause too.
    monkeypatch.delitem(copyreg.dispatch_table, ValueError, raising=False)
    error = ValueError("failed")
    error.__cause__ = KeyError(SECRET)
    store(error, tmp_path / "stored")
    stored = (tmp_path / "stored").read_bytes()
    assert b"failed" in stored and SECRET.encode() not in stored


@needs_dill
def test_what_joblib_writes_with_dills_help_stays_as_it_is(tmp_path):
    pytest.importorskip("joblib")
    script = """
        import dill, joblib, os, safepickle
        os.environ["HUB_TOKEN"] = "dummy-123456"
        closure = (lambda token: lambda: token)(os.environ["HUB_TOKEN"])
        joblib.dump(closure, "unpatched")
        with safepickle.patch("joblib"):
            joblib.dump(closure, "patched")
    """
    run_script(script, tmp_path)
    assert (tmp_path / "patched").read_bytes() == (tmp_path / "unpatched").read_bytes()
