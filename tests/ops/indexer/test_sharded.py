"""The indexer on a mesh, against the same call on one device."""

import jax
import pytest

import cubind as cb
from tests.ops.indexer.cases import random_case
from tests.support.meshes import KINDS, check_shards


def everything(q, k, weights, d_scores):
    indices = cb.index_top_k(q, k, weights, 20)
    scores, pull = jax.vjp(lambda *arrays: cb.index_scores(*arrays, indices), q, k, weights)
    return indices, scores, pull(d_scores)


CASES = dict.fromkeys(["index_top_k", "index_scores", "index_scores.backward"], everything)


@pytest.mark.sharded
@pytest.mark.parametrize("kind", KINDS)
def test_each_shard_is_a_slice_of_the_whole(device, kind):
    case = random_case(0, batch=4)
    # Whole numbers add up alike in any order.
    check_shards(kind, everything, [*case.arrays, (case.indices % 5 - 2).astype("float32")], [jax.P("data")] * 4)
