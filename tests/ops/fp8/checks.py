"""Calls of blockwise fp8's functions, each compared with the reference. On the CPU their arrays stay with NumPy."""

import ml_dtypes
import numpy as np

import cubind as cb
from cubind._ops.fp8.casts import QUANTIZE, quantized_outputs, transposed
from cubind._ops.fp8.linear import activation_gradient
from tests.ops.cast import fused_reference as fused
from tests.ops.cast.checks import as_bytes, assert_same_values, random_quantized, random_values
from tests.ops.cast.fused_checks import normal
from tests.ops.cast.reference import lay_out, spread
from tests.ops.fp8 import reference
from tests.ops.matmul.blockwise import assert_blockwise
from tests.ops.matmul.checks import put


def assert_same_fp8(actual, expected):
    assert (actual.block_2d, actual.data.dtype) == (expected.block_2d, reference.E4M3)
    np.testing.assert_array_equal(np.asarray(actual.scales), expected.scales, "scales", strict=True)
    np.testing.assert_array_equal(as_bytes(actual.data), as_bytes(expected.data), "data", strict=True)


def assert_cast_of(result, values, exact=True, direction="rowwise", **options):
    """Unless it is exact, a value may have been rounded the other way before it was cast."""
    sides = zip(result, ("rowwise", "transposed"), strict=True) if direction == "both" else [(result, direction)]
    for q, side in sides:
        wide = values if side == "rowwise" else values.swapaxes(-1, -2)
        expected = reference.quantize(wide, **options)
        if exact:
            assert_same_fp8(q, expected)
            continue
        found, wanted = reference.dequantize(q), reference.dequantize(expected)
        step = np.abs(wanted) / 7 + spread(expected.scales, 128 if q.block_2d else 1, 128, wide.shape) / 128
        np.testing.assert_array_less(np.abs(found - wanted), step, side)
        assert np.count_nonzero(found != wanted) <= 130 + found.size / 200, side


def check_quantize(backend, shape, dtype="bfloat16", device="cpu", config=None, **options):
    x = random_values(np.random.default_rng(shape), shape, dtype)
    assert_cast_of(cb.fp8.quantize(put(x, device), backend=backend, config=config, **options), x, **options)


def check_shared_scales(backend, dtype="bfloat16", device="cpu"):
    """The cast of a layer's input. Each tile is a case: the columns that are set differ from the others."""
    x = np.clip(normal((6 * 128 + 16, 200), dtype), -1, 1).astype(dtype)
    x[::128] = 1
    for tile, factor in enumerate((0, 2**-8, 0.99 * 2**-8, 256, 258, np.nan)):
        x[128 * tile : 128 * tile + 128, [37 * tile % 128, 199]] *= np.array(factor, dtype)
    options = {"direction": "both", "pads": True, "shares_scales": True}
    rows, columns = quantized_outputs(QUANTIZE({"x": put(x, device)}, options, backend), "both", False)
    assert_same_fp8(rows, reference.quantize(x))
    assert_same_fp8(columns, reference.quantize(x.T, shares=True))
    assert [len(set(block)) for block in np.asarray(columns.scales).T] == [1, 1, 2, 1, 2, 1, 1]


def check_dequantize(backend, shape, dtype="bfloat16", device="cpu", block_2d=False):
    q = reference.quantize(random_values(np.random.default_rng(shape), shape, "float32"), block_2d, "none")
    assert_same_values(cb.fp8.dequantize(put(q, device), dtype, backend=backend), reference.dequantize(q, dtype))


def check_activation(backend, shape, activation, gated, backward, dtype="bfloat16", device="cpu", **options):
    x, g = normal((*shape[:-1], shape[-1] * (1 + gated)), dtype), normal(shape, dtype, 1) if backward else None
    values = fused.activation_values(x, g, activation, gated)
    keywords = {"activation": activation, "gated": gated, "backend": backend, "config": options.pop("config", None)}
    if backward:
        result, sums = cb.fp8.quantize_gradient(*put((g, x), device), return_dbias=True, **keywords, **options)
        bound = 2e-6 * fused.column_sums(np.abs(values) + 1)
        np.testing.assert_array_less(np.abs(np.asarray(sums) - fused.column_sums(values)), bound)
    else:
        result = cb.fp8.quantize(put(x, device), **keywords, **options)
    assert_cast_of(result, values.astype(np.float32).astype(dtype), activation in fused.EXACT, **options)


def check_wide_gradient(backend, shape, gated, dtype="bfloat16", device="cpu"):
    x, g = normal((*shape[:-1], shape[-1] * (1 + gated)), dtype), normal(shape, dtype, 1)
    dx = activation_gradient(*put((g, x), device), "relu", gated, backend)
    assert_same_values(dx, fused.activation_values(x, g, "relu", gated).astype(dtype))


def check_norm(backend, shape, kind, dtype="bfloat16", device="cpu", **options):
    arrays = normal(shape, dtype), normal(shape[-1:], "float32", 1), normal(shape[-1:], dtype, 2)
    result, stats = cb.fp8.quantize_norm(*put(arrays, device), kind=kind, return_stats=True, backend=backend, **options)
    values, _, rstd = fused.norm_values(*arrays, kind)
    np.testing.assert_allclose(stats[1] if kind == "layer" else stats, rstd.astype("f4"), 2e-5, strict=True)
    assert_cast_of(result, values.astype(np.float32), False, **options)


def check_conversions(backend, shape, scale_layout="plain", device="cpu", block_2d=True):
    rng = np.random.default_rng(shape)
    x = random_values(rng, shape, "float32")
    tiles = reference.quantize(x, True, "none")
    assert_same_fp8(transposed(put(tiles, device), backend), reference.quantize(x.swapaxes(-1, -2), True, "none"))

    q = reference.quantize(x, block_2d)
    mx = cb.fp8.to_mxfp8(put(q, device), scale_layout, backend=backend)
    codes = (np.log2(q.scales.astype(np.float64)) + 127).astype(np.uint8)
    codes = spread(codes, 128 if block_2d else 1, 4, (shape[-2], -(-shape[-1] // 32)))
    assert (mx.direction, mx.scale_layout) == ("rowwise", scale_layout)
    np.testing.assert_array_equal(as_bytes(mx.scales), lay_out(codes, "rowwise", scale_layout), strict=True)

    data, codes = random_quantized(rng, shape, "rowwise")
    codes = np.where(rng.random(codes.shape) < 0.05, rng.choice([0, 254, 255], codes.shape), codes).astype(np.uint8)
    scales = (~lay_out(~codes, "rowwise", scale_layout)).view(ml_dtypes.float8_e8m0fnu)
    mx = put(cb.mxfp8.Mxfp8(data, scales, "rowwise", scale_layout), device)
    assert_same_fp8(cb.fp8.from_mxfp8(mx, backend=backend), reference.from_mxfp8(data, codes))


def assert_layer(x, w, g, y=None, dx=None, dw=None):
    x, g = (array.reshape(-1, array.shape[-1]) for array in (x, g))
    for result, a, b, tiles, like in ((y, x, w, True, g), (dx, g, w.T, True, x), (dw, g.T, x.T, False, w)):
        if result is not None:
            assert result.dtype == like.dtype
            assert_blockwise(
                np.asarray(result).reshape(like.shape),
                reference.quantize(a),
                reference.quantize(b, tiles, shares=not tiles),
            )
