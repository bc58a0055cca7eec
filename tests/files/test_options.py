"""`dump` and `save` treat options and hooks as `dumps` does."""

import inspect
import io
import sys
import types

import pytest

import safepickle

WRITERS = [safepickle.dump, safepickle.save]


def round_trip(write, obj, **options):
    file = io.BytesIO()
    write(obj, file, **options)
    return safepickle.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("write", WRITERS)
def test_each_option_of_dumps_is_a_parameter(write):
    own = inspect.signature(write).parameters
    for name, parameter in inspect.signature(safepickle.dumps).parameters.items():
        if (write, name) != (safepickle.save, "buffer_callback"):
            assert own[name].default == parameter.default


@pytest.mark.parametrize("write", WRITERS)
def test_the_picklers_table_counts_where_torch_is_imported(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", types.ModuleType("torch"))
    monkeypatch.setitem(safepickle.Pickler.dispatch_table, slice, lambda _: (str, ("mine",)))
    assert round_trip(write, slice(1)) == "mine"


@pytest.mark.parametrize("backend", ["cloudpickle", "dill"])
@pytest.mark.parametrize("write", WRITERS)
def test_hooks_that_fill_one_array_in_turn(write, backend):
    scratch = pytest.importorskip("numpy").zeros(30_000)

    class Part:
        def __init__(self, value):
            self.value = value

        def __getstate__(self):
            scratch[:] = self.value
            return {"value": scratch[:]}

    parts = round_trip(write, [Part(1), Part(2), Part(3)], backend=backend)
    assert [part.value[-1] for part in parts] == [1, 2, 3] and parts[0].value.flags.writeable
