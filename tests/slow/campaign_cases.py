"""The random cases of the campaign. A seed decides the op and all about its call.

Each function below draws one case, and gives a text that describes it and a function that runs it on a backend and
compares the results with the NumPy reference.
"""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

import cubind as cb
from tests.ops.attention import cases as attention_cases
from tests.ops.cast.checks import LAYOUTS, WIDE_TYPES, check_dequantize, check_quantize, random_quantized, random_values
from tests.ops.cast.fused_checks import check_activation, check_grouped_dequantize, check_norm, normal
from tests.ops.cast.fused_reference import ACTIVATIONS, EXACT
from tests.ops.experts.checks import assert_moe, moe_operands
from tests.ops.fp8 import checks as blockwise_casts
from tests.ops.indexer import cases as indexer_cases
from tests.ops.matmul.checks import Factor, assert_layer, assert_product, assert_projection, exact_inputs, project
from tests.ops.paged_attention import cases as paged_cases

FORMATS = ["e4m3", "e5m2"]
DIRECTIONS = ["rowwise", "colwise"]


@dataclasses.dataclass
class Case:
    text: str
    check: Callable[[str], None]


def pick(rng, *values):
    return values[rng.integers(len(values))]


def size(rng, most):
    """Whole tiles, sizes just beside them, whole vectors and any others, since each has its own code."""
    unit = pick(rng, 1, 1, 8, 32, 128, 256)
    count = int(rng.integers(1, max(most // unit, 1) + 1))
    if unit == 1:
        return pick(rng, count, count, 1 + count % 9)
    return unit * count + pick(rng, 0, 0, 0, 0, -1, 1)


def matrices(rng):
    rows, columns = pick(rng, (300, 600), (300, 600), (40, 4200), (1100, 140))
    return (*pick(rng, (), (), (2,), (2, 1, 2)), size(rng, rows), size(rng, columns))


def cast_options(rng, shape, exact=True, grouped=None):
    options = {
        "direction": pick(rng, *DIRECTIONS, "both", "both"),
        "format": pick(rng, *FORMATS) if exact else "e4m3",  # The contract bounds the error in E4M3 alone.
        "block_2d": pick(rng, False, False, False, True),
        "scale_layout": pick(rng, *LAYOUTS),
        "rounding": pick(rng, "rceil", "rceil", "floor"),
    }
    if pick(rng, False, False, True) if grouped is None else grouped:
        groups = pick(rng, 1, 3, 8, 33, 70)
        sizes = rng.integers(0, 2 * shape[-2] // groups + 2, (*shape[:-2], groups))
        junk = rng.choice([0, -1, -(2**31), 2**31 - 1], sizes.shape)
        options["group_sizes"] = np.where(rng.random(sizes.shape) < 0.3 / groups, junk, sizes).astype(np.int32)
    return options


def described(*arrays, **options):
    shown = [f"{x.dtype}{list(x.shape)}" for x in arrays if x is not None]
    return ", ".join([*shown, *(f"{name}={np.array(value, object).tolist()!r}" for name, value in options.items())])


def quantize(rng):
    x = random_values(rng, matrices(rng), pick(rng, *WIDE_TYPES))
    options = cast_options(rng, x.shape, grouped=False)
    return Case(described(x, **options), lambda backend: check_quantize(x, backend, **options))


def dequantize(rng):
    options = {"dtype": pick(rng, *WIDE_TYPES), "direction": pick(rng, *DIRECTIONS)}
    options["scale_layout"] = pick(rng, *LAYOUTS)
    data, codes = random_quantized(rng, matrices(rng), options["direction"], pick(rng, *FORMATS))
    codes = np.where(rng.random(codes.shape) < 0.05, rng.integers(0, 256, codes.shape, np.uint8), codes)
    return Case(described(data, **options), lambda backend: check_dequantize(data, codes, backend, **options))


def groups(rng):
    x = random_values(rng, matrices(rng), pick(rng, *WIDE_TYPES))
    options = cast_options(rng, x.shape, grouped=True)
    del options["direction"]
    direction = pick(rng, "colwise", "both")

    def check(backend):
        result = check_activation(x, None, backend, direction=direction, **options)
        check_grouped_dequantize(result[1] if direction == "both" else result, x, backend, **options)

    return Case(described(x, direction=direction, **options), check)


def activation(rng, backward=False):
    name = pick(rng, *ACTIVATIONS, *[None] * backward)
    gated = name is not None and pick(rng, False, True)
    shape, dtype, seed = matrices(rng), pick(rng, "bfloat16", *WIDE_TYPES), int(rng.integers(2**30))
    x = None if name is None else normal((*shape[:-1], shape[-1] * (1 + gated)), dtype, seed)
    g = normal(shape, dtype, seed + 1) if backward else None
    options = {"activation": name, "gated": gated, "dbias": backward and pick(rng, False, True)}
    options |= cast_options(rng, shape, name in EXACT)
    return Case(described(x, g, **options), lambda backend: check_activation(x, g, backend, **options))


def gradient(rng):
    return activation(rng, backward=True)


def norm(rng):
    shape = pick(rng, matrices(rng), matrices(rng), (size(rng, 40), size(rng, 20000)))
    shape = (*shape[:-1], max(shape[-1], 8))  # Of fewer numbers, one is often the mean, and its result only noise.
    seed = int(rng.integers(2**30))
    x, gamma = (
        normal(shape, pick(rng, "bfloat16", *WIDE_TYPES), seed),
        normal(shape[-1:], pick(rng, *WIDE_TYPES), seed + 1),
    )
    beta = pick(rng, None, normal(shape[-1:], pick(rng, *WIDE_TYPES), seed + 2))
    options = {"kind": pick(rng, "rms", "layer"), "epsilon": pick(rng, 1e-6, 0.1), "stats": pick(rng, False, True)}
    options |= cast_options(rng, shape, exact=False)
    return Case(described(x, gamma, beta, **options), lambda backend: check_norm(x, gamma, beta, backend, **options))


def fp8_cast(rng):
    shape, dtype = matrices(rng), pick(rng, *WIDE_TYPES)
    options = {"direction": pick(rng, "rowwise", "transposed", "both"), "block_2d": pick(rng, False, False, True)}
    form = pick(rng, None, None, (pick(rng, *ACTIVATIONS), pick(rng, False, True), pick(rng, False, True)))
    rounding, scale_layout = pick(rng, "rceil", "none"), pick(rng, *LAYOUTS)

    def check(backend):
        if form:
            blockwise_casts.check_activation(backend, shape, *form, dtype, **options)
            return
        blockwise_casts.check_quantize(backend, shape, dtype, rounding=rounding, **options)
        blockwise_casts.check_dequantize(backend, shape, dtype, block_2d=options["block_2d"])
        blockwise_casts.check_conversions(backend, shape, scale_layout, block_2d=options["block_2d"])

    return Case(described(shape=shape, dtype=dtype, form=form, rounding=rounding, **options), check)


def matmul(rng):
    m, n, k = (size(rng, most) for most in pick(rng, (16, 900, 2100), (130, 500, 600), (700, 500, 400)))
    batches = pick(rng, ((), ()), ((), ()), ((2,), (2,)), ((3,), ()), ((2, 1), (2,)))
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


def linear(rng):
    tokens, n, k = (*pick(rng, (), (2,)), size(rng, 300)), size(rng, 400), size(rng, 400)
    dtype, seed = pick(rng, *WIDE_TYPES), int(rng.integers(2**30))
    x, g = normal((*tokens, k), dtype, seed), normal((*tokens, n), dtype, seed + 1)
    w = normal((n, k), pick(rng, *WIDE_TYPES), seed + 2)

    def check(backend):
        y, pull_back = jax.vjp(lambda x, w: cb.mxfp8.linear(x, w, backend=backend), x, w)
        assert_layer(x, w, g, *jax.device_get((y, *pull_back(g))))

    return Case(described(x, w), check)


def projection(rng):
    sizes = size(rng, 400), pick(rng, 1, 2, 5), size(rng, 300)
    x, w, cos, sin = exact_inputs(rng, *sizes, pick(rng, *WIDE_TYPES), pick(rng, (), (), (2,)))
    scale_layout = pick(rng, None, None, *LAYOUTS)
    weights = w.on_host("rowwise", scale_layout) if scale_layout else w.values().astype("bfloat16")

    def check(backend):
        results = cb.mxfp8.mla_q_projection(x, weights, cos, sin, backend=backend)
        assert_projection(results, project(x, w.values(), cos, sin))

    return Case(described(x, w.elements, cos, scale_layout=scale_layout), check)


def attention(rng):
    case = attention_cases.random_case(int(rng.integers(2**30)))
    return Case(str(case), lambda backend: attention_cases.check(case, backend=backend))


def attention_of_any_dim(rng):
    dim = 8 * int(rng.integers(1, 33))
    v_dim = pick(rng, dim, 8 * int(rng.integers(1, 33)))
    case = attention_cases.random_case(int(rng.integers(2**30)), dim=dim, v_dim=v_dim)

    def check(backend):
        attention_cases.check(case, backward=backend != "tuned" or max(dim, v_dim) <= 128, backend=backend)

    return Case(str(case), check)


def paged_attention(rng):
    batch = int(rng.integers(3, 7))
    heads = pick(rng, (2, 2), (4, 2), (3, 1), (8, 1), (12, 2))
    lengths = [size(rng, 1500), *(pick(rng, 0, *[size(rng, 600)] * 5) for _ in range(batch - 1))]
    lists = pick(rng, 1, batch), pick(rng, 1, *heads), int(rng.integers(2, 40))
    options = {
        "q_len": pick(rng, 1, 1, 2, 3, 8, 11),
        "heads": heads,
        "dim": pick(rng, 64, 128, 128, 8 * int(rng.integers(2, 33))),
        "page_size": pick(rng, 16, 32, 48, 128, 256),
        "dtype": pick(rng, "bfloat16", "float16"),
        "lists": pick(rng, None, lists),
        "block_size": pick(rng, 64, 128),
        "padding": pick(rng, None, None, (), (1,), (batch,)),
        "sinks": pick(rng, False, True),
        "wild": pick(rng, False, True),
        "window": pick(rng, None, None, (int(rng.integers(8, 400)), pick(rng, None, 0, 5))),
        "softcap": pick(rng, None, None, None, 1.5, 30.0),
        "seed": int(rng.integers(2**30)),
    } | pick(rng, {}, {}, {"scale": pick(rng, 0.25, 0.03, -0.1)})
    case = paged_cases.random_case(lengths, **options)

    def check(backend):
        keywords = {"sinks": case.sinks, "return_lse": True, "backend": backend, **case.options}
        case.assert_accurate(cb.paged_attention(*case.arguments(), **keywords))

    return Case(described(lengths=lengths, **options), check)


def indexer(rng):
    sizes = {
        "q_len": size(rng, 80),
        "kv_len": size(rng, 900),
        "top_k": size(rng, 200),
        "heads": pick(rng, 64, 64, 32, int(rng.integers(1, 65))),
    }
    sizes |= {"dim": pick(rng, 128, 8 * int(rng.integers(1, 17))), "dtype": pick(rng, "bfloat16", "float16")}
    case = indexer_cases.random_case(int(rng.integers(2**30)), **sizes)

    def check(backend):
        indexer_cases.check_top_k(case, backend)
        indexer_cases.check_scores(case, backend)

    return Case(described(**sizes), check)


def experts(rng):
    sizes = {"t": size(rng, 400), "d": 8 + size(rng, 300), "h": size(rng, 300)}
    sizes |= {"count": int(rng.integers(1, 10)), "top_k": int(rng.integers(1, 5))}
    operands = moe_operands(**sizes, dtype=pick(rng, "bfloat16", "float16"), seed=int(rng.integers(2**30)))
    options = {"activation": pick(rng, *ACTIVATIONS), "format": pick(rng, None, "e4m3")}

    def check(backend):
        assert_moe([cb.moe(*operands[:5], backend=backend, **options)], operands, **options)

    return Case(described(**sizes, **options), check)


# Seeds take these in turn. The first twelve are every kind once.
KINDS = [quantize, dequantize, groups, activation, gradient, norm, matmul, linear, projection]
KINDS += [attention, attention_of_any_dim, paged_attention, quantize, matmul, paged_attention, indexer]
KINDS += [fp8_cast]
KINDS += [experts]


def kind_of(seed):
    return KINDS[seed % len(KINDS)]


def case_of(seed):
    return kind_of(seed)(np.random.default_rng(seed))
