"""Loading with a placeholder wherever an import or a call fails.

By the time that an object rejects its state, others may hold it, and its hook may have changed that
state. So the payload is then read again, and the object is a placeholder from the start.
"""

from __future__ import annotations

import collections
import copyreg
import functools
import itertools
import pickle
import pkgutil
from collections.abc import Callable
from typing import Any

from safepickle.errors import LoadError, printable, warn_of_load
from safepickle.loading import old_pandas, opcodes
from safepickle.loading.finder import RESOLVER, name_of, resolving
from safepickle.loading.forgiving import (
    CONTAINER_MAKERS,
    ForgivingUnpickler,
    Stock,
    is_objects_fault,
)
from safepickle.loading.other_formats import OtherFormatError
from safepickle.loading.placeholder import (
    NEW,
    NEW_WITH_KEYWORDS,
    Placeholder,
    Saved,
    for_name,
    give_state,
)
from safepickle.rebuild import cycles
from safepickle.rebuild.constants import ATOMS

_TAKE_THE_CLASS = (NEW, NEW_WITH_KEYWORDS)


class _Memo(dict[int, Any]):
    """A memo that knows where it keeps each object."""

    def __init__(self, entries: dict[int, Any]) -> None:
        super().__init__(entries)
        self.places: dict[int, int] = {}

    def __setitem__(self, place: int, obj: object) -> None:
        super().__setitem__(place, obj)
        self.places[id(obj)] = place


