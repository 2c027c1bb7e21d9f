"""What cuts FlexAttention's partial blocks: their `mask_mod`, or a rule that does the same."""

from __future__ import annotations

from typing import Any

import torch

from cubind._adapters.frameworks import to_host
from cubind._base.spec import Array
from cubind._ops.attention.functions.function import Function
from cubind._ops.attention.functions.tracing import traced
from cubind._ops.attention.mask_builders import portable
from cubind._ops.attention.mask_rule import Rule

_BLOCKS_AT_ONCE = 256


def rule_of(mask: Any) -> Rule | None:
    """None if no causal rule or window does the same. A diagonal here is a key's position less the query's."""
    q_len, kv_len = mask.seq_lengths
    size = mask.BLOCK_SIZE[0]
    tokens = torch.arange(size, device=mask.kv_indices.device)
    # By diagonal, from -q_len up: whether the listed blocks have a visible pair on it, and a hidden one.
    visible, hidden = torch.zeros(2, q_len + kv_len, dtype=torch.bool, device=tokens.device)

    def pairs(rows: torch.Tensor, columns: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        queries, keys = rows[:, None] * size + tokens, columns[:, None] * size + tokens
        return queries.clamp(max=q_len - 1), keys.clamp(max=kv_len - 1)

    sees = torch.vmap(torch.vmap(torch.vmap(mask.mask_mod, (None, None, None, 0)), (None, None, 0, None)))
    for blocks in _listed(mask.kv_indices, mask.kv_num_blocks).split(_BLOCKS_AT_ONCE):
        queries, keys = pairs(blocks[:, 2], blocks[:, 3])
        seen = sees(blocks[:, 0], blocks[:, 1], queries, keys).bool()
        diagonals = keys[:, None, :] - queries[:, :, None] + q_len
        visible[diagonals[seen]] = True
        hidden[diagonals[~seen]] = True
    if not hidden.any():
        return Rule(False, None, None, None)
    if mask.full_kv_indices is not None:
        blocks = _listed(mask.full_kv_indices, mask.full_kv_num_blocks)
        queries, keys = pairs(blocks[:, 2], blocks[:, 3])
        visible[keys[:, 0] - queries[:, -1] + q_len] = True
        visible[keys[:, -1] - queries[:, 0] + q_len] = True

    found = visible.nonzero()[:, 0].tolist()
    if found and not hidden[found[0] : found[-1] + 1].any():
        low = found[0] - q_len if hidden[: found[0]].any() else None
        high = found[-1] - q_len if hidden[found[-1] :].any() else None
        shifts = [("top_left", 0), ("bottom_right", kv_len - q_len)]
        for align, shift in shifts[:: -1 if high == kv_len - q_len else 1]:
            left, right = None if low is None else shift - low, None if high is None else high - shift
            if (left or 0) >= 0 and (right or 0) >= 0:
                return Rule(right == 0, left, right, None if q_len == kv_len else align, lists_all=False)
    return None


def function_of(mask: Any) -> tuple[Array, Function]:
    """The bits of the full blocks, and the `mask_mod`."""
    function = traced("BlockMask.from_flex", "mask_mod", mask.mask_mod, mask.kv_indices).with_own_arrays()
    words = -(-mask.seq_lengths[1] // (32 * mask.BLOCK_SIZE[1]))
    whole = torch.zeros(*mask.kv_num_blocks.shape, words, dtype=torch.int32, device=mask.kv_indices.device)
    if mask.full_kv_indices is not None:
        *rows, blocks = _listed(mask.full_kv_indices, mask.full_kv_num_blocks).unbind(1)
        whole.index_put_((*rows, blocks // 32), (1 << blocks % 32).int(), accumulate=True)
    if whole.is_cpu:
        function = Function(tuple(map(to_host, function.arrays)), function.text)
    return portable(whole), function


def _listed(indices: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """A row of batch, head, query block and KV block for each listed block."""
    listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    return torch.cat([listed.nonzero()[:, :3], indices[listed][:, None]], dim=1)
