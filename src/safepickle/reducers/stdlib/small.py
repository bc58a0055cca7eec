"""Small types of the standard library."""

from __future__ import annotations

import functools
import operator
import os
import random
import re
import struct
import sys
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.introspect import origins
from safepickle.introspect.collector import layout_check, parts_of
from safepickle.rebuild import instances
from safepickle.rebuild import standard as rebuild
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.by_name import places, settings
from safepickle.reducers.calls import LEFT_TO_PICKLE, Call, Reduction, two_phase, value_after
from safepickle.reducers.context import Context
from safepickle.reducers.instances import attributes_of, from_state, raw_attributes, with_changes

builtin = Family(Holds.SETTINGS)

_SERVICES = {
    "logging": "Logger.manager",
    "multiprocess.context": "_default_context",
    "multiprocessing.context": "_default_context",
}


@builtin("_struct.Struct")
def reduce_struct(packer: struct.Struct, context: Context) -> Reduction:
    if type(packer) is struct.Struct:
        return struct.Struct, (packer.format,)
    arguments = type(packer), struct.Struct, (packer.format,)
    return two_phase(instances.derived, arguments, instances.fill, attributes_of(packer))


@builtin("re.Match")
def reduce_match(match: re.Match[Any], context: Context) -> Reduction:
    """A match cannot be built, only found again. The matches of one scan share that work."""
    pattern, subject = match.re, (match.string, match.pos, match.endpos)
    for find in (re.Pattern.match, re.Pattern.fullmatch):
        again = find(pattern, *subject)
        if again and again.regs == match.regs:
            return find, (pattern, *subject)
    scan, indexes = context.shared(
        ("matches", pattern, id(match.string), *subject[1:]),
        match,
        lambda: (
            Call(rebuild.matches, pattern, *subject),
            {found.regs: index for index, found in enumerate(pattern.finditer(*subject))},
        ),
    )
    if match.regs not in indexes:
        raise UnpicklableError("its text has changed since it matched; send its groups")
    return operator.getitem, (scan, indexes[match.regs])


@builtin("random.Random", over_hooks=True)
def reduce_random(generator: Any, context: Context) -> Reduction:
    if generator is random._inst:  # type: ignore[attr-defined,unused-ignore]
        return settings.reduce_global_generator(generator, context)
    cls: Any = type(generator)
    if isinstance(generator, random.SystemRandom):
        return from_state(generator, with_changes(generator))
    if cls is random.Random or cls.__reduce__ is not random.Random.__reduce__:
        return LEFT_TO_PICKLE
    state = generator.getstate(), vars(generator)
    if slots := raw_attributes(generator)[1]:  # before `setstate`, which may read them
        state = value_after([Call(instances.fill_raw, generator, (None, slots))], state)  # type: ignore[assignment]
    return two_phase(instances.blank, (cls,), rebuild.fill_random, state)


@builtin(
    "logging.Manager",
    "multiprocessing.context.DefaultContext",
    "multiprocess.context.DefaultContext",
    subclasses=False,
)
def reduce_service(obj: Any, context: Context) -> Reduction:
    """What the standard library runs the whole process by. Other instances are data."""
    for module, path in _SERVICES.items():
        if origins.resolve(module, path) is obj and context.is_sending:
            return places.by_place(obj, places.Place(module, path))
    return LEFT_TO_PICKLE


@builtin("os._Environ")
def reduce_environment(environment: Any, context: Context) -> Reduction:
    """A copy would carry every secret, and hide the loader's own variables."""
    if environment is os.environ or environment is getattr(os, "environb", None):
        return rebuild.environment, (environment is not os.environ,)
    return LEFT_TO_PICKLE


@builtin("functools.KeyWrapper")
def reduce_key(wrapper: Any, context: Context) -> Reduction:
    """What `functools.cmp_to_key` returns: it holds the function, and perhaps an object."""
    _check_key_layout()
    return rebuild.key_wrapper, tuple(parts_of(wrapper))


@layout_check("send the function that compares")
def _check_key_layout() -> bool:
    return parts_of(functools.cmp_to_key(operator.sub)(1)) == [operator.sub, 1]


@builtin(super)
def reduce_super(proxy: Any, context: Context) -> Reduction:
    return super, (proxy.__thisclass__, proxy.__self__)


@builtin("argparse.Action", "argparse._ActionsContainer")
def reduce_argument(obj: Any, context: Context) -> Reduction:
    """argparse tells its SUPPRESS from other strings by identity."""
    module = sys.modules["argparse"]
    marked = [name for name, value in vars(obj).items() if value is module.SUPPRESS]
    if not marked:
        return LEFT_TO_PICKLE
    changes: dict[str, Any] = dict.fromkeys(marked, Call(getattr, module, "SUPPRESS"))
    return from_state(obj, with_changes(obj, **changes))
