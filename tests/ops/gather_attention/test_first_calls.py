"""Gathered attention on newly written inputs, in each state of the card."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from tests.ops.first_calls import check_first_call, normal

pytestmark = pytest.mark.gpu


def gathered(q_len, heads, dim, top_k, gradients=False, v_dim=None, block_size=1, **options):
    indices = np.random.default_rng(0).integers(-1, 512 // block_size, (1, q_len, 1, top_k), np.int32)
    v = None if v_dim else normal(1, 512, 1, 128, seed=2)
    arrays = [normal(1, q_len, heads, dim), normal(1, 512, 1, dim, seed=1), v, jnp.asarray(indices)]
    return functools.partial(cb.gather_attention, v_dim=v_dim, block_size=block_size, **options), arrays, gradients


CASES = {
    "gather_attention": lambda: gathered(3, 64, 576, 1024, v_dim=512),
    "gather_attention.weights": lambda: gathered(600, 64, 576, 130, v_dim=512, return_weights=True),
    "gather_attention.backward": lambda: gathered(400, 64, 576, 130, True, v_dim=512),
    "gather_attention.backward-inverted": lambda: gathered(3000, 16, 192, 3, True, block_size=64),
    "gather_attention.backward-plain": lambda: gathered(3000, 16, 192, 40, True),
}


@pytest.mark.parametrize("name", CASES)
def test_every_state_of_the_card_gives_the_right_result(name):
    check_first_call(CASES, name, "tuned")
