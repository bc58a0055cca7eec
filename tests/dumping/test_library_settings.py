"""Libraries' objects keep their settings, and drop only what is live."""

import io
import warnings

import pytest

import safepickle
from safepickle import copy


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def etree():
    return pytest.importorskip("lxml.etree")


@pytest.fixture(params=["tensor", "parameter", "subclass"])
def weight(request, torch):
    class Weight(torch.nn.Parameter):
        pass

    kinds = {"tensor": torch.Tensor.requires_grad_, "parameter": torch.nn.Parameter}
    return kinds.get(request.param, Weight)(torch.ones(2))


@pytest.mark.parametrize("name", ["float64", None])
@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_gradients_dtype_is_kept(torch, weight, name, has_gradient):
    if not hasattr(weight, "grad_dtype"):
        pytest.skip("this torch has no grad_dtype")
    weight.grad_dtype = name and getattr(torch, name)
    weight.grad = torch.ones(2, dtype=torch.float64) if has_gradient else None
    again = copy(weight)
    assert again.grad_dtype == weight.grad_dtype and repr(again.grad) == repr(weight.grad)


def test_a_tensors_hooks_are_kept(torch, weight, monkeypatch):
    weight.register_hook(lambda gradient: gradient * 2)
    handle = weight.register_hook(lambda gradient: gradient * 100)
    weight.register_hook(torch.utils.hooks.unserializable_hook(lambda gradient: gradient * 7))
    weight.register_post_accumulate_grad_hook(lambda tensor: setattr(tensor, "seen", True))
    handle.remove()
    monkeypatch.setattr(type(handle), "next_id", handle.id - 1)  # as in a new process
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        again = copy(weight)
    again.register_hook(lambda gradient: gradient * 3)
    again.sum().backward()
    assert again.grad.tolist() == [6, 6] and again.seen


def test_a_retained_gradient_is_kept(weight):
    inner = weight * 2
    inner.retain_grad()
    inner.sum().backward()
    assert copy(inner).grad.tolist() == [1, 1]


def test_a_gradient_that_could_not_load_is_refused(weight):
    weight.sum().backward()
    weight.data = weight.data[:1]
    with pytest.raises(safepickle.UnpicklableError, match="gradient"):
        safepickle.dumps(weight)


def shown(root):
    info = root.getroottree().docinfo
    nodes = [*root.itersiblings(preceding=True), *root.iter()]
    about = info.encoding, info.xml_version, info.standalone, info.URL, info.doctype
    return about, [(type(node), node.sourceline, node.base, node.text) for node in nodes]


@pytest.mark.parametrize("encoding", ["UTF-8", "ISO-8859-1", "UTF-16"])
@pytest.mark.parametrize("options", [{}, {"remove_blank_text": True}, {"resolve_entities": False}])
@pytest.mark.parametrize("gap", [1, 70_000])
def test_xml_keeps_its_lines_and_declaration(etree, encoding, options, gap):
    text = (
        f'<?xml version="1.0" encoding="{encoding}" standalone="yes"?>\n'
        '<!DOCTYPE r [<!ENTITY e "x">]>\n\n<!--first-->\n<r\n a="1">\n<a>&e;</a><!-- <b> -->'
        + "\n" * gap
        + '<a\n b=">">é</a>\n<a\n\n>&#8364;</a>\n</r>'
    )
    root = etree.fromstring(text.encode(encoding), etree.XMLParser(**options), base_url="d/r.xml")
    root.insert(0, etree.Element("added"))
    assert shown(copy(root)) == shown(root)


@pytest.mark.parametrize("encode", [str, str.encode])
@pytest.mark.parametrize("head", ["", '<meta charset="windows-1252">'])
@pytest.mark.parametrize("change", ["none", "long", "misplaced"])
def test_html_keeps_its_lines_and_encoding(encode, head, change):
    html = pytest.importorskip("lxml.html")
    rows = "<p>a</p>\n" * 3 + "\n" * (65_525 if change == "long" else 0) + "<p>é</p>\n" * 9
    root = html.document_fromstring(encode(f"\n\n<html\n><head>{head}</head><body>{rows}"))
    if change == "misplaced":
        root.body[0].append(html.Element("div"))
    assert shown(copy(root)) == shown(root)


