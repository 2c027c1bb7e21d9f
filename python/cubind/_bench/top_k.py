"""The top-k attention workload, for us and for the peers."""

import dataclasses

import numpy as np
from numpy.typing import NDArray


@dataclasses.dataclass(frozen=True)
class TopK:
    """Each query block of each head sees its own random KV blocks."""

    heads: int
    tokens: int
    block: int
    density: float

    @property
    def blocks(self) -> int:
        return self.tokens // self.block

    @property
    def kept(self) -> int:
        return max(1, round(self.blocks * self.density))

    @property
    def visible_pairs(self) -> int:
        return self.heads * self.tokens * self.kept * self.block

    def order(self) -> NDArray[np.int32]:
        """[1, heads, blocks, blocks]: in each row the kept blocks, ascending, and then the rest."""
        every = np.tile(np.arange(self.blocks, dtype=np.int32), (1, self.heads, self.blocks, 1))
        order = np.random.default_rng(0).permuted(every, axis=-1)
        order[..., : self.kept].sort(axis=-1)
        return order

    def indices(self) -> NDArray[np.int32]:
        return np.ascontiguousarray(self.order()[..., : self.kept])

    def counts(self) -> NDArray[np.int32]:
        return np.full((1, self.heads, self.blocks), self.kept, np.int32)

    def block_mask(self) -> NDArray[np.bool_]:
        """[1, heads, blocks, blocks]."""
        seen = np.zeros((1, self.heads, self.blocks, self.blocks), bool)
        np.put_along_axis(seen, self.indices(), True, axis=-1)
        return seen

    def token_mask(self) -> NDArray[np.bool_]:
        """[1, heads, tokens, tokens]."""
        return self.block_mask().repeat(self.block, axis=2).repeat(self.block, axis=3)


def forward_flops(visible_pairs: int, dim: int) -> float:
    return 4.0 * dim * visible_pairs
