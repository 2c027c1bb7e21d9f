"""MXFP8: fp8 elements with one power-of-two scale for each block of 32. The contract is in docs/mxfp8.md."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, overload

from cubind import _frameworks
from cubind._entry import entry
from cubind._errors import InvalidArgument
from cubind._library import LibraryOp
from cubind._mxfp8_products import linear, matmul, mla_q_projection
from cubind._spec import Array, dtype_name, to_dtype

__all__ = ["Mxfp8", "dequantize", "linear", "matmul", "mla_q_projection", "quantize"]

_WHY_NO_GRADIENT = (
    "it has no gradient, since an fp8 cotangent would silently lose small values; "
    "use mxfp8.linear, which has one, or stop the gradient of its input"
)
_QUANTIZE = LibraryOp("mxfp8.quantize", _WHY_NO_GRADIENT)
_DEQUANTIZE = LibraryOp("mxfp8.dequantize", _WHY_NO_GRADIENT)


@_frameworks.container(arrays=("data", "scales"), static=("direction", "scale_layout"))
@dataclasses.dataclass(frozen=True, eq=False)
class Mxfp8:
    """A quantized array. It is a pytree, and is checked where it is used."""

    data: Array
    """float8_e4m3fn or float8_e5m2, in the shape of the original. Colwise data is not transposed."""
    scales: Array
    """float8_e8m0fnu."""
    direction: str = "rowwise"
    scale_layout: str = "plain"


@overload
def quantize(x: Array, direction: Literal["rowwise", "colwise"] = ..., **options: Any) -> Mxfp8: ...
@overload
def quantize(x: Array, direction: Literal["both"], **options: Any) -> tuple[Mxfp8, Mxfp8]: ...
@overload
def quantize(x: Array, direction: str, **options: Any) -> Mxfp8 | tuple[Mxfp8, Mxfp8]: ...
@entry  # type: ignore[misc]  # The overloads leave the options to this signature.
def quantize(
    x: Array,
    direction: str = "rowwise",
    *,
    format: str = "e4m3",
    block_2d: bool = False,
    scale_layout: str = "plain",
    rounding: str = "rceil",
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Mxfp8 | tuple[Mxfp8, Mxfp8]:
    """Quantizes `x`: bfloat16, float16 or float32, of shape [..., m, n], or [n] if rowwise.

    Args:
        direction: "rowwise" for blocks of 1 x 32, "colwise" for 32 x 1, or "both" for the pair, in one pass.
        format: "e4m3" or "e5m2".
        block_2d: takes one scale for each 32 x 32 tile, and repeats it in the same scale arrays.
        scale_layout: "plain", "padded" or "swizzled".
        rounding: "rceil" rounds a scale up, so that nothing finite is clipped; "floor" is the OCP rule.
        backend: "tuned", "portable" or "cpu". A backend that is named never falls back.
        config: knobs of the tuned backend, which change speed alone.
    """
    options = {"format": format, "block_2d": block_2d, "scale_layout": scale_layout, "rounding": rounding}
    outputs = _QUANTIZE({"x": x}, {"direction": direction, **options}, backend, config)
    layout = _spelling(scale_layout, ("plain", "padded", "swizzled"))
    if len(outputs) == 2:
        return Mxfp8(outputs[0], outputs[1], _spelling(direction, ("rowwise", "colwise")), layout)
    return Mxfp8(outputs[0], outputs[1], "rowwise", layout), Mxfp8(outputs[2], outputs[3], "colwise", layout)


@entry
def dequantize(
    q: Mxfp8, dtype: Any = "float32", *, backend: str | None = None, config: Mapping[str, int] | None = None
) -> Array:
    """Each element times its scale, rounded to `dtype`: float32, bfloat16 or float16."""
    if not isinstance(q, Mxfp8):
        raise InvalidArgument(f"{_DEQUANTIZE.name}: q is a {type(q).__name__}; pass one Mxfp8")
    wide = dtype_name(to_dtype(dtype, f"{_DEQUANTIZE.name}: dtype: "))
    attributes = {"direction": q.direction, "scale_layout": q.scale_layout, "dtype": wide}
    return _DEQUANTIZE({"data": q.data, "scales": q.scales}, attributes, backend, config)[0]


def _spelling(value: str | None, choices: tuple[str, ...]) -> str:
    """The usual spelling of a value that the op has accepted, so that like results have one pytree structure."""
    return next((choice for choice in choices if choice in str(value).lower()), choices[0])
