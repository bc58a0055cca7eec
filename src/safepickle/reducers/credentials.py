"""What counts as a credential: the value of a marked variable, or what a known client holds."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any

from safepickle.rebuild.bytecode import closure_variables
from safepickle.reducers.instances import raw_attributes

_LARGE_ARRAY = 1 << 16  # an array or tensor of this size is not searched
_PIECE = 1 << 20  # of a buffer, copied to be searched

# These mark a name, as its words or as their ends, as in PGPASSWORD.
_MARK = re.compile(
    r"PWD?|PAT|AUTH|AUTHORIZATION|COOKIE|CREDENTIALS?"
    r"|(?!(MON|DON|TUR|HOC|HOT)KEY|(BY|COM|ASK|LOW|HIGH|BAND)PASS)"
    r".*(KEYS?|PASS|TOKENS?|SECRETS?|PASSWORDS?|PASSWD|PASSPHRASE)"
)
# A name that ends so leaves no doubt, and even a short value counts.
_SURE = re.compile(
    r".*(PASS(WORD|WD|PHRASE)?|_PWD?|SECRET|(API|ACCESS|AUTH|SECRET|PRIVATE)_?(KEY|TOKEN))S?"
)
# What a bare KEY or TOKEN often names: a word, an identifier of words, or a relative path.
_WORD = r"([A-Z]{1,14}|[A-Za-z][a-z]{0,13}([A-Z][a-z]{1,13}){0,2})"
_PLAIN = re.compile(rf"{_WORD}([_./]{_WORD}|/\d{{1,8}})*/?|[\w.][\w./=-]*\.[a-z][a-z0-9]{{0,6}}")
_SHORTEST = 4  # a value with fewer characters is in most code by chance
# A name that ends in one of these is about a credential, as SSH_KEY_PATH is.
_ABOUT = re.compile(
    r"PATH|FILE|FILENAME|DIR|SOCK|URL|URI|ENDPOINT|HOST|NAME|USER|USERNAME|TYPE|MODE|METHOD|SCHEME"
    r"|BACKEND|PROVIDER|ALGORITHM|PREFIX|COLUMN|FIELD|LENGTH|SIZE|LIMIT|COUNT|TTL|EXPIRATION"
)
# After one of these, "token" and "key" have their other meanings.
_OTHER_SENSE = re.compile(
    r"(PAD|BOS|EOS|UNK|SEP|CLS|MASK|STOP|SPECIAL)_TOKENS?"
    r"|(PUBLIC|PRIMARY|FOREIGN|PARTITION|SORT|JOIN|GROUP|CACHE|OBJECT|LABEL|TARGET)_KEYS?"
)
_PLACEHOLDER = re.compile(
    r"(?i)<.*>|\[[a-z_]*\]|(.)\1*|password|changeme|postgres|disabled|required|placeholder"
    r"|true|false|none|null|test|testing"
)
_WAYS_TO_LOG_IN = ("anon", "cloud", "cache", "browser", "google_default")  # as gcsfs's `token`
_PASSWORD_IN_TEXT = re.compile(
    r"(?i)://[^/:@\s]*:([^/@\s]+)@|\b(?:pwd|password|accountkey)=([^;&\s]+)"
)
_DEEPEST = 4  # levels of plain containers in a client's options

_HTTPX = ("httpx", "httpx2")
_API_CLIENT = "api_key admin_api_key auth_token webhook_secret azure_ad_token custom_headers"
# By a class's name: the packages that define it, and its attributes that may hold a credential.
# Leading underscores are ignored, since libraries add them from one release to the next.
# Under a marked name any text is one. Elsewhere only a marked item or a URL's password is.
_CLIENTS: dict[str, tuple[tuple[str, ...], str]] = {
    "AbstractConnection": (("redis",), "password certificate_password"),
    "AbstractFileSystem": (("fsspec",), "storage_args storage_options"),
    "BaseClient": (("openai", "anthropic"), _API_CLIENT),
    "BasicAuth": ((*_HTTPX, "aiohttp"), "auth_header password"),
    "CaseInsensitiveDict": (("requests",), "store"),
    "Config": (("botocore",), "proxies"),
    "ConnectionPool": (("redis", "urllib3"), "connection_kwargs headers key_password conn_kw"),
    "Cookie": (("http",), "value"),
    "Credentials": (
        ("botocore", "google"),
        "secret_key token refresh_token client_secret",
    ),
    "DigestAuth": (_HTTPX, "password"),
    "Engine": (("sqlalchemy",), "pool"),
    "FrozenAuthToken": (("botocore",), "token"),
    "HTTPBasicAuth": (("requests",), "password"),
    "HTTPDigestAuth": (("requests",), "password"),
    "HTTPProxy": (("httpcore", "httpcore2"), "proxy_headers"),
    "AsyncHTTPProxy": (("httpcore", "httpcore2"), "proxy_headers"),
    "Headers": (_HTTPX, "list"),
    "HfApi": (("huggingface_hub",), "token headers"),
    "ParseResult": (_HTTPX, "userinfo"),
    "PoolManager": (("urllib3",), "headers proxy_headers connection_pool_kw"),
    "PreparedRequest": (("requests",), "url"),
    "QueryParams": (_HTTPX, "dict"),
    "ReadOnlyCredentials": (("botocore",), "secret_key token"),
    "S3FileSystem": (("pyarrow",), "arrow_options"),
    "SecretBytes": (("pydantic",), "secret_value"),
    "SecretStr": (("pydantic",), "secret_value"),
    "Session": (("requests", "botocore"), "auth headers params proxies config"),
    "URL": (("sqlalchemy",), "password query"),
    "Url": (("urllib3",), "auth"),
    "UsernamePasswordCredentialProvider": (("redis",), "password"),
}
PACKAGES = frozenset({"boto3"}.union(*(packages for packages, _ in _CLIENTS.values())))


@functools.lru_cache(maxsize=1024)
def is_marked(name: str) -> bool:
    """Whether the words of a name say that its value is a key, token, secret or password."""
    words = _words(name)
    if words[-2:] == ["WEBHOOK", "URL"]:  # such an address is itself the credential
        words.pop()
    if not words or name == "PWD" or _ABOUT.fullmatch(words[-1]):
        return False
    return any(map(_MARK.fullmatch, words)) and not _OTHER_SENSE.fullmatch("_".join(words[-2:]))


def _words(name: str) -> list[str]:
    return re.findall(r"[A-Z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).upper())


def _is_distinctive(value: str) -> bool:
    """Whether a text is too unusual to be in other data by chance."""
    is_mixed = any(map(str.isdigit, value)) and any(map(str.isalpha, value))
    return len(value) >= (6 if is_mixed else 8)


_last_read: tuple[object, dict[str, str]] = None, {}


def in_environment() -> dict[str, str]:
    """The credentials in the environment, each with the name of its variable."""
    global _last_read
    # To decode every variable would take longer than a small dump does.
    raw: Any = getattr(os.environ, "_data", os.environ)
    last = _last_read
    if raw != last[0]:
        copy = dict(raw)
        marked = [name for name in os.environ if is_marked(name)]
        found = {v: name for name in marked for v in _in_variable(name, os.environ.get(name, ""))}
        last = _last_read = copy, found
    return last[1]


def _in_variable(name: str, value: str) -> Iterator[str]:
    """The credentials in a marked variable: its value, and the parts that a program may parse."""
    value = value.strip()
    if _counts(name, value):
        yield value
        yield value.replace("\\n", "\n").strip()  # as a key of several lines is put on one
    if value.startswith(("{", "[")):
        import json  # seldom needed

        with contextlib.suppress(json.JSONDecodeError):  # then it has no parts
            yield from _in_json(name, json.loads(value))
    elif "," in value:
        parts = map(str.strip, value.split(","))
        yield from (part for part in parts if _counts(name, part))


def _in_json(name: str, value: object) -> Iterator[str]:
    """Where some fields are marked, as in a service account's key, the others only describe it."""
    if isinstance(value, str):
        yield from _in_variable(name, value)
    elif isinstance(value, list):
        for item in value:
            yield from _in_json(name, item)
    elif isinstance(value, dict):
        has_marks = any(map(is_marked, value))
        for field, item in value.items():
            if is_marked(field):
                yield from _in_json(field, item)
            elif not (has_marks and isinstance(item, str)):
                yield from _in_json(name, item)


