"""Products of MXFP8 arrays, which `cubind.mxfp8` exports. The contract is in docs/mxfp8-products.md."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import cubind.mxfp8 as casts  # It imports this module too, so its names are looked up on use.
from cubind import _frameworks
from cubind._entry import entry
from cubind._errors import InvalidArgument, Unsupported
from cubind._library import LibraryOp
from cubind._spec import Array, Dim, Spec, dtype_name, to_dtype

_MATMUL = LibraryOp(
    "mxfp8.matmul", "it has no gradient, since an fp8 cotangent would silently lose small values; use mxfp8.linear"
)
_PROJECTION = LibraryOp("mxfp8.mla_q_projection", "it has no gradient; stop that of its inputs, or define your own")
_BLOCK = 32
_WIDE_TYPES = ("float32", "bfloat16", "float16")


@entry
def matmul(
    a: casts.Mxfp8,
    b: casts.Mxfp8,
    dtype: Any = "bfloat16",
    *,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Array:
    """The product [..., m, n], summed in float32 along the blocks of each operand. Leading dimensions broadcast.

    Args:
        a: [..., m, k] if rowwise, and [..., k, m] if colwise.
        b: [..., n, k] if rowwise, and [..., k, n] if colwise. Its format and scale layout may differ from a's.
        dtype: bfloat16, float16 or float32.
        backend: "tuned", "portable" or "cpu". A backend that is named never falls back.
        config: knobs of the tuned backend.
    """
    operands: dict[str, Array] = {}
    attributes = {"dtype": dtype_name(to_dtype(dtype, f"{_MATMUL.name}: dtype: "))}
    for name, q in (("a", a), ("b", b)):
        if not isinstance(q, casts.Mxfp8):
            raise InvalidArgument(f"{_MATMUL.name}: {name} is a {type(q).__name__}; pass one Mxfp8, from quantize")
        operands |= {f"{name}_data": q.data, f"{name}_scales": q.scales}
        attributes |= {f"{name}_direction": q.direction, f"{name}_scale_layout": q.scale_layout}
    return _MATMUL(operands, attributes, backend, config)[0]


@entry
def mla_q_projection(
    x: Array,
    w: Array | casts.Mxfp8,
    cos: Array,
    sin: Array,
    *,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> tuple[casts.Mxfp8, casts.Mxfp8]:
    """The query projection of multi-head latent attention: x times the transpose of w, RoPE, and both quantizations.

    Args:
        x: bfloat16 [t, k].
        w: [heads * 192, k], bfloat16 or a rowwise Mxfp8.
        cos: [t, 64]; float32, bfloat16 or float16.
        sin: Like cos.
        backend: "tuned", "portable" or "cpu". A backend that is named never falls back.
        config: knobs of the tuned backend.

    Returns:
        The rowwise and the colwise form, each with E4M3 data [t, heads, 192]. Their scales are [t, heads, 6] and
        [ceil(t / 32), heads, 192]: colwise blocks run along t.
    """
    weights, attributes = {"w": w}, {}
    if isinstance(w, casts.Mxfp8):
        weights = {"w": w.data, "w_scales": w.scales}
        attributes = {"w_direction": w.direction, "w_scale_layout": w.scale_layout}
    outputs = _PROJECTION({"x": x, **weights, "cos": cos, "sin": sin}, attributes, backend, config)
    return casts.Mxfp8(outputs[0], outputs[1], "rowwise"), casts.Mxfp8(outputs[2], outputs[3], "colwise")


@entry
def linear(
    x: Array, w: Array | casts.Mxfp8, *, backend: str | None = None, config: Mapping[str, int] | None = None
) -> Array:
    """x times the transpose of w, in the type of x, with a gradient.

    Each of the three products quantizes its operands to E4M3 along its own contraction. The backward pass keeps only
    the colwise forms of x and w.

    Args:
        x: [..., k]; bfloat16, float16 or float32.
        w: [n, k], in any of those types. For inference it may be a rowwise Mxfp8.
        backend: "tuned", "portable" or "cpu". A backend that is named never falls back.
        config: knobs of the tuned matmul.
    """
    operands = {"x": x, "w": w.data if isinstance(w, casts.Mxfp8) else w}
    adapter = _frameworks.adapter_for("mxfp8.linear", operands)
    _check_linear(x, w)
    tokens = _reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    dtypes = to_dtype(x.dtype), to_dtype(operands["w"].dtype)
    product = functools.partial(matmul, backend=backend, config=config)
    quantize = functools.partial(casts.quantize, backend=backend)

    def infer(x: Array, w: Any) -> Array:
        return product(quantize(x), w if isinstance(w, casts.Mxfp8) else quantize(w), dtypes[0])

    def refuse(residuals: None, g: Array) -> None:
        raise Unsupported("mxfp8.linear: w is an Mxfp8, which serves inference; for a gradient, pass the array itself")

    wants_dx, wants_dw = (adapter.may_differentiate([operand]) for operand in operands.values())
    # The weight gradient sums over tokens. Where they may be sharded, each device sums its own, and XLA adds those up.
    shards = adapter.shard_count(tokens)
    by_shard = shards > 1 and isinstance(tokens.shape[0], int) and tokens.shape[0] % (shards * _BLOCK) == 0

    def grouped(rows: Array) -> Array:
        return rows.reshape(shards, rows.shape[0] // shards, rows.shape[1]) if by_shard else rows

    def forms(array: Array, rowwise: bool, colwise: bool) -> Any:
        if rowwise and colwise:
            return quantize(array, "both")
        return (quantize(array), None) if rowwise else (None, quantize(array, "colwise"))

    def forward(x: Array, w: Array) -> tuple[Array, tuple[Any, Any]]:
        x_rows, x_columns = forms(grouped(x), True, wants_dw)
        w_rows, w_columns = forms(w, True, wants_dx)
        return product(x_rows, w_rows, dtypes[0]).reshape(x.shape[0], w.shape[0]), (x_columns, w_columns)

    def backward(residuals: tuple[Any, Any], g: Array) -> tuple[Array | None, Array | None]:
        x_columns, w_columns = residuals
        g_rows, g_columns = forms(grouped(g), wants_dx, wants_dw)
        dx = product(g_rows, w_columns, dtypes[0]).reshape(g.shape[0], w_columns.data.shape[1]) if wants_dx else None
        if by_shard:
            return dx, product(g_columns, x_columns, "float32").sum(axis=0).astype(dtypes[1])
        return dx, product(g_columns, x_columns, dtypes[1]) if wants_dw else None

    if isinstance(w, casts.Mxfp8):
        y = adapter.with_gradient(infer, lambda x, w: (infer(x, w), None), refuse)(tokens, w)
    else:
        y = adapter.with_gradient(infer, forward, backward)(tokens, w)
    return _reshaped(y, (*x.shape[:-1], y.shape[1]))


def _reshaped(array: Array, shape: tuple[Dim, ...]) -> Array:
    """To or from two dimensions. Under `.plan`, the array may be a Spec."""
    if array.ndim == len(shape):
        return array
    return Spec(shape, array.dtype) if isinstance(array, Spec) else array.reshape(shape)


def _check_linear(x: Array, w: Array | casts.Mxfp8) -> None:
    """The ops that it is made of would report these under their own names for the operands."""
    weights = w.data if isinstance(w, casts.Mxfp8) else w
    for name, array in (("x", x), ("w", weights)):
        if not hasattr(array, "dtype"):
            raise InvalidArgument(f"mxfp8.linear: {name} is a {type(array).__name__}; pass a cubind.Spec or an array")
    for name, array in (("x", x), ("w", w)):
        if not isinstance(array, casts.Mxfp8) and dtype_name(to_dtype(array.dtype)) not in _WIDE_TYPES:
            raise InvalidArgument(
                f"mxfp8.linear: {name} is {array.dtype}; convert it to one of {', '.join(_WIDE_TYPES)}"
            )
    if isinstance(w, casts.Mxfp8) and "colwise" in str(w.direction).lower():
        raise InvalidArgument("mxfp8.linear: w is colwise; quantize it rowwise")
    if x.ndim < 1 or weights.ndim != 2 or x.shape[-1] != weights.shape[1]:
        raise InvalidArgument(
            f"mxfp8.linear: x is {list(x.shape)} and w is {list(weights.shape)}; pass x [..., k] and w [n, k]"
        )
