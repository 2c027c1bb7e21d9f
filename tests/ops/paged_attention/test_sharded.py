"""Paged attention on a mesh, against the same call on one device."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cubind as cb
from tests.ops.paged_attention.cases import random_case, random_write
from tests.support.meshes import KINDS, check_shards, make_mesh, place, run
from tests.support.transform_ops import plans_in
from tests.support.user_kernels import lower_for_gpu

P = jax.P
with_lse = functools.partial(cb.paged_attention, return_lse=True)


def shard_by_heads(mesh, case):
    q, k, v = (place(mesh, x, None, None, "model") for x in case.arguments()[:3])
    mask = jax.tree.map(lambda x: place(mesh, x, None, "model" if x.shape[1] > 1 else None), case.mask)
    return q, k, v, case.page_table, case.kv_lengths, mask


@pytest.mark.parametrize(("kind", "mask_heads"), [("auto", 4), ("explicit", 1), ("auto", 8)])
def test_kv_heads_shard_with_no_communication(kind, mask_heads):
    case = random_case([90, 200], heads=(8, 4), dim=8, dtype=np.float32, lists=(2, mask_heads, 3), sinks=True)
    mesh = make_mesh(kind, data=2, model=4)
    inputs = place(mesh, case.sinks, "model"), *shard_by_heads(mesh, case)
    results, collectives = run(lambda sinks, *rest: with_lse(*rest, sinks=sinks), *inputs)
    assert not collectives
    assert results[0].addressable_shards[0].data.shape == (2, 1, 2, 8)
    for got, want in zip(results, case.run(), strict=True):
        assert_array_equal(got, want)


def test_with_one_kv_head_the_batch_shards_over_a_shared_pool():
    case = random_case([90, 200, 7, 64], heads=(2, 1), dim=8, dtype=np.float32, lists=(1, 1, 3), padding=())
    mesh = make_mesh("auto", data=4, model=2)
    q, table, lengths = (place(mesh, x, "data") for x in (case.q, case.page_table, case.kv_lengths))
    out, collectives = run(cb.paged_attention, q, case.k_pages, case.v_pages, table, lengths, case.mask)
    assert not collectives
    assert_array_equal(out, case.run()[0])


def test_a_plan_for_shards_chooses_its_schedule_at_launch(device, monkeypatch):
    whole = random_case([900], heads=(8, 4), lists=(1, 4, 12))
    if device == "cpu":
        monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("model",))
    (plan,) = plans_in(lower_for_gpu(with_lse, *shard_by_heads(mesh, whole)))
    names = {name.rpartition("::")[2] for name, _ in plan.binaries()}
    assert names == {"attend_split<>", "attend_stream_k<>", "merge_cuts"}
    if device == "cuda":
        shard = random_case([900], heads=(4, 2), lists=(1, 2, 12))
        shard.assert_accurate([x.numpy() for x in cb.Plan(plan).run(*map(cb.DeviceArray.from_numpy, shard.arrays()))])


@pytest.mark.parametrize("q_len", [[70, 1], 70], ids=str)
def test_shards_run_prompts_on_the_kernel_for_them(monkeypatch, q_len):
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    case = random_case([300, 70], q_len=q_len, heads=(8, 4))
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("model",))
    q, k, v = (place(mesh, x, *[None] * (x.ndim - 2), "model") for x in case.arguments()[:3])
    attend = functools.partial(with_lse, q_offsets=case.q_offsets)
    (plan,) = plans_in(lower_for_gpu(attend, q, k, v, case.page_table, case.kv_lengths))
    assert "attend_prompts" in {name.rpartition("::")[2] for name, _ in plan.binaries()}


def by_heads():
    case = random_case([900, 70], heads=(8, 4))
    return with_lse, case.arguments()[:5], [*[P(None, None, "model")] * 3, P(), P()]


def by_batch():
    case = random_case([90, 900, 7, 64], heads=(4, 1))
    return with_lse, case.arguments()[:5], [P("data"), P(), P(), P("data"), P("data")]


def mix_by_heads():
    case = random_case([300, 70], q_len=[40, 1], heads=(8, 4), fp8=True, sinks=True)

    def attend(*arrays):
        return with_lse(*arrays[:5], **dict(zip(case.keywords(), arrays[5:], strict=True)))

    return (
        attend,
        case.arrays(),
        [P(None, "model"), *[P(None, None, "model")] * 2, P(), P(), P("model"), P(), *[P("model")] * 2],
    )


def writes():
    pages, *rest = random_write(kv_heads=4, fp8=True)
    return cb.write_pages, (pages, *rest), [P(None, None, "model"), P(None, "model"), P(), P("model")]


CASES = {
    "paged_attention-mix": mix_by_heads,
    "write_pages": writes,
    "paged_attention": by_heads,
    "paged_attention-shared-pool": by_batch,
}


@pytest.mark.sharded
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CASES)
def test_each_shard_is_a_slice_of_the_whole(device, name, kind):
    # On the card, the Plans of a shard and of the whole may differ in their tiles, and so in their rounding.
    check_shards(kind, *CASES[name](), tolerance=2**-6 if device == "cuda" else 0)
