"""A training step of one block of Wan 2.1, whose self-attention has a top-k mask, in compiled PyTorch."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch.nn.functional import gelu, layer_norm, linear

import cubind as cb
from cubind._bench.peers.torch_attention import compiled_flex, flex_mask, need_gpu
from cubind._bench.peers.torch_everyday import Attend, device
from cubind._bench.peers.torch_experts import normal
from cubind._bench.steps import in_torch
from cubind._bench.steps.decoder import EPSILON
from cubind._bench.top_k import TopK
from cubind._bench.torch_replay import torch_replay
from cubind._tools.timer import Replay

Weights: TypeAlias = Mapping[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Block:
    mask: TopK
    dim: int
    hidden: int
    text_tokens: int

    @property
    def width(self) -> int:
        return self.mask.heads * self.dim

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        square = ("q", "k", "v", "out", "cross_q", "cross_k", "cross_v", "cross_out")
        matrices = dict.fromkeys(square, (self.width, self.width))
        matrices |= {"up": (self.hidden, self.width), "down": (self.width, self.hidden)}
        vectors = ("q_norm", "k_norm", "cross_q_norm", "cross_k_norm", "cross_norm", "cross_shift")
        biases = {f"{name}_bias": shape[:1] for name, shape in matrices.items()}
        return {**matrices, **biases, **dict.fromkeys(vectors, (self.width,)), "modulation": (6, self.width)}


WAN = Block(TopK(12, 32768, 128, 0.125), 128, 8960, 512)
TINY = Block(TopK(2, 256, 128, 0.5), 16, 96, 8)


@functools.lru_cache(maxsize=1)
def arguments(block: Block) -> tuple[Any, ...]:
    """The weights, x, the text, the rotary table and the cotangent."""
    torch.manual_seed(0)
    lengths = block.mask.tokens, block.text_tokens, block.mask.tokens
    x, text, cotangent = (normal(1, length, block.width) for length in lengths)
    rotary = in_torch.rotary_tensor(block.mask.tokens, block.dim)
    return in_torch.random_weights(block.weight_shapes()), x, text, rotary, cotangent


def step(block: Block, attend_to_video: Attend, attend_to_text: Attend, fp8: bool) -> Callable[[torch.Tensor], Any]:
    """The parts around self-attention are compiled apart, so that FlexAttention alone is autotuned."""
    weights, _, text, rotary, cotangent = arguments(block)

    def project(w: Weights, name: str, x: torch.Tensor, after_gelu: bool = False) -> Any:
        if fp8:
            return cb.fp8.linear(x, w[name], activation="gelu" if after_gelu else None) + w[f"{name}_bias"]
        return linear(gelu(x, approximate="tanh") if after_gelu else x, w[name], w[f"{name}_bias"])

    def heads(w: Weights, name: str, x: torch.Tensor) -> Any:
        y = project(w, name, x)
        return (y if name.endswith("v") else in_torch.norm(y, w[f"{name}_norm"])).unflatten(-1, (-1, block.dim))

    def modulated(x: torch.Tensor, shift: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return layer_norm(x, x.shape[-1:], eps=EPSILON) * (1 + scale) + shift

    @in_torch.compiled
    def before(w: Weights, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        normalized = modulated(x, *w["modulation"][:2])
        q, k, v = (heads(w, name, normalized) for name in "qkv")
        return in_torch.rotate(q, rotary), in_torch.rotate(k, rotary), v

    @in_torch.compiled
    def after(w: Weights, x: torch.Tensor, attended: torch.Tensor) -> Any:
        first_gate, shift, scale, second_gate = w["modulation"][2:]
        x = x + first_gate * project(w, "out", attended.flatten(2))
        q = heads(w, "cross_q", layer_norm(x, x.shape[-1:], w["cross_norm"], w["cross_shift"], EPSILON))
        attended = attend_to_text(q, heads(w, "cross_k", text), heads(w, "cross_v", text))
        x = x + project(w, "cross_out", attended.flatten(2))
        hidden = project(w, "up", modulated(x, shift, scale))
        return x + second_gate * project(w, "down", hidden, after_gelu=True)

    return in_torch.with_gradients(lambda w, x: after(w, x, attend_to_video(*before(w, x))), [weights], cotangent)


def stock_step(block: Block) -> Callable[[torch.Tensor], Any]:
    """Flex's mask comes with its transposed lists, which we derive in every step."""
    need_gpu(device() == "cuda")
    mask = flex_mask(block.mask, torch.device("cuda"))

    def flex(*qkv: torch.Tensor) -> Any:
        return compiled_flex()(*(x.transpose(1, 2) for x in qkv), block_mask=mask).transpose(1, 2)

    return step(block, flex, in_torch.sdpa, fp8=False)


def our_step(block: Block, fp8: bool) -> Callable[[torch.Tensor], Any]:
    mask = cb.BlockMask(block.mask.indices(), block.mask.counts(), block.mask.block).to(torch.device(device()))
    return step(block, functools.partial(cb.attention, mask=mask), cb.attention, fp8)


def training(tiny: bool, fp8: bool | None) -> Replay:
    """With None it is the stock model."""
    block = TINY if tiny else WAN
    return torch_replay(stock_step(block) if fp8 is None else our_step(block, fp8), [[arguments(block)[1]]])
