"""The magics that `%load_ext safepickle` adds to IPython and Jupyter."""

from __future__ import annotations

import argparse
import os
import shlex
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand

from safepickle.diagnose import explain
from safepickle.files import saved_modules


class _Parser(argparse.ArgumentParser):
    """A magic's arguments. A mistake in them must not make the shell exit."""

    def __init__(self, name: str) -> None:
        super().__init__(prog=f"%{name}", add_help=False)
        self.add_argument("file", type=os.path.expanduser)
        self.add_argument("--strict", action="store_true")
        self.add_argument("--key", metavar="VARIABLE")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")

    def options(self, line: str, shell: Any) -> dict[str, Any]:
        words = shlex.shlex(line, posix=True)
        words.whitespace_split, words.escape = True, ""  # a path on Windows has backslashes
        words.commenters = ""  # or "run#2.zip" would overwrite the file "run"
        options = vars(self.parse_args(list(words)))
        if options["key"] is not None:  # an expression, so that the key stays out of the history
            options["key"] = shell.ev(options["key"])
        return options


def register_magics(shell: Any) -> None:
    def dump_module(line: str) -> None:
        """Save the notebook's variables.

        %dump_module FILE [--exclude NAME ...] [--strict] [--portable] [--compress] [--key VARIABLE]
        """
        parser = _Parser("dump_module")
        parser.add_argument("--exclude", "-x", nargs="+", action="extend", default=[])
        parser.add_argument("--portable", action="store_true")
        parser.add_argument("--compress", action="store_true")
        print(saved_modules.dump_module(module=shell.user_module, **parser.options(line, shell)))

    def load_module(line: str) -> None:
        """Restore saved variables. This runs the file's code, so load only what you trust.

        %load_module FILE [--strict] [--key VARIABLE]
        """
        options = _Parser("load_module").options(line, shell)
        print(saved_modules.load_module(module=shell.user_module, **options))

    def explain_magic(line: str) -> object:
        """Say what stops an object from being dumped, and what takes its space.

        %explain EXPRESSION
        """
        if not line.strip():
            raise UsageError("%explain takes a variable or an expression")
        value = shell.ev(line)
        # `explain` names its paths after the variable that its caller has for the object.
        name = line.strip() if line.strip().isidentifier() else "obj"
        return eval("_explain(_value)", {name: value, "_explain": explain, "_value": value})

    magics = {"dump_module": dump_module, "load_module": load_module}
    magics["explain"] = no_var_expand(explain_magic)  # braces are Python's there
    for name, magic in magics.items():
        shell.register_magic_function(magic, "line", name)