def _counts(name: str, value: str) -> bool:
    """Whether a value under a marked name is a credential."""
    if len(value) < _SHORTEST or _PLACEHOLDER.fullmatch(value) or _is_file(value):
        return False
    words = _words(name)
    if _SURE.fullmatch("_".join(words)):
        return True
    if "TOKENS" in words and value.isdigit():  # a count, as in MAX_TOKENS
        return False
    marks = filter(_MARK.fullmatch, words)
    is_bare = all(re.search("(KEY|TOKEN)S?$", mark) for mark in marks) and "API" not in words
    return _is_distinctive(value) and not (is_bare and _PLAIN.fullmatch(value))


def _is_file(value: str) -> bool:
    """A variable such as SSH_KEY often says only where the credential is."""
    return os.path.isabs(path := os.path.expanduser(value)) and os.path.exists(path)


@functools.lru_cache(maxsize=256)
def spellings(value: str) -> frozenset[bytes]:
    """The ways in which a payload may have a text: as it is, in a URL, or at an old protocol.

    A short text counts only as a whole string, so its spellings have the opcode and the length.
    """
    from urllib.parse import quote, quote_plus  # slow to import, and seldom needed

    data = value.encode(errors="surrogatepass")
    if _is_distinctive(value):
        whole = []
        texts = [value, data.decode("latin-1"), quote(data), quote(data, ""), quote_plus(data)]
    else:
        short, long = (len(data).to_bytes(size, "little") + data for size in (1, 4))
        line = pickle.dumps(value, 0).rpartition(b"p")[0]
        in_code = b"u" + long  # as marshal writes a constant
        whole = [as_whole_string(data), pickle.SHORT_BINBYTES + short, pickle.BINUNICODE + long]
        whole += line, in_code
        texts = [in_code.decode("latin-1")]
    escaped = (pickle.dumps(text, 0)[1:].rpartition(b"\np")[0] for text in texts)
    return frozenset({*whole, *(text.encode(errors="surrogatepass") for text in texts), *escaped})


