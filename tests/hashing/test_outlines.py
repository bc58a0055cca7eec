"""Outlines, and the differences between them."""

import collections
import json
import types

import pytest
from support import run_script

from safepickle import fingerprint, fingerprint_diff, fingerprint_outline


def stored(obj):
    return json.loads(json.dumps(fingerprint_outline(obj), sort_keys=True))


def diff(a, b):
    return list(map(str, fingerprint_diff(stored(a), stored(b))))


def step(options):
    return lambda text: text[: options["width"]]


def ring(value):
    items = [value]
    items.append(items)
    return items


def nest(value):
    for _ in range(3000):
        value = [value]
    return value


SHARED = [1]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (1, 1.0, ["obj: changed"]),
        ([1], (1,), ["obj: changed"]),
        ([1], [1, 2], ["obj[1]: only in the second"]),
        ({"a": 1, "b": 2}, {"b": 2}, ["obj[<key 0>]: only in the first"]),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, ["obj: its keys or their order changed"]),
        ([{1, 2}], [{1, 3}], ["obj[0]: changed"]),
        (ring(1), ring(2), ["obj[0]: changed"]),
        ([SHARED, SHARED], [[1], [1]], ["obj[1]: changed"]),
        ([[0] * 500, 1], [[0] * 501, 1], ["obj[0]: changed"]),
        (step({"width": 1}), step({"width": 2}), ["obj.<closure>.options['width']: changed"]),
    ],
)
def test_a_change_is_reported_at_its_place(a, b, expected):
    assert diff(a, b) == expected
    assert diff(a, a) == fingerprint_diff(stored(b), b) == []
    assert stored(a)["fingerprint"] == fingerprint(a)


def test_an_outline_holds_no_values_and_no_keys_that_are_data():
    secret = "hunter2"
    holder = types.SimpleNamespace(token=secret, **{f"sk-{secret}": 1})
    keys = {secret: 1, (secret,): 2, secret.encode(): 3, 987654321987: 4, secret * 500: 5}
    data = [holder, keys, {secret}, collections.OrderedDict(keys), step(keys)]
    text = json.dumps(fingerprint_outline(data))
    assert secret not in text and "987654321987" not in text and ".token" in text


def test_a_live_object_lends_its_keys():
    outline, live = stored({"rate": 1}), {"rate": 2}
    assert fingerprint_diff(outline, live) == [("outline['rate']", "changed")]
    assert fingerprint_diff(live, outline) == [("live['rate']", "changed")]


def test_large_and_deep_data_has_a_small_outline_that_misses_nothing():
    rows = [[[row, column] for column in range(150)] for row in range(150)]
    before = stored(rows)
    rows[149][149][0] = None
    assert len(json.dumps(before)) < 2_000_000
    assert fingerprint_diff(before, stored(rows)) == [("before[149]", "changed")]
    assert len(diff(nest(1), nest(2))) == 1


def test_another_release_is_named():
    other = {**stored(1), "fingerprint": "0" * 32, "release": ["cpython-39", "0.0.1"]}
    ((_, reason),) = fingerprint_diff(other, 1)
    assert reason.startswith("cpython-39 with safepickle 0.0.1 != ")


@pytest.mark.parametrize("damage", [{"root": None}, {"root": {}}, {"safepickle_outline": 99}])
def test_a_damaged_outline_is_refused(damage):
    with pytest.raises(ValueError, match="outline"):
        fingerprint_diff({**stored([1]), **damage}, [2])


def test_outlines_of_two_processes_differ_only_by_the_edit(tmp_path):
    script = """
        import json, safepickle
        WORDS, LIMIT = {"a", "an", "the", ("of", "on")}, NUMBER
        def keep(word): return word not in WORDS and len(word) < LIMIT
        def clean(text): return [word for word in text.split() if keep(word)]
        print(json.dumps(safepickle.fingerprint_outline(clean)))
    """
    old, new = (
        json.loads(run_script(script.replace("NUMBER", n), tmp_path, env={"PYTHONHASHSEED": n}))
        for n in "12"
    )
    assert fingerprint_diff(old, new) == [("old.<globals>.keep.<globals>.LIMIT", "changed")]
