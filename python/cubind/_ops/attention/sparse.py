"""Block-sparse attention and its gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cubind._adapters import frameworks
from cubind._base.arrays import leading
from cubind._base.spec import Array
from cubind._op.entry import entry_with
from cubind._op.library import LibraryOp, given, spelling
from cubind._ops.attention import masking
from cubind._ops.attention.block_mask import BlockMask, FunctionMask
from cubind._ops.attention.masking import Part
from cubind._ops.attention.mods import KEYWORDS, Mods, trace_keywords
from cubind._ops.operand_types import to_float32, to_int32, to_segment_ids

_OP = LibraryOp("attention", "it has first derivatives in reverse mode only")


@entry_with(trace_keywords, "score_mod", "mask_mod", "dropout", autocast=("q", "k", "v"))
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
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    bias: Array | None = None,
    dropout: float = 0.0,
    seed: Array | int | None = None,
    layout: str = "bshd",
    deterministic: bool = False,
    return_lse: bool = False,
    return_max_logit: bool = False,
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
        mask: The KV blocks that each query block sees. None means all. A builder's mask brings its rule or function.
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
        score_mod: `f(score, b, h, q_idx, kv_idx)` gives each logit, as in FlexAttention. It comes after `scale`,
            `softcap` and `bias`, and -inf hides a key. Arrays that it captures are operands, and have gradients.
        mask_mod: `g(b, h, q_idx, kv_idx)` is true where the key is visible. Without `mask`, each call first finds the
            blocks to skip, which `BlockMask.from_function` does once.
        bias: Floats that are added to the logits, and have a gradient; or bools, true where the key is visible. It
            broadcasts to [batch, heads, q_len, kv_len].
        dropout: The probability with which each weight is cleared. The others are divided by 1 - dropout.
        seed: For dropout: an integer, an integer scalar or a JAX key. By default PyTorch's generator draws one.
        layout: "bshd", or "bhsd" if heads come before tokens in q, k, v and the result.
        deterministic: Makes the gradients the same bits on every run, as the framework's own setting for that does.
        return_lse: Also returns the natural log of each denominator, as float32 [batch, heads, q_len] in both layouts.
        return_max_logit: Also returns each head's largest visible logit, as float32 [batch, heads] with no gradient.
        backend: "tuned", "portable" or "cpu". One that is named never falls back.
        config: Values for the tuned kernels' knobs, forward and backward.

    Returns:
        An array like q with the dim of v, or a tuple of it, then lse and max_logit if they are asked for.
    """
    options = dict(locals())
    mods = Mods.of("attention", q, *(options.pop(name) for name in KEYWORDS))
    return attend_with(mods, **options)


def attend_with(mods: Mods, q: Array, k: Array, v: Array, mask: BlockMask | None, **options: Any) -> Any:
    """`options` are all the other arguments of `attention`."""
    masking.check_mask("attention", mask, takes_functions=True)
    masking.check_flags("attention", return_lse=options["return_lse"], return_max_logit=options["return_max_logit"])
    q_ids, kv_ids = masking.segment_id_pair("attention", options["segment_ids"])
    rules = {"kv_lengths": to_int32(options["kv_lengths"]), "q_segment_ids": q_ids, "kv_segment_ids": kv_ids}
    rules |= {name: to_int32(options[name]) for name in ("q_offsets", "kv_offsets")}
    arrays = {"q": q, "k": k, "v": v}
    passed = arrays | given({"sinks": options["sinks"], **masking.mask_operands(mask), **rules, **mods.operands()})
    adapter, model = frameworks.adapter_for("attention", passed), leading(list(passed.values()))
    rules["q_segment_ids"], rules["kv_segment_ids"] = to_segment_ids("attention", adapter, model, q_ids, kv_ids)
    heads_first = spelling(options["layout"]) == "bhsd"
    tokens, heads = (-2, -3) if heads_first else (-3, -2)
    is_varlen = rules["q_offsets"] is not None
    lengths = None
    if masking.rank_of(q) == masking.rank_of(k) == 4 - is_varlen:  # Otherwise the op will refuse them.
        lengths = q.shape[tokens], k.shape[tokens]
        if is_varlen:
            offsets = [rules["q_offsets" if rules[name] is None else name] for name in ("q_offsets", "kv_offsets")]
            rules |= mods.sequence_places(adapter, model, lengths, offsets)
        elif mask is None:
            mods, mask = mods.with_lists(adapter, model, (q.shape[0], q.shape[heads], *lengths))
        else:
            mods = mods.with_mask("attention", mask, (q.shape[0], q.shape[heads], *lengths))
        rules |= mods.shard_ids(adapter, None if is_varlen else q.shape[0], q.shape[heads], model)
    rules |= {name: adapter.constant_beside(array, model) for name, array in mods.operands().items()}
    call = Part(mask, options["causal"], masking.window_sides("attention", options["window"]), options["align"])
    parts = masking.parts_of("attention", adapter, model, call, None if is_varlen else lengths, rules["kv_lengths"])
    shared = {name: options[name] for name in ("layout", "scale", "softcap", "deterministic")} | mods.attributes()
    shared["return_max_logit"] = options["return_max_logit"] or None
    maxima: list[Array] = []

    def attend(part: Part, sinks: Array | None, needs_lse: bool) -> Any:
        operands = {**arrays, "sinks": to_float32(sinks), **masking.mask_operands(part.mask), **rules}
        attributes = part.attributes() | {"causal": part.causal, "align": part.align or False} | shared
        count = 3 if options["return_max_logit"] else 2 if needs_lse else 1
        outputs = _OP.with_gradient(operands, attributes, options["backend"], options["config"], count, mods.learned())
        maxima.extend(map(adapter.stop_gradient, outputs[2:]))
        return outputs[:2]

    result = masking.attend_in_parts(attend, parts, options["sinks"], options["return_lse"], heads_first)
    if adapter is frameworks.PLANNER:
        return result
    return finish(adapter.xp, mask, result if options["return_lse"] else (result,), maxima)


def finish(xp: Any, mask: BlockMask | None, results: Sequence[Array], maxima: Sequence[Array]) -> Any:
    """What a call returns. `maxima` has one for each of its parts, if it asks for them."""
    if maxima:
        results = (*results, functools.reduce(xp.maximum, maxima))
    if isinstance(mask, FunctionMask) and mask._overflow == "possible":
        poison = xp.where((mask.counts > mask.indices.shape[-1]).any(), np.nan, 1)
        poison = frameworks.adapter_of(results[0]).constant_beside(poison, results[0])
        results = [result * frameworks.cast(poison, result.dtype) for result in results]
    return tuple(results) if len(results) > 1 else results[0]
