"""A policy of rematerialization can keep a library op's results by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb


def attend(x):
    return cb.attention(x, x, x, causal=True)


def project(x):
    return cb.mxfp8.linear(x, x[0, :, 0])


def calls_in_gradient(layer, x, *names):
    kept = jax.checkpoint(lambda x: jnp.sin(layer(x)), policy=jax.checkpoint_policies.save_only_these_names(*names))
    gradient = jax.jit(jax.value_and_grad(lambda x: kept(x).astype(jnp.float32).sum()))
    return gradient.lower(x).as_text().count("custom_call @cubind"), gradient(x)[1]


@pytest.mark.parametrize(
    ("layer", "names", "saved_calls"),
    [(attend, ["cubind.attention"], 1), (project, ["cubind.mxfp8.quantize", "cubind.mxfp8.matmul"], 3)],
)
def test_named_results_are_not_computed_again(device, layer, names, saved_calls):
    x = jax.random.normal(jax.random.key(0), (1, 64, 2, 64), jnp.bfloat16)
    recomputing, expected = calls_in_gradient(layer, x)
    keeping, found = calls_in_gradient(layer, x, *names)
    assert recomputing - keeping == saved_calls
    np.testing.assert_array_equal(found, expected)
