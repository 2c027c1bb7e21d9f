"""The KV blocks that each query block sees."""

from __future__ import annotations

import dataclasses

from cubind._frameworks import container
from cubind._spec import Array


@container(arrays=("indices", "counts", "kv_block_sizes"), static=("block_size",))
@dataclasses.dataclass(frozen=True, eq=False)
class BlockMask:
    """Lists of KV blocks, as device data: a new mask of the same shape compiles nothing. It is a pytree."""

    indices: Array
    counts: Array
    block_size: int = 128
    kv_block_sizes: Array | None = None
