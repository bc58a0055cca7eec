"""The names that Python and IPython keep in a module beside the user's own."""

from __future__ import annotations

import re
import sys

from safepickle.reducers.context import Variables

_MODULE_MACHINERY = frozenset(
    f"__{name}__"
    for name in (
        *("annotate", "annotations", "builtins", "cached", "conditional_annotations", "file"),
        *("loader", "name", "package", "path", "spec", "warningregistry"),
    )
)
# The user may bind these to something else, which is then theirs.
_SHELL_TOOLS = frozenset({"In", "Out", "exit", "quit", "open", "get_ipython", "_", "__", "___"})
_SHELL_RECORDS = re.compile(
    r"_i{1,3}|_i?\d+|_[iod]h|_exit_code|__(builtin|doc|session|vsc_ipynb_file|nonzero)__"
)


def users_variables(variables: Variables) -> Variables:
    """A module's globals without the import system's names, or a shell's tools and history."""
    own = {name: value for name, value in variables.copy().items() if name not in _MODULE_MACHINERY}
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_shell and get_shell()
    if not shell or shell.user_global_ns is not variables:
        return own
    given = shell.user_ns_hidden
    return {
        name: value
        for name, value in own.items()
        # Only the shell's own numbered names are history: `_2020` may be the user's.
        if not (_SHELL_RECORDS.fullmatch(str(name)) and (name in given or not name[-1].isdigit()))
        and not (name in _SHELL_TOOLS and value is given.get(name, ""))
    }


def saved_users_variables(variables: Variables) -> Variables:
    """The user's own among globals that dill saved, in a shell that is no longer there to ask."""
    own = users_variables(variables)
    if "_ih" not in variables:
        return own
    names = (name for name in own if name not in _SHELL_TOOLS)
    return {name: own[name] for name in names if not _SHELL_RECORDS.fullmatch(name)}
