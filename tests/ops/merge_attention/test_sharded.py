"""merge_attention on a mesh, against the same call on one device."""

import itertools

import jax
import jax.numpy as jnp
import pytest

import cubind as cb
from tests.ops.first_calls import normal
from tests.support.meshes import KINDS, check_shards

P = jax.P


def gradients(outs, lses):
    results, pull_back = jax.vjp(cb.merge_attention, outs, lses)
    return pull_back(results)


CASES = {"merge_attention": cb.merge_attention, "merge_attention_backward": gradients}


@pytest.mark.sharded
def test_each_shard_is_a_slice_of_the_whole(device):
    parts = normal(3, 2, 6, 4, 16), normal(3, 2, 4, 6).astype(jnp.float32)
    for kind, function in itertools.product(KINDS, CASES.values()):
        check_shards(kind, function, parts, [P(None, "data", None, "model"), P(None, "data", "model")])
