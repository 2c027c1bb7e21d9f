"""Results and gradients against fp64, with NaN in every key that no query sees."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from tests.ops.gather_attention.cases import LATENT, NSA, check, check_with_numpy, random_case


@pytest.mark.parametrize("seed", range(16))
def test_random_cases_on_the_cpu(seed):
    check_with_numpy(random_case(seed))


def test_float32_and_any_dim_on_the_cpu():
    check_with_numpy(random_case(0, dtype="float32", dims=(13, 5), has_v=False, q_len=200, kv_len=90, causal=False))


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.gpu) for seed in range(2, 5))])
def test_random_cases_in_jax(device, seed):
    check(random_case(seed))


# Enough queries that each SM takes several tasks, or so few that their lists are split.
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("seed", "choices"),
    [
        (0, {"q_len": 300, "heads": (12, 1), "wild": True}),
        (1, {"q_len": 70, "heads": (128, 1), "kv_len": 150, "dims": (512, 512), "sinks": True, "dtype": "float16"}),
        (2, {"q_len": 2, "batch": 3, "heads": (128, 1), "top_k": 2048, "kv_len": 500, "shares_keys": True}),
        (3, {"q_len": 90, "heads": (8, 2), "block_size": 16, "top_k": 9, "causal": "bottom_right", "wild": True}),
    ],
)
def test_latent_rows(device, seed, choices):
    usual = {"batch": 1, "kv_len": 400, "top_k": 330, "causal": False, "dtype": "bfloat16", "scale": None}
    check(random_case(seed, **LATENT | usual | choices))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("seed", "choices"),
    [
        (0, {"q_len": 1100, "causal": True, "heads": (16, 1), "batch": 1, "top_k": 8, "wild": False}),
        (1, {"causal": "bottom_right", "wild": True, "batch": 2, "shares_keys": True}),
        (2, {"heads": (6, 2), "dims": (64, 128), "block_size": 128, "top_k": 3, "dtype": "float16", "wild": True}),
    ],
)
def test_inverted_lists(device, seed, choices):
    usual = {"q_len": 150, "kv_len": 500, "top_k": 5, "causal": False, "dtype": "bfloat16", "scale": None}
    check(random_case(seed, **NSA | usual | choices), config={"kernels": 2})


@pytest.mark.gpu
@pytest.mark.parametrize("choices", [LATENT | {"top_k": 200}, NSA | {"top_k": 4}], ids=["latent", "nsa"])
def test_the_plain_kernels_serve_the_models_too(device, choices):
    check(random_case(0, **choices, q_len=9, kv_len=300, causal=False), config={"kernels": 0})


@pytest.mark.gpu
def test_inverted_lists_in_several_rounds_agree_with_the_plain_kernel_and_repeat(device):
    keys = jax.random.split(jax.random.key(0), 4)
    shapes = (1, 5000, 64, 192), (1, 5000, 4, 192), (1, 5000, 4, 128)
    q, k, v = (jax.random.normal(key, shape, jnp.bfloat16) for key, shape in zip(keys, shapes, strict=False))
    indices = jax.random.randint(keys[3], (1, 5000, 4, 16), -2, 80)
    plain, first, second = (
        cb.gather_attention(q, k, v, indices, block_size=64, causal=True, config={"kernels": n}) for n in (0, 2, 2)
    )
    assert jnp.array_equal(first, second)
    assert jnp.allclose(first.astype(float), plain.astype(float), rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize("empty", ["q_len", "kv_len", "top_k", "batch"])
def test_an_empty_axis(device, empty):
    size = {"q_len": 3, "kv_len": 5, "top_k": 4, "batch": 2} | {empty: 0}
    q = jnp.ones((size["batch"], size["q_len"], 2, 8), jnp.bfloat16)
    k = jnp.ones((1, size["kv_len"], 1, 8), jnp.bfloat16)
    indices = jnp.zeros((size["batch"], size["q_len"], 1, size["top_k"]), int)
    (out, lse), pull_back = jax.vjp(lambda q, k: cb.gather_attention(q, k, k, indices, return_lse=True), q, k)
    assert out.shape == q.shape and (lse == -jnp.inf).all()
    assert not any(np.asarray(x, np.float32).any() for x in (out, *pull_back((q, jnp.ones_like(lse)))))
