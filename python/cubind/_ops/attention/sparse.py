"""Block-sparse attention and its gradient."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from cubind._adapters import frameworks
from cubind._base.arrays import leading
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array
from cubind._op.entry import entry
from cubind._op.library import LibraryOp, given, spelling
from cubind._ops.attention import masking
from cubind._ops.attention.block_mask import BlockMask
from cubind._ops.attention.masking import Part
from cubind._ops.operand_types import to_int32, to_segment_ids, to_sinks

_OP = LibraryOp("attention", "it has first derivatives in reverse mode only")


@entry
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: BlockMask | None = None,
    *,
    causal: bool | str | None = False,
    window: tuple[int | None, int | None] | None = None,
    align: str | None = None,
    kv_lengths: Array | None = None,
    segment_ids: Array | tuple[Array, Array] | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    layout: str = "bshd",
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Any:
    """Softmax attention over the keys that every given rule allows.

    A query that sees no key gives 0, an lse of -inf (or its sink) and zero gradients. Array arguments may be traced,
    and new values compile nothing. The other options are static.

    Args:
        q: [batch, q_len, heads, dim]; bfloat16 or float16, and on the CPU also float32.
        k: [batch, kv_len, kv_heads, dim], in the dtype of q. Head h uses KV head h // (heads // kv_heads).
        v: Like k, but it may have another dim.
        mask: The KV blocks that each query block sees. None means all. A builder's mask brings its own rule.
        causal: "top_left" or "bottom_right". True takes the diagonal from `align`.
        window: (left, right) tokens around the diagonal, inclusive. None leaves a side open.
        align: "top_left" or "bottom_right": the diagonal of `causal` and `window`. Unequal lengths need one.
            With equal ones the default is "top_left".
        kv_lengths: Integers [batch], clamped to 0..kv_len. Keys from there on are unseen; "bottom_right" ends there.
        segment_ids: Integers or bools [batch, len], or a pair for q and kv. A query sees only keys with its own id.
        q_offsets: Integers [sequences + 1], like FlashAttention's `cu_seqlens`: where each sequence starts, and where
            the last ends. q, k, v and the results then have no batch axis, and `causal` and `window` measure within
            each sequence. It excludes `mask`, `kv_lengths` and `segment_ids`.
        kv_offsets: The same for k and v, if theirs differ. The default diagonal is then "bottom_right".
        scale: Multiplies q·k. Any finite number; the default is dim ** -0.5.
        softcap: Turns each scaled logit into softcap * tanh(logit / softcap).
        sinks: Floats of 16 bits or more, [heads]: one more logit in each denominator, neither scaled nor capped.
            -inf means no sink, and +inf takes all the weight.
        layout: "bshd", or "bhsd" if heads come before tokens in q, k, v and the result.
        deterministic: Makes the gradients the same bits on every run, as the framework's own setting for that does.
        return_lse: Also returns the natural log of each denominator, as float32 [batch, heads, q_len] in both layouts.
        backend: "tuned", "portable" or "cpu". One that is named never falls back.
        config: Values for the tuned kernels' knobs, forward and backward.

    Returns:
        An array like q with the dim of v, or with `return_lse` the pair of it and lse.
    """
    masking.check_mask("attention", mask)
    if not isinstance(return_lse, bool | np.bool_):
        raise InvalidArgument(
            f"attention: return_lse is {return_lse!r:.80}; pass True or False, and mark it static under jax.jit"
        )
    call = Part(mask, causal, masking.window_sides("attention", window), align)
    q_ids, kv_ids = masking.segment_id_pair("attention", segment_ids)
    rules = {"kv_lengths": to_int32(kv_lengths), "q_segment_ids": q_ids, "kv_segment_ids": kv_ids}
    rules |= {"q_offsets": to_int32(q_offsets), "kv_offsets": to_int32(kv_offsets)}
    arrays = {"q": q, "k": k, "v": v}
    passed = arrays | given({"sinks": sinks, **masking.mask_operands(mask), **rules})
    adapter, model = frameworks.adapter_for("attention", passed), leading(list(passed.values()))
    rules["q_segment_ids"], rules["kv_segment_ids"] = to_segment_ids("attention", adapter, model, q_ids, kv_ids)
    heads_first = spelling(layout) == "bhsd"
    axis = 2 if heads_first else 1
    lengths = (q.shape[axis], k.shape[axis]) if masking.rank_of(q) == masking.rank_of(k) == 4 else None
    parts = masking.parts_of("attention", adapter, model, call, lengths, rules["kv_lengths"])

    def attend(part: Part, sinks: Array | None, needs_lse: bool) -> Any:
        operands = {**arrays, "sinks": to_sinks(sinks), **masking.mask_operands(part.mask), **rules}
        attributes = part.attributes() | {"causal": part.causal, "align": part.align or False, "layout": layout}
        attributes |= {"scale": scale, "softcap": softcap, "deterministic": deterministic}
        return _OP.with_gradient(operands, attributes, backend, config, outputs=2 if needs_lse else 1)

    return masking.attend_in_parts(adapter.xp, attend, parts, sinks, return_lse, heads_first)