class PlaceholderUnpickler(ForgivingUnpickler):
    """One reading of a payload. `rejected` says why calls failed, by their order in it."""

    def __init__(self, file: Any, rejected: dict[int, str], **options: Any) -> None:
        super().__init__(file, **options)
        self._rejected = rejected
        self._numbers = itertools.count()
        self._made: dict[int, tuple[object, int, Any, tuple[Any, ...]]] = {}
        self._names: dict[tuple[str, str], Placeholder] = {}
        self._wrapped: dict[int, tuple[object, str]] = {}
        self._calls: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._placeholders: dict[int, Placeholder] = {}

    def _handler_of(self, opcode: bytes) -> Callable[[Any], None]:
        return old_pandas.handler_of(opcode, self.stack) or super()._handler_of(opcode)

    def start_with(self, memo: dict[int, Any]) -> None:
        self.memo = _Memo(memo)

    def look_up(self, module: str, name: str, find: Callable[[str, str], Any]) -> Any:
        if (module, name) in self._names:
            return self._names[module, name]
        try:
            found = find(module, name)
        except Exception as error:
            if isinstance(error, OtherFormatError) or not is_objects_fault(error):
                raise
            missing = self._names[module, name] = for_name(module, name, _reason(error))
            self._placeholders[id(missing)] = missing
            return missing
        if (module, name) == RESOLVER:  # as a placeholder that was dumped has it
            found = resolving(self.find_class)
        elif not (module.startswith("safepickle.") or f"{module}.{name}" in opcodes.IMPORTERS):
            return found
        # These may come wrapped for this load, and a placeholder must keep the function itself.
        self._wrapped[id(found)] = found, f"{module}:{name}"
        return found

    def get_extension(self, code: int) -> None:
        """pickle's own would keep a placeholder in a cache that all loads share."""
        self.append(self.find_class(*vars(copyreg)["_inverted_registry"][code]))

    def _instantiate(self, cls: Any, arguments: list[Any]) -> None:
        """Make an instance of one of Python 2's old-style classes."""
        is_called = arguments or (type(cls) is not Placeholder and hasattr(cls, "__getinitargs__"))
        self.stack += cls, tuple(arguments)
        self._step(pickle.REDUCE if is_called else pickle.NEWOBJ, 2, False)

    def _run(self, opcode: bytes, parts: list[Any], below: list[Any], size: int) -> None:
        if opcode in CONTAINER_MAKERS:
            Stock.dispatch[opcode[0]](self)
        elif opcode in opcodes.FILLERS:
            self._fill(opcode, parts, below, size)
        else:
            self._make(opcode, parts, size)

    def _make(self, opcode: bytes, parts: list[Any], size: int) -> None:
        function, call = parts[:2]
        if not callable(function) or not isinstance(call, tuple):
            raise pickle.UnpicklingError("a call lacks its function or its arguments")
        if opcode == pickle.NEWOBJ:
            function, call = NEW, (function, *call)
        elif opcode == pickle.NEWOBJ_EX:
            function, call = NEW_WITH_KEYWORDS, tuple(parts)
        elif type(function) is functools.partial and function.func in _TAKE_THE_CLASS:
            call = (*function.args, *call)
            function = function.func
        number = next(self._numbers)
        if function in (cycles.lend, cycles.take_back) and call and type(call[0]) is Placeholder:
            if function is cycles.lend:  # a placeholder's own hash needs nothing
                call[0].__saved__.hashed.update(call[1])
            self.stack[size:] = [[]]
            return
        # getattr would find the placeholder's own methods, such as `__new__`.
        maker = call[0] if function in (*_TAKE_THE_CLASS, getattr) and call else function
        if type(maker) is Placeholder:
            reason = maker.__saved__.reason
        elif number in self._rejected:
            reason = self._rejected[number]
        elif error := self._attempt(opcode):
            reason = self._rejected[number] = _reason(error, call)
        else:
            self._made[id(self.stack[-1])] = self.stack[-1], number, function, call
            return
        self.stack[size:] = [self._placeholder(function, call, reason)]

    def _placeholder(self, function: Any, call: tuple[Any, ...], reason: str) -> Placeholder:
        function = self._unwrapped(function)
        named, args, kwargs = function, call, {}
        # A helper such as copyreg's is given the class first, which says more than its own name.
        if call and (function is getattr or (_is_class(call[0]) and not _is_class(function))):
            named, args = call[0], call[1:]
        elif type(function) is functools.partial and function.args and _is_class(function.args[0]):
            named, args, kwargs = function.args[0], function.args[1:], function.keywords
        if function is NEW_WITH_KEYWORDS:
            args, kwargs = args
        name = named.__saved__.name if type(named) is Placeholder else name_of(named)
        name = name or str(name_of(type(named)))
        if function is getattr and args:
            name = f"{name}.{args[0]}"
        placeholder = Placeholder(Saved(name, reason, function, call, args, kwargs))
        self._calls[_identity(function, call)] += 1
        self._placeholders[id(placeholder)] = placeholder
        return placeholder

    def _unwrapped(self, function: Any) -> Any:
        wrapped = self._wrapped.get(id(function))
        return pkgutil.resolve_name(wrapped[1]) if wrapped else function

    def _fill(self, opcode: bytes, parts: list[Any], below: list[Any], size: int) -> None:
        filled = below[size - 1]
        if type(filled) is not Placeholder:
            error = self._attempt(opcode)
            if error is None:
                return
            filled = below[size - 1] = self._reject(filled, _reason(error))
        if self.stack is not below:
            self.pop_mark()
        del below[size:]
        if opcode == pickle.BUILD:
            give_state(filled, parts[0])
        elif opcode in (pickle.SETITEM, pickle.SETITEMS):
            filled.__saved__.pairs += zip(parts[::2], parts[1::2], strict=True)
        else:
            filled.__saved__.items += parts

    def _reject(self, obj: object, reason: str) -> Placeholder:
        """A placeholder that stands for a half-made object until this reading ends."""
        if id(obj) not in self._made:
            raise LoadError(f"no placeholder can stand for what failed: {printable(reason)}")
        _, number, function, call = self._made[id(obj)]
        self._rejected[number] = reason
        placeholder = self._placeholder(function, call, reason)
        if id(obj) in self.memo.places:
            self.memo[self.memo.places[id(obj)]] = placeholder
        return placeholder

    def _dropped(self, result: object, function: Any, arguments: tuple[Any, ...]) -> None:
        filled = arguments[0] if arguments else None
        if type(result) is Placeholder and result is not filled:
            if result.__saved__.call is not arguments:
                return  # it was not made by this call, but given by it
            del self._placeholders[id(result)]
            is_repeated = self._calls[_identity(result.__saved__.function, arguments)] > 1
            if is_repeated and not (type(filled) is Placeholder and filled.__saved__.setter):
                return  # pickle makes an object twice if its arguments hold it, and drops one
            if type(filled) is not Placeholder:
                filled = self._reject(filled, result.__saved__.reason)
        elif result is not None and result is not filled:
            return
        if type(filled) is not Placeholder:
            return
        if len(arguments) == 2:
            give_state(filled, arguments[1], self._unwrapped(function))
        else:
            filled.__saved__.is_complete = False

    def warn(self) -> None:
        """Give the one warning that lists this reading's placeholders."""
        reasons: dict[str, str] = {}
        counts: collections.Counter[str] = collections.Counter()
        for placeholder in self._placeholders.values():
            saved = placeholder.__saved__
            reasons.setdefault(saved.name, saved.reason)
            counts[saved.name] += not _is_class(placeholder)
        rows = []
        for name, reason in reasons.items():
            count = f" ({counts[name]:,} objects)" if counts[name] > 1 else ""
            rows.append(printable(f"    {name}{count}: {reason}"))
        if rows:
            warn_of_load("\n".join(["placeholders stand for these:", *rows]))


def _identity(function: object, call: tuple[Any, ...]) -> tuple[int, ...]:
    """What two calls share if they are one. Only containers are sure to be the same objects."""
    return id(function), *(id(part) for part in call if type(part) not in (*ATOMS, tuple))


def _is_class(obj: object) -> bool:
    """Whether this is a class, or a missing name, which may be one."""
    if type(obj) is Placeholder:
        saved = obj.__saved__
        if saved.function is getattr:
            return _is_class(saved.call[0])
        return saved.function is pkgutil.resolve_name
    return isinstance(obj, type)


def _reason(error: Exception, call: tuple[Any, ...] = ()) -> str:
    if call and type(call[0]) is Placeholder:
        return call[0].__saved__.reason
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
