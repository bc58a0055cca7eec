"""Cycles through keys whose hash reads only their own constants, such as a name or a number.

The C pickler can write those: each key gets its constants before the rest of its state.
"""

from __future__ import annotations

from typing import Any

from safepickle.dumping.fast import NeedsWalker
from safepickle.dumping.hook_answers import HookAnswers
from safepickle.errors import attempt
from safepickle.introspect.hooks import hooks_of
from safepickle.rebuild import cycles
from safepickle.rebuild.constants import is_constant
from safepickle.rebuild.instances import slots_of
from safepickle.reducers.calls import LEFT_TO_PICKLE, Call, Reduction


class SimpleKeys:
    """The `reducer_override` of one attempt, which ends with `NeedsWalker` at any other key."""

    def __init__(self, answers: HookAnswers) -> None:
        self._replay = answers.replayer()
        self._hashed_types = answers.hashed_types
        self._protocol = answers.context.protocol
        self._plain: set[type] = set()
        self._hashes: set[int] = set()

    def reduce(self, obj: Any) -> Reduction:
        cls = type(obj)
        if cls is Call:
            return LEFT_TO_PICKLE
        reduction = self._replay(obj)
        if cls not in self._hashed_types:
            return reduction
        if reduction is not NotImplemented or not (cls in self._plain or _is_plain(cls)):
            raise NeedsWalker
        self._plain.add(cls)
        make, arguments, state = (*obj.__reduce_ex__(self._protocol), None)[:3]
        constants = {name: value for name, value in vars(obj).items() if is_constant(value)}
        self._check(obj, constants)
        if len(constants) == len(vars(obj)):  # it leads nowhere
            return make, arguments, state
        steps: list[Any] = [Call(cycles.lend, obj, constants)]
        if list(vars(obj))[: len(constants)] != list(constants):  # the attributes keep their order
            steps += state, Call(cycles.take_back, obj, steps[0])
        return make, arguments, Call(cycles.last, *steps, state)

    def _check(self, obj: object, constants: dict[str, object]) -> None:
        """Try the hash on an instance that has only the constants."""
        value, _ = attempt(_hash_with, type(obj), constants)  # the load would raise its error too
        if value is None or value != attempt(_hash_with, type(obj), vars(obj))[0]:
            raise NeedsWalker
        # Equal hashes would make the loader call `__eq__`, which may read anything.
        if value in self._hashes and type(obj).__eq__ is not object.__eq__:
            raise NeedsWalker
        self._hashes.add(value)


def _hash_with(cls: type, attributes: dict[str, object]) -> int:
    """Never of the original, which might keep the result, and so carry it to another process."""
    twin: object = object.__new__(cls)
    vars(twin).update(attributes)
    return hash(twin)


def _is_plain(cls: Any) -> bool:
    return (
        cls.__new__ is object.__new__
        and bool(cls.__dictoffset__)
        and not (hooks_of(cls) or slots_of(cls))
        and not any(hasattr(cls, name) for name in ("__setstate__", "__del__"))
    )
