"""The `safepickle` command, which `python -m safepickle` runs too."""

from __future__ import annotations

import argparse
import builtins
import importlib.machinery
import itertools
import json
import os
import pickle
import runpy
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import safepickle
from safepickle.errors import printable
from safepickle.hosts import HOSTS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"safepickle: {printable(message)} (see --help)\n")


def _depth(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"it takes a number from 0 up, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="safepickle")
    parser.add_argument("--version", action="version", version=safepickle.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="{scan,show,run}")
    scan = commands.add_parser("scan", help="show what a pickle would import, without loading it")
    scan.add_argument("file", metavar="FILE", help="a pickle or archive, or - for standard input")
    scan.add_argument("--json", action="store_true", help="print the report as JSON")
    show = commands.add_parser("show", help="show what a file holds, without loading it")
    show.add_argument("file", metavar="FILE", help="a pickle or archive, or - for standard input")
    show.add_argument("--json", action="store_true", help="print the tree as JSON")
    show.add_argument("--depth", type=_depth, metavar="N", help="show N levels, not one screen")
    run = commands.add_parser(
        "run", help="run a program with safepickle.patch() in effect", allow_abbrev=False
    )
    run.add_argument(
        "--fingerprints", action="store_true", help="key datasets and joblib.Memory by fingerprint"
    )
    run.add_argument(
        "--host",
        action="append",
        default=[],
        metavar="NAME",
        help="patch this host besides the default ones; may be repeated",
    )
    program = run.add_mutually_exclusive_group(required=True)
    program.add_argument(
        "-m",
        dest="module",
        metavar="MODULE",
        type=printable,
        help="run a module, as python -m does",
    )
    program.add_argument(
        "script", nargs="?", metavar="SCRIPT", help="the rest of the line is its arguments"
    )
    return parser


def _own_count(arguments: list[str]) -> int:
    """How many arguments are ours. All after the program's name is its own, even `--help`."""
    if arguments[:1] == ["run"]:
        for count, (before, word) in enumerate(itertools.pairwise(arguments), 2):
            is_program = not word.startswith("-") or (word.startswith("-m") and word != "-m")
            if before in ("-m", "--") or (is_program and before != "--host"):
                return count
    return len(arguments)


def main() -> None:
    arguments = sys.argv[1:]
    own = _own_count(arguments)
    options = _parser().parse_args(arguments[:own])
    if options.command == "scan":
        _report(safepickle.scan, options.file, options.json)
    elif options.command == "show":
        _report(lambda file: safepickle.show(file, depth=options.depth), options.file, options.json)
    else:
        _run(options, arguments[own:])


def _fail(path: str, error: Exception) -> NoReturn:
    sys.exit(printable(f"safepickle: {path}: {getattr(error, 'strerror', None) or error}"))


def _report(read: Callable[[Any], Any], path: str, as_json: bool) -> None:
    try:
        report = read(sys.stdin.buffer if path == "-" else path)
    except (OSError, ImportError, pickle.UnpicklingError) as error:
        _fail(path, error)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        print(json.dumps(report.as_dict(), indent=2) if as_json else report, flush=True)
    except BrokenPipeError:  # as under `| head`. Python flushes once more as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)


def _run(options: argparse.Namespace, arguments: list[str]) -> None:
    """Run a script or module as `python` does, in a `__main__` that stays to the very end.

    runpy's public functions would take that away before threads and atexit finish.
    """
    program = sys.modules["__main__"] = ModuleType("__main__")
    vars(program).update(__builtins__=builtins, __annotations__={})
    if options.module is None:
        file = os.path.abspath(options.script)
        loader = importlib.machinery.SourceFileLoader("__main__", file)
        try:
            source = loader.get_data(file)
        except OSError as error:
            _fail(options.script, error)
        vars(program).update(__file__=file, __loader__=loader, __cached__=None)
        name, folder = options.script, os.path.dirname(os.path.realpath(file))
    else:
        name, folder = "-m", os.getcwd()
    sys.argv[:] = [name, *arguments]
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = folder
    try:
        safepickle.patch(*HOSTS, *options.host, fingerprints=options.fingerprints)
    except ValueError as error:
        _parser().error(str(error))
    try:
        if options.module is None:
            exec(compile(source, file, "exec", dont_inherit=True), vars(program))
        else:  # the function that `python -m` itself calls
            runpy._run_module_as_main(options.module)  # type: ignore[attr-defined]
    except Exception as error:  # shown as Python would, without the frames of this launcher
        assert error.__traceback__ is not None
        frames = error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


if __name__ == "__main__":
    main()
