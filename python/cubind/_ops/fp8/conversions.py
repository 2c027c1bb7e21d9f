"""Conversions between blockwise fp8 and MXFP8. The contract is in docs/guides/fp8.md."""

from __future__ import annotations

from cubind._base.errors import InvalidArgument
from cubind._op.entry import entry
from cubind._op.library import LibraryOp, spelling
from cubind._ops.fp8.casts import WHY_NO_GRADIENT, Fp8
from cubind._ops.mxfp8.casts import Mxfp8

_TO_MXFP8 = LibraryOp("fp8.to_mxfp8", WHY_NO_GRADIENT)
_FROM_MXFP8 = LibraryOp("fp8.from_mxfp8", WHY_NO_GRADIENT)


@entry
def to_mxfp8(q: Fp8, scale_layout: str = "plain", *, backend: str | None = None) -> Mxfp8:
    """The same values as a rowwise Mxfp8, which shares the data and repeats the scales.

    Args:
        q: has scales that are powers of two, as "rceil" gives. Any other becomes NaN, so convert a checkpoint's weights
            with `mxfp8.quantize(dequantize(q))`.
        scale_layout: "plain", "padded" or "swizzled".
        backend: "tuned", "portable" or "cpu". A backend that is named never falls back.
    """
    if not isinstance(q, Fp8):
        raise InvalidArgument(f"{_TO_MXFP8.name}: q is a {type(q).__name__}; pass one Fp8")
    attributes = {"block_2d": q.block_2d, "scale_layout": scale_layout}
    (scales,) = _TO_MXFP8({"data": q.data, "scales": q.scales}, attributes, backend)
    return Mxfp8(q.data, scales, "rowwise", spelling(scale_layout, "plain"))


@entry
def from_mxfp8(q: Mxfp8, *, backend: str | None = None) -> Fp8:
    """Blocks of 1 x 128 from a rowwise E4M3 Mxfp8, in any scale layout.

    Each takes the largest scale of its four blocks, and the elements of the others are shifted, rounding to nearest
    even. A block whose scale is NaN gives NaN elements.
    """
    if not isinstance(q, Mxfp8):
        raise InvalidArgument(f"{_FROM_MXFP8.name}: q is a {type(q).__name__}; pass one Mxfp8")
    if spelling(q.direction, "rowwise") != "rowwise":
        raise InvalidArgument(f"{_FROM_MXFP8.name}: q.direction is {q.direction!r}; quantize it rowwise")
    data, scales = _FROM_MXFP8({"data": q.data, "scales": q.scales}, {"scale_layout": q.scale_layout}, backend)
    return Fp8(data, scales)
