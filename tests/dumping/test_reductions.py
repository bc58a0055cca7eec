"""A reduction that pickle rejects is refused, and a mixin's reducer is asked."""

import copyreg
import io
import pickle

import pytest
from corpus.ways import dumps_with_own_stack

import safepickle


class Reduces:
    def __init__(self, reduction):
        self.reduction = reduction

    def __reduce_ex__(self, protocol):
        return self.reduction()


REJECTED = {
    "none": lambda: None,
    "setter": lambda: (list, (), "state", None, None, 42),
    "another-class": lambda: (copyreg.__newobj__, (dict,)),
    "no-class": lambda: (copyreg.__newobj__, ()),
    "keywords": lambda: (copyreg.__newobj_ex__, (Reduces, (), [])),
    "too-few": lambda: (copyreg.__newobj_ex__, (Reduces, ())),
    "items": lambda: (list, (), None, [1]),
    "pairs": lambda: (dict, (), None, None, [(1, 2)]),
    "pair": lambda: (dict, (), None, None, iter(["ab"])),
}


@pytest.mark.parametrize("name", REJECTED)
@pytest.mark.parametrize(
    "dumps",
    [safepickle.dumps, dumps_with_own_stack, lambda *a: safepickle.dumps(*a, backend="dill")],
    ids=["dumps", "walker", "dill"],
)
def test_what_pickle_rejects_is_refused(dumps, name):
    obj = [Reduces(REJECTED[name])]
    with pytest.raises((pickle.PicklingError, TypeError)):
        pickle.dumps(obj, 5)
    with pytest.raises(safepickle.UnpicklableError, match=r"\[0\].*its reducer must"):
        dumps(obj, 5)


@pytest.mark.parametrize("base", [safepickle.Pickler, safepickle.DillPickler])
def test_a_later_mixin_comes_before_our_reducers(base):
    class Redacting:
        def reducer_override(self, obj):
            return (str, ("hidden",)) if type(obj) is Reduces else NotImplemented

    file = io.BytesIO()
    type("Mixed", (base, Redacting), {})(file).dump([Reduces(None), lambda: 1])
    secret, function = pickle.loads(file.getvalue())
    assert (secret, function()) == ("hidden", 1)
