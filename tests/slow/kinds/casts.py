"""The campaign's casts."""

import numpy as np

from tests.ops.cast.checks import LAYOUTS, WIDE_TYPES, check_dequantize, check_quantize, random_quantized, random_values
from tests.ops.cast.fused_checks import check_activation, check_grouped_dequantize, check_norm, normal
from tests.ops.cast.fused_reference import ACTIVATIONS, EXACT
from tests.ops.fp8 import checks as blockwise
from tests.slow.kinds.draws import Case, described, pick, runs, seed_from, size

FORMATS = ["e4m3", "e5m2"]
DIRECTIONS = ["rowwise", "colwise"]


def matrices(rng):
    rows, columns = pick(rng, (300, 600), (300, 600), (40, 4200), (1100, 140))
    return (*pick(rng, (), (), (2,), (2, 1, 2)), size(rng, rows), size(rng, columns))


def rows_to_normalize(rng):
    shape = pick(rng, matrices(rng), matrices(rng), (size(rng, 40), size(rng, 20000)))
    return (*shape[:-1], max(shape[-1], 8))  # Of fewer numbers, one is often the mean, and its result only noise.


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


@runs("mxfp8.quantize")
def quantize(rng):
    x = random_values(rng, matrices(rng), pick(rng, *WIDE_TYPES))
    options = cast_options(rng, x.shape, grouped=False)
    return Case(described(x, **options), lambda backend: check_quantize(x, backend, **options))


@runs("mxfp8.dequantize")
def dequantize(rng):
    options = {"dtype": pick(rng, *WIDE_TYPES), "direction": pick(rng, *DIRECTIONS)}
    options["scale_layout"] = pick(rng, *LAYOUTS)
    data, codes = random_quantized(rng, matrices(rng), options["direction"], pick(rng, *FORMATS))
    codes = np.where(rng.random(codes.shape) < 0.05, rng.integers(0, 256, codes.shape, np.uint8), codes)
    return Case(described(data, **options), lambda backend: check_dequantize(data, codes, backend, **options))


@runs("mxfp8.quantize", "mxfp8.dequantize")
def groups(rng):
    x = random_values(rng, matrices(rng), pick(rng, *WIDE_TYPES))
    options = cast_options(rng, x.shape, grouped=True)
    del options["direction"]
    direction = pick(rng, "colwise", "both")

    def check(backend):
        result = check_activation(x, None, backend, direction=direction, **options)
        check_grouped_dequantize(result[1] if direction == "both" else result, x, backend, **options)

    return Case(described(x, direction=direction, **options), check)


@runs("mxfp8.quantize")
def activation(rng, backward=False):
    name = pick(rng, *ACTIVATIONS, *[None] * backward)
    gated = name is not None and pick(rng, False, True)
    shape, dtype, seed = matrices(rng), pick(rng, "bfloat16", *WIDE_TYPES), seed_from(rng)
    x = None if name is None else normal((*shape[:-1], shape[-1] * (1 + gated)), dtype, seed)
    g = normal(shape, dtype, seed + 1) if backward else None
    options = {"activation": name, "gated": gated, "dbias": backward and pick(rng, False, True)}
    options |= cast_options(rng, shape, name in EXACT)
    return Case(described(x, g, **options), lambda backend: check_activation(x, g, backend, **options))


@runs("mxfp8.quantize_gradient")
def gradient(rng):
    return activation.draw(rng, backward=True)


@runs("mxfp8.quantize_norm")
def norm(rng):
    shape, seed = rows_to_normalize(rng), seed_from(rng)
    x, gamma = (
        normal(shape, pick(rng, "bfloat16", *WIDE_TYPES), seed),
        normal(shape[-1:], pick(rng, *WIDE_TYPES), seed + 1),
    )
    beta = pick(rng, None, normal(shape[-1:], pick(rng, *WIDE_TYPES), seed + 2))
    options = {"kind": pick(rng, "rms", "layer"), "epsilon": pick(rng, 1e-6, 0.1), "stats": pick(rng, False, True)}
    options |= cast_options(rng, shape, exact=False)
    return Case(described(x, gamma, beta, **options), lambda backend: check_norm(x, gamma, beta, backend, **options))


def fp8_options(rng):
    return {"direction": pick(rng, "rowwise", "transposed", "both"), "block_2d": pick(rng, False, False, True)}


@runs("fp8.quantize", "fp8.dequantize", "fp8.transpose", "fp8.to_mxfp8", "fp8.from_mxfp8")
def fp8_casts(rng):
    shape, dtype, scale_layout = matrices(rng), pick(rng, *WIDE_TYPES), pick(rng, *LAYOUTS)
    options = fp8_options(rng) | {"rounding": pick(rng, "rceil", "none")}

    def check(backend):
        blockwise.check_quantize(backend, shape, dtype, **options)
        blockwise.check_dequantize(backend, shape, dtype, block_2d=options["block_2d"])
        blockwise.check_conversions(backend, shape, scale_layout, block_2d=options["block_2d"])

    return Case(described(shape=shape, dtype=dtype, scale_layout=scale_layout, **options), check)


@runs("fp8.quantize", "fp8.quantize_gradient", "fp8.activation_gradient")
def fp8_activation(rng):
    shape, dtype, options = matrices(rng), pick(rng, *WIDE_TYPES), fp8_options(rng)
    name, gated = pick(rng, *ACTIVATIONS), pick(rng, False, True)

    def check(backend):
        for backward in (False, True):
            blockwise.check_activation(backend, shape, name, gated, backward, dtype, **options)
        blockwise.check_wide_gradient(backend, shape, gated, dtype)

    return Case(described(shape=shape, dtype=dtype, activation=name, gated=gated, **options), check)


@runs("fp8.quantize_norm")
def fp8_norm(rng):
    options = {"shape": rows_to_normalize(rng), "kind": pick(rng, "rms", "layer"), "dtype": pick(rng, *WIDE_TYPES)}
    options |= fp8_options(rng)
    return Case(described(**options), lambda backend: blockwise.check_norm(backend, **options))
