"""Casts to and from blockwise fp8. The contract is in docs/guides/fp8.md."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, overload

from cubind._adapters import frameworks
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array, dtype_name, to_dtype
from cubind._op.entry import entry
from cubind._op.library import LibraryOp, spelling

BLOCK = 128

WHY_NO_GRADIENT = (
    "it has no gradient, since an fp8 cotangent would silently lose small values; "
    "use fp8.linear, which has one and fuses activations and norms too, or stop the gradient of its input"
)
QUANTIZE = LibraryOp("fp8.quantize", WHY_NO_GRADIENT)
QUANTIZE_GRADIENT = LibraryOp("fp8.quantize_gradient", WHY_NO_GRADIENT)
QUANTIZE_NORM = LibraryOp("fp8.quantize_norm", WHY_NO_GRADIENT)
_DEQUANTIZE = LibraryOp("fp8.dequantize", WHY_NO_GRADIENT)
_TRANSPOSE = LibraryOp("fp8.transpose", WHY_NO_GRADIENT)


@frameworks.container(arrays=("data", "scales"), static=("block_2d",))
@dataclasses.dataclass(frozen=True, eq=False)
class Fp8:
    """A quantized array, with blocks along its last axis. It is a pytree, and is checked where it is used.

    A checkpoint's weights are `Fp8(weight, weight_scale_inv, block_2d=True)`.
    """

    data: Array
    """float8_e4m3fn [..., m, n]."""
    scales: Array
    """float32 multipliers: [..., m, ceil(n / 128)], or with `block_2d` [..., ceil(m / 128), ceil(n / 128)]."""
    block_2d: bool = False


@overload
def quantize(x: Array, direction: Literal["rowwise", "transposed"] = ..., **options: Any) -> Fp8: ...
@overload
def quantize(x: Array, direction: Literal["both"], **options: Any) -> tuple[Fp8, Fp8]: ...
@overload
def quantize(x: Array, direction: str, **options: Any) -> Fp8 | tuple[Fp8, Fp8]: ...
@entry  # type: ignore[misc]  # The overloads leave the options to this signature.
def quantize(
    x: Array,
    direction: str = "rowwise",
    *,
    block_2d: bool = False,
    rounding: str = "rceil",
    activation: str | None = None,
    gated: bool = False,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Any:
    """Quantizes `x`: bfloat16, float16 or float32, of shape [..., m, n], or [n] for plain rowwise blocks.

    Args:
        direction: "rowwise" for blocks of 1 x 128, "transposed" for what `quantize(x.mT)` gives, or "both" for the
            pair, in one pass. Beside other results, the pair stands where one quantized array would.
        block_2d: takes one scale for each 128 x 128 tile, as weights do.
        rounding: "rceil" rounds a scale up to a power of two; "none" takes the largest magnitude over 448.
        activation: quantizes f(x), rounded to x's type. It is one of those of `mxfp8.quantize`.
        gated: takes the rows of x for [u | w], and quantizes f(u) * w, which is half as wide.
        backend: "tuned", "portable" or "cpu". A backend that is named never falls back.
        config: knobs of the tuned backend, which change speed, and at most the last bit of a sum.
    """
    options = {"direction": direction, "block_2d": block_2d, "rounding": rounding}
    outputs = QUANTIZE({"x": x}, {**options, "activation": activation, "gated": gated}, backend, config)
    return quantized_outputs(outputs, direction, block_2d)


@entry
def quantize_gradient(
    g: Array,
    x: Array | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    return_dbias: bool = False,
    direction: str = "rowwise",
    block_2d: bool = False,
    rounding: str = "rceil",
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Any:
    """Quantizes the gradient `g`, or with an activation g * f'(x), rounded to g's type. See `quantize` for the options.

    Args:
        x: the activation's input, if there is an activation. It has g's type, and g has the activation's shape.
        gated: takes the rows of x for [u | w], and quantizes [f'(u) * g * w | f(u) * g].
        return_dbias: gives `(quantized, dbias)`. That is the float32 sum [..., n] of each column, before any rounding.
    """
    options = {"direction": direction, "block_2d": block_2d, "rounding": rounding}
    form = {"activation": activation, "gated": gated, "return_dbias": return_dbias}
    outputs = QUANTIZE_GRADIENT({"g": g, "x": x}, {**options, **form}, backend, config)
    quantized = quantized_outputs(outputs, direction, block_2d)
    return (quantized, outputs[-1]) if return_dbias else quantized


@entry
def quantize_norm(
    x: Array,
    gamma: Array,
    beta: Array | None = None,
    *,
    kind: str = "rms",
    epsilon: float = 1e-6,
    return_stats: bool = False,
    direction: str = "rowwise",
    block_2d: bool = False,
    rounding: str = "rceil",
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Any:
    """Quantizes each row's float32 (x - mean) * rstd * gamma + beta, unrounded. See `quantize` for the options.

    Args:
        gamma: [n], the factor of each column. It and `beta` may be bfloat16, float16 or float32, whatever x is.
        beta: [n], added last.
        kind: "layer" for LayerNorm, or "rms" for RMSNorm, which takes the mean as 0.
        epsilon: as in rstd = 1 / sqrt(mean((x - mean) ** 2) + epsilon).
        return_stats: gives `(quantized, rstd)` for "rms" and `(quantized, (mean, rstd))` for "layer": float32 [..., m].
    """
    options = {"direction": direction, "block_2d": block_2d, "rounding": rounding}
    form = {"kind": kind, "epsilon": epsilon, "return_stats": return_stats}
    outputs = QUANTIZE_NORM({"x": x, "gamma": gamma, "beta": beta}, {**options, **form}, backend, config)
    quantized = quantized_outputs(outputs, direction, block_2d)
    if not return_stats:
        return quantized
    return quantized, outputs[-1] if spelling(kind, "rms") == "rms" else tuple(outputs[-2:])


@entry
def dequantize(
    q: Fp8, dtype: Any = "float32", *, backend: str | None = None, config: Mapping[str, int] | None = None
) -> Array:
    """Each element times its scale, in float32, rounded to `dtype`: float32, bfloat16 or float16."""
    if not isinstance(q, Fp8):
        raise InvalidArgument(f"{_DEQUANTIZE.name}: q is a {type(q).__name__}; pass one Fp8")
    attributes = {"block_2d": q.block_2d, "dtype": dtype_name(to_dtype(dtype, f"{_DEQUANTIZE.name}: dtype: "))}
    return _DEQUANTIZE({"data": q.data, "scales": q.scales}, attributes, backend, config)[0]


@entry
def transposed(w: Fp8, backend: str | None = None) -> Fp8:
    """The transpose of frozen weights, for the gradient of their input. 2D blocks keep their bytes."""
    if w.block_2d:
        data, scales = _TRANSPOSE({"data": w.data, "scales": w.scales}, {}, backend)
        return Fp8(data, scales, True)
    return quantize(dequantize(w, backend=backend), "transposed", block_2d=True, backend=backend)


def quantized_outputs(outputs: Sequence[Array], direction: str, block_2d: bool) -> Any:
    """What the first outputs of a cast stand for: one direction, or the pair."""
    first = Fp8(outputs[0], outputs[1], bool(block_2d))
    return (first, Fp8(outputs[2], outputs[3], bool(block_2d))) if spelling(direction, "") == "both" else first
