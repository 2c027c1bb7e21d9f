"""Views are read in place, and give the bits that their dense copies do: on the card, or else in the emulator."""

import contextlib
import functools

import pytest
import torch

import cubind as cb
from cubind._adapters.torch import eager
from tests.adapters.torch.ops import normal

BACKENDS = ("tuned", "portable")


@pytest.fixture
def copies(device, monkeypatch):
    """The shapes of the tensors that get copied."""

    def copy(tensor):
        shapes.append(tuple(tensor.shape))
        return tensor.clone(memory_format=torch.contiguous_format)

    shapes = []
    monkeypatch.setattr(eager, "dense_copy", copy)
    monkeypatch.setattr(eager, "FRAMEWORK", eager.describe_framework(torch.Tensor.__dlpack_c_exchange_api__))
    monkeypatch.setenv("CUBIND_TUNING_DIR", f"/no/tables/{id(shapes)}")  # Other settings forget the earlier calls.
    eager.forget_plans()
    with contextlib.nullcontext() if device != "cpu" else cb.emulate("sm_90a", sm_count=2):
        yield shapes
    eager.forget_plans()


def fused(device, length, dim):
    """Slices of one projection, and a cotangent that is a slice too."""
    qkv, wider = normal(device, (2, length, 4, dim), (2, length, 3, dim))
    return qkv[:, :, :2], qkv[:, :, 2:3], qkv[:, :, 3:], wider[:, :, 1:]


def mixed(device, length, dim):
    """Each lies in an order of its own. Past the length, the cache of keys holds NaN."""
    q, cache, v, cotangent = normal(
        device, (length, 2, 2, dim), *[(2, 2, n, dim) for n in (length + 9, length, length)]
    )
    cache[:, :, length:] = torch.nan
    return q.transpose(0, 1), cache[:, :, :length].transpose(1, 2), v.transpose(1, 2), cotangent.transpose(1, 2)


def broadcast(device, length, dim):
    q, k, v, cotangent = normal(device, (1, length, 2, dim + 8), (2, length, 1, dim), (1, length, 2, dim), (dim,))
    shape = (2, length, 2, dim)
    return q[..., 8:].expand(shape), k.expand(shape), v.expand(shape), cotangent.expand(shape)


def with_gradients(attend, q, k, v, cotangent):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*leaves)
    return out, *torch.autograd.grad(out, leaves, cotangent)


def assert_as_dense(function, views):
    """The second call is a repeat, which takes another path."""
    expected = function(*(x.contiguous() for x in views))
    for _ in range(2):
        results = function(*views)
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
    return results


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("make", "length"),
    [
        (mixed, 70),
        (broadcast, 70),
        *(pytest.param(*each, marks=pytest.mark.long) for each in [(fused, 70), (mixed, 270)]),
    ],
)
def test_attention_reads_views(device, copies, backend, make, length):
    attend = functools.partial(cb.attention, causal=True, deterministic=True, backend=backend)
    views = make(device, length, 64)
    out, *gradients = assert_as_dense(functools.partial(with_gradients, attend), views)
    assert not copies
    assert out.is_contiguous()
    if make is mixed:
        assert gradients[0].transpose(0, 1).is_contiguous()
        assert all(each.transpose(1, 2).is_contiguous() for each in gradients[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("make", [fused, mixed, broadcast])
@pytest.mark.parametrize(("length", "dim"), [(49, 32), (1100, 64), (1100, 128), (600, 192), (600, 256), (300, 512)])
@pytest.mark.parametrize("options", [{}, {"layout": "bhsd"}, {"layout": "bhsd", "causal": True, "window": (100, 0)}])
def test_every_kernel_reads_views(device, copies, make, length, dim, options):
    function = functools.partial(with_gradients, functools.partial(cb.attention, **options))
    views = [x.transpose(1, 2) if options else x for x in make(device, length, dim)]
    torch.testing.assert_close(function(*views), function(*(x.contiguous() for x in views)), rtol=2**-7, atol=2**-9)
    assert not copies


def test_with_heads_first_the_result_lies_as_q_does(device, copies):
    attend = functools.partial(cb.attention, layout="bhsd", causal=True, deterministic=True)
    views = [x.transpose(1, 2) for x in normal(device, *[(2, 70, 2, 64)] * 4)]
    results = assert_as_dense(functools.partial(with_gradients, attend), views)
    assert all(each.transpose(1, 2).is_contiguous() for each in results)
    assert not copies


@pytest.mark.long
def test_varlen_reads_views(device, copies):
    offsets = torch.tensor([0, 30, 70], dtype=torch.int32, device=device)
    attend = functools.partial(cb.attention, q_offsets=offsets, causal=True, deterministic=True)
    assert_as_dense(functools.partial(with_gradients, attend), [x[0] for x in fused(device, 70, 64)])
    assert not copies


def test_rows_that_are_not_aligned_or_dense_are_copied(device, copies):
    wide, every_other, odd = normal(device, (2, 70, 2, 72), (2, 70, 1, 128), (2, 70, 1, 68))
    views = wide[..., 4:68], every_other[..., ::2], odd[..., :64]
    assert_as_dense(functools.partial(cb.attention, causal=True), views)
    assert len(copies) == 2 * 3


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("pool", ["halves of each page", "halves of each token", "heads first", "unlike"])
def test_paged_attention_reads_pools(device, copies, backend, pool):
    qkv, by_page, by_token, by_head = normal(
        device, (2, 2, 8, 64), (7, 2, 32, 2, 64), (7, 32, 2, 2, 64), (2, 7, 2, 32, 64)
    )
    k, v = {
        "halves of each page": by_page.unbind(1),
        "halves of each token": by_token.unbind(2),
        "heads first": by_head.transpose(2, 3).unbind(0),
        "unlike": (by_page[:, 0], by_token[:, :, 1]),
    }[pool]
    table, lengths = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([[6, 0, 3], [2, 5, 1]], [90, 41]))
    assert_as_dense(lambda *views: cb.paged_attention(*views, table, lengths, backend=backend), (qkv[:, :, :4], k, v))
    assert bool(copies) == (pool == "unlike")


def test_a_compiled_function_reads_views(device, copies):
    attend = functools.partial(cb.attention, causal=True, deterministic=True)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    views = mixed(device, 270, 64)
    torch.testing.assert_close(with_gradients(compiled, *views), with_gradients(attend, *views), rtol=0, atol=0)
    assert not copies


@pytest.mark.parametrize("heads_first", [False, True])
def test_the_transformers_adapter_copies_nothing(device, copies, heads_first):
    transformers = pytest.importorskip("transformers")
    layer = functools.partial(transformers.AttentionInterface()[cb.transformers.register(deterministic=True)], None)
    q, k, v, cotangent = fused(device, 70, 64)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    views = q.contiguous() if heads_first else q, k, v, cotangent

    def step(*views):
        return with_gradients(lambda *qkv: layer(*qkv, is_causal=True)[0], *views)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = step(*views)[0]
    assert not {"aten::copy_", "aten::clone"} & {event.name for event in profile.events()}
    assert torch.equal(out, cb.attention(q, k, v, layout="bhsd", causal=True).transpose(1, 2))
