"""The ops, options and containers that 0.2 added, as one program. `golden_programs` stores it."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

import cubind as cb
from tests.support.transform_ops import whole_numbers


def inputs():
    q, k, x, w = whole_numbers((1, 8, 2, 16), (1, 32, 1, 16), (8, 256), (2, 128, 128))
    x, w = ((array / 8).astype(ml_dtypes.bfloat16) for array in (x, w))
    window = cb.BlockMask.sliding_window(8, (5, 0), 64, kv_len=32, causal=True, align="bottom_right")
    function = cb.BlockMask.from_function(lambda b, h, i, j: j <= 2 * i, 8, 32, block_size=64, like=jnp.zeros(()))
    return q / 4, k / 4, x, w, window, function, cb.fp8.quantize(w, block_2d=True)


def with_gradients(function, *arrays):
    results, backward = jax.vjp(function, *arrays)
    return results, backward(results)


def attention_calls(q, k, window, function):
    slopes, offsets = jnp.array([0.5, -0.25]), {"q_offsets": jnp.array([0, 3, 8]), "kv_offsets": jnp.array([0, 20, 32])}

    def modified(q, slopes, bias):
        functions = {"score_mod": lambda s, b, h, i, j: s + slopes[h] * (i - j), "mask_mod": lambda b, h, i, j: j != i}
        return cb.attention(q, k, k, window, bias=bias, dropout=0.25, seed=jnp.int32(7), **functions)

    listed = cb.BlockMask.from_function(lambda b, h, i, j: j > i, 8, 32, block_size=64, max_count=1, like=q)
    parts = [cb.attention(q, k, k, mask, return_lse=True) for mask in (function, listed)]
    scales, table = jnp.array([0.5]), jnp.array([[1, 0], [3, 2]])
    pages = cb.write_pages(jnp.zeros((4, 8, 1, 16), jnp.float8_e4m3fn), k[0], jnp.arange(32)[::-1], scales)
    paging = {"q_offsets": offsets["q_offsets"], "k_scales": scales, "v_dim": 8}
    return [
        with_gradients(modified, q, slopes, k[..., 0, :8].swapaxes(1, 2)[None]),
        cb.attention(q, k, k, window=(3, 1), align="top_left", return_max_logit=True),
        with_gradients(lambda q, k: cb.attention(q, k, k, causal="bottom_right", **offsets), q[0], k[0]),
        with_gradients(cb.merge_attention, *map(jnp.stack, zip(*parts, strict=True))),
        cb.paged_attention(q[0], pages, None, table, jnp.array([10, 16]), **paging),
    ]


def gather_calls(q, k):
    bounds = {"starts": jnp.ones((1, 8), int), "ends": 8 + jnp.arange(8)[None]}
    indices = cb.index_top_k(q, k[:, :, 0], q[..., 0], 4, **bounds)
    options = {"block_size": 2, "v_dim": 8, "causal": "bottom_right", "scale": 0.5, "return_lse": True}

    def gathered(q, k, sinks, **more):
        return cb.gather_attention(
            q, k, None, indices[:, :, None], jnp.full((1, 8, 1), 3), sinks=sinks, **options, **more
        )

    return [
        with_gradients(lambda *arrays: cb.index_scores(*arrays, indices), q, k[:, :, 0], q[..., 0]),
        with_gradients(gathered, q, k, jnp.array([0.5, -1.0])),
        gathered(q, k, None, return_weights=True),
    ]


def fp8_calls(x, w, frozen):
    cast, form = {"direction": "both", "rounding": "none"}, {"activation": "silu", "gated": True}
    half = x[:, :128]
    rows = cb.fp8.quantize(half)
    return [
        cb.fp8.quantize(x, block_2d=True, **cast, **form),
        cb.fp8.quantize_gradient(half, x, return_dbias=True, **cast, **form),
        cb.fp8.quantize_norm(x, x[0], x[1], kind="layer", epsilon=0.5, return_stats=True, **cast),
        cb.fp8.dequantize(frozen, "float16"),
        cb.fp8.matmul(rows, frozen, "float32"),
        cb.fp8.from_mxfp8(cb.fp8.to_mxfp8(rows, "swizzled")),
        with_gradients(lambda x, w: cb.fp8.linear(x, w, **form), x, w[0]),
        with_gradients(lambda x, gamma: cb.fp8.linear(x, w[0], norm="rms", gamma=gamma), half, half[0]),
        with_gradients(lambda x: cb.fp8.linear(x, jax.tree.map(lambda each: each[0], frozen)), half),
        cb.mxfp8.linear(half, cb.mxfp8.quantize(w[0])),
    ]


def expert_calls(x, w, frozen):
    sizes, experts = jnp.array([3, 4]), np.int32([[0, 1], [1, -1]] * 4)

    def layer(x, w_in, w_out, weights):
        return cb.moe(x, w_in, w_out, experts, weights, "gelu", "e4m3")

    return [
        with_gradients(lambda x, w: cb.grouped_linear(x, w, sizes), x, w),
        with_gradients(lambda x: cb.grouped_linear(x, frozen, sizes), x),
        with_gradients(layer, x, jnp.concatenate([w, w[::-1]], 1), w, x[:, :2]),
    ]


def program(q, k, x, w, window, function, frozen):
    """Options are not at their defaults, so that one which is renamed changes a result."""
    return [
        attention_calls(q, k, window, function),
        gather_calls(q, k),
        fp8_calls(x, w, frozen),
        expert_calls(x[:, :128], w, frozen),
    ]
