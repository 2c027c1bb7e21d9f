"""FlashAttention-4 with its default configs, recorded. Its arrays are [batch, tokens, heads, dim]."""

from typing import Any

import numpy as np

import cubind as cb
from cubind._bench.top_k import TopK


def _attend(q: Any, k: Any, v: Any, lists: Any, *, causal: bool) -> Any:
    from flash_attn.cute import flash_attn_func
    from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch

    by_query, by_key = (
        (BlockSparseTensorsTorch(*each, block_size=(128, 128)) for each in lists) if lists else (None, None)
    )
    # Other groups are packed through addresses in registers, where a recording cannot tell q's from the result's.
    pack_gqa = None if 128 % (q.shape[2] // k.shape[2]) == 0 else False
    sparse = {"block_sparse_tensors": by_query, "block_sparse_tensors_bwd": by_key}
    return flash_attn_func(q, k, v, causal=causal, pack_gqa=pack_gqa, **sparse)[0]


attention = cb.from_torch(_attend)


def block_lists(pattern: TopK) -> tuple[Any, Any]:
    """For each direction, the counts and indices of the partial blocks, which are none, and of the full ones."""

    def lists_of(seen: Any) -> tuple[Any, ...]:
        counts, indices = seen.sum(-1, dtype=np.int32), np.argsort(~seen, axis=-1, kind="stable").astype(np.int32)
        return np.zeros_like(counts), indices, counts, indices

    return lists_of(pattern.block_mask()), lists_of(pattern.block_mask().swapaxes(2, 3))
