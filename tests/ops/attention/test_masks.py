"""BlockMask: its builders, `validate`, `repr` and `plot`."""

import re
import sys
import tracemalloc

import jax
import numpy as np
import pytest

import cubind as cb
from tests.ops.attention.cases import assert_accurate, normal_case
from tests.ops.attention.reference import allowed

EAGER_AND_JIT = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["numpy", "jit"])


def listed(mask):
    """Nested Python lists of what counts."""
    indices, counts = np.asarray(mask.indices), np.asarray(mask.counts)
    assert indices.dtype == counts.dtype == np.int32 and indices.shape[:-1] == counts.shape and counts.ndim == 3
    return [indices[row][: counts[row]].tolist() for row in np.ndindex(counts.shape)]


def true_positions(blocks):
    return [row.nonzero()[0].tolist() for row in blocks.reshape(-1, blocks.shape[-1])]


def one_head(indices, counts, **fields):
    return cb.BlockMask(np.array([[indices]], np.int32), np.array([[counts]], np.int32), **fields)


@EAGER_AND_JIT
@pytest.mark.parametrize("shape", [(5, 9), (3, 9, 5), (2, 3, 4, 4)])
def test_from_dense(device, wrap, shape):
    blocks = np.random.default_rng(0).random(shape) < 0.3
    mask = wrap(lambda blocks: cb.BlockMask.from_dense(blocks, 64))(blocks)
    assert listed(mask) == true_positions(blocks)
    assert (mask.block_size, mask.indices.shape) == (64, (1,) * (4 - len(shape)) + shape)
    mask.validate()


@EAGER_AND_JIT
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("top_k", [0, 1, 4, 50])
def test_from_scores(device, wrap, dtype, top_k):
    scores = np.random.default_rng(0).choice([-np.inf, np.nan, -2, 0, 1, 3, np.inf], (2, 3, 6, 7))
    mask = wrap(lambda scores: cb.BlockMask.from_scores(scores, top_k))(scores.astype(dtype))
    ranked = [sorted((-x, block) for block, x in enumerate(row) if x > -np.inf) for row in scores.reshape(-1, 7)]
    assert listed(mask) == [sorted(block for _, block in row[:top_k]) for row in ranked]
    assert mask.indices.shape == (2, 3, 6, min(top_k, 7))


def test_a_mask_made_from_q_and_k_inside_grad(device):
    case = normal_case("pooled", (1, 512, 2, 64), (1, 512, 2, 64))

    def attend(q, k, v):
        pooled_q, pooled_k = (x.reshape(1, 8, 64, 2, 64).mean(2) for x in (q, k))
        mask = cb.BlockMask.from_scores(jax.numpy.einsum("bqhd,bkhd->bhqk", pooled_q, pooled_k), 3, 64)
        return (cb.attention(q, k, v, mask).astype("float32") * case.d_out).sum(), mask

    gradients, case.mask = jax.jit(jax.grad(attend, (0, 1, 2), has_aux=True))(case.q, case.k, case.v)
    assert_accurate(case, dict(zip(("dq", "dk", "dv"), gradients, strict=True)))


