"""Blockwise fp8: E4M3 elements with one float32 scale for each block of 128. See docs/guides/fp8.md."""

from cubind._models.fp8_conversion import convert
from cubind._ops.fp8.casts import Fp8, dequantize, quantize, quantize_gradient, quantize_norm
from cubind._ops.fp8.conversions import from_mxfp8, to_mxfp8
from cubind._ops.fp8.linear import linear
from cubind._ops.fp8.products import matmul

__all__ = [
    "Fp8",
    "convert",
    "dequantize",
    "from_mxfp8",
    "linear",
    "matmul",
    "quantize",
    "quantize_gradient",
    "quantize_norm",
    "to_mxfp8",
]
