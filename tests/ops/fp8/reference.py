"""Blockwise fp8 in NumPy, written from docs/guides/fp8.md."""

import ml_dtypes
import numpy as np

import cubind as cb
from tests.ops.cast.reference import block_maxima, scale_codes, spread

E4M3 = ml_dtypes.float8_e4m3fn


def encode(scaled):
    return np.where(np.isnan(scaled), np.uint8(0x7F), np.clip(scaled, -448, 448).astype(E4M3).view(np.uint8)).view(E4M3)


def shared(maxima):
    """The maxima [..., rows, blocks] that make the scales, if the 128 rows of a tile share one where they can."""
    largest = spread(block_maxima(maxima, 128, 1), 128, 1, maxima.shape)
    refuses = (maxima > 0) & (256 * maxima.astype(np.float64) < largest) | np.isinf(maxima)
    return np.where(spread(block_maxima(refuses.astype(np.float32), 128, 1), 128, 1, maxima.shape), maxima, largest)


@np.errstate(all="ignore")
def quantize(x, block_2d=False, rounding="rceil", shares=False):
    matrix = np.atleast_2d(np.asarray(x).astype(np.float32))
    block = (128 if block_2d else 1, 128)
    largest = block_maxima(matrix, *block)
    largest = shared(largest) if shares else largest
    if rounding == "rceil":
        scales = np.ldexp(np.float32(1), scale_codes(largest, "e4m3", "rceil").astype(np.int32) - 127)
    else:
        scales = np.maximum(largest / np.float32(448), np.float32(2.0**-126))
    data = encode(matrix * spread(np.float32(1) / scales, *block, matrix.shape))
    return cb.fp8.Fp8(data.reshape(x.shape), scales[0] if x.ndim == 1 else scales, block_2d)


@np.errstate(all="ignore")
def dequantize(q, dtype=np.float32):
    data = np.atleast_2d(np.asarray(q.data))
    scales = spread(np.atleast_2d(np.asarray(q.scales)), 128 if q.block_2d else 1, 128, data.shape)
    return (data.astype(np.float32) * scales).astype(dtype).reshape(q.data.shape)


@np.errstate(all="ignore")
def from_mxfp8(data, codes):
    """`codes` are plain."""
    joint = block_maxima(np.where(codes == 255, 0, codes).astype(np.float32), 1, 4).astype(np.int32)
    own = spread(codes.astype(np.int32), 1, 32, data.shape)
    shifted = np.ldexp(data.astype(np.float64), own - spread(joint, 1, 128, data.shape))
    return cb.fp8.Fp8(encode(np.where(own == 255, np.nan, shifted)), np.ldexp(np.float32(1), joint - 127))
