"""The indexer on newly written inputs, in each state of the card."""

import functools

import jax.numpy as jnp
import pytest

import cubind as cb
from tests.ops.first_calls import BACKENDS, check_first_call
from tests.ops.indexer.cases import random_case

pytestmark = pytest.mark.gpu


def top_k():
    case = random_case(0, q_len=1200, kv_len=400, heads=64, dim=128)
    return functools.partial(cb.index_top_k, top_k=100), list(map(jnp.asarray, case.arrays)), False


def scores(gradients):
    case = random_case(0, q_len=400, kv_len=400, heads=20, dim=128, top_k=130)
    return cb.index_scores, list(map(jnp.asarray, (*case.arrays, case.indices % 400))), gradients


CASES = {"index_top_k": top_k, "index_scores": lambda: scores(False), "index_scores.backward": lambda: scores(True)}


@pytest.mark.parametrize("gpu_backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_every_state_of_the_card_gives_the_right_result(name, gpu_backend):
    check_first_call(CASES, name, gpu_backend)
