"""Random expressions and their derivatives, against each framework's own evaluation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import cubind as cb
from tests.ops.attention.functions import expressions
from tests.ops.attention.functions.dense import check, grid, tensors
from tests.ops.attention.functions.expressions import SIZES
from tests.ops.attention.functions.lists import assert_exact


def torch_arrays(seed, device):
    arrays = {name: torch.from_numpy(x).to(device) for name, x in expressions.arrays(seed, is_wide=True).items()}
    return arrays, [x.requires_grad_() for x in arrays.values() if x.is_floating_point()]


def seeds(device, on_cpu, on_gpu):
    return range(on_cpu if device == "cpu" else on_gpu)


def test_scores_and_masks_in_pytorch(device):
    qkv = tensors(device, SIZES[0], (SIZES[1], 1), SIZES[2:], 16)
    for seed in seeds(device, 10, 1):
        print("seed", seed)
        arrays, floats = torch_arrays(seed, device)
        mask_mod = expressions.mask_mod(seed, torch, arrays)
        check(qkv, floats, score_mod=expressions.score_mod(seed, torch, arrays), mask_mod=mask_mod)


def test_lists_are_exact(device):
    sizes = (2, 2, 130, 140)
    for seed in seeds(device, 100, 4):
        print("seed", seed)
        arrays, (like, *_) = torch_arrays(seed, device)
        mask_mod = expressions.mask_mod(seed, torch, arrays)
        mask = cb.BlockMask.from_function(mask_mod, *sizes[2:], batch=2, heads=2, block_size=64, like=like)
        assert_exact(mask, mask_mod(*grid(sizes, device)).expand(sizes).cpu().numpy())


@pytest.mark.parametrize("seed", range(2))
def test_scores_and_masks_in_jax(seed):
    q, k, v = (x.detach().numpy() for x in tensors("cpu", SIZES[0], (SIZES[1],) * 2, SIZES[2:], 16))
    arrays = jax.tree.map(jnp.asarray, expressions.arrays(seed))
    floats = {name: x for name, x in arrays.items() if x.dtype == np.float32}

    def ours(q, score_mod, mask_mod):
        return cb.attention(q, k, v, score_mod=score_mod, mask_mod=mask_mod, layout="bhsd")

    def theirs(q, score_mod, mask_mod):
        indices = jnp.ix_(*map(jnp.arange, SIZES))
        scores = score_mod(q @ k.mT / 4, *indices)
        return jax.nn.softmax(scores, where=jnp.broadcast_to(mask_mod(*indices), SIZES)) @ v

    def results(attention, q, floats):
        def run(q, floats):
            return attention(
                q, *(make(seed, jnp, arrays | floats) for make in (expressions.score_mod, expressions.mask_mod))
            )

        out, pull_back = jax.vjp(run, q, floats)
        return jax.tree.leaves((out, pull_back(q)))

    both = jax.jit(
        lambda *inputs: (results(ours, *inputs), results(theirs, *inputs)),
        compiler_options={"xla_backend_optimization_level": 0},
    )
    for result, expected in zip(*both(q, floats), strict=True):
        np.testing.assert_allclose(result, expected, rtol=0, atol=2e-4 * max(1, np.abs(expected).max()))
