"""The layers of experts that the benchmarks time."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Layer:
    t: int
    d: int
    h: int
    experts: int
    top_k: int


LAYERS = {"deepseek": Layer(16384, 7168, 2048, 8, 2), "qwen": Layer(16384, 2048, 768, 128, 8)}
"""One rank's share of DeepSeek-V3, and Qwen3-30B."""

HELD_OUT = {
    "mixtral": Layer(4096, 4096, 14336, 8, 2),
    "deepseek-lite": Layer(8192, 2048, 1408, 64, 6),
    "gpt-oss": Layer(4096, 2880, 2880, 32, 4),
}
"""No default was tuned on these. Keep it so."""