def as_whole_string(data: bytes) -> bytes:
    """A short text as pickle writes it. Empty for a long one."""
    return pickle.SHORT_BINUNICODE + bytes([len(data)]) + data if len(data) < 256 else b""


def is_in(data: Any, ways: Collection[bytes]) -> bool:
    """Whether a piece of a payload has one of these spellings."""
    if type(data) is bytes or type(data) is bytearray:
        return any(way in data for way in ways)
    view = memoryview(data)
    # Arrow's buffers hold the text columns of data frames.
    may_be_text = type(view.obj).__module__ in ("builtins", "pyarrow.lib")
    if view.nbytes >= _LARGE_ARRAY and not may_be_text:
        return False
    raw, size = pickle.PickleBuffer(view).raw(), _PIECE + max(map(len, ways), default=0)
    return any(is_in(bytes(raw[at : at + size]), ways) for at in range(0, len(raw), _PIECE))


def attributes_to_check(cls: type) -> list[str]:
    """The attributes in which a client of this class keeps credentials. Most classes have none."""
    names: list[str] = []
    for base in cls.__mro__:
        known = _CLIENTS.get(base.__name__)
        if known and str(base.__module__).partition(".")[0] in known[0]:
            names += known[1].split()
    return names


def held_by(client: Any) -> list[str]:
    """The credentials that an object holds, if it is a known client. No user's code runs."""
    names = attributes_to_check(type(client))
    if not names:
        return []
    variables, slots = raw_attributes(client)
    held = {str(name).lstrip("_"): value for name, value in {**variables, **slots}.items()}
    if isinstance(client, tuple):
        held.update(zip(getattr(client, "_fields", ()), tuple.__iter__(client), strict=False))
    if "value" in names:
        held["value"] = {"cookie": held.get("value")}
    if "userinfo" in names:  # httpx has "user:password" in one string
        held["userinfo"] = {"password": held.get("userinfo", "").partition(":")[2]}
    if "arrow_options" in names:  # they are kept in C++
        held["arrow_options"] = sys.modules["pyarrow._s3fs"].S3FileSystem.__reduce__(client)[1]
    if "pool" in names:  # SQLAlchemy has `connect_args` only in the function that connects
        creator: Any = getattr(held.get("pool"), "_creator", None)
        held["pool"] = closure_variables(creator) if hasattr(creator, "__code__") else None
    return [found for name in names for found in _within(held.get(name), is_marked(name), 0)]


def _within(value: object, has_mark: bool, depth: int) -> Iterator[str]:
    if isinstance(value, (str, bytes)):
        text = _text(value)
        if not has_mark:
            yield from (a or b for a, b in _PASSWORD_IN_TEXT.findall(text))
        elif text and text not in _WAYS_TO_LOG_IN and not _is_file(text):
            yield text
    elif depth < _DEEPEST and isinstance(value, dict):
        for name, item in list(dict.items(value)):
            yield from _within(item, _is_marked_text(name), depth + 1)
    elif depth < _DEEPEST and isinstance(value, (list, tuple)):
        is_header = type(value) is tuple and len(value) > 1 and _is_marked_text(value[0])
        for item in value[-1:] if is_header else value:
            yield from _within(item, has_mark or is_header, depth + 1)


def _is_marked_text(name: object) -> bool:
    return isinstance(name, (str, bytes)) and is_marked(_text(name).lower())


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
