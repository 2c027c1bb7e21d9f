"""The variants of the suite `functions` as keywords of `cb.attention`, and each contestant's way to run them."""

import functools
from typing import Any, TypeAlias

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import cubind as cb
from cubind._bench.case import Config
from cubind._bench.everyday_shapes import Shape
from cubind._bench.peers import torch_everyday
from cubind._bench.peers.torch_attention import need_gpu
from cubind._bench.peers.torch_everyday import Attend, device
from cubind._bench.torch_replay import set_up_inductor

Variant: TypeAlias = dict[str, Any]


def alibi(shape: Shape) -> Variant:
    slopes = torch.exp2(-8 * (torch.arange(shape.heads, device=device()) + 1) / shape.heads)
    return {"score_mod": lambda s, b, h, i, j: s + slopes[h] * (j - i), "mask_mod": lambda b, h, i, j: i >= j}


def prefix_lm(shape: Shape) -> Variant:
    prefix = torch.linspace(0.12 * shape.kv_len, 0.37 * shape.kv_len, shape.batch, device=device()).int()
    return {"mask_mod": lambda b, h, i, j: (i >= j) | (j < prefix[b])}


def neighbours(shape: Shape) -> Variant:
    """13 x 13 of them, in an image that is 128 tokens wide."""
    return {"mask_mod": lambda b, h, i, j: ((i // 128 - j // 128).abs() < 7) & ((i % 128 - j % 128).abs() < 7)}


def learned_table(shape: Shape) -> Variant:
    length = shape.kv_len
    table = torch.randn(shape.heads, 2 * length, device=device(), requires_grad=True)
    return {"score_mod": lambda s, b, h, i, j: s + table[h, i - j + length]}


def bias(shape: Shape) -> Variant:
    """PyTorch's cuDNN backend takes none that needs a gradient."""
    return {"bias": torch.randn(1, shape.heads, shape.q_len, shape.kv_len, device=device()).bfloat16()}


def dropout(shape: Shape) -> Variant:
    return {"dropout": 0.1, "seed": torch.zeros((), dtype=torch.int32, device=device())}


def in_cubind(shape: Shape, variant: Variant, config: Config | None = None) -> Attend:
    keywords = dict(variant)
    if mask_mod := keywords.pop("mask_mod", None):
        like = torch.empty(0, device=device())
        keywords["mask"] = cb.BlockMask.from_function(mask_mod, shape.q_len, shape.kv_len, batch=shape.batch, like=like)
    return functools.partial(cb.attention, causal=shape.causal and not mask_mod, config=config, **keywords)


def plain(shape: Shape, variant: Variant) -> Attend:
    return torch_everyday.in_cubind(shape)


def in_flex(shape: Shape, variant: Variant) -> Attend:
    need_gpu(device() == "cuda")
    set_up_inductor()
    mask_mod, flex = variant.get("mask_mod"), torch.compile(flex_attention, dynamic=False)
    blocks = mask_mod and create_block_mask(mask_mod, shape.batch, None, shape.q_len, shape.kv_len)
    # With the three stages of its default, the gradient of a learned table does not fit in shared memory.
    options: Any = None if mask_mod else {"bwd_num_stages": 2}

    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        out: Any = flex(q, k, v, score_mod=variant.get("score_mod"), block_mask=blocks, kernel_options=options)
        return torch.transpose(out, 1, 2)

    return attend


def in_cudnn(shape: Shape, variant: Variant) -> Attend:
    keywords = {"attn_mask": variant.get("bias"), "dropout_p": variant.get("dropout", 0.0)}
    return torch_everyday.sdpa(shape, "CUDNN_ATTENTION", **keywords)
