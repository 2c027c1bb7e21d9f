"""Masks that carry a function."""

import copy
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex

import cubind as cb
from tests.ops.attention.functions.dense import assert_agree, attend, dense, learned, tensors
from tests.ops.attention.functions.lists import assert_exact, check_documents


def prefix_lm(prefix):
    return lambda b, h, i, j: (i >= j) | (j < prefix[b])


def test_lists_of_several_words():
    check_documents()


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "int64", "float16", "bfloat16"])
def test_arrays_of_every_type(device, dtype):
    values = (torch.arange(300, device=device) // 128 - 1).to(getattr(torch, dtype))
    mask = cb.BlockMask.from_function(lambda b, h, i, j: values[i] < values[j], 300, 300, like=values)
    assert_exact(mask, (values[:, None] < values)[None, None].cpu().numpy())


def test_a_long_mask_needs_no_matrix_of_tokens(device):
    length, like = 131072, torch.zeros((), device=device)
    mask = cb.BlockMask.from_function(
        lambda b, h, i, j: (i >= j) & (i - j < 1000), length, length, max_count=9, like=like
    )
    expected = cb.BlockMask.sliding_window(length, (999, 0), causal=True)
    np.testing.assert_array_equal(mask.indices.cpu(), expected.indices)


def test_a_mask_keeps_the_arrays_that_it_was_built_from(device):
    qkv, prefix = tensors(device), torch.tensor([20, 170], device=device)
    mask, expected = cb.BlockMask.from_function(prefix_lm(prefix), 150, 200, batch=2, like=prefix), prefix.clone()
    prefix.zero_()
    saved = io.BytesIO()
    torch.save(mask, saved)
    for each in mask, torch.load(io.BytesIO(saved.getvalue())), mask.to("cpu").to(device):
        assert_agree(attend(*qkv, each), dense(*qkv, mask_mod=prefix_lm(expected)), qkv)


def test_a_calls_own_masks_apply_on_top():
    qkv, prefix, keys = tensors("cpu"), torch.tensor([20, 170]), learned("cpu", 200) > -1
    mask = cb.BlockMask.from_function(prefix_lm(prefix), 150, 200, batch=2, like=prefix)
    expected = dense(*qkv, mask_mod=prefix_lm(prefix), bias=keys)
    assert_agree(attend(*qkv, mask, mask_mod=lambda b, h, i, j: keys[j]), expected, qkv)
    assert_agree(attend(*qkv, mask, bias=keys), expected, qkv)


@pytest.mark.parametrize("as_bias", [False, True])
def test_a_function_alone_skips_empty_blocks(as_bias):
    q, k, v = (x.detach() for x in tensors("cpu"))
    v[:, :, 128:] = torch.nan
    options = {"bias": torch.arange(200) < 100} if as_bias else {"mask_mod": lambda b, h, i, j: j < 100}
    assert attend(q, k, v, **options)[0].isfinite().all()


def test_from_flex_carries_the_function(device):
    qkv, mask_mod = tensors(device), prefix_lm(torch.tensor([20, 170], device=device))
    theirs = flex.create_block_mask(mask_mod, 2, None, 150, 200, device, 64)
    for mask in cb.BlockMask.from_flex(theirs), cb.BlockMask.from_flex(theirs, allow_partial=True):
        assert_agree(attend(*qkv, mask), dense(*qkv, mask_mod=mask_mod), qkv)
    assert not (
        np.asarray(mask.to("cpu")._whole)
        & ~cb.BlockMask.from_function(mask_mod, 150, 200, batch=2, block_size=64, like=qkv[0])._whole.cpu().numpy()
    ).any()


def test_a_flex_mask_from_the_cpu_serves_jax():
    qkv, mask_mod = tensors("cpu"), prefix_lm(torch.tensor([20, 170]))
    mask = cb.BlockMask.from_flex(flex.create_block_mask(mask_mod, 2, None, 150, 200, "cpu"))
    saved = io.BytesIO()
    torch.save(mask, saved)
    mask = copy.deepcopy(torch.load(io.BytesIO(saved.getvalue())))
    out = jax.jit(attend)(*(x.detach().numpy() for x in qkv), mask)[0]
    np.testing.assert_allclose(out, dense(*qkv, mask_mod=mask_mod)[0].detach(), atol=1e-5)


def test_lists_that_overflow_are_never_silent():
    def causal(count):
        return cb.BlockMask.from_function(lambda b, h, i, j: i >= j, 200, 300, block_size=64, max_count=count, like=q)

    q, k = jnp.ones((1, 200, 1, 8)), jnp.ones((1, 300, 1, 8))
    with pytest.raises(cb.InvalidArgument, match="max_count is 3, but a list has 4 blocks"):
        causal(3)
    short, enough = jax.jit(lambda: [cb.attention(q, k, k, causal(count)) for count in (3, 4)])()
    assert np.isnan(short).all()
    np.testing.assert_allclose(enough, 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("built", "message"),
    [
        ({"q_len": 149}, "q_len=149"),
        ({"kv_len": 199}, "kv_len=199"),
        ({"batch": 1}, "batch=1"),
        ({"heads": 2}, "heads=2"),
    ],
)
def test_a_mask_for_other_arguments_is_refused(built, message):
    qkv, sizes = tensors("cpu"), {"q_len": 150, "kv_len": 200, "batch": 2, "heads": 4}
    mask = cb.BlockMask.from_function(lambda b, h, i, j: i + b > j + h, **sizes | built, like=qkv[0])
    with pytest.raises(cb.InvalidArgument, match=f"was built for {message}, but the call has"):
        attend(*qkv, mask)


def test_paged_attention_refuses_a_function():
    q, pages = np.zeros((1, 1, 1, 8), np.float32), np.zeros((1, 16, 1, 8), np.float32)
    mask = cb.BlockMask.from_function(lambda b, h, i, j: j < 3, 1, 16, like=q)
    with pytest.raises(cb.InvalidArgument, match="mask carries a function"):
        cb.paged_attention(q, pages, pages, np.zeros((1, 1), np.int32), np.ones(1, np.int32), mask)


@pytest.mark.parametrize(
    "bad", [{"like": "cuda"}, {"q_len": -1}, {"block_size": 32}, {"max_count": 1.5}, {"batch": None}]
)
def test_bad_arguments(bad):
    with pytest.raises(cb.InvalidArgument, match=f"from_function: {next(iter(bad))} is"):
        cb.BlockMask.from_function(lambda b, h, i, j: i > j, **{"q_len": 4, "kv_len": 4, "like": np.ones(1)} | bad)
