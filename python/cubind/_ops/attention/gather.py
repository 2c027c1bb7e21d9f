"""Attention over each query's own keys, and its gradient."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cubind._adapters import frameworks
from cubind._base.spec import Array
from cubind._op.entry import entry_with
from cubind._op.library import LibraryOp, given
from cubind._ops.attention.masking import check_flags
from cubind._ops.operand_types import to_float32, to_int32

_OP = LibraryOp("gather_attention", "it has first derivatives in reverse mode only")
_WEIGHTS = LibraryOp("gather_attention.weights")


@entry_with(autocast=("q", "k", "v"))
def gather_attention(
    q: Array,
    k: Array,
    v: Array | None,
    indices: Array,
    counts: Array | None = None,
    *,
    block_size: int = 1,
    v_dim: int | None = None,
    causal: bool | str | None = False,
    sinks: Array | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    return_weights: bool = False,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Any:
    """Softmax attention in which each query has its own list of keys, as in DeepSeek-V3.2 and NSA.

    A query that sees no key gives 0, an lse of -inf (or its sink) and zero gradients. q, k, v and sinks have
    gradients. Array arguments may be traced, and new values compile nothing. The other options are static.

    Args:
        q: [batch, q_len, heads, dim]; bfloat16 or float16, and on the CPU also float32.
        k: [batch or 1, kv_len, kv_heads, dim], in the dtype of q. Head h uses KV head h // (heads // kv_heads).
        v: Like k, but it may have another dim. None means `k[..., :v_dim]`, as in MLA.
        indices: Integers [batch, q_len, 1 or kv_heads, top_k], in any order. An entry j names the `block_size` keys
            from j * block_size. One that is out of range, such as -1, is skipped, and a duplicate counts twice.
        counts: Integers [batch, q_len, 1 or kv_heads]: how many entries of each list to read, clamped to 0..top_k.
        block_size: The keys that an entry names.
        v_dim: Without `v`, how many of a key's first features are its value.
        causal: Also hides the keys after each query: True for equal lengths, or "top_left" or "bottom_right".
        sinks: Floats of 16 bits or more, [heads]: one more logit in each denominator, which is not scaled.
        scale: Multiplies q·k. Any finite number; the default is dim ** -0.5.
        return_lse: Also returns the natural log of each denominator, as float32 [batch, heads, q_len].
        return_weights: Also returns, last, the probability of each entry summed over its keys and over all heads, as
            float32 [batch, q_len, top_k]. It has no gradient.
        backend: "tuned" or "cpu". One that is named never falls back.
        config: Values for the tuned kernels' knobs, forward and backward.

    Returns:
        An array like q with the dim of v, or a tuple of it and what else was asked for.
    """
    check_flags(_OP.name, return_lse=return_lse, return_weights=return_weights)
    lists = {"indices": to_int32(indices), "counts": to_int32(counts)}
    attributes = {"block_size": block_size, "v_dim": v_dim, "causal": causal, "scale": scale, "deterministic": False}
    operands = {"q": q, "k": k, "v": v, **lists, "sinks": to_float32(sinks)}
    out, *lse = _OP.with_gradient(operands, attributes, backend, config, 2 if return_lse or return_weights else 1)
    results = [out, *lse] if return_lse else [out]
    if return_weights:
        adapter = frameworks.adapter_for("gather_attention", given(operands))
        fixed = {"q": adapter.stop_gradient(q), "k": adapter.stop_gradient(k), **lists}
        results += _WEIGHTS(fixed | {"lse": adapter.stop_gradient(lse[0])}, attributes, backend, config)
    return out if len(results) == 1 else tuple(results)
