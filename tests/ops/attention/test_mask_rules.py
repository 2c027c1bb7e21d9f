"""A builder's mask keeps its rule and its lengths, wherever it goes."""

import dataclasses
import io
import pickle

import jax
import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex

import cubind as cb
from tests.adapters.torch.ops import assert_same, normal, with_gradients
from tests.ops.attention.cases import check, normal_case
from tests.ops.attention.reference import allowed
from tests.promises.golden_programs import export, symbolic


def arrays(q_len, kv_len, batch=1):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((batch, length, 2, 8), np.float32) for length in (q_len, kv_len, kv_len)]


def plain(q, k, v, visible):
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5) * visible
    return np.einsum("bhqk,bkhd->bqhd", weights / np.maximum(weights.sum(-1, keepdims=True), 1e-30), v)


def band(batch, q_len, kv_len, window, global_keys, **rules):
    is_global = allowed(batch, q_len, kv_len, **rules) & (np.arange(kv_len) < global_keys)
    return allowed(batch, q_len, kv_len, window=window, **rules) | is_global


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, atol=2e-5)


def test_a_sliding_window_is_exact_to_the_token():
    rng = np.random.default_rng(0)
    for _ in range(150):
        q_len, kv_len = map(int, rng.integers(1, 330, 2))
        window, global_blocks = tuple(rng.choice([None, 0, 1, 63, 100, 2**40], 2)), int(rng.choice([0, 1, 2, 99]))
        rules = {"causal": bool(rng.integers(2)), "align": str(rng.choice(["top_left", "bottom_right"]))}
        mask = cb.BlockMask.sliding_window(q_len, window, 64, kv_len=kv_len, global_blocks=global_blocks, **rules)
        # In a longer cache, one entry has the length that the mask was built for.
        slots = kv_len + int(rng.choice([0, 70]))
        lengths = np.array([kv_len, *rng.integers(-5, slots + 5, 2)]) if slots > kv_len or rng.integers(2) else None
        inputs = arrays(q_len, slots, 3)
        visible = band(3, q_len, slots, window, 64 * global_blocks, kv_lengths=lengths, **rules)
        assert_close(cb.attention(*inputs, mask, kv_lengths=lengths), plain(*inputs, visible))


def test_the_rules_of_the_call_apply_on_top():
    inputs, mask = arrays(256, 256), cb.BlockMask.sliding_window(256, (20, 50), 64, global_blocks=1)
    visible = band(1, 256, 256, (20, 50), 64) & allowed(1, 256, 256, True, (150, None))
    assert_close(cb.attention(*inputs, mask, causal=True, window=(150, None)), plain(*inputs, visible))


