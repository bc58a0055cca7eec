"""What a load says when a saved class, or the data that it uses, is not as the loader has it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from safepickle.errors import printable, warn_of_load
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.constants import is_constant
from safepickle.rebuild.definition import attribute_digests, functions_in, is_dunder

_NAMES_SHOWN = 6


def other_settings(resumed: Collection[tuple[type, dict[str, Any]]]) -> list[str]:
    """The constants, such as `Config.rate`, that differ in a class which saved methods name.

    Each pair is a class of the loader's, and the attributes that were saved for it.
    """
    methods = (f for _, saved in resumed for value in saved.values() for f in functions_in(value))
    used = {name for method in methods for name in facts_of(method.__code__).global_names}
    return [
        f"{cls.__qualname__}.{name}"
        for cls, saved in resumed
        if cls.__qualname__ in used
        for name, value in saved.items()
        if is_constant(value) and not is_dunder(name)
        if not (name in vars(cls) and _is_same_constant(value, vars(cls)[name]))
    ]


def _is_same_constant(saved: object, own: object) -> bool:
    return is_constant(own) and (own == saved or repr(own) == repr(saved))  # NaN is unequal


def warn_of_values(names: Iterable[str]) -> None:
    warn_of_load(
        "these objects have this script's classes, whose methods see other values than "
        f"were saved for {printable(', '.join(names))}. "
        'Load with classes="saved" for the saved code and values'
    )


def warn_of_code(pairs: list[tuple[type, type]]) -> None:
    """Each pair is a saved class and the loader's of that name. Those that are alike pass."""
    lines = [
        f"  {saved.__qualname__}: {how}"
        for saved, own in pairs
        if (how := _difference(saved, own, [pair[0] for pair in pairs]))
    ]
    if lines:
        warn_of_load(
            "\n".join(
                [
                    "this file's classes differ from those of the same name here, "
                    "so its objects run the saved code:",
                    *map(printable, lines),
                    "Load with classes='current' to use the classes here, "
                    "or with classes='saved' to keep the file's",
                ]
            )
        )


def _difference(saved: type, own: type, loaded: list[type]) -> str:
    old, new = attribute_digests(saved), attribute_digests(own)
    groups = {
        "changed": [name for name in old if name in new and old[name] != new[name]],
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
    }
    if [base.__qualname__ for base in saved.__bases__] != [b.__qualname__ for b in own.__bases__]:
        groups["changed"].append("its bases")
    else:
        groups["changed"] += [
            f"its base {base.__qualname__}"
            for base, own_base in zip(saved.__bases__, own.__bases__, strict=True)
            if base in loaded and _difference(base, own_base, loaded)
        ]
    return "; ".join(f"{_listed(names)} {verb}" for verb, names in groups.items() if names)


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(str, names[:_NAMES_SHOWN])) + (f" and {more} more" if more > 0 else "")