def test_xml_that_takes_defaults_from_a_dtd_file_is_refused(etree, tmp_path):
    (tmp_path / "r.dtd").write_text('<!ATTLIST r a CDATA "1">')
    (tmp_path / "r.xml").write_text('<!DOCTYPE r SYSTEM "r.dtd"><r/>')
    root = etree.parse(tmp_path / "r.xml", etree.XMLParser(load_dtd=True)).getroot()
    assert root.get("a") == "1"
    with pytest.raises(safepickle.UnpicklableError, match="cannot be made again"):
        safepickle.dumps(root)


@pytest.mark.parametrize(
    "options",
    [
        {"libver": "latest", "locking": True, "meta_block_size": 4096},
        {"alignment_threshold": 8, "alignment_interval": 16, "locking": False},
        {"page_buf_size": 1 << 14, "min_meta_keep": 10, "rdcc_nbytes": 99},
    ],
    ids=str,
)
def test_an_hdf5_file_keeps_its_options(tmp_path, options):
    h5py = pytest.importorskip("h5py")

    def settings(file):
        names = "alignment cache file_locking libver_bounds meta_block_size page_buffer_size"
        return [getattr(file.id.get_access_plist(), f"get_{name}")() for name in names.split()]

    h5py.File(tmp_path / "d.h5", "w", fs_strategy="page").close()
    with h5py.File(tmp_path / "d.h5", **options) as file:
        payload, wanted = safepickle.dumps(file), settings(file)
    with safepickle.loads(payload) as file:
        assert settings(file) == wanted


def test_an_hdf5_dataset_finds_its_external_data(tmp_path):
    h5py = pytest.importorskip("h5py")
    (tmp_path / "raw").write_bytes(b"\1\2")
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file.create_dataset("d", (2,), "u1", external=[("raw", 0, 2)])
    with h5py.File(tmp_path / "d.h5") as file:
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        access.set_efile_prefix(bytes(tmp_path))
        payload = safepickle.dumps(h5py.Dataset(h5py.h5d.open(file.id, b"d", access)))
    assert safepickle.loads(payload)[:].tolist() == [1, 2]


@pytest.mark.parametrize("kind", ["FileLock", "SoftFileLock", "AsyncFileLock"])
def test_a_file_locks_subclass_keeps_its_settings(tmp_path, kind):
    class Named(getattr(pytest.importorskip("filelock"), kind)):
        def __init__(self, path, **options):
            super().__init__(f"{path}.lock", timeout=4, mode=0o600, thread_local=False)
            self.name = "mine"

    lock = Named(tmp_path / "a")
    lock.blocking = False
    again = copy(lock)
    assert (again.lock_file, again.name) == (lock.lock_file, "mine")
    assert (again.timeout, again.mode, again.blocking) == (4, 0o600, False)


@pytest.mark.parametrize("kind", ["PrintLogger", "WriteLogger", "BytesLogger"])
def test_a_structlog_writer_keeps_its_name(kind):
    file, text = (io.BytesIO(), b"a") if kind == "BytesLogger" else (io.StringIO(), "a")
    logger = getattr(pytest.importorskip("structlog"), kind)(file)
    logger.name = "mine"
    file, logger = copy((file, logger))
    logger.info(text)
    assert logger.name == "mine" and file.getvalue().strip() == text


def test_a_tokenizer_keeps_its_attributes():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.language = "fr"
    assert copy(tokenizer).language == "fr"


@pytest.mark.parametrize("kind", ["List", "Dict"])
def test_a_numba_containers_subclass_keeps_its_attributes(kind):
    class Named(getattr(pytest.importorskip("numba.typed"), kind)):
        def __init__(self, name):
            super().__init__()
            self.name = name

    assert copy(Named("mine")).name == "mine"


def test_a_proxy_keeps_its_slots():
    class Counted(pytest.importorskip("wrapt").ObjectProxy):
        __slots__ = ("_self_count",)

    proxy = Counted([1])
    proxy._self_count = 3
    assert copy(proxy)._self_count == 3


def test_xml_that_was_never_parsed_has_no_lines(etree):
    root = etree.Element("é")
    root.append(etree.Comment("€"))
    assert shown(copy(root))[1] == shown(root)[1]