@pytest.mark.parametrize("causal", [False, True])
def test_global_blocks_have_accurate_gradients(each_backend, causal):
    mask = cb.BlockMask.sliding_window(
        300, (70, 9), 64, kv_len=400, global_blocks=1, causal=causal, align="bottom_right"
    )
    ids = (np.arange(300)[None] // 280).astype(np.int32), np.zeros((1, 400), np.int32)  # The last queries see nothing.
    sinks = np.float32([-np.inf, 2])
    check(normal_case("global", (1, 300, 2, 64), (1, 400, 1, 64), mask, sinks=sinks, segment_ids=ids))


@pytest.mark.parametrize("window", [(64, 0), (70, None), (None, 9)])
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_align_places_a_window(each_backend, align, window):
    lengths = np.int32([400, 170])
    check(normal_case("aligned", (2, 130, 2, 64), (2, 400, 1, 64), window=window, align=align, kv_lengths=lengths))


def test_align_places_the_causal_rule():
    inputs = arrays(3, 9)
    assert_close(cb.attention(*inputs, causal=True, align="bottom_right"), plain(*inputs, np.tri(3, 9, 6)))


def through_torch_save(mask):
    torch.save(mask, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


JOURNEYS = {
    "replace": lambda mask: dataclasses.replace(mask, indices=torch.as_tensor(mask.indices)),
    "to_torch": lambda mask: mask.to("cpu"),
    "to_jax": lambda mask: mask.to("cpu").to(jax.devices()[0]),
    "pickle": lambda mask: pickle.loads(pickle.dumps(mask)),
    "torch_save": through_torch_save,
    "torch_save_tensors": lambda mask: through_torch_save(mask.to(torch.device("cpu"))),
    "jit": lambda mask: jax.jit(lambda same: same)(mask),
    "export": lambda mask: jax.export.deserialize(export(lambda same: same, mask).serialize()).call(mask),
}


@pytest.mark.parametrize("journey", JOURNEYS)
def test_a_mask_forgets_nothing_on_a_journey(journey):
    mask = JOURNEYS[journey](cb.BlockMask.sliding_window(256, (100, 0), 64, global_blocks=1, causal=True))
    inputs = arrays(256, 256)
    assert_close(cb.attention(*inputs, mask), plain(*inputs, band(1, 256, 256, (100, 0), 64, causal=True)))
    with pytest.raises(cb.InvalidArgument, match="built for 4 KV blocks"):
        cb.attention(*arrays(256, 320), mask)


def test_vmap_and_export_apply_the_rule():
    mask, (q, k, v) = cb.BlockMask.sliding_window(130, (9, 0), 64, global_blocks=1, causal=True), arrays(130, 130, 2)
    expected = plain(q, k, v, band(2, 130, 130, (9, 0), 64, causal=True))
    stacked = [x[:, None] for x in (q, k, v)]
    assert_close(jax.vmap(cb.attention, (0, 0, 0, None))(*stacked, mask)[:, 0], expected)
    assert_close(torch.vmap(lambda *qkv: cb.attention(*qkv, mask))(*map(torch.tensor, stacked))[:, 0], expected)
    exported = export(lambda *qkv: cb.attention(*qkv, mask), *symbolic(*["b, 130, 2, 8"] * 3))
    assert_close(exported.call(q, k, v), expected)
    with pytest.raises(cb.InvalidArgument, match="which is symbolic"):
        export(lambda *qkv: cb.attention(*qkv, mask), *symbolic("1, 130, 2, 8", *["1, n, 2, 8"] * 2))


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_applies_the_rule(device, dynamic):
    def attend(q, k, v, mask, lengths):
        return cb.attention(q, k, v, mask, kv_lengths=lengths, deterministic=True)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    inputs, lengths = normal(device, *[(2, 200, 2, 64)] * 3), torch.tensor([200, 150], device=device)
    mask = cb.BlockMask.sliding_window(200, (9, 0), 64, global_blocks=1, causal="bottom_right").to(device)
    results = (with_gradients(lambda *qkv, f=f: f(*qkv, mask, lengths), inputs) for f in (compiled, attend))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ((128, 512), {"causal": "top_left"}, 'built for "bottom_right", but the call is aligned "top_left"'),
        ((128, 512), {"align": "top_left"}, 'built for "bottom_right", but the call is aligned "top_left"'),
        ((128, 400), {}, "built for q_len=128 and kv_len=512, but the call has q_len=128 and kv_len=400"),
        ((100, 512), {"kv_lengths": np.int32([512])}, "but the call has q_len=100"),
        ((128, 256), {"kv_lengths": np.int32([256])}, "built for 4 KV blocks"),
    ],
)
def test_a_call_that_the_mask_does_not_serve_is_refused(lengths, options, message):
    mask = cb.BlockMask.sliding_window(128, (64, 0), kv_len=512, causal="bottom_right")
    with pytest.raises(cb.InvalidArgument, match=message):
        cb.attention(*arrays(*lengths), mask, **options)


def test_a_builder_refuses_an_ambiguous_diagonal():
    with pytest.raises(cb.InvalidArgument, match="as align"):
        cb.BlockMask.sliding_window(1, (64, 0), kv_len=512)


