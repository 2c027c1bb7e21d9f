"""A plain call of each library op, and of each form that changes its types. The table of ops asks about these."""

import jax
import jax.numpy as jnp

import cubind as cb

BF16, F32, E4M3 = jnp.bfloat16, jnp.float32, jnp.float8_e4m3fn
QKV, PAGES, MATRIX, STACK = (2, 256, 4, 128), (8, 64, 4, 128), (256, 256), (4, 256, 256)
array = jax.ShapeDtypeStruct


def integers(*shape):
    return jnp.ones(shape, jnp.int32)


def fp8(dtype, shape=MATRIX, block_2d=False):
    *batch, m, n = shape
    return cb.fp8.Fp8(array(shape, dtype), array((*batch, m // 128 if block_2d else m, n // 128), F32), block_2d)


def mxfp8(dtype, shape=MATRIX):
    return cb.mxfp8.Mxfp8(array(shape, dtype), array((shape[0], shape[1] // 32), jnp.float8_e8m0fnu))


def ring(q, k, v, sinks):
    def attend(q, k, v, sinks):
        return cb.ring_attention(q, k, v, axis_name="ring", sinks=sinks)

    mesh, along = jax.sharding.AbstractMesh((2,), ("ring",), (jax.sharding.AxisType.Auto,)), jax.P(None, "ring")
    return jax.shard_map(attend, mesh=mesh, in_specs=(along, along, along, jax.P()), out_specs=along)(q, k, v, sinks)


def with_functions(q, k, v, bias, score_mod):
    return cb.attention(q, k, v, bias=bias, score_mod=lambda score, b, h, i, j: score + score_mod[h])


def paged(q, pages):
    return cb.paged_attention(q, pages, pages, integers(2, 4), integers(2))


def write(pages, new):
    return cb.write_pages(pages, new, integers(16))


def gather(q, k, v, sinks):
    return cb.gather_attention(q, k, v, integers(2, 256, 1, 64), sinks=sinks)


def moe(**options):
    return lambda x, w_in, w_out, weights: cb.moe(x, w_in, w_out, integers(256, 2), weights, **options)


def grouped(**options):
    return lambda x, w: cb.grouped_linear(x, w, integers(4), **options)


def calls(dtype):
    """For each row, a function and its arrays, by keyword. `dtype` is that of the first, and of those like it."""
    qkv = dict.fromkeys("qkv", array(QKV, dtype))
    heads, row, x = array((4,), F32), array((256,), F32), array(MATRIX, dtype)
    step, new = array((2, 1, 4, 128), dtype), array((16, 4, 128), dtype)
    index = {"q": qkv["q"], "k": array((2, 256, 128), dtype), "weights": array(QKV[:3], F32)}
    angles = dict.fromkeys(("cos", "sin"), array((256, 64), F32))
    layer = {"x": x, "w_in": array((4, 512, 256), dtype), "w_out": array(STACK, dtype), "weights": array((256, 2), F32)}
    frozen = {"w_in": fp8(E4M3, (4, 512, 256), True), "w_out": fp8(E4M3, STACK, True)}
    found = {
        "`attention`": (cb.attention, qkv | {"sinks": heads}),
        "`attention`, with functions": (
            with_functions,
            qkv | {"bias": array((1, 4, 256, 256), F32), "score_mod": heads},
        ),
        "`ring_attention`": (ring, qkv | {"sinks": heads}),
        "`merge_attention`": (
            cb.merge_attention,
            {"outs": array((2, *QKV), dtype), "lses": array((2, 2, 4, 256), F32)},
        ),
        "`paged_attention`": (paged, {"q": step, "pages": array(PAGES, dtype)}),
        "`paged_attention`, e4m3 pages": (paged, {"q": step, "pages": array(PAGES, E4M3)}),
        "`write_pages`": (write, {"new": new, "pages": array(PAGES, dtype)}),
        "`write_pages`, e4m3 pages": (write, {"new": new, "pages": array(PAGES, E4M3)}),
        "`gather_attention`": (gather, qkv | {"sinks": heads}),
        "`index_top_k`": (lambda **arrays: cb.index_top_k(**arrays, top_k=64), index),
        "`index_scores`": (lambda **arrays: cb.index_scores(**arrays, indices=integers(2, 256, 64)), index),
    }
    for name, quantized, weights in (("fp8", fp8, fp8(E4M3, block_2d=True)), ("mxfp8", mxfp8, mxfp8(E4M3))):
        ops = getattr(cb, name)
        found |= {
            f"`{name}.quantize`": (ops.quantize, {"x": x}),
            f"`{name}.quantize_gradient`": (ops.quantize_gradient, {"g": x}),
            f"`{name}.quantize_norm`": (ops.quantize_norm, {"x": x, "gamma": row}),
            f"`{name}.dequantize`": (ops.dequantize, {"q": quantized(dtype)}),
            f"`{name}.matmul`": (ops.matmul, {"a": quantized(dtype), "b": quantized(dtype)}),
            f"`{name}.linear`": (ops.linear, {"x": x, "w": x}),
            f"`{name}.linear`, e4m3 weights": (ops.linear, {"x": x, "w": weights}),
        }
    found |= {
        "`fp8.linear`, with a norm": (
            lambda **arrays: cb.fp8.linear(**arrays, norm="layer"),
            {"x": x, "w": x, "gamma": row, "beta": row},
        ),
        "`fp8.to_mxfp8`": (cb.fp8.to_mxfp8, {"q": fp8(dtype)}),
        "`fp8.from_mxfp8`": (cb.fp8.from_mxfp8, {"q": mxfp8(dtype)}),
        "`mxfp8.mla_q_projection`": (
            cb.mxfp8.mla_q_projection,
            {"x": mxfp8(dtype) if jnp.dtype(dtype).itemsize == 1 else x, "w": array((384, 256), BF16), **angles},
        ),
        "`moe`": (moe(), layer),
        "`moe`, in e4m3": (moe(format="e4m3"), layer),
        "`moe`, e4m3 weights": (moe(), layer | frozen),
        "`grouped_linear`": (grouped(), {"x": x, "w": layer["w_out"]}),
        "`grouped_linear`, in e4m3": (grouped(format="e4m3"), {"x": x, "w": layer["w_out"]}),
        "`grouped_linear`, e4m3 weights": (grouped(), {"x": x, "w": frozen["w_out"]}),
    }
    return found
