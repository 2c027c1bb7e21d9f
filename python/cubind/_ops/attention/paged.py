"""Attention over a paged KV cache, for serving."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cubind._adapters import frameworks
from cubind._base.arrays import leading
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array
from cubind._op.entry import entry_with
from cubind._op.library import LibraryOp, given
from cubind._ops.attention import masking
from cubind._ops.attention.block_mask import BlockMask
from cubind._ops.attention.masking import Part
from cubind._ops.operand_types import to_float32, to_int32

_OP = LibraryOp("paged_attention", "it is for serving and has no gradient; train with cubind.attention")


@entry_with(autocast=("q", "k_pages", "v_pages"))
def paged_attention(
    q: Array,
    k_pages: Array,
    v_pages: Array | None,
    page_table: Array,
    kv_lengths: Array,
    mask: BlockMask | None = None,
    *,
    q_offsets: Array | None = None,
    k_scales: Array | None = None,
    v_scales: Array | None = None,
    v_dim: int | None = None,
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
        k_pages: [pages, page_size, kv_heads, dim], of q's type or float8_e4m3fn.
        v_pages: Like k_pages, with a dim of its own. None, with `v_dim`, means k_pages[..., :v_dim], as in MLA.
        page_table: Integers [batch, max_pages]: token t lies in page page_table[b, t // page_size]. The tokens of a
            page that is out of range are unseen, and the others keep their positions.
        kv_lengths: Integers [batch]: the tokens that each sequence has in the cache.
        mask: The blocks that each sequence sees: indices [batch, heads, 1, max_count], broadcast as in `attention`.
            None means all. A builder's rule applies at each sequence's own length.
        q_offsets: Integers [batch + 1], for sequences whose queries differ in number. q is then [tokens, heads, dim],
            and sequence b has its rows from q_offsets[b] to q_offsets[b + 1]. Rows in no sequence see no key. An offset
            is kept within the tokens, and raised to those before it.
        k_scales: float32 [kv_heads], which multiply fp8 keys. None means 1.
        v_scales: The same for the values. If those are part of the keys, `k_scales` serves both.
        v_dim: How many features of a key are its value, where `v_pages` is None.
        window: (left, right), as in `attention`: a query sees `left` tokens before its own, and never a later one.
        scale: Multiplies q·k. The default is dim ** -0.5.
        softcap: Turns each scaled logit into softcap * tanh(logit / softcap).
        sinks: Floats [heads]: one more logit in each denominator, neither scaled nor capped.
        return_lse: Also returns the natural log of each denominator, as float32 [batch, heads, q_len], or with
            `q_offsets` [heads, tokens].
        backend: "tuned", "portable" or "cpu". One that is named never falls back.
        config: Values for the tuned kernels' knobs.

    Returns:
        An array like q with the dim of v, or with `return_lse` the pair of it and lse.
    """
    masking.check_mask(_OP.name, mask)
    call = Part(mask, "bottom_right", masking.window_sides(_OP.name, window), None)
    arrays = {"q": q, "k_pages": k_pages, "v_pages": v_pages}
    arrays |= {"page_table": to_int32(page_table), "kv_lengths": to_int32(kv_lengths)}
    more = {"q_offsets": to_int32(q_offsets), "k_scales": k_scales, "v_scales": v_scales}
    passed = given(arrays | {"sinks": sinks, **masking.mask_operands(mask)} | more)
    adapter, model = frameworks.adapter_for(_OP.name, passed), leading(list(passed.values()))
    if q_offsets is not None and mask is not None and mask._rule is not None:
        raise InvalidArgument(
            f"{_OP.name}: mask has a rule for one q_len, which q_offsets varies; pass window, and for the blocks "
            "cubind.BlockMask(mask.indices, mask.counts, mask.block_size)"
        )
    ranks = masking.rank_of(q) + (q_offsets is not None), masking.rank_of(k_pages), masking.rank_of(page_table)
    lengths = (q.shape[-3], page_table.shape[1] * k_pages.shape[1]) if ranks == (4, 4, 2) else None
    parts = masking.parts_of(_OP.name, adapter, model, call, lengths, arrays["kv_lengths"])

    def attend(part: Part, sinks: Array | None, needs_lse: bool) -> Any:
        attributes = part.attributes() | {"scale": scale, "softcap": softcap, "return_lse": needs_lse}
        operands = arrays | {"sinks": to_float32(sinks), **masking.mask_operands(part.mask)} | more
        return _OP(operands, attributes | {"v_dim": v_dim}, backend, config)

    return masking.attend_in_parts(attend, parts, sinks, return_lse, heads_first=False)