@pytest.mark.parametrize("global_blocks", [0, 1])
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jax.numpy.asarray])
def test_paged_attention_applies_the_rule_at_each_length(convert, global_blocks):
    (q, k, v), lengths = arrays(2, 384, 3), np.int32([384, 200, 30])
    paged = [convert(x) for x in (q, k.reshape(-1, 16, 2, 8), v.reshape(-1, 16, 2, 8), np.arange(72).reshape(3, 24))]
    build = {"kv_len": 384, "global_blocks": global_blocks}
    mask = cb.BlockMask.sliding_window(2, (70, 0), 64, causal="bottom_right", **build)
    visible = band(3, 2, 384, (70, 0), 64 * global_blocks, causal="bottom_right", kv_lengths=lengths)
    assert_close(cb.paged_attention(*paged, lengths, mask), plain(q, k, v, visible))
    with pytest.raises(cb.InvalidArgument, match='paged_attention: mask was built for "top_left"'):
        cb.paged_attention(*paged, lengths, cb.BlockMask.sliding_window(2, (70, 0), 64, causal="top_left", **build))
    with pytest.raises(cb.InvalidArgument, match="paged_attention: mask was built for 24 KV blocks"):
        cb.paged_attention(*paged, lengths, cb.BlockMask.from_scores(np.ones((1, 24)), 2, 64))


@pytest.mark.parametrize(
    ("q_len", "mask_mod"),
    [
        (300, lambda b, h, q, kv: kv <= q),
        (300, lambda b, h, q, kv: (q - kv <= 100) & (kv - q <= 7)),
        (300, lambda b, h, q, kv: (kv <= q) & ((q // 64 + kv // 64) % 3 != 1)),
        (300, lambda b, h, q, kv: kv // 64 != 1),
        (100, lambda b, h, q, kv: kv <= q),
        (100, lambda b, h, q, kv: (kv <= q + 200) & (kv >= q + 150)),
    ],
)
def test_from_flex_carries_a_band(q_len, mask_mod):
    mask = cb.BlockMask.from_flex(flex.create_block_mask(mask_mod, 1, 1, q_len, 300, "cpu", 64), allow_partial=True)
    inputs, visible = arrays(q_len, 300), flex.create_mask(mask_mod, 1, 1, q_len, 300, "cpu").numpy()
    assert_close(cb.attention(*inputs, mask), plain(*inputs, visible))


@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda b, h, q, kv: (kv <= q) | (kv < 100),
        lambda b, h, q, kv: (kv <= q) | (kv < 128),
        lambda b, h, q, kv: (kv <= q) & (q // 100 == kv // 100),
        lambda b, h, q, kv: kv <= q + h,
    ],
    ids=["prefix", "prefix_of_whole_blocks", "documents", "by_head"],
)
def test_from_flex_takes_no_other_function_for_a_rule(device, mask_mod):
    mask = cb.BlockMask.from_flex(flex.create_block_mask(mask_mod, 1, 2, 256, 256, device, 64), allow_partial=True)
    assert mask._rule is None
    assert mask._function.reads("key")


def test_a_mask_of_numpy_arrays_is_copied_once_and_is_never_stale(device, monkeypatch):
    inputs, mask = normal(device, *[(1, 256, 2, 64)] * 3), cb.BlockMask.sliding_window(256, (77, 0), 64, causal=True)
    with torch.inference_mode():
        first = cb.attention(*inputs, mask)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "from_numpy", None)
        assert_same(with_gradients(lambda *qkv: cb.attention(*qkv, mask), inputs)[0][0].detach(), first)
    mask.counts[..., 1:] = 0
    assert not cb.attention(*inputs, mask)[:, 64:].any()


@pytest.mark.gpu
@pytest.mark.parametrize(("left", "is_warm"), [(91, True), (155, False)])
@pytest.mark.parametrize("global_blocks", [0, 1])
def test_a_cuda_graph_takes_a_mask_of_numpy_arrays(capture, global_blocks, left, is_warm):
    q, k, v, new_v = normal("cuda", *[(1, 448, 2, 64)] * 4)
    mask = cb.BlockMask.sliding_window(448, (left, 0), 64, global_blocks=global_blocks, causal=True)
    moved = mask.to("cuda")
    cb.attention(q, k, v, mask if is_warm else moved)
    with capture(graph := torch.cuda.CUDAGraph()):
        out = cb.attention(q, k, v, mask)
    for count in range(300):  # More copies than are kept.
        cb.attention(q, k, v, cb.BlockMask(mask.indices, mask.counts + count, 64))
    v.copy_(new_v)
    graph.replay()
    assert_same(out, cb.attention(q, k, v, moved))
