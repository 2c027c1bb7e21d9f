"""merge_attention on newly written inputs, in each state of the card."""

import jax.numpy as jnp
import pytest

import cubind as cb
from tests.ops.first_calls import check_first_call, normal

pytestmark = pytest.mark.gpu


def merge(gradients):
    return cb.merge_attention, [normal(3, 2, 500, 4, 64), normal(3, 2, 4, 500).astype(jnp.float32)], gradients


CASES = {"merge_attention": lambda: merge(False), "merge_attention_backward": lambda: merge(True)}


@pytest.mark.parametrize("name", CASES)
def test_every_state_of_the_card_gives_the_right_result(name):
    check_first_call(CASES, name, "tuned")
