"""Writing long chains and deep graphs of plain instances with the C pickler.

Every so often an instance is written empty, and its attributes wait until the pickler has come back
up. That is safe while no code can look at it during the load. So whatever runs code, such as an
object with `__setstate__`, is first dumped aside, and the classes found inside it never wait.
"""

from __future__ import annotations

import pickle
from typing import Any

from safepickle.dumping.fast import Chunks, CPickler, Memo, NeedsWalker, try_dump
from safepickle.dumping.hook_answers import HookAnswers
from safepickle.introspect.hooks import hooks_of
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction
from safepickle.reducers.hash_cycles import hash_reads_state

_AT_ONCE = 40  # instances that one descent writes whole; each takes several levels of the stack


class FlatWriter:
    """One attempt at a payload. It raises `NeedsWalker` where an instance would wait unsafely."""

    def __init__(self, answers: HookAnswers, memo: Memo) -> None:
        """`memo` is what earlier dumps have written, which is whole at the load."""
        self._answers = answers
        self._replay = answers.replayer()
        self._protocol = answers.context.protocol
        self._classes = _Classes(answers)
        self._aside = Chunks()
        self._trial = CPickler(self._aside, self._protocol, self._classes.pin)
        self._trial.memo = memo
        self._waiting: list[tuple[object, object]] = []
        self._left = _AT_ONCE

    def write(self, root: object, pickler: CPickler, chunks: Chunks) -> Exception | None:
        def dump(obj: object, opcode: bytes) -> Exception | None:
            self._left = _AT_ONCE
            error = try_dump(pickler, obj)
            if error is None:  # one byte for another, so that the frame keeps its length
                chunks[-1] = chunks[-1][: -len(pickle.STOP)] + opcode
            return error

        error = dump(root, pickle.DUP)
        while self._waiting and error is None:
            obj, state = self._waiting.pop()
            error = dump(obj, pickle.DUP) or dump(state, pickle.BUILD)
            chunks.append(pickle.POP * 2)
        chunks.append(pickle.POP + pickle.STOP)
        return error

    def reduce(self, obj: object) -> Reduction:
        cls, classes = type(obj), self._classes
        is_plain = classes[cls]
        reduction = self._answers.replay(obj) if is_plain else self._replay(obj)
        if not is_plain or reduction is not NotImplemented:
            if error := try_dump(self._trial, obj):
                raise error
            self._aside.clear()
            return reduction
        self._left -= 1
        if self._left > 0 or cls in classes.pinned:
            return LEFT_TO_PICKLE
        reduction = obj.__reduce_ex__(self._protocol)
        make, arguments, state = reduction[0], reduction[1], reduction[2]
        if state is not None:
            classes.waited.add(cls)
            self._waiting.append((obj, state))
        return make, arguments


class _Classes(dict[type, bool]):
    """Whether the instances of each class load without running any code."""

    def __init__(self, answers: HookAnswers) -> None:
        self._replay = answers.replayer()
        self.waited: set[type] = set()
        self.pinned: set[type] = set()

    def __missing__(self, cls: Any) -> bool:
        makers = ("__new__", "__reduce__", "__reduce_ex__", "__setattr__", "__getattribute__")
        self[cls] = (
            all(getattr(cls, name) is getattr(object, name) for name in makers)
            and not any(hasattr(cls, name) for name in ("__setstate__", "__getattr__"))
            and not hooks_of(cls)
            and not hash_reads_state(cls)
        )
        return self[cls]

    def pin(self, obj: object) -> Reduction:
        """The trial pickler's `reducer_override`."""
        if type(obj) in self.waited:
            raise NeedsWalker
        self.pinned.add(type(obj))
        return self._replay(obj)
