"""What a URL names: a local path, or a path in one of fsspec's file systems."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from safepickle.errors import add_note, printable

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::.*://)")
_WEB = re.compile(r"(?:^|::)(https?)://[^/?]*(.*)", re.DOTALL)
_NEEDS_QUOTING = re.compile(r"[^!-~]|%(?![0-9A-Fa-f]{2})")
_ERRNO_BY_STATUS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def without_query(url: str) -> str:
    """A web address less its query, which may hold a signature. Other URLs have none."""
    return url.partition("?")[0] if _WEB.search(url) else url


def names_a_folder(url: str) -> bool:
    """Whether a URL's path ends in a slash, which fsspec would drop."""
    paths = (link.partition("://")[2] for link in without_query(url).split("::"))
    return next(filter(None, paths), "").endswith("/")


def path_of_file_url(url: str) -> str:
    """The local path for a `file://` address, such as `Path.as_uri` writes."""
    path = re.sub(r"^localhost(?=/)", "", url.removeprefix("file://"))
    path = unquote(path, sys.getfilesystemencoding(), "surrogateescape")
    if os.name == "nt" and re.match(r"/?[A-Za-z]:", path):
        return path.removeprefix("/")
    if os.name == "nt" and not path.startswith(("/", ".", "~")):
        return f"//{path}"  # a server's share
    return os.path.expanduser(path)


def file_system(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    """fsspec's file system for a URL, and the path in it."""
    try:
        from fsspec.core import url_to_fs
    except ModuleNotFoundError as error:
        add_note(error, "safepickle reads and writes URLs through fsspec: pip install fsspec")
        raise
    if web := _WEB.search(url):
        scheme, rest = web.groups()
        url = url[: web.start(2)] + _NEEDS_QUOTING.sub(lambda found: quote(found[0]), rest)
        if is_web(url):  # fsspec gets only the scheme, since it would split the rest at "::"
            options = _sent_as_given({**options.get(scheme, {}), **options})
            return url_to_fs(f"{scheme}://", **options)[0], url
        options = {**options, scheme: _sent_as_given(options.get(scheme, {}))}
    # fsspec keeps instances for each process, so a forked worker gets one of its own.
    system, path = url_to_fs(url, **options)
    return system, path if is_web(path) else path.rstrip("/")


def _sent_as_given(options: dict[str, Any]) -> dict[str, Any]:
    """HTTP options under which no address is quoted anew, since its text may be signed."""
    client = {} if "get_client" in options else {"requote_redirect_url": False}
    client |= options.get("client_kwargs") or {}
    return {"encoded": True, **options, "client_kwargs": client}


@contextlib.contextmanager
def web_errors(url: str) -> Iterator[None]:
    """Raise a server's refusal as the OSError that its status means.

    fsspec reports some of them, and a lost connection too, as a missing file.
    """
    try:
        yield
    except Exception as error:
        aiohttp = sys.modules.get("aiohttp")
        if aiohttp is None or not _WEB.search(url):
            raise
        cause: BaseException = error
        while isinstance(cause, FileNotFoundError) and cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, aiohttp.ClientResponseError):
            reason = f"the server answered {cause.status} {printable(cause.message)}"
            number = _ERRNO_BY_STATUS.get(cause.status, errno.EIO)
            raise OSError(number, reason, without_query(url)) from None
        if cause is error:
            raise
        raise cause from None
