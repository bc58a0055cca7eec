"""Files that older libraries wrote are loaded, or rescued. See `old_libraries/write.py`."""

import io
import pickle
import types
import zlib
from pathlib import Path

import pytest

import safepickle

np, joblib = pytest.importorskip("numpy"), pytest.importorskip("joblib")
SAMPLES = Path(__file__).parent / "old_libraries"
each_form = pytest.mark.parametrize("form", ["joblib", "compressed.joblib", "pkl"])
pytestmark = pytest.mark.filterwarnings("ignore:Trying to unpickle", "ignore::DeprecationWarning")


@each_form
def test_a_pipeline_loads(form):
    pytest.importorskip("sklearn")
    pipeline = safepickle.load(SAMPLES / f"pipeline.{form}")
    assert list(pipeline[0].mean_) == [1.5, 1.75] and list(pipeline[1].classes_) == [0, 1]


@each_form
def test_a_forest_is_rescued(form):
    pytest.importorskip("sklearn", "1.3")  # which changed the layout of a tree's nodes
    with pytest.raises(Exception, match="dtype"):
        safepickle.load(SAMPLES / f"forest.{form}")
    with pytest.warns(safepickle.LoadWarning, match=r"Tree \(2 objects\)"):
        forest = safepickle.load(SAMPLES / f"forest.{form}", missing="placeholder")
    assert type(forest).__name__ == "RandomForestClassifier"
    assert list(forest.estimators_[0].tree_.nodes["n_node_samples"]) == [4, 2, 2]


@each_form
def test_results_whose_class_is_gone(form):
    path = SAMPLES / f"results.{form}"
    with pytest.raises(AttributeError, match=r'rename=.*missing="placeholder"'):
        safepickle.load(path)
    renamed = safepickle.load(path, rename={"__main__.Prep": types.SimpleNamespace})
    assert type(renamed["steps"][0]) is types.SimpleNamespace
    with pytest.warns(safepickle.LoadWarning, match=r"__main__.Prep \(2 objects\)"):
        rescued = safepickle.load(path, missing="placeholder")
    for got in renamed, rescued:
        assert (got["prep"].scale, got["steps"][0].scale, *got["weights"]) == (2, 3, 0, 1, 2)


def test_arrays_are_mapped_beside_placeholders():
    with pytest.warns(safepickle.LoadWarning):
        got = safepickle.load(SAMPLES / "results.joblib", missing="placeholder", mmap_mode="r")
    assert type(got["weights"]) is np.memmap and list(got["weights"]) == [0, 1, 2]


@pytest.mark.parametrize("name", ["frame.pkl", "frame.pkl.zip"])
@pytest.mark.parametrize("missing", ["error", "placeholder"])
def test_a_frame_loads(name, missing):
    pytest.importorskip("pandas")
    frame = safepickle.load(SAMPLES / name, missing=missing)
    assert list(frame.loc[20])[:3] == [2, "b", "y"] and frame["day"][30].day == 3


def test_a_frame_is_rescued():
    pytest.importorskip("pandas", "2")
    data = (SAMPLES / "frame.pkl").read_bytes().replace(b"Int64Index", b"Int46Index")
    with pytest.warns(safepickle.LoadWarning, match="Int46Index"):
        frame = safepickle.loads(data, missing="placeholder")
    _, (_, index) = frame._mgr.__saved__.args
    assert list(index.__saved__.args[0]["data"]) == [10, 20, 30]


@pytest.mark.parametrize("package", [b"joblib", b"sklearn.externals.joblib"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_joblibs_forms_with_arrays_beside_the_file(tmp_path, package, is_compressed):
    np.save(tmp_path / "m_01.npy", [1, 2])
    data = pickle.dumps(joblib.numpy_pickle.NDArrayWrapper("m_01.npy", np.ndarray), 2)
    data = data.replace(b"cjoblib.", b"c%s." % package)
    if is_compressed:
        data = b"ZF" + hex(len(data)).ljust(19).encode() + zlib.compress(data)
    (tmp_path / "m").write_bytes(data)
    assert list(safepickle.load(tmp_path / "m")) == [1, 2]
    with pytest.raises(safepickle.LoadError, match="by its path"):
        safepickle.load(io.BytesIO(data))


def test_a_damaged_array_beside_a_file_of_joblibs(tmp_path):
    wrapper = joblib.numpy_pickle.ZNDArrayWrapper("m_01.npy.z", (np.ndarray, (0,), b"b"), ())
    (tmp_path / "m").write_bytes(pickle.dumps(wrapper, 2))
    (tmp_path / "m_01.npy.z").write_bytes(b"ZF" + b"0x8".ljust(19) + zlib.compress(bytes(8))[:-5])
    with pytest.raises(safepickle.LoadError, match="cannot be read"):
        safepickle.load(tmp_path / "m")
