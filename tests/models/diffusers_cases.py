"""Tiny models of diffusers, and what each rank does in the test of context parallelism."""

from unittest import mock

import pytest
import torch
from diffusers import ContextParallelConfig, FluxTransformer2DModel, ParallelConfig, WanTransformer3DModel
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch.utils import _pytree as pytree

import cubind as cb
from tests.adapters.torch.ops import normal


def wan(device):
    """128 tokens of video, and 8 of text."""
    torch.manual_seed(0)
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 32, "rope_max_seq_len": 16}
    model = WanTransformer3DModel(num_attention_heads=2, attention_head_dim=64, num_layers=1, **sizes)
    video, text = normal(device, (1, 4, 2, 16, 16), (1, 8, 16), dtype=torch.float32)
    return model.to(device), {"hidden_states": video, "encoder_hidden_states": text, "timestep": video.new_ones(1)}


def flux(device):
    """128 tokens in all."""
    torch.manual_seed(0)
    sizes = {"in_channels": 4, "joint_attention_dim": 16, "pooled_projection_dim": 16, "axes_dims_rope": (16, 24, 24)}
    model = FluxTransformer2DModel(
        num_attention_heads=2, attention_head_dim=64, num_layers=1, num_single_layers=1, **sizes
    )
    names = "hidden_states", "encoder_hidden_states", "pooled_projections", "img_ids", "txt_ids", "timestep"
    arrays = normal(device, (1, 120, 4), (1, 8, 16), (1, 16), (120, 3), (8, 3), (1,), dtype=torch.float32)
    return model.to(device), dict(zip(names, arrays, strict=True))


def step(model, inputs):
    """The result, and the gradients of the attention's input weights. A GPU computes under autocast."""
    with torch.autocast("cuda", torch.bfloat16, enabled=model.device.type == "cuda"):
        (y,) = model(**inputs, return_dict=False)
    weights = [weight for name, weight in model.named_parameters() if name.endswith(("to_q.weight", "to_v.weight"))]
    return y, torch.autograd.grad(y, weights, normal(y.device, y.shape, dtype=y.dtype, seed=1))


def assert_close(actual, expected):
    for left, right in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        tolerance = 1e-4 if right.dtype == torch.float32 and right.is_cpu else 0.04
        torch.testing.assert_close(left, right, rtol=0, atol=tolerance * right.abs().max().item())


def models_match_one_device(mesh):
    for build in (wan, flux):
        model, inputs = build("cpu")
        expected = step(model, inputs)
        model.set_attention_backend(cb.diffusers.register())
        with mock.patch("torch.accelerator.device_count", lambda: 1):  # diffusers divides by it.
            model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=2))
        y, gradients = step(model, inputs)
        for gradient in gradients:
            torch.distributed.all_reduce(gradient)
        assert_close((y, gradients), expected)


def parallel_config(**degrees):
    context = ContextParallelConfig(**degrees)
    mesh = torch.distributed.init_device_mesh("cpu", context.mesh_shape, mesh_dim_names=context.mesh_dim_names)
    context.setup(mesh.get_rank(), 2, torch.device("cpu"), mesh)
    return ParallelConfig(context_parallel_config=context)


def padding_lse_and_a_function(mesh):
    qkv, padding = normal("cpu", *[(1, 128, 2, 64)] * 3), torch.arange(128)[None] % 5 > 0
    name = cb.diffusers.register(block_mask=lambda q, k: cb.BlockMask.sliding_window(q.shape[1], (9, 9), 64))
    options = {"backend": name, "attention_kwargs": {"return_lse": True}}
    expected = dispatch_attention_fn(*qkv, padding, **options)

    def own(x):
        return x.chunk(2, 1)[mesh.get_rank()]

    for mask in (padding, own(padding)):
        ours = dispatch_attention_fn(*map(own, qkv), mask, parallel_config=parallel_config(ulysses_degree=2), **options)
        assert_close(ours, tuple(map(own, expected)))


def refusals(mesh):
    plain, fixed = cb.diffusers.register(), cb.diffusers.register(block_mask=cb.BlockMask.sliding_window(128, (9, 9)))
    ring, ulysses = parallel_config(ring_degree=2), parallel_config(ulysses_degree=2)
    calls = [
        (plain, ring, 2, "ring_degree"),
        (plain, ulysses, 3, "3 KV heads"),
        (fixed, ulysses, 2, "fixed block_mask"),
    ]
    for name, config, heads, reason in calls:
        with pytest.raises(cb.Unsupported, match=reason):
            dispatch_attention_fn(*normal("cpu", *[(1, 64, heads, 64)] * 3), backend=name, parallel_config=config)


CASES = [models_match_one_device, padding_lse_and_a_function, refusals]
