"""The shapes of attention in everyday models."""

import dataclasses

import numpy as np
from numpy.typing import NDArray


@dataclasses.dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    dim: int
    causal: bool = False
    trains: bool = True
    v_dim: int | None = None
    window: int | None = None
    """The tokens that a causal query sees, its own included."""
    document: int | None = None
    """The mean length of the documents that are packed into the one row."""

    @property
    def operands(self) -> list[tuple[int, ...]]:
        """Of q, k, v and the result."""
        v_dim = self.v_dim or self.dim
        queries, keys = (self.batch, self.q_len, self.heads), (self.batch, self.kv_len, self.kv_heads)
        return [(*queries, self.dim), (*keys, self.dim), (*keys, v_dim), (*queries, v_dim)]

    def offsets(self) -> NDArray[np.int32]:
        """Where the documents start, and the last ends. They are cut at random."""
        cuts = np.random.default_rng(0).integers(1, self.q_len, self.q_len // self.document if self.document else 0)
        return np.unique([0, *cuts, self.q_len]).astype(np.int32)

    def flops(self, trains: bool) -> float:
        """The backward pass has five products: three over dim, and two over the dim of v."""
        lengths = np.diff(self.offsets()).astype(np.float64)
        reach = np.minimum(lengths, self.window or self.kv_len)
        pairs = (reach * (2 * lengths - reach + 1) / 2).sum() if self.causal else self.q_len * self.kv_len
        v_dim = self.v_dim or self.dim
        return float(2 * self.batch * self.heads * pairs * (4 * self.dim + 3 * v_dim if trains else self.dim + v_dim))

    def tiny(self) -> "Shape":
        heads = min(self.heads, 4)
        return dataclasses.replace(
            self,
            batch=min(self.batch, 2),
            heads=heads,
            kv_heads=heads if self.kv_heads == self.heads else 1,
            q_len=min(self.q_len, 96),
            kv_len=min(self.kv_len, 96),
            document=self.document and 24,
        )


MODELS = {
    "gpt2": Shape(16, 12, 12, 1024, 1024, 64, causal=True),
    "bert": Shape(64, 12, 12, 512, 512, 64),
    "vit": Shape(256, 12, 12, 197, 197, 64),
    "swin": Shape(4096, 4, 4, 49, 49, 32),
    "llama-1k": Shape(16, 32, 8, 1024, 1024, 128, causal=True),
    "llama-8k": Shape(2, 32, 8, 8192, 8192, 128, causal=True),
    "one-kv-head": Shape(1, 32, 1, 2048, 2048, 128, causal=True),
    "flux": Shape(1, 24, 24, 4608, 4608, 128),
    "video-cross-attention": Shape(1, 12, 12, 32760, 512, 128),
    "gemma": Shape(2, 16, 8, 8192, 8192, 256, causal=True),
    "deepseek": Shape(2, 32, 32, 4096, 4096, 192, causal=True, v_dim=128),
    "perceiver": Shape(1, 8, 8, 128, 131072, 128),
    "chunk-of-a-prompt": Shape(1, 32, 8, 64, 65536, 128, trains=False),
    "decode-batch-1": Shape(1, 32, 8, 1, 32768, 128, trains=False),
    "decode-batch-32": Shape(32, 32, 8, 1, 4096, 128, trains=False),
    "documents-of-200": Shape(1, 16, 16, 32768, 32768, 128, causal=True, document=200),
    "long-pack": Shape(1, 16, 16, 262144, 262144, 128, causal=True, document=500),
}

HELD_OUT = {
    "whisper": Shape(16, 20, 20, 1500, 1500, 64),
    "clip-text": Shape(512, 12, 12, 77, 77, 64, causal=True),
    "siglip": Shape(32, 16, 16, 729, 729, 72),
    "sdxl-cross-attention": Shape(8, 10, 10, 4096, 77, 64),
    "qwen": Shape(3, 28, 4, 3000, 3000, 128, causal=True),
    "phi": Shape(4, 32, 32, 2500, 2500, 96, causal=True),
    "gemma-2b": Shape(3, 8, 1, 1700, 1700, 256, causal=True),
    "q-former": Shape(24, 12, 12, 32, 9000, 64),
    "speculation": Shape(6, 40, 8, 5, 11000, 128, trains=False),
    "documents-of-1500": Shape(1, 12, 12, 50000, 50000, 64, causal=True, document=1500),
}
"""No default was tuned on these, so they show whether the rules hold between the others. Keep it so."""

WIDE = {
    "dim192-128-causal": Shape(2, 32, 32, 8192, 8192, 192, causal=True, v_dim=128),
    "dim192-128-full": Shape(2, 32, 32, 4096, 4096, 192, v_dim=128),
    "dim256-causal": Shape(2, 16, 16, 8192, 8192, 256, causal=True),
    "dim256-full": Shape(2, 16, 16, 4096, 4096, 256),
}
WIDEST = Shape(1, 16, 16, 8192, 8192, 512)
WINDOW = Shape(2, 64, 8, 8192, 8192, 64, causal=True, window=128)
