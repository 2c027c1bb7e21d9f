"""Gathered attention shards along the batch and the KV heads."""

import jax
import numpy as np
import pytest

import cubind as cb
from tests.ops.gather_attention.cases import random_case
from tests.support.meshes import KINDS, check_shards, make_mesh, place
from tests.support.transform_ops import plans_in
from tests.support.user_kernels import lower_for_gpu

P = jax.P


def attend(q, k, v, indices):
    return cb.gather_attention(q, k, v, indices, return_lse=True)


def gradients(q, k, v, indices):
    results, pull_back = jax.vjp(lambda *qkv: attend(*qkv, indices), q, k, v)
    return pull_back(results)


def weights(q, k, v, indices):
    return cb.gather_attention(q, k, v, indices, return_weights=True)[1]


def sharded(function, spec):
    sizes = {"batch": 4, "heads": (8, 4), "list_heads": 4, "dims": (64, 64), "q_len": 9, "kv_len": 50, "top_k": 20}
    plain = {"block_size": 1, "dtype": "float16", "causal": False, "wild": False, "shares_keys": False, "has_v": True}
    case = random_case(0, **sizes, **plain)
    return function, [case.q, case.k, case.v, case.indices], [spec] * 4


CASES = {
    "gather_attention": lambda: sharded(attend, P("data", None, "model")),
    "gather_attention.backward": lambda: sharded(gradients, P("data", None, "model")),
    "gather_attention.weights": lambda: sharded(weights, P("data")),
}


@pytest.mark.sharded
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CASES)
def test_each_shard_is_a_slice_of_the_whole(device, name, kind):
    check_shards(kind, *CASES[name](), tolerance=2**-8 if device == "cuda" else 0)


def test_a_shard_of_nsa_still_gets_inverted_lists(for_hopper):
    mesh = make_mesh("auto", data=2, model=4)
    shapes = (2, 256, 64, 192), (2, 256, 4, 192), (2, 256, 4, 128)
    arrays = [*(np.zeros(shape, "bfloat16") for shape in shapes), np.zeros((2, 256, 4, 4), np.int32)]
    placed = [place(mesh, x, "data", None, "model") for x in arrays]
    (plan,) = plans_in(lower_for_gpu(lambda *inputs: cb.gather_attention(*inputs, block_size=64), *placed))
    assert "inverted_forward" in str(plan)
