"""The campaign's products and layers."""

import jax
import numpy as np

import cubind as cb
from tests.ops.cast.checks import LAYOUTS, WIDE_TYPES
from tests.ops.cast.fused_checks import normal
from tests.ops.cast.fused_reference import ACTIVATIONS
from tests.ops.experts.checks import assert_moe, check_grouped, moe_operands, run_moe, with_gradients
from tests.ops.fp8 import checks as fp8_checks
from tests.ops.fp8 import reference as fp8_reference
from tests.ops.matmul import skinny_checks
from tests.ops.matmul.blockwise import assert_blockwise, check_blockwise
from tests.ops.matmul.checks import Factor, assert_layer, assert_product, assert_projection, exact_inputs, project
from tests.slow.kinds.casts import DIRECTIONS, FORMATS
from tests.slow.kinds.draws import Case, described, pick, runs, seed_from, size

HALVES = ["bfloat16", "float16"]


def product_sizes(rng):
    m, n, k = (size(rng, most) for most in pick(rng, (16, 900, 2100), (130, 500, 600), (700, 500, 400)))
    return m, n, k, pick(rng, ((), ()), ((), ()), ((2,), (2,)), ((3,), ()), ((2, 1), (2,)))


def layer_operands(rng):
    """x, w and a cotangent."""
    tokens, n, k = (*pick(rng, (), (2,)), size(rng, 300)), size(rng, 400), size(rng, 400)
    dtype, seed = pick(rng, *WIDE_TYPES), seed_from(rng)
    x, g = normal((*tokens, k), dtype, seed), normal((*tokens, n), dtype, seed + 1)
    return x, normal((n, k), pick(rng, *WIDE_TYPES), seed + 2), g


@runs("mxfp8.matmul")
def matmul(rng):
    m, n, k, batches = product_sizes(rng)
    a, b = (
        Factor.random(rng, (*batch, lines, k), pick(rng, *FORMATS))
        for batch, lines in zip(batches, (m, n), strict=True)
    )
    layouts = [(pick(rng, "rowwise", *DIRECTIONS), pick(rng, *LAYOUTS)) for _ in range(2)]
    dtype = pick(rng, "bfloat16", "float32", "float16")
    if dtype == "float16":
        a.codes -= 6  # Keeps the sums away from overflow, where the last bit decides between a number and Inf.

    def check(backend):
        c = cb.mxfp8.matmul(a.on_host(*layouts[0]), b.on_host(*layouts[1]), dtype, backend=backend)
        assert_product(c, a.values(), b.values(), dtype)

    return Case(described(a.elements, b.elements, layouts=layouts, dtype=dtype), check)


@runs("mxfp8.quantize", "mxfp8.matmul")
def linear(rng):
    x, w, g = layer_operands(rng)

    def check(backend):
        results = with_gradients(lambda x, w: cb.mxfp8.linear(x, w, backend=backend), g, x, w)
        assert_layer(x, w, g, *jax.device_get(results))

    return Case(described(x, w), check)


@runs("mxfp8.mla_q_projection")
def projection(rng):
    sizes = size(rng, 400), pick(rng, 1, 2, 5), size(rng, 300)
    x, w, cos, sin = exact_inputs(rng, *sizes, pick(rng, *WIDE_TYPES), pick(rng, (), (), (2,)))
    scale_layout = pick(rng, None, None, *LAYOUTS)
    weights = w.on_host("rowwise", scale_layout) if scale_layout else w.values().astype("bfloat16")

    def check(backend):
        results = cb.mxfp8.mla_q_projection(x, weights, cos, sin, backend=backend)
        assert_projection(results, project(x, w.values(), cos, sin))

    return Case(described(x, w.elements, cos, scale_layout=scale_layout), check)


@runs("fp8.matmul")
def fp8_matmul(rng):
    options = dict(zip(("m", "n", "k", "batches"), product_sizes(rng), strict=True))
    options |= {"dtype": pick(rng, *WIDE_TYPES), "exact": pick(rng, False, True)}
    options["tiles"] = pick(rng, False, False, True), pick(rng, False, True, True)
    options["shared"] = not options["tiles"][1] and options["n"] > 0 and pick(rng, False, True)
    return Case(described(**options), lambda backend: check_blockwise(backend, **options))


@runs("fp8.quantize", "fp8.matmul")
def fp8_linear(rng):
    x, w, g = layer_operands(rng)

    def check(backend):
        results = with_gradients(lambda x, w: cb.fp8.linear(x, w, backend=backend), g, x, w)
        fp8_checks.assert_layer(x, w, g, *jax.device_get(results))

    return Case(described(x, w), check)


@runs("fp8.transpose", "fp8.matmul")
def frozen_linear(rng):
    """With a checkpoint's scales, which are not powers of two."""
    x, w, g = layer_operands(rng)
    frozen, turned = (fp8_reference.quantize(each, True, "none") for each in (w, w.T))

    def check(backend):
        results = with_gradients(lambda x: cb.fp8.linear(x, jax.device_put(frozen), backend=backend), g, x)
        for result, a, b in zip(results, (x, g), (frozen, turned), strict=True):
            rows = fp8_reference.quantize(a.reshape(-1, a.shape[-1]))
            assert_blockwise(result.reshape(-1, result.shape[-1]), rows, b)

    return Case(described(x, w), check)


@runs("fp8.matmul", "mxfp8.matmul")
def decoding(rng):
    """The products that cast their few rows themselves."""
    options = {"m": size(rng, pick(rng, 16, 70)), "n": size(rng, 900), "k": size(rng, 2100)}
    options |= {"dtype": pick(rng, "bfloat16", *WIDE_TYPES), "batch": pick(rng, (), (), (2,))}
    tiled, layout = pick(rng, False, True, True), pick(rng, *LAYOUTS)

    def check(backend):
        skinny_checks.check_cast_to_fp8(backend, tiled=tiled, **options)
        skinny_checks.check_cast_to_mxfp8(backend, layout=layout, **options)

    return Case(described(tiled=tiled, layout=layout, **options), check)


@runs("grouped.matmul", "grouped.outer")
def grouped_linear(rng):
    m, count = size(rng, 700), pick(rng, 1, 3, 8, 33, 70)
    sizes = rng.multinomial(m, rng.dirichlet(np.full(count + 1, pick(rng, 0.1, 3))))[:-1]
    sizes = np.where(rng.random(count) < 0.3 / count, rng.choice([-1, -(2**31), 2**31 - 1], count), sizes)
    options = {"sizes": sizes, "m": m, "n": 8 + size(rng, 300), "k": 8 + size(rng, 300), "seed": seed_from(rng)}
    options |= {"format": pick(rng, None, "e4m3"), "dtype": pick(rng, *HALVES), "w_dtype": pick(rng, None, "float32")}
    return Case(described(**options), lambda backend: check_grouped(backend, **options))


@runs("moe", "moe.backward")
def experts(rng):
    sizes = {"t": size(rng, 400), "d": 8 + size(rng, 300), "h": size(rng, 300)}
    sizes |= {"count": int(rng.integers(1, 10)), "top_k": int(rng.integers(1, 5)), "dtype": pick(rng, *HALVES)}
    operands = moe_operands(**sizes, seed=seed_from(rng))
    options = {"activation": pick(rng, *ACTIVATIONS), "format": pick(rng, None, "e4m3")}

    def check(backend):
        assert_moe([cb.moe(*operands[:5], backend=backend, **options)], operands, **options)
        assert_moe(run_moe(operands, backend=backend, **options), operands, **options)

    return Case(described(**sizes, **options), check)
