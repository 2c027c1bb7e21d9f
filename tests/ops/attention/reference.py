"""Attention and its gradients in NumPy, token by token, written from the contract in docs/guides/attention.md."""

import itertools
import json

import numpy as np


def times_seen(mask, batch, heads, q_len, kv_len):
    """[batch, heads, q_len, kv_len]: how often the mask shows each key to each query."""
    if mask is None:
        return np.ones((batch, heads, q_len, kv_len), np.int16)
    if isinstance(mask, np.ndarray):
        return mask
    indices, counts, size = np.asarray(mask.indices), np.asarray(mask.counts), mask.block_size
    kv_blocks = -(-kv_len // size)
    blocks = np.zeros((*counts.shape, kv_blocks), np.int16)
    for row in np.ndindex(counts.shape):
        for block in indices[row][: max(counts[row], 0)]:
            if 0 <= block < kv_blocks:
                blocks[(*row, block)] += 1
    keys = np.arange(kv_len)
    seen = blocks[:, :, np.arange(q_len) // size][..., keys // size]
    if mask.kv_block_sizes is not None:
        seen = seen * (keys % size < np.atleast_2d(mask.kv_block_sizes)[:, keys // size])[:, None, None, :]
    if mask._rule is not None:
        causal, left, right, align, global_blocks = json.loads(mask._rule)[:5]
        near = allowed(1, q_len, kv_len, window=(left, right), align=align)
        seen = seen * (near | (keys < global_blocks * size)) * allowed(1, q_len, kv_len, causal, align=align)
    return np.broadcast_to(seen.repeat(heads // seen.shape[1], axis=1), (batch, heads, q_len, kv_len))


def allowed(batch, q_len, kv_len, causal=False, window=None, kv_lengths=None, segment_ids=None, align=None):
    """[batch, 1, q_len, kv_len]: whether every rule but the mask allows the pair."""
    lengths = np.full(batch, kv_len) if kv_lengths is None else np.clip(np.asarray(kv_lengths, np.int64), 0, kv_len)
    lengths = lengths[:, None, None]
    keys = np.arange(kv_len)
    diagonal = np.arange(q_len)[:, None] + (lengths - q_len if "bottom_right" in (causal, align) else 0)
    allow = np.broadcast_to(keys < lengths, (batch, q_len, kv_len))
    if causal:
        allow = allow & (keys <= diagonal)
    left, right = window or (None, None)
    if left is not None:
        allow = allow & (keys >= diagonal - left)
    if right is not None:
        allow = allow & (keys <= diagonal + right)
    if segment_ids is not None:
        of_q, of_kv = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        allow = allow & (np.asarray(of_q)[:, :, None] == np.asarray(of_kv)[:, None, :])
    return allow[:, None]


def allowed_by_offsets(q_len, kv_len, q_offsets, kv_offsets=None, causal=False, window=None, align=None):
    """The same for sequences that lie end to end."""
    if kv_offsets is not None and "top_left" not in (causal, align):
        align = "bottom_right"
    of_q = np.maximum.accumulate(np.clip(q_offsets, 0, q_len))
    of_kv = of_q if kv_offsets is None else np.maximum.accumulate(np.clip(kv_offsets, 0, kv_len))
    allow = np.zeros((1, 1, q_len, kv_len), bool)
    for (q0, q1), (k0, k1) in zip(itertools.pairwise(of_q), itertools.pairwise(of_kv), strict=True):
        allow[..., q0:q1, k0:k1] = allowed(1, q1 - q0, k1 - k0, causal, window, align=align)
    return allow


def reference(
    q, k, v, mask=None, *, d_out, d_lse=None, scale=None, softcap=None, sinks=None, layout="bshd", plain=False, **rules
):
    """Gives out, lse, dq, dk, dv and, with sinks, d_sinks and the rounding noise that its sum collects.

    All is in fp64, unless `plain`: then it is attention as a framework composes it in the input type, with each
    operation's result rounded to that type and softmax done in fp32.
    """
    has_batch = "q_offsets" not in rules
    if not has_batch:
        q, k, v, d_out = (x[None] for x in (q, k, v, d_out))
    dtype = q.dtype
    wide = np.float32 if plain else np.float64

    def rounded(x):
        return x.astype(dtype).astype(wide) if plain else x

    def swap_layout(x):
        return x if layout == "bhsd" else x.swapaxes(1, 2)

    q, k, v, d_out = (swap_layout(np.asarray(x).astype(wide)) for x in (q, k, v, d_out))
    (batch, heads, q_len, dim), (_, kv_heads, kv_len, _) = q.shape, k.shape
    k, v = (x.repeat(heads // kv_heads, axis=1) for x in (k, v))
    scale = dim**-0.5 if scale is None else scale
    allow = allowed(batch, q_len, kv_len, **rules) if has_batch else allowed_by_offsets(q_len, kv_len, **rules)
    seen = times_seen(mask, batch, heads, q_len, kv_len) * allow

    logits = rounded(rounded(q @ k.mT) * scale)
    slope = 1
    if softcap is not None:
        saturation = rounded(np.tanh(rounded(logits / softcap)))
        logits, slope = rounded(softcap * saturation), 1 - saturation**2
    logits = np.where(seen > 0, logits, -np.inf)
    sink = np.full((heads, 1, 1), -np.inf, wide) if sinks is None else np.asarray(sinks, wide)[:, None, None]
    top = np.maximum(logits.max(-1, keepdims=True, initial=-np.inf), sink)
    top[top == -np.inf] = 0
    weights, sink_weight = seen * np.exp(logits - top), np.exp(sink - top)
    total = weights.sum(-1, keepdims=True) + sink_weight
    divisor = np.where(total == 0, 1, total)
    p, p_sink = rounded(weights / divisor), sink_weight / divisor
    lse = np.where(total == 0, -np.inf, top + np.log(divisor))
    out = rounded(p @ v)

    # d lse / d logit_j = p_j, and d p_i / d logit_j = p_i ([i = j] - p_j). The sink is a key whose value is 0.
    d_p = rounded(d_out @ v.mT)
    common = -(p * d_p).sum(-1, keepdims=True) + (0 if d_lse is None else np.asarray(d_lse, wide)[..., None])
    d_scores = rounded(rounded(rounded(p * (d_p + common)) * slope) * scale)

    def over_group(x):
        return rounded(rounded(x).reshape(batch, kv_heads, heads // kv_heads, kv_len, x.shape[-1]).sum(2))

    results = {
        "out": swap_layout(out),
        "lse": lse[..., 0],
        "dq": swap_layout(rounded(d_scores @ k)),
        "dk": swap_layout(over_group(d_scores.mT @ q)),
        "dv": swap_layout(over_group(p.mT @ d_out)),
    }
    if not has_batch:
        results = {name: x[0] for name, x in results.items()}
    if sinks is not None:
        results["d_sinks"] = (p_sink * common).sum((0, 2, 3))
        results["d_sinks_noise"] = np.sqrt(((p_sink * d_out * out) ** 2).sum((0, 2, 3)))
    return results
