"""Each contestant of the suite `everyday` as a function of q, k and v, which are [batch, tokens, heads, dim]."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

import cubind as cb
from cubind._bench.case import Config
from cubind._bench.everyday_shapes import Shape
from cubind._bench.peers import flash_attention
from cubind._bench.peers.torch_attention import need_gpu, one_pass
from cubind._bench.torch_replay import torch_replay
from cubind._tools.timer import Replay

Attend: TypeAlias = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


@functools.lru_cache(maxsize=1)
def tensors(shape: Shape) -> list[torch.Tensor]:
    """q, k, v and the result's cotangent."""
    generator = torch.Generator(device()).manual_seed(0)
    return [torch.randn(sizes, generator=generator, device=device()).bfloat16() for sizes in shape.operands]


def replay(attend: Attend, shape: Shape, work: str) -> Replay:
    """`work` is "forward", "backward", or "training" for both."""
    *qkv, cotangent = tensors(shape)
    calls = 3 if shape.flops(False) < 1e12 else 1  # The launch of the graph must be lost among them.
    if work == "forward":
        return torch_replay(attend, [qkv] * calls)
    if work == "backward":
        return one_pass(attend, [tensors(shape)], backward=True)
    leaves = [x.detach().requires_grad_() for x in qkv]
    return torch_replay(lambda *each: torch.autograd.grad(attend(*each), each, cotangent), [leaves] * calls)


def in_cubind(shape: Shape, config: Config | None = None) -> Attend:
    lengths = np.diff(shape.offsets())
    ids = torch.from_numpy(np.arange(len(lengths), dtype=np.int32).repeat(lengths)[None]).to(device())
    return functools.partial(
        cb.attention,
        causal=shape.causal,
        window=(shape.window - 1, 0) if shape.window else None,
        segment_ids=ids if shape.document else None,
        config=config,
    )


def _flat(attend: Callable[..., Any]) -> Attend:
    return lambda q, k, v: attend(q.squeeze(0), k.squeeze(0), v.squeeze(0)).unsqueeze(0)


def by_offsets(shape: Shape) -> Attend:
    offsets = torch.from_numpy(shape.offsets()).to(device())
    return _flat(functools.partial(cb.attention, causal=shape.causal, q_offsets=offsets))


def varlen(shape: Shape) -> Attend:
    need_gpu(device() == "cuda")
    offsets, longest = torch.from_numpy(shape.offsets()).cuda(), int(np.diff(shape.offsets()).max())
    window = (-1, 0 if shape.causal else -1)
    return _flat(lambda q, k, v: varlen_attn(q, k, v, offsets, offsets, longest, longest, window_size=window))


def sdpa(shape: Shape, backend: str, **keywords: Any) -> Attend:
    need_gpu(device() == "cuda" or backend == "MATH")

    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=shape.causal, enable_gqa=shape.heads != shape.kv_heads, **keywords
            ).transpose(1, 2)

    return attend


def flash_attention_4(shape: Shape) -> Attend:
    need_gpu(device() == "cuda")
    return lambda q, k, v: flash_attention.attention(q, k, v, None, causal=shape.causal)
