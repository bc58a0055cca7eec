"""Loading under `allow=`: a scan of the whole payload, then a load that checks each name again."""

from __future__ import annotations

import collections
import io
import pickle
import traceback
from collections.abc import Callable
from typing import IO, Any, ClassVar, NoReturn

from safepickle.errors import LoadError, printable, type_name
from safepickle.loading import error_messages, opcodes
from safepickle.loading.cautious.allowing import GuardedFinder
from safepickle.loading.readers import BufferReader, WatchedFile

_PythonUnpickler: Any = pickle._Unpickler
_NativeUnpickler: Any = pickle.Unpickler
_PLAIN_NEW: Any = object.__new__
_Handler = Callable[[Any], None]
_CONTAINER_OPCODES = (
    pickle.EMPTY_DICT,
    pickle.EMPTY_LIST,
    pickle.EMPTY_SET,
    pickle.DICT,
    pickle.LIST,
)


class CheckedLoader:
    """Keeps what the payloads of one stream share."""

    def __init__(self, finder: GuardedFinder, options: dict[str, Any]) -> None:
        self._finder = finder
        buffers = options["buffers"]
        self._options = {**options, "buffers": None if buffers is None else iter(buffers)}
        self._scan_memo: dict[int, Any] = {}
        self._memo: Any = {}

    def load_from(self, source: BufferReader | WatchedFile, owner: Any) -> Any:
        """Load the next payload. `owner` supplies `find_class` and `persistent_load`."""
        is_first = not self._scan_memo
        payload, survey = self._scanned(source)
        self._finder.start(survey)
        try:
            if is_first and survey.is_plain and not survey.has_sparse_memo:
                return self._load_plain(payload)
            return self._load_checked(payload, owner)
        except Exception as error:
            if error_messages.is_damage(error) and _is_from_an_opcode(error):
                raise error_messages.damaged(error) from None
            error_messages.advise(error)
            raise

    def _scanned(self, source: BufferReader | WatchedFile) -> tuple[IO[bytes], opcodes.Survey]:
        """Scan a payload, and keep the scanned bytes to load, in case the file changes."""
        file: Any = source.as_file() if isinstance(source, BufferReader) else _Recorder(source)
        try:
            survey = opcodes.survey_to_load(file, self._options["fix_imports"], self._scan_memo)
        except LoadError:
            if source.has_started:
                raise
            raise EOFError("Ran out of input") from None
        payload = file.record if isinstance(file, _Recorder) else file
        payload.seek(0)
        return payload, survey

    def _load_plain(self, payload: IO[bytes]) -> Any:
        """Load in C a payload that has no import and no call, and so reaches nothing shared."""
        unpickler = _PlainUnpickler(payload, **self._options)
        self._memo = unpickler.memo  # a proxy, which is copied only if another payload follows
        return unpickler.load()

    def _load_checked(self, payload: IO[bytes], owner: Any) -> Any:
        if type(self._memo) is not dict:
            self._memo = self._memo.copy()
        unpickler = _Unpickler(payload, **self._options)
        unpickler.owner, unpickler.memo, unpickler.nesting = owner, self._memo, self._finder.nesting
        unpickler.ownership, unpickler.budget = self._finder.ownership, self._finder.budget
        return unpickler.load()


class _Recorder:
    """Keeps a copy of what is read from a file."""

    def __init__(self, file: WatchedFile) -> None:
        self._file = file
        self.record = io.BytesIO()

    def read(self, size: int) -> bytes:
        return self._kept(self._file.read(size))

    def readline(self) -> bytes:
        return self._kept(self._file.readline())

    def _kept(self, data: bytes) -> bytes:
        self.record.write(data)
        return data


