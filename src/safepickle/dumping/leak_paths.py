"""The refusal of a payload that holds credentials: where each is, and never what it is."""

from __future__ import annotations

import pickle
from collections.abc import Collection, Container, Iterable, Mapping

from safepickle.dumping import culprits
from safepickle.dumping.context import DumpContext
from safepickle.dumping.fast import Memo
from safepickle.dumping.hook_answers import HookAnswers
from safepickle.dumping.walker import Walker
from safepickle.errors import UnpicklableError
from safepickle.introspect.origins import package_of
from safepickle.reducers import credentials

_WAY_PAST = "or pass secrets=True to safepickle's save, dump or dump_module"
_IN_VARIABLE = "it holds the value of ${}; read that from os.environ where it is used, " + _WAY_PAST
_IN_CLIENT = "it holds a credential; make the client where it is used, " + _WAY_PAST

Variables = Mapping[str, str]  # for each credential, the name of its environment variable


def refuse(
    root: object,
    context: DumpContext,
    variables: Variables,
    allowed: Container[int],
    memo: Memo | None,
) -> None:
    """Raise with the paths to these variables' values, and to the clients not `allowed`.

    It returns only if the dump met a client in a part that it then did without.
    """
    search = _Search(HookAnswers(context, root, []), variables, allowed, memo)
    search.run(root)
    if not search.found:
        if not variables and (search.answers.replaced or context.dropped):
            return
        reason = _IN_VARIABLE.format(min(variables.values())) if variables else _IN_CLIENT
        search.found.append((culprits.Trail(root, None), reason))
    values = [*credentials.in_environment(), *search.clients_values]
    hidden = {way for value in values for way in credentials.spellings(value)}
    has_secret_key: dict[int, bool] = {}
    failures = {}
    for trail, reason in search.found:
        shown = _part_to_show(trail, hidden, has_secret_key)
        failures[shown.path(), reason] = culprits.Failure(shown, UnpicklableError(reason))
    raise culprits.error_for(list(failures.values()), culprits.root_name(root))


class _Search(Walker):
    """A dump to nowhere. As `persistent_id`, it is shown every object, strings included."""

    def __init__(
        self, answers: HookAnswers, variables: Variables, allowed: Container[int], memo: Memo | None
    ) -> None:
        super().__init__(answers, self._look_at, memo)
        self._variables = [(name, credentials.spellings(v)) for v, name in variables.items()]
        self._allowed = allowed

    def _start(self, only_looking: bool) -> None:
        super()._start(only_looking)
        self.found: list[tuple[culprits.Trail, str]] = []
        self.clients_values: set[str] = set()
        self._strings = dict.fromkeys(self._strings, len)  # there is no need to write these

    def _look_at(self, obj: object) -> None:
        reasons = [_IN_VARIABLE.format(n) for n, ways in self._variables if _has(obj, ways)]
        is_new = id(obj) not in self._allowed and id(obj) not in self.memo
        if is_new and (held := credentials.held_by(obj)):
            self.clients_values.update(held)
            reasons.append(_IN_CLIENT)
        if reasons:
            self.found.append(
                (culprits.Trail(obj, self._stack[-1] if self._stack else None), reasons[0])
            )


def _has(value: object, ways: Collection[bytes]) -> bool:
    if type(value) is str:
        value = value.encode(errors="surrogatepass")
    if type(value) is bytes and credentials.as_whole_string(value) in ways:
        return True
    is_binary = type(value) in (bytes, bytearray, pickle.PickleBuffer)
    return is_binary and credentials.is_in(value, ways)


def _part_to_show(
    trail: culprits.Trail, hidden: set[bytes], known: dict[int, bool]
) -> culprits.Trail:
    """The start of a trail: up to a client, whose insides say nothing to its user.

    A path spells out keys, so it also ends at the first dict that has a credential in one.
    """
    shown, above = trail, trail.parent
    while above is not None:
        obj = above.obj
        if id(obj) not in known:
            known[id(obj)] = issubclass(type(obj), dict) and _is_in_keys(dict.keys(obj), hidden)
        if known[id(obj)] or package_of(type(obj).__module__) in credentials.PACKAGES:
            shown = above
        above = above.parent
    return shown


def _is_in_keys(keys: Iterable[object], hidden: set[bytes]) -> bool:
    return any(
        _is_in_keys(key, hidden)
        if type(key) is tuple or type(key) is frozenset
        else _has(key, hidden)
        for key in keys
    )
