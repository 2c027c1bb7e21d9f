"""Products of blockwise fp8 arrays. The contract is in docs/guides/fp8.md."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array, dtype_name, to_dtype
from cubind._op.entry import entry
from cubind._op.library import LibraryOp
from cubind._ops.fp8.casts import Fp8

_MATMUL = LibraryOp(
    "fp8.matmul",
    "it has no gradient, since an fp8 cotangent would silently lose small values; fp8.linear has a first derivative",
)


@entry
def matmul(
    a: Fp8,
    b: Fp8,
    dtype: Any = "bfloat16",
    *,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Array:
    """The product [..., m, n] of a and the transpose of b. Leading dimensions broadcast.

    Each block's product is multiplied by the float32 product of its two scales, and added in float32, in a fixed order.

    Args:
        a: [..., m, k], with either kind of block.
        b: [..., n, k]. Hopper is fastest if it has `block_2d`.
        dtype: of the result: bfloat16, float16 or float32. With k = 0 it is zeros.
        backend: "tuned", "portable" or "cpu". A backend that is named never falls back.
        config: knobs of the tuned backend.
    """
    return _MATMUL(*_operands(a, b, dtype), backend, config)[0]


def matmul_over_shards(a: Fp8, b: Fp8, dtype: Any, *, backend: str | None, config: Mapping[str, int] | None) -> Array:
    """`matmul` whose k is what XLA may have sharded, as the tokens of a weight gradient are."""
    operands, attributes = _operands(a, b, dtype)
    return _MATMUL(operands, attributes | {"shards_sum": True}, backend, config)[0]


def _operands(a: Fp8, b: Fp8, dtype: Any) -> tuple[dict[str, Array], dict[str, Any]]:
    operands: dict[str, Array] = {}
    attributes: dict[str, Any] = {"dtype": dtype_name(to_dtype(dtype, f"{_MATMUL.name}: dtype: "))}
    for name, q in (("a", a), ("b", b)):
        if not isinstance(q, Fp8):
            raise InvalidArgument(f"{_MATMUL.name}: {name} is a {type(q).__name__}; pass one Fp8, from quantize")
        operands |= {f"{name}_data": q.data, f"{name}_scales": q.scales}
        attributes[f"{name}_block_2d"] = q.block_2d
    return operands, attributes


@entry
def cast_and_matmul(
    a: Array, b: Fp8, dtype: Any, *, backend: str | None = None, config: Mapping[str, int] | None = None
) -> Array:
    """`matmul` of a wide a, which the op casts as `linear` does. That saves a step of decoding a launch."""
    attributes = {"dtype": dtype_name(to_dtype(dtype)), "b_block_2d": b.block_2d}
    return _MATMUL({"a": a, "b_data": b.data, "b_scales": b.scales}, attributes, backend, config)[0]
