"""What the programs for both hosts share. They are scripts, so that their code goes by value."""

import json
import sys
import traceback
from pathlib import Path

_PROGRAMS = []


def same(program):
    """The unpatched run is the oracle for what this returns."""
    _PROGRAMS.append(program)
    return program


def corrected(expected):
    """This returns `expected` with the patch, and fails or returns something else without."""

    def add(program):
        program.expected = repr(expected)
        return same(program)

    return add


def patch_if_asked(host):
    """The script's arguments are `stock` or `patched`, a file for the outcomes, and some names."""
    if sys.argv[1] == "patched":
        import safepickle

        safepickle.patch(host)


def run_all(*arguments):
    outcomes = {}
    for program in _PROGRAMS:
        if program.__name__ in (sys.argv[3:] or [program.__name__]):
            outcome = outcomes[program.__name__] = {"expected": getattr(program, "expected", None)}
            try:
                outcome["value"] = repr(program(*arguments))
            except Exception:
                outcome["error"] = traceback.format_exc()
    Path(sys.argv[2]).write_text(json.dumps(outcomes, indent=1), encoding="utf-8")


def error_of(call):
    try:
        call()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def printed(error):
    return "".join(traceback.format_exception(error))
