"""All the state of a tensor or an Arrow array counts in its fingerprint."""

import multiprocessing

import pytest

from safepickle import UnpicklableError, fingerprint


def tensor_makers(torch):
    def hooked(number):
        weight = torch.ones(1, requires_grad=True)
        weight.register_post_accumulate_grad_hook(lambda own: own.grad.mul_(number))
        return weight

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, value, number):
            context.save_for_backward(torch.tensor(number))
            return value.clone()

    def zero():
        return torch.zeros(2, requires_grad=True)

    def spent(number):
        total = (zero().exp() * number).sum()
        total.backward()
        return total

    return [
        hooked,
        spent,
        lambda number: zero() * number,
        lambda number: zero() * torch.full((2,), number),
        lambda number: Scaled.apply(zero(), number),
        lambda number: torch.ones(4, 4).to_sparse_bsr((number, number)),
        lambda number: torch.ones(4, 4).to_sparse_bsc((number, number)),
        lambda number: torch.ones(2, 2).to_sparse(number // 2),
        lambda number: torch.sparse_coo_tensor([[0, 0]], [number, 9 - number], (1,)),
        lambda number: torch.nested.nested_tensor([torch.ones(number), torch.ones(1)]),
        lambda number: torch.inference_mode(number == 2)(torch.ones)(1),
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")  # sparse and nested tensors are in beta
def test_tensors():
    for index, make in enumerate(tensor_makers(pytest.importorskip("torch"))):
        assert fingerprint(make(2)) == fingerprint(make(2)) != fingerprint(make(4)), index


def test_arrow_types_within_each_other():
    pa = pytest.importorskip("pyarrow")
    offsets, mask = pa.array([0, 1, 2, 3], pa.int32()), pa.array([False, True, False])
    codes = pa.array([0, 1, 0], pa.int8())
    leaves = [
        lambda number: pa.array([1, None, number], pa.time64("ns")),
        lambda number: pa.array(["a", None, str(number) * 20], pa.string_view()),
        lambda number: pa.array(["a", None, str(number)]).dictionary_encode("encode"),
    ]
    wrappers = [
        lambda inner: inner,
        lambda inner: pa.ListArray.from_arrays(offsets, inner, mask=mask),
        lambda inner: pa.ListViewArray.from_arrays([0, 1, 2], [1, 1, 1], inner, mask=mask),
        lambda inner: pa.FixedSizeListArray.from_arrays(inner, 1, mask=mask),
        lambda inner: pa.StructArray.from_arrays([inner], ["a"], mask=mask),
        lambda inner: pa.MapArray.from_arrays([0, None, 2, 3], ["a", "b", "c"], inner),
        lambda inner: pa.DictionaryArray.from_arrays([0, None, 2], inner),
        lambda inner: pa.UnionArray.from_sparse(codes, [inner, pa.array([1, 2, 3])]),
        lambda inner: pa.UnionArray.from_dense(codes, offsets[:3], [inner, pa.array([1, 2])]),
    ]

    def runs(inner):
        is_nested = pa.types.is_run_end_encoded(inner.type)  # which Arrow forbids
        return inner if is_nested else pa.RunEndEncodedArray.from_arrays([1, 2, 3], inner)

    for leaf in leaves:
        for inside in (*wrappers, runs):
            for outside in (*wrappers, runs):
                one, same, other = (outside(inside(leaf(number))) for number in (2, 2, 4))
                keys = [fingerprint(pa.chunked_array([a[:1], a[1:]])) for a in (one, same, other)]
                assert keys[0] == keys[1] != keys[2], one.type
                assert fingerprint(one[:2]) == fingerprint(same[:2]), one.type
                assert fingerprint(one[2:]) != fingerprint(other[2:]), one.type
                assert fingerprint(one[:0]) != fingerprint(pa.chunked_array([], one.type))


def test_a_librarys_error_is_a_refusal_with_its_path():
    parts = [multiprocessing.Lock()]  # its hook raises RuntimeError
    with pytest.raises(UnpicklableError) as refusal:
        fingerprint(parts)
    assert refusal.value.culprits[0].path == "parts[0]"