class _PlainUnpickler(_NativeUnpickler):  # type: ignore[misc]
    """The C unpickler, for a payload in which the scan found no name. It refuses any name."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise LoadError(f"this pickle hides the name {printable(f'{module}.{name}')}")


def _stock(opcode: bytes) -> _Handler:
    return _PythonUnpickler.dispatch[opcode[0]]  # type: ignore[no-any-return]


def _making_container(opcode: bytes) -> _Handler:
    make = _stock(opcode)

    def handler(self: _Unpickler) -> None:
        make(self)
        self.ownership.made[id(self.stack[-1])] = self.stack[-1]

    return handler


def _making_tuple(opcode: bytes) -> _Handler:
    make = _stock(opcode)

    def handler(self: _Unpickler) -> None:
        make(self)
        self.nesting.measure(self.stack[-1], self.stack[-1])

    return handler


def _adding_items(opcode: bytes) -> _Handler:
    """A handler that first checks that the payload may add items to the container."""
    add, count = _stock(opcode), opcodes.values_taken(opcode)

    def handler(self: _Unpickler) -> None:
        target = self.stack[-1 - count] if count else self.metastack[-1][-1]
        if type(target) not in (dict, list, set) or id(target) not in self.ownership.made:
            self.ownership.check_items(target)
            if issubclass(type(target), collections.deque):
                self.nesting.measure(target, self.stack[-count:] if count else self.stack)
        add(self)

    return handler


class _Unpickler(_PythonUnpickler):  # type: ignore[misc]
    """The pure-Python unpickler, with a check on each name, call and change to an object.

    The one in C has no hook for BUILD, and takes extension codes from a cache unasked.
    """

    def find_class(self, module: str, name: str) -> Any:
        if self.proto < 3 and self.fix_imports:
            module, name = opcodes.modern_name(module, name)
        return self._from_owner(self.owner.find_class, module, name)

    def get_extension(self, code: int) -> None:
        name = opcodes.extension_name(code)
        if name is None:
            raise LoadError(f"this pickle uses extension code {code}, which is not registered")
        self.append(self._from_owner(self.owner.find_class, *name))

    def persistent_load(self, key: Any) -> Any:
        if not hasattr(self.owner, "persistent_load"):
            raise LoadError("this pickle has a persistent id, and there is no persistent_load")
        return self._from_owner(self.owner.persistent_load, key)

    def _from_owner(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        found = _run(hook, arguments, {})
        self.ownership.note_shared(found)
        return found

    def _call(self, maker: Any, function: Any, arguments: Any, keywords: dict[str, Any]) -> None:
        """Call `function` and push its result.

        `maker` is the function itself, or the class whose `__new__` it is.
        """
        if not callable(function) or not isinstance(arguments, tuple):
            kinds = (printable(type_name(type(part))) for part in (function, arguments))
            raise LoadError("the pickle is damaged: it calls a {} with a {}".format(*kinds))
        self.budget.spend(len(arguments))
        holder = [_run(function, arguments, keywords)]
        self.ownership.note_result(holder, maker, arguments)
        self.append(holder[0])
        if type(holder[0]).__new__ is not _PLAIN_NEW:  # plain instances nest safely
            self.nesting.measure(holder[0])

    def _new(self, cls: Any, arguments: Any, keywords: Any) -> None:
        if not (isinstance(cls, type) and isinstance(arguments, tuple) and type(keywords) is dict):
            raise LoadError("the pickle is damaged: it makes an object of no class or arguments")
        self._call(cls, cls.__new__, (cls, *arguments), keywords)

    def _instantiate(self, cls: Any, arguments: list[Any]) -> None:
        if arguments or not isinstance(cls, type) or hasattr(cls, "__getinitargs__"):
            self._call(cls, cls, tuple(arguments), {})
        else:
            self._new(cls, (), {})

    def load_reduce(self) -> None:
        arguments, function = self.stack.pop(), self.stack.pop()
        self._call(function, function, arguments, {})

    def load_newobj(self) -> None:
        arguments, cls = self.stack.pop(), self.stack.pop()
        self._new(cls, arguments, {})

    def load_newobj_ex(self) -> None:
        keywords, arguments, cls = self.stack.pop(), self.stack.pop(), self.stack.pop()
        self._new(cls, arguments, keywords)

    def load_build(self) -> None:
        target, state = self.stack[-2:]
        self.budget.spend_on(state)
        if self.ownership.is_needless(target, state):
            self.stack.pop()
            return
        self.ownership.check_state(target, state)
        if hasattr(type(target), "__setstate__"):
            _run(self.stack[-2].__setstate__, (self.stack.pop(),), {})
        else:
            _PythonUnpickler.load_build(self)

    dispatch: ClassVar[dict[int, _Handler]] = {
        **_PythonUnpickler.dispatch,
        **{opcode[0]: _making_container(opcode) for opcode in _CONTAINER_OPCODES},
        **{opcode[0]: _making_tuple(opcode) for opcode in opcodes.TUPLE_MAKERS},
        **{opcode[0]: _adding_items(opcode) for opcode in opcodes.ITEM_ADDERS},
        pickle.REDUCE[0]: load_reduce,
        pickle.NEWOBJ[0]: load_newobj,
        pickle.NEWOBJ_EX[0]: load_newobj_ex,
        pickle.BUILD[0]: load_build,
    }


def _run(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Call out of the unpickler. This frame marks such a call in a traceback, even one into C."""
    return function(*arguments, **keywords)


def _is_from_an_opcode(error: Exception) -> bool:
    return all(
        frame.f_globals.get("__name__") in (__name__, "pickle")
        and frame.f_code is not _run.__code__
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )
