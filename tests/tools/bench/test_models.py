"""The contestants of the suite `models` compute the same step."""

import dataclasses
import functools

import jax
import pytest
import torch
from torch.utils._pytree import tree_map

from cubind._bench.steps import decoding, in_jax, in_torch, video
from cubind._bench.suites.models import LLAMA, QWEN
from cubind._bench.torch_replay import to_torch

LIMITS = {False: 0.03, True: 0.15}
"""Of the error's norm over the result's, in bf16 and in fp8. A gradient has been through several products."""
in_both_formats = pytest.mark.parametrize("fp8", LIMITS)


@pytest.fixture(autouse=True)
def _not_compiled(monkeypatch):
    monkeypatch.setattr(in_torch, "compiled", lambda function: function)


def all_experts(model):
    """Rounding could else send a token to another expert."""
    return dataclasses.replace(model.tiny(), top_k=model.tiny().experts)


def assert_close(ours, stock, fp8):
    for our, their in zip(ours, stock, strict=True):
        our, their = our.double(), their.double()
        assert their.any() and (our - their).norm() <= LIMITS[fp8] * their.norm()


@in_both_formats
@pytest.mark.parametrize("model", [LLAMA.tiny(), all_experts(QWEN)], ids=["llama", "qwen"])
def test_training_in_pytorch(device, model, fp8):
    x = in_torch.arguments(model)[1]
    stock = in_torch.step(model, in_torch.STOCK)(x)
    assert_close(in_torch.step(model, in_torch.STOCK.with_cubind(fp8))(x), stock, fp8)


def test_jax_trains_the_model_that_pytorch_does(device, monkeypatch):
    model = all_experts(QWEN)
    arguments = in_jax.arguments(model)
    monkeypatch.setattr(in_torch, "arguments", lambda _: tree_map(to_torch, arguments))
    stock = in_torch.step(model, in_torch.STOCK)(to_torch(arguments[1]))
    for parts in (in_jax.STOCK, in_jax.STOCK.with_cubind(True)):
        _, ((dw,), dx) = jax.jit(functools.partial(in_jax.step, model, parts))(*arguments)
        assert_close(map(to_torch, [dx, *(dw[name] for name in model.weight_shapes())]), stock, parts.fp8)


@in_both_formats
def test_decoding(device, fp8):
    model = LLAMA.tiny()
    x = decoding.arguments(model)[2] / 100  # So that what the layers add is not lost in it.
    assert_close([decoding.our_step(model, fp8)(x)], [decoding.stock_step(model, "FLASH_ATTENTION")(x)], fp8)


@in_both_formats
def test_a_block_of_video(device, fp8):
    block = video.TINY
    x = video.arguments(block)[1]
    visible = torch.from_numpy(block.mask.token_mask()).to(x.device)

    def masked(*qkv):
        heads_first = (each.transpose(1, 2) for each in qkv)
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, visible).transpose(1, 2)

    assert_close(video.our_step(block, fp8)(x), video.step(block, masked, in_torch.sdpa, fp8=False)(x), fp8)
