"""A decoder's layer, written once for JAX and PyTorch and for every contestant."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cubind as cb
from cubind._base.spec import Array

EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class Decoder:
    """With experts it is Qwen3's, which also normalizes queries and keys. Without them it is Llama's."""

    batch: int
    length: int
    width: int
    heads: int
    kv_heads: int
    dim: int
    hidden: int
    layers: int
    experts: int = 0
    top_k: int = 0

    def tiny(self) -> "Decoder":
        return Decoder(2, 32, 128, 4, 2, 32, 144, 1, min(self.experts, 4), min(self.top_k, 2))

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of one layer. Those of rank 1 are a norm's."""
        each = (self.experts,) if self.experts else ()
        shapes = {
            "first_norm": (self.width,),
            "qkv": ((self.heads + 2 * self.kv_heads) * self.dim, self.width),
            "out": (self.width, self.heads * self.dim),
            "second_norm": (self.width,),
            "up": (*each, 2 * self.hidden, self.width),
            "down": (*each, self.width, self.hidden),
        }
        routed = {"router": (self.experts, self.width), "q_norm": (self.dim,), "k_norm": (self.dim,)}
        return shapes | routed if self.experts else shapes


def rotary_table(length: int, dim: int) -> NDArray[np.float32]:
    """The cosines and the sines: [2, length, 1, dim / 2]."""
    angles = np.arange(length)[:, None, None] * 1e4 ** (-np.arange(0, dim, 2) / dim)
    return np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Parts:
    """What a framework or a contestant has its own way of computing."""

    split: Callable[[Array, list[int], int], Any]
    """By sizes, along an axis."""
    norm: Callable[[Array, Array], Array]
    rotate: Callable[[Array, Array], Array]
    silu: Callable[[Array], Array]
    route: Callable[[Array, int], tuple[Array, Array]]
    """From logits to the chosen experts and their weights."""
    attend: Callable[[Array, Array, Array], Array]
    experts: Callable[..., Array]
    """As `moe`."""
    fp8: bool = False

    def with_cubind(self, fp8: bool) -> "Parts":
        experts = functools.partial(cb.moe, format="e4m3" if fp8 else None)
        return dataclasses.replace(self, attend=functools.partial(cb.attention, causal=True), experts=experts, fp8=fp8)

    def linear(self, x: Array, w: Any) -> Array:
        return cb.fp8.linear(x, w) if self.fp8 else x @ w.T

    def normed_linear(self, x: Array, gamma: Array, w: Any) -> Array:
        if self.fp8:
            return cb.fp8.linear(x, w, norm="rms", gamma=gamma, epsilon=EPSILON)
        return self.linear(self.norm(x, gamma), w)

    def gated_linear(self, x: Array, w: Any) -> Array:
        if self.fp8:
            return cb.fp8.linear(x, w, activation="silu", gated=True)
        gate, value = self.split(x, [x.shape[-1] // 2] * 2, -1)
        return self.linear(self.silu(gate) * value, w)


def layer(model: Decoder, parts: Parts, w: Mapping[str, Any], x: Array, rotary: Array) -> Array:
    """x is [batch, tokens, width]."""
    tokens = x.shape[:2]
    heads = parts.normed_linear(x, w["first_norm"], w["qkv"]).reshape(*tokens, -1, model.dim)
    q, k, v = parts.split(heads, [model.heads, model.kv_heads, model.kv_heads], 2)
    if model.experts:
        q, k = parts.norm(q, w["q_norm"]), parts.norm(k, w["k_norm"])
    attended = parts.attend(parts.rotate(q, rotary), parts.rotate(k, rotary), v)
    x = x + parts.linear(attended.reshape(*tokens, -1), w["out"])

    if not model.experts:
        return x + parts.gated_linear(parts.normed_linear(x, w["second_norm"], w["up"]), w["down"])
    rows = parts.norm(x, w["second_norm"]).reshape(-1, model.width)
    routing = parts.route(rows @ w["router"].T, model.top_k)
    return x + parts.experts(rows, w["up"], w["down"], *routing).reshape(x.shape)
