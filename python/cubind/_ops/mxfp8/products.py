"""Products of MXFP8 arrays. The contract is in docs/guides/mxfp8-matmul.md."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array, dtype_name, to_dtype
from cubind._op.entry import entry
from cubind._op.library import LibraryOp
from cubind._ops.mxfp8.casts import Mxfp8

_MATMUL = LibraryOp(
    "mxfp8.matmul",
    "it has no gradient, since an fp8 cotangent would silently lose small values; mxfp8.linear has a first derivative",
)
_PROJECTION = LibraryOp("mxfp8.mla_q_projection", "it has no gradient; stop that of its inputs, or define your own")


@entry
def matmul(
    a: Mxfp8,
    b: Mxfp8,
    dtype: Any = "bfloat16",
    *,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Array:
    """The product [..., m, n], summed in float32 along the blocks of each operand. Leading dimensions broadcast.

    Args:
        a: [..., m, k] if rowwise, and [..., k, m] if colwise.
        b: [..., n, k] if rowwise, and [..., k, n] if colwise. Its format and scale layout may differ from a's.
        dtype: of the result: bfloat16, float16 or float32. With k = 0 it is zeros.
        backend: "tuned", "portable" or "cpu". A backend that is named never falls back.
        config: knobs of the tuned backend.
    """
    return _MATMUL(*_operands(a, b, dtype), backend, config)[0]


def matmul_over_shards(
    a: Mxfp8, b: Mxfp8, dtype: Any, *, backend: str | None, config: Mapping[str, int] | None
) -> Array:
    """`matmul` whose k is what XLA may have sharded, as the tokens of a weight gradient are."""
    operands, attributes = _operands(a, b, dtype)
    return _MATMUL(operands, attributes | {"shards_sum": True}, backend, config)[0]


def _operands(a: Mxfp8, b: Mxfp8, dtype: Any) -> tuple[dict[str, Array], dict[str, Any]]:
    operands: dict[str, Array] = {}
    attributes: dict[str, Any] = {"dtype": dtype_name(to_dtype(dtype, f"{_MATMUL.name}: dtype: "))}
    for name, q in (("a", a), ("b", b)):
        if not isinstance(q, Mxfp8):
            raise InvalidArgument(f"{_MATMUL.name}: {name} is a {type(q).__name__}; pass one Mxfp8, from quantize")
        operands |= {f"{name}_data": q.data, f"{name}_scales": q.scales}
        attributes |= {f"{name}_direction": q.direction, f"{name}_scale_layout": q.scale_layout}
    return operands, attributes


@entry
def cast_and_matmul(
    a: Array, b: Mxfp8, dtype: Any, *, backend: str | None = None, config: Mapping[str, int] | None = None
) -> Array:
    """`matmul` of a wide a, which the op casts as `linear` does. That saves a step of decoding a launch."""
    attributes = {"dtype": dtype_name(to_dtype(dtype)), "b_direction": b.direction, "b_scale_layout": b.scale_layout}
    return _MATMUL({"a": a, "b_data": b.data, "b_scales": b.scales}, attributes, backend, config)[0]


@entry
def mla_q_projection(
    x: Array | Mxfp8,
    w: Array | Mxfp8,
    cos: Array,
    sin: Array,
    *,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> tuple[Mxfp8, Mxfp8]:
    """The query projection of multi-head latent attention: x times the transpose of w, RoPE, and both quantizations.

    The product y is rounded to bfloat16, and a head's first 128 features pass through. For i in 0..31, in float32,
    `u, z = y[128 + 2 * i], y[129 + 2 * i]` become `out[128 + i] = u * cos[i] - z * sin[i]` and
    `out[160 + i] = z * cos[32 + i] + u * sin[32 + i]`, quantized with "rceil". Leading dimensions broadcast.

    Args:
        x: [t, k], a rowwise Mxfp8, or bfloat16, which is not quantized.
        w: [heads * 192, k], bfloat16 or a rowwise Mxfp8.
        cos: [t, 64]; float32, bfloat16 or float16.
        sin: Like cos.
        backend: "tuned", "portable" or "cpu". A backend that is named never falls back.
        config: knobs of the tuned backend.

    Returns:
        The rowwise and the colwise form, each with E4M3 data [t, heads, 192]. Their scales are [t, heads, 6] and
        [ceil(t / 32), heads, 192]: colwise blocks run along t.
    """
    operands: dict[str, Array] = {}
    attributes: dict[str, Any] = {}
    for name, factor in (("x", x), ("w", w)):
        if isinstance(factor, Mxfp8):
            operands |= {name: factor.data, f"{name}_scales": factor.scales}
            attributes |= {f"{name}_direction": factor.direction, f"{name}_scale_layout": factor.scale_layout}
        else:
            operands[name] = factor
    outputs = _PROJECTION(operands | {"cos": cos, "sin": sin}, attributes, backend, config)
    return Mxfp8(outputs[0], outputs[1], "rowwise"), Mxfp8(outputs[2], outputs[3], "colwise")
