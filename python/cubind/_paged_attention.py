"""Attention over a paged KV cache, for decoding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cubind._attention import check_mask, window_sides
from cubind._block_mask import BlockMask
from cubind._entry import entry
from cubind._library import LibraryOp
from cubind._spec import Array

_OP = LibraryOp("paged_attention", "it is for decoding and has no gradient; train with cubind.attention")


@entry
def paged_attention(
    q: Array,
    k_pages: Array,
    v_pages: Array,
    page_table: Array,
    kv_lengths: Array,
    mask: BlockMask | None = None,
    *,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Any:
    """Causal attention of each sequence's last tokens over its keys in a paged cache. It has no gradient.

    A query that sees no key gives 0, and an lse of -inf (or its sink).

    Args:
        q: [batch, q_len, heads, dim]; bfloat16 or float16, and on the CPU also float32. Query i is token
            kv_lengths - q_len + i of its sequence, so the cache must hold the queries' own keys already.
        k_pages: [pages, page_size, kv_heads, dim]. On a GPU, page_size is a multiple of 16.
        v_pages: Like k_pages.
        page_table: int32 [batch, max_pages]: token t lies in page page_table[b, t // page_size]. The tokens of a page
            that is out of range are unseen.
        kv_lengths: int32 [batch]: the tokens that each sequence has in the cache.
        mask: The blocks of its own tokens that each sequence sees, as one list for all its queries. None means all.
        window: (left, right), as in `attention`: a query sees `left` tokens before its own, and never a later one.
        scale: Multiplies q·k. The default is dim ** -0.5.
        softcap: Turns each scaled logit into softcap * tanh(logit / softcap).
        sinks: float32 [heads]: one more logit in each denominator, neither scaled nor capped.
        return_lse: Also returns the natural log of each denominator, as float32 [batch, heads, q_len].
        backend: "tuned", "portable" or "cpu". One that is named never falls back.
        config: Values for the tuned kernels' knobs.

    Returns:
        An array like q, or with `return_lse` the pair of it and lse.
    """
    check_mask(_OP.name, mask)
    left, right = window_sides(_OP.name, window)
    operands = {
        "q": q,
        "k_pages": k_pages,
        "v_pages": v_pages,
        "page_table": page_table,
        "kv_lengths": kv_lengths,
        "sinks": sinks,
        "indices": mask and mask.indices,
        "counts": mask and mask.counts,
        "kv_block_sizes": mask and mask.kv_block_sizes,
    }
    attributes = {
        "block_size": mask and mask.block_size,
        "window_left": left,
        "window_right": right,
        "scale": scale,
        "softcap": softcap,
        "return_lse": return_lse,
    }
    outputs = _OP(operands, attributes, backend, config)
    return tuple(outputs) if return_lse else outputs[0]
