"""The command line: `python -m safepickle scan FILE` and `python -m safepickle run SCRIPT`."""

from __future__ import annotations

import argparse
import builtins
import importlib.machinery
import json
import os
import pickle
import sys
from types import ModuleType
from typing import NoReturn

import safepickle
from safepickle.errors import printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"safepickle: {printable(message)} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="python -m safepickle")
    parser.add_argument("--version", action="version", version=safepickle.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="{scan,run}")
    scan = commands.add_parser("scan", help="show what a pickle would import, without loading it")
    scan.add_argument("file", metavar="FILE", help="a pickle or archive, or - for standard input")
    scan.add_argument("--json", action="store_true", help="print the report as JSON")
    run = commands.add_parser("run", help="run a script with safepickle.patch() in effect")
    run.add_argument("script", metavar="SCRIPT", help="the rest of the line is its arguments")
    return parser


def main(arguments: list[str]) -> None:
    # What follows the script is the script's, even `--` and `--help`.
    own = 2 if arguments[:1] == ["run"] else len(arguments)
    options = _parser().parse_args(arguments[:own])
    if options.command == "scan":
        _scan(options.file, options.json)
    else:
        _run(options.script, arguments[own:])


def _fail(path: str, error: Exception) -> NoReturn:
    sys.exit(printable(f"safepickle: {path}: {getattr(error, 'strerror', None) or error}"))


def _scan(path: str, as_json: bool) -> None:
    try:
        report = safepickle.scan(sys.stdin.buffer if path == "-" else path)
    except (OSError, ImportError, pickle.UnpicklingError) as error:
        _fail(path, error)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    print(json.dumps(report.as_dict(), indent=2) if as_json else report)


def _run(path: str, arguments: list[str]) -> None:
    """As `python path` does. runpy would take `__main__` away before threads and atexit finish."""
    file = os.path.abspath(path)
    loader = importlib.machinery.SourceFileLoader("__main__", file)
    try:
        source = loader.get_data(file)
    except OSError as error:
        _fail(path, error)
    script = ModuleType("__main__")
    vars(script).update(__file__=file, __loader__=loader, __cached__=None, __builtins__=builtins)
    sys.argv[:] = [path, *arguments]
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = os.path.dirname(os.path.realpath(file))
    sys.modules["__main__"] = script
    safepickle.patch()
    try:
        exec(compile(source, file, "exec", dont_inherit=True), vars(script))
    except Exception as error:  # shown as Python would, without the frames of this launcher
        assert error.__traceback__ is not None
        frames = error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
