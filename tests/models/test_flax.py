"""Flax's layers give the same with our attention_fn as with their own."""

import functools
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from tests import ROOT
from tests.models.flax_modules import import_nnx
from tests.ops.attention.reference import allowed, times_seen

nn = pytest.importorskip("flax.linen")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def ours(**options):
    return functools.partial(cb.flax.attention_fn, **options)


def variables_of(layer, x):
    """Seeded weights and an empty cache, with no compilation."""
    shapes = jax.eval_shape(layer.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    return variables | {"params": jax.tree.map(lambda x: normal(*x.shape, seed=x.size) / 4, shapes["params"])}


def assert_close(results, expected):
    for result, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(result, wanted, atol=2e-4, rtol=1e-4)


def test_linen_with_a_block_mask_and_gradients():
    x, mask = normal(2, 200, 16), cb.BlockMask.from_dense(np.tri(4) > np.tri(4, k=-2), 64)
    stock = nn.MultiHeadAttention(2, dropout_rate=0.5, deterministic=True)
    variables = variables_of(stock, x)

    def results(layer, mask):
        out, pull_back = jax.vjp(lambda x: layer.apply(variables, x, mask=mask), x)
        return out, pull_back(x)

    tokens = times_seen(mask, 2, 2, 200, 200) * allowed(2, 200, 200, causal=True)
    expected = jax.jit(results, static_argnums=0)(stock, tokens)
    assert_close(jax.jit(results, static_argnums=0)(stock.clone(attention_fn=ours(causal=True)), mask), expected)


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_any_batch_with_a_mask_of_keys(batch):
    q, k, mask = normal(*batch, 5, 2, 8), normal(*batch, 9, 2, 8, seed=1), normal(*batch[1:], 1, 1, 9) > -0.2
    results = (jax.jit(function)(q, k, k, mask=mask) for function in (ours(), nn.dot_product_attention))
    assert_close(*results)


@pytest.mark.parametrize(
    ("mask", "bias"), [((3, 1, 5, 9), None), ((5, 9), (2, 1, 2, 5, 9)), ((9,), (2, 5, 9))], ids=str
)
def test_a_bias_and_a_mask_of_pairs(mask, bias):
    q, k, mask = normal(2, 3, 5, 2, 8), normal(2, 3, 9, 2, 8, seed=1), normal(*mask) > -0.5

    def results(attend):
        out, pull_back = jax.vjp(lambda q, bias: attend(q, k, k, bias, mask), q, bias and normal(*bias))
        return out, pull_back(out)

    assert_close(*jax.jit(lambda: (results(ours()), results(nn.dot_product_attention)))())


@pytest.mark.parametrize("broadcast", [False, True])
def test_dropout_follows_its_key_and_broadcasts_as_flaxs_does(broadcast):
    q, v = np.zeros((2, 64, 2, 64), np.float32), np.tile(np.eye(64, dtype=np.float32)[:, None], (2, 1, 2, 1))
    attend = jax.jit(ours(dropout_rate=0.25, broadcast_dropout=broadcast))
    first, again, other = (np.asarray(attend(q, q, v, dropout_rng=jax.random.key(seed))) > 0 for seed in (0, 0, 1))
    assert abs(first.mean() - 0.75) < 0.03
    assert (first == again).all()
    assert (first != other).any()
    assert (first[0] == first[1]).all() == (first[:, :, 0] == first[:, :, 1]).all() == broadcast


@pytest.mark.parametrize("kv_lengths", [None, np.array([6, 6], np.int32)])
def test_decoding_matches_the_whole_sequence(kv_lengths):
    x = normal(2, 6, 16)
    layer = nn.MultiHeadAttention(2, decode=True, attention_fn=ours(causal=True, window=(2, 0), kv_lengths=kv_lengths))
    variables = variables_of(layer, x)
    step, outs = jax.jit(functools.partial(layer.apply, mutable="cache")), []
    for token in np.split(x, 6, axis=1):
        out, cache = step(variables, token)
        variables |= cache
        outs.append(out)
    expected = jax.jit(nn.MultiHeadAttention(2).apply)(variables, x, mask=allowed(2, 6, 6, True, (2, 0)))
    assert_close(np.concatenate(outs, axis=1), expected)


def test_a_block_mask_follows_the_query_through_the_cache():
    q, k = normal(1, 1, 2, 8), normal(1, 256, 2, 8, seed=1)
    blocks = cb.BlockMask.sliding_window(1, (300, 0), 64, kv_len=256, causal="bottom_right")
    out = cb.flax.attention_fn(q, k, k, mask=np.arange(256) < 70, block_mask=blocks)
    assert_close(out, nn.dot_product_attention(q, k[:, :70], k[:, :70]))


def test_a_score_function_cannot_read_the_query_while_decoding():
    q, k = normal(1, 1, 2, 8), normal(1, 9, 2, 8)
    with pytest.raises(cb.Unsupported, match="score_mod reads q_idx"):
        ours(score_mod=lambda s, b, h, i, j: s + j - i)(q, k, k, mask=np.arange(9) < 4)
    expected = nn.dot_product_attention(q, k, k, np.arange(9.0) - 3, np.arange(9) < 4)
    assert_close(ours(score_mod=lambda s, b, h, i, j: s + j - 3)(q, k, k, mask=np.arange(9) < 4), expected)


def test_a_function_makes_no_block_mask_while_decoding():
    def decode(block_mask):
        layer = nn.MultiHeadAttention(2, decode=True, attention_fn=ours(causal=True, block_mask=block_mask))
        variables = variables_of(nn.MultiHeadAttention(2, decode=True), normal(1, 200, 16))
        return layer.apply(variables, normal(1, 1, 16), mutable="cache")[0]

    with pytest.raises(cb.Unsupported, match="block_mask is not supported while decoding"):
        decode(lambda q, k: cb.BlockMask.sliding_window(1, (1, 0), 64, kv_len=k.shape[1], causal="bottom_right"))
    assert_close(decode(cb.BlockMask.from_dense(np.arange(4)[None] == 0, 64)), decode(lambda q, k: None))


@pytest.mark.parametrize("causal", [False, True])
def test_a_block_mask_function_counts_from_the_first_visible_key(causal):
    def first_and_own(q, k):
        blocks = np.arange(-(-k.shape[1] // 64))
        return cb.BlockMask.from_dense((blocks == 0) | (blocks == blocks[:, None]), 64)

    x, paddings = normal(3, 300, 2, 8), np.array([0, 64, 70])
    attend = ours(causal=causal, block_mask=first_and_own)
    out = jax.jit(attend)(x, x, x, mask=(np.arange(300) >= paddings[:, None])[:, None, None])
    for row, padding in enumerate(paddings):
        assert_close(out[row, padding:], jax.jit(attend)(*[x[row, padding:]] * 3))
        assert not (causal and out[row, :padding].any())
    with pytest.raises(cb.Unsupported, match="cannot tell where the text starts"):
        attend(x, x, x, mask=np.ones(300), kv_lengths=np.full(3, 200, np.int32))


def test_the_rule_of_a_functions_mask_counts_as_the_options_do():
    def recent(q, k):
        return cb.BlockMask.sliding_window(q.shape[1], (9, 0), 64, kv_len=k.shape[1], causal="bottom_right")

    x, visible = normal(1, 130, 2, 8), np.arange(130) >= 70
    expected = ours(causal=True, window=(9, 0))(x, x, x, mask=visible)
    assert_close(ours(block_mask=recent)(x, x, x, mask=visible), expected)
    with pytest.raises(cb.Unsupported, match="for 5 queries and 130 keys"):
        ours(block_mask=recent)(x[:, :5], x, x, mask=visible)


@pytest.mark.may_skip
def test_is_causal_means_top_left():
    nnx = import_nnx()

    q, k, mask = normal(1, 1, 2, 8), normal(1, 5, 2, 8, seed=1), np.ones((1, 1, 1, 5), bool)
    assert_close(*(attend(q, k, k, mask=mask, is_causal=True) for attend in (ours(), nnx.dot_product_attention)))
    with pytest.raises(cb.InvalidArgument, match='is_causal=True means "top_left"'):
        ours(causal="bottom_right")(q, k, k, is_causal=True)


@pytest.mark.parametrize("x64", [False, True])
def test_jax_may_forbid_promotions(x64):
    def attend(q, k, scores):
        blocks = cb.BlockMask.from_scores(scores, 1)
        return cb.flax.attention_fn(q, k, k, mask=np.arange(6) < 4, causal=True, block_mask=blocks)

    inputs = normal(1, 1, 2, 8), normal(1, 6, 2, 8), normal(1, 1)
    expected = attend(*inputs)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.enable_x64(x64):
        assert_close(jax.jit(attend)(*inputs), expected)


@pytest.mark.may_skip
def test_nnx_with_grouped_heads():
    nnx = import_nnx()

    def out_of(attention_fn, **keywords):
        def layer(x):
            options = {"num_kv_heads": 2, "decode": False, "kernel_init": lambda key, shape, dtype: normal(*shape) / 4}
            return nnx.MultiHeadAttention(4, 16, attention_fn=attention_fn, rngs=nnx.Rngs(0), **options)(x, **keywords)

        return jax.jit(layer)(normal(2, 7, 16))

    expected = out_of(nnx.dot_product_attention, mask=allowed(2, 7, 7, causal=True))
    assert_close(out_of(cb.flax.attention_fn, is_causal=True), expected)


@pytest.mark.parametrize(
    ("fields", "keywords", "name"),
    [
        ({}, {"sow_weights": True}, "sow_weights"),
        ({"attention_fn": ours(layout="bhsd")}, {}, "layout"),
        (dict.fromkeys(("qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"), lambda: jnp.einsum), {}, "qk_"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(fields, keywords, name):
    layer = nn.MultiHeadAttention(1, **{"attention_fn": cb.flax.attention_fn, **fields})
    with pytest.raises(cb.Unsupported, match=f"flax.attention_fn: {name}"):
        jax.eval_shape(lambda: layer.init(jax.random.key(0), normal(1, 4, 8), **keywords))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mask": np.ones((1, 1, 1, 5))}, "it must fit"),
        ({"mask": np.ones(4), "segment_ids": np.ones((1, 4), np.int32)}, "both set"),
        (dict.fromkeys(("mask", "block_mask"), cb.BlockMask.sliding_window(4, (1, 1))), "pass one of them"),
    ],
)
def test_bad_masks(keywords, message):
    with pytest.raises(cb.InvalidArgument, match=message):
        jax.eval_shape(ours(**keywords), *normal(3, 1, 4, 1, 8))


@pytest.mark.gpu  # `make test-wheel` runs it on the CPU.
def test_the_example_learns_with_one_compilation():
    pytest.importorskip("optax")
    assert runpy.run_path(str(ROOT / "examples" / "flax_top_k.py"))["step"]._cache_size() == 1
