"""Writes new keys or values to a paged cache."""

from __future__ import annotations

from typing import Any

from cubind._base.spec import Array
from cubind._op.entry import entry
from cubind._op.library import LibraryOp
from cubind._ops.operand_types import to_int32

_LARGEST_E4M3 = 448


def _scatter(xp: Any, pages: Array, new: Array, slots: Array, scales: Array | None = None) -> list[Array]:
    if pages.dtype != new.dtype:
        new = new.astype("float32") if scales is None else new.astype("float32") / scales[:, None]
        new = new.clip(-_LARGEST_E4M3, _LARGEST_E4M3).astype(pages.dtype)
    count, page_size = pages.shape[:2]
    return [pages.at[xp.where(slots < 0, count, slots // page_size), slots % page_size].set(new, mode="drop")]


_OP = LibraryOp("write_pages", "it is for serving and has no gradient", in_xla=_scatter)


@entry
def write_pages(
    pages: Array, new: Array, slots: Array, scales: Array | None = None, *, backend: str | None = None
) -> Array:
    """Writes tokens' keys or values to their slots, without copying the pool. It has no gradient.

    PyTorch's and NumPy's `pages` change in place. In JAX, call it under `jax.jit` with `pages` donated; otherwise XLA
    must copy them, to keep the caller's.

    Args:
        pages: [pages, page_size, kv_heads, dim], of new's type or float8_e4m3fn. A tensor may be a view.
        new: [tokens, kv_heads, dim]; bfloat16, float16 or float32.
        slots: Integers [tokens]: page * page_size + the place in that page. One below 0 or past the pool is skipped. If
            tokens share a slot, each element there is that of any of them.
        scales: float32 [kv_heads], for fp8 pages, which get new / scales, rounded and saturated. None means 1.
        backend: "tuned", "portable" or "cpu". One that is named never falls back.

    Returns:
        The pages.
    """
    return _OP({"pages": pages, "new": new, "slots": to_int32(slots), "scales": scales}, {}, backend)[0]