def test_sliding_window_lists_just_the_blocks_with_a_visible_pair():
    rng = np.random.default_rng(0)
    for _ in range(300):
        q_len, kv_len = map(int, rng.integers(1, 600, 2))
        size, global_blocks = int(rng.choice([64, 128])), int(rng.choice([0, 0, 1, 2, 99]))
        window = tuple(rng.choice([None, 0, 1, 63, 64, 65, 200, 2**40], 2))
        causal = [False, "top_left", "bottom_right"][rng.integers(3)]
        tokens = allowed(1, q_len, kv_len, causal, window)[0, 0]
        tokens = tokens | (allowed(1, q_len, kv_len, causal)[0, 0] & (np.arange(kv_len) < global_blocks * size))
        tokens = np.pad(tokens, ((0, -q_len % size), (0, -kv_len % size)))
        blocks = tokens.reshape(len(tokens) // size, size, -1, size).any((1, 3))
        keywords = {"kv_len": kv_len, "global_blocks": global_blocks, "causal": causal, "align": causal or "top_left"}
        mask = cb.BlockMask.sliding_window(q_len, window, size, **keywords)
        assert listed(mask) == true_positions(blocks), (q_len, window, size, keywords)
        mask.validate()


def test_sliding_window_under_jit():
    mask = jax.jit(lambda: cb.BlockMask.sliding_window(512, (128, 0), global_blocks=1, causal=True))()
    assert listed(mask) == [[0], [0, 1], [0, 1, 2], [0, 2, 3]]


def test_a_long_window_mask_is_small():
    tracemalloc.start()
    mask = cb.BlockMask.sliding_window(96_000, (4096, 0), causal=True)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert mask.indices.shape == (1, 1, 750, 33) and peak_bytes < 3e6


@pytest.fixture
def flex():
    return pytest.importorskip("torch.nn.attention.flex_attention")


def test_from_flex_takes_whole_blocks(device, flex):
    theirs = flex.create_block_mask(lambda b, h, q, kv: (q // 64 + kv // 64 + h) % 2 == 0, 1, 2, 128, 256, device, 64)
    mask = cb.BlockMask.from_flex(theirs)
    assert (mask.block_size, mask.indices.shape) == (64, (1, 2, 2, 4))
    assert mask.indices[..., :2].tolist() == [[[[0, 2], [1, 3]], [[1, 3], [0, 2]]]]
    assert mask.counts.tolist() == [[[2, 2], [2, 2]]]
    mask.validate()


def test_from_flex_lists_partial_blocks_too(flex):
    theirs = flex.create_block_mask(lambda b, h, q, kv: kv <= q, None, None, 300, 300, "cpu")
    for allow_partial in (False, True):
        assert listed(cb.BlockMask.from_flex(theirs, allow_partial=allow_partial)) == [[0], [0, 1], [0, 1, 2]]


def test_from_flex_takes_bare_lists(flex):
    import torch

    indices, counts = torch.tensor([[[[1, 0], [1, 0]]]]).int(), torch.tensor([[[2, 1]]]).int()
    assert listed(cb.BlockMask.from_flex(flex.BlockMask.from_kv_blocks(counts, indices))) == [[0, 1], [1]]
    with pytest.raises(cb.InvalidArgument, match=r"BLOCK_SIZE is \(128, 64\)"):
        cb.BlockMask.from_flex(flex.BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=(128, 64)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: one_head([[0]], [1], block_size=32), "block_size is 32; pass 64 or 128"),
        (lambda: cb.BlockMask.from_dense(np.ones((2, 2))), "blocks is float64[2, 2]; pass a boolean map"),
        (lambda: cb.BlockMask.from_dense(np.ones(2, bool)), "it must be [batch, heads, q_blocks, kv_blocks]"),
        (lambda: cb.BlockMask.from_dense([[True]]), "blocks is a list"),
        (lambda: cb.BlockMask.from_scores(np.ones((2, 2), np.uint8), 1), "cast it to a floating-point type"),
        (lambda: cb.BlockMask.from_scores(np.ones((2, 2), "float8_e4m3fn"), 1), "of 16 bits or more"),
        (lambda: cb.BlockMask.from_scores(np.ones((2, 2)), -1), "top_k is -1"),
        (lambda: cb.BlockMask.from_scores(np.ones((2, 2)), 0.5), "top_k is 0.5"),
        (lambda: cb.BlockMask.sliding_window(256, 5), "window is 5; pass (left, right)"),
        (lambda: cb.BlockMask.sliding_window(256, (-1, 0)), "a side of window is -1"),
        (lambda: cb.BlockMask.sliding_window(256, (1, 0), 0), "block_size is 0"),
        (lambda: cb.BlockMask.sliding_window(256, (1, 0), kv_len=300, causal=True), '"top_left" or "bottom_right"'),
        (lambda: cb.BlockMask.from_flex(np.ones(2)), "mask is a ndarray; pass FlexAttention's BlockMask"),
        (lambda: one_head([[0]], [1, 1]).validate(), "counts must have the shape of indices without its last axis"),
        (lambda: cb.BlockMask(np.zeros((1, 1, 1, 1)), None).validate(), "indices is float64[1, 1, 1, 1]"),
        (lambda: jax.jit(cb.BlockMask.validate)(one_head([[0]], [1])), "call this outside jit"),
        (lambda: one_head([[0]], [1]).plot(head=1), "head is 1; pass one within 0..0"),
    ],
)
def test_wrong_input(build, message):
    with pytest.raises(cb.InvalidArgument, match=f"^BlockMask.*{re.escape(message)}"):
        build()


def test_validate_names_every_kind_of_fault():
    sizes = np.array([128, 129, 5], np.int32)
    mask = one_head([[0, 3, -1], [2, 1, 2], [0, 1, 2]], [3, 3, 4], kv_block_sizes=sizes)
    with pytest.raises(cb.InvalidArgument) as raised:
        mask.validate()
    assert str(raised.value).split("\n  ") == [
        "BlockMask.validate: indices[0, 0, 0, 1] is 3 (and 1 more), which is out of range 0..2 and is skipped",
        "counts[0, 0, 2] is 4, which is not a count within 0..3 and is clamped",
        "indices[0, 0, 1, 2] is 2, which is a duplicate in its list and counts each time",
        "kv_block_sizes[1] is 129, which is outside 0..128 and is clamped",
    ]


def test_validate_ignores_the_rest_of_a_list():
    one_head([[0, 0, -7], [99, 99, 99]], [1, 0]).validate()


def test_validate_takes_a_mask_as_square_unless_told():
    mask = one_head([[5], [0]], [1, 1])
    with pytest.raises(cb.InvalidArgument, match=r"out of range 0\.\.1 .* pass kv_len"):
        mask.validate()
    mask.validate(kv_len=641)
    with pytest.raises(cb.InvalidArgument, match=r"out of range 0\.\.4"):
        mask.validate(kv_len=640)


def test_repr():
    mask = cb.BlockMask.from_scores(np.ones((3, 2, 16)), 2, 64)
    assert repr(mask) == "BlockMask(shape=(1, 3, 2, 2), block_size=64, density=0.125)"
    shown = []
    jax.jit(lambda mask: shown.append(repr(mask)))(mask)
    assert shown == [repr(jax.eval_shape(lambda: mask))] == ["BlockMask(shape=(1, 3, 2, 2), block_size=64)"]
    assert repr(jax.tree.map(lambda _: 0, mask)) == "BlockMask(indices=0, block_size=64)"


def test_masks_from_any_builder_are_the_same_kind_of_pytree():
    built = cb.BlockMask.from_dense(np.eye(2, dtype=bool))
    assert jax.tree.structure(built) == jax.tree.structure(cb.BlockMask.from_scores(np.ones((2, 2)), 1))


@pytest.fixture
def pyplot():
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    yield pyplot
    pyplot.close("all")


def test_plot_draws_the_chosen_head(pyplot):
    blocks = np.random.default_rng(0).random((2, 3, 5, 8)) < 0.4
    axes = cb.BlockMask.from_dense(blocks).plot(1, 2)
    np.testing.assert_array_equal(axes.images[0].get_array(), blocks[1, 2])
    assert axes.get_title() == f"batch 1, head 2: density {blocks[1, 2].mean():.3g}"


def test_plot_of_a_wild_index_stays_small(pyplot):
    assert one_head([[2**31 - 1]], [1]).plot().images[0].get_array().shape == (1, 1024)


def test_plot_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(cb.Unsupported, match=r"pip install .cubind\[plot\]"):
        one_head([[0]], [1]).plot()
