"""Under torch.autocast, a call equals that on inputs which were cast by hand."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cubind as cb
from cubind._op import entry
from tests.adapters.torch.ops import assert_same, normal, with_gradients


def integers(like, *values):
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def lists(q):
    return torch.arange(4, dtype=torch.int32, device=q.device).expand(*q.shape[:2], 4)


def moe(x, w_in, w_out, weights, **options):
    return cb.moe(x, w_in, w_out, integers(x, [0, 1]).expand(len(x), 2), weights, **options)


QKV = [(1, 16, 2, 64)] * 3
EXPERTS = [(8, 128), (2, 256, 128), (2, 128, 128), (8, 2)]
# Each op, the shapes of its float inputs, and how many of the first are cast. The others stay in float32.
CASES = {
    "attention": (lambda q, k, v, sinks: cb.attention(q, k, v=v, causal=True, sinks=sinks), [*QKV, (2,)], 3),
    "gather": (lambda q, k, v: cb.gather_attention(q, k, v, lists(q)[:, :, None]), QKV, 3),
    "index_scores": (lambda q, k, w: cb.index_scores(q, k, w, lists(q)), [QKV[0], (1, 16, 64), (1, 16, 2)], 2),
    "fp8": (cb.fp8.linear, [(2, 8, 128), (128, 128)], 1),
    "mxfp8": (cb.mxfp8.linear, [(32, 128), (128, 128)], 1),
    "grouped": (lambda x, w: cb.grouped_linear(x, w, integers(x, 3, 5)), [(8, 128), (2, 128, 128)], 1),
    "moe": (moe, EXPERTS, 1),
    "moe in fp8": (lambda *inputs: moe(*inputs, format="e4m3"), EXPERTS, 1),
}


def by_hand(op, count, dtype=torch.bfloat16):
    return lambda *inputs: op(*(x.to(dtype) for x in inputs[:count]), *inputs[count:])


def in_region(op, device):
    """The backward pass runs outside it."""
    return torch.autocast(device, torch.bfloat16)(op)


def assert_close(actual, expected):
    """On a GPU, attention adds its gradients in any order."""
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02)


def check_results_and_gradients(device, name):
    op, shapes, count = CASES[name]
    inputs = normal(device, *shapes, dtype=torch.float32)
    expected = with_gradients(by_hand(op, count), inputs)
    compare = assert_same if device == "cpu" or count == 1 else assert_close
    compare(with_gradients(in_region(op, device), inputs), expected)
    recomputed = in_region(lambda *inputs: checkpoint(op, *inputs, use_reentrant=False), device)
    compare(with_gradients(recomputed, inputs), expected)
    with torch.autocast(device, torch.bfloat16):
        compare(with_gradients(op, inputs), expected)


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name):
    check_results_and_gradients("cpu", name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["attention", "fp8", "moe"])
def test_results_and_gradients_on_a_gpu(name):
    check_results_and_gradients("cuda", name)


def test_ops_without_gradients():
    device = "cpu"
    q, pages, k, weights = normal(device, (1, 1, 2, 64), (2, 16, 1, 64), (1, 16, 64), (1, 1, 2), dtype=torch.float32)
    rest = integers(q, [1, 0]), integers(q, 20)
    in_fp8 = pages.to(torch.float8_e4m3fn)
    with torch.autocast(device, torch.bfloat16):
        results = [cb.paged_attention(q, each, each, *rest) for each in (pages, in_fp8)]
        results.append(cb.index_top_k(q, k, weights, 4))
    expected = [cb.paged_attention(q.bfloat16(), each, each, *rest) for each in (pages.bfloat16(), in_fp8)]
    assert_same(results, [*expected, cb.index_top_k(q.bfloat16(), k.bfloat16(), weights, 4)])


def test_a_repeat_follows_the_setting_and_stays_in_cpp(device, monkeypatch):
    (q,) = normal(device, QKV[0])

    def dtypes():
        settings = (torch.float16, True), (torch.float16, False), (torch.bfloat16, True)
        return [torch.autocast(device, *setting)(cb.attention)(q, q, q).dtype for setting in settings]

    assert dtypes() == [torch.float16, torch.bfloat16, torch.bfloat16]
    monkeypatch.setattr(entry, "call_and_remember", None)
    assert dtypes() == [torch.float16, torch.bfloat16, torch.bfloat16]


@pytest.mark.parametrize("name", ["attention", "fp8"])
def test_compiled(device, name):
    op, shapes, count = CASES[name]
    inputs = normal(device, *shapes, dtype=torch.float32)

    def inside(*inputs):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(op, *inputs, use_reentrant=False)

    torch.compiler.reset()
    expected = with_gradients(by_hand(op, count), inputs)
    around, inside = (torch.compile(each, fullgraph=True, backend="aot_eager") for each in (op, inside))
    assert_close(with_gradients(inside, inputs), expected)
    assert_close(with_gradients(in_region(around, device), inputs), expected)
    assert around(*(x.half() for x in inputs)).dtype == torch.float16


def test_what_is_not_cast(device):
    x, w = normal(device, (32, 32), (32, 32), dtype=torch.float32)
    assert_same(in_region(cb.mxfp8.quantize, device)(x).data, cb.mxfp8.quantize(x).data)
    with pytest.raises(cb.InvalidArgument, match=r"x is torch\.float64"):
        in_region(cb.fp8.linear, device)(x.double(), w)


def test_a_users_op_is_not_cast_nor_is_its_reference():
    @cb.op(outputs=lambda x: x, reference=lambda x: x @ x)
    def squared(plan, x, y):
        raise cb.Unsupported("only its reference runs")

    (x,) = normal("cpu", (8, 8), dtype=torch.float32)
    assert_same(in_region(squared, "cpu")(x), x @ x)
