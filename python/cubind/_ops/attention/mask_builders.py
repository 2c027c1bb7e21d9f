"""Makes a BlockMask's lists. Their shapes never depend on values, so all this can be traced.

Every list comes out in rising order, and -1 fills the rest.
"""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import numpy as np

from cubind._adapters import frameworks
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array, Spec
from cubind._op.entry import entry
from cubind._ops.attention.mask_rule import Rule, named_alignment

_LAST = 2**31 - 1
_FARTHEST = 2**30
"""No sequence is as long, and a position less this still fits 32 bits."""


# The indices, the counts and the number of KV blocks. In torch 2.16, torch.compile cannot pass a named tuple back.
Lists = tuple[Array, Array, int]


def check_count(op: str, name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
        raise InvalidArgument(f"{op}: {name} is {value!r:.80}; pass a plain integer from 0 up")
    return int(value)


def check_block_size(op: str, block_size: Any) -> None:
    if not isinstance(block_size, int | np.integer) or block_size not in (64, 128):
        raise InvalidArgument(f"{op}: block_size is {block_size!r:.80}; pass 64 or 128")


@entry
def from_dense(blocks: Array) -> Lists:
    xp, spec = _inspect("BlockMask.from_dense", "blocks", blocks)
    if spec.dtype != np.bool_:
        raise InvalidArgument(f"BlockMask.from_dense: blocks is {spec}; pass a boolean map, such as blocks != 0")
    return _compact(xp, positions(xp, blocks), blocks, blocks.shape[-1])


@entry
def from_scores(scores: Array, top_k: int) -> Lists:
    op = "BlockMask.from_scores"
    xp, spec = _inspect(op, "scores", scores)
    # Most narrower floats have no infinity, with which the scores are compared.
    if "float" not in spec.dtype.name or spec.dtype.itemsize < 2:
        raise InvalidArgument(f"{op}: scores is {spec}; cast it to a floating-point type of 16 bits or more")
    eligible = scores > -math.inf
    best = xp.argsort(xp.where(eligible, -scores, math.inf), stable=True)[..., : check_count(op, "top_k", top_k)]
    return _compact(
        xp, best, positions(xp, best) < xp.sum(eligible, axis=-1, dtype=xp.int32)[..., None], scores.shape[-1]
    )


def sliding_window(
    q_len: int, kv_len: int | None, window: Any, block_size: int, global_blocks: int, causal: Any, align: str | None
) -> tuple[Lists, Rule, tuple[int, int]]:
    """Also gives the rule and the lengths."""
    op = "BlockMask.sliding_window"
    check_block_size(op, block_size)
    q_len = check_count(op, "q_len", q_len)
    kv_len = q_len if kv_len is None else check_count(op, "kv_len", kv_len)
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise InvalidArgument(f"{op}: window is {window!r:.80}; pass (left, right), in tokens")
    sides = [None if side is None else min(check_count(op, "a side of window", side), _FARTHEST) for side in window]
    left, right = (q_len + kv_len if side is None else side for side in sides)
    align = named_alignment(op, causal, align)
    if not isinstance(causal, str) and causal not in (None, False, True):
        raise InvalidArgument(f'{op}: causal is {causal!r:.80}; pass True, False, "top_left" or "bottom_right"')
    if align is None and q_len != kv_len and (causal or sides != [None, None]):
        raise InvalidArgument(
            f'{op}: the diagonal is ambiguous with q_len={q_len} and kv_len={kv_len}; pass "top_left" or '
            '"bottom_right" as align'
        )

    def blocks_before(token: Array) -> Array:
        return -(-np.clip(token, 0, kv_len) // block_size)

    starts = np.arange(0, q_len, block_size)[:, None]
    shift = kv_len - q_len if align == "bottom_right" else 0
    diagonal_end = np.minimum(starts + block_size, q_len) + shift
    kv_blocks = int(blocks_before(kv_len))
    global_count = min(check_count(op, "global_blocks", global_blocks), kv_blocks)
    global_end = np.minimum(global_count, blocks_before(diagonal_end if causal else np.full_like(starts, kv_len)))
    first_key = starts + shift - left
    local_begin = np.maximum(first_key // block_size, global_end)
    local_end = np.where(first_key < kv_len, blocks_before(diagonal_end + (0 if causal else right)), 0)
    counts = global_end + np.maximum(local_end - local_begin, 0)
    slots = np.arange(counts.max(initial=0))
    candidates = np.where(slots < global_end, slots, slots - global_end + local_begin)
    rule = Rule(bool(causal), sides[0], sides[1], align, min(int(global_blocks), _FARTHEST))
    return _compact(np, candidates, slots < counts, kv_blocks), rule, (q_len, kv_len)


def from_flex(mask: Any) -> tuple[Lists, int, bool]:
    """Also gives the block size, and whether a `mask_mod` cuts any block."""
    op = "BlockMask.from_flex"
    if not all(hasattr(mask, field) for field in ("kv_indices", "full_kv_indices", "BLOCK_SIZE", "seq_lengths")):
        raise InvalidArgument(f"{op}: mask is a {type(mask).__name__}; pass FlexAttention's BlockMask")
    if tuple(mask.BLOCK_SIZE) not in ((64, 64), (128, 128)):
        raise InvalidArgument(f"{op}: the mask's BLOCK_SIZE is {mask.BLOCK_SIZE}; make it with 64 or 128 on both sides")
    pairs = [(mask.kv_indices, mask.kv_num_blocks), (mask.full_kv_indices, mask.full_kv_num_blocks)]
    pairs = [(portable(indices), portable(counts)) for indices, counts in pairs if indices is not None]
    xp, _ = _inspect(op, "the mask's kv_indices", pairs[0][0])
    hides_nothing = getattr(mask.mask_mod, "__name__", "") == "noop_mask"
    has_partial = not hides_nothing and bool(xp.sum(pairs[0][1]))
    candidates = xp.concatenate([indices for indices, _ in pairs], axis=-1)
    listed = xp.concatenate([positions(xp, indices) < counts[..., None] for indices, counts in pairs], axis=-1)
    block_size = mask.BLOCK_SIZE[0]
    indices, counts, kv_blocks = _compact(xp, candidates, listed, -(-mask.seq_lengths[1] // block_size))
    # A block is either partial or full, so the two lists together are no longer than one row of blocks.
    return (indices[..., :kv_blocks], counts, kv_blocks), block_size, has_partial


def portable(tensor: Array) -> Array:
    """NumPy arrays go along with every framework."""
    return tensor.numpy() if getattr(tensor, "is_cpu", False) else tensor


def _inspect(op: str, name: str, array: Array) -> tuple[ModuleType, Spec]:
    adapter = frameworks.adapter_for(op, {name: array})
    (spec,) = adapter.specs_of([array])
    if not 2 <= spec.ndim <= 4:
        raise InvalidArgument(
            f"{op}: {name} is {spec}; it must be [batch, heads, q_blocks, kv_blocks], perhaps without batch and heads"
        )
    return adapter.xp, spec


def positions(xp: ModuleType, like: Array, count: int | None = None) -> Array:
    """0, 1, 2... along the last axis, by default as long as `like`."""
    return arange(xp, like, like.shape[-1] if count is None else count)[(None,) * (like.ndim - 1)]


def arange(xp: ModuleType, like: Array, count: int) -> Array:
    """Only PyTorch needs to be told the device, or the mesh."""
    if xp.__name__ != "torch":
        return xp.arange(count, dtype=xp.int32)
    return frameworks.load("torch").constant_beside(xp.arange(count, dtype=xp.int32, device=like.device), like)


def _compact(xp: ModuleType, candidates: Array, listed: Array, kv_blocks: int) -> Lists:
    ordered = xp.sort(xp.where(listed, candidates, _LAST))
    if isinstance(ordered, tuple):  # PyTorch gives the permutation too.
        ordered = ordered[0]
    missing_axes = (None,) * (4 - listed.ndim)
    indices, counts = xp.where(ordered == _LAST, -1, ordered), xp.sum(listed, axis=-1)
    return (
        xp.asarray(indices, dtype=xp.int32)[missing_axes],
        xp.asarray(counts, dtype=xp.int32)[missing_axes],
        kv_blocks,
    )
