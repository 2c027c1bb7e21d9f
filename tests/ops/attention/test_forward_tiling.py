"""How the Hopper forward pass cuts a call into tasks: split-KV, packed GQA, and tiles for short sequences."""

import re
import types

import jax
import numpy as np
import pytest

import cubind as cb
from tests.ops.attention.cases import check, normal_case, random_case, run
from tests.ops.attention.plans import plans


@pytest.fixture
def plan_of(for_hopper):
    def plan(batch, heads, kv_heads, q_len, kv_len):
        q, kv = (cb.Spec((batch, *sizes, 128), "bfloat16") for sizes in ((q_len, heads), (kv_len, kv_heads)))
        return plans(types.SimpleNamespace(q=q, k=kv, v=kv, mask=None, options={}), backward=False)[0]

    return plan


@pytest.mark.parametrize(
    ("sizes", "is_split"),
    [
        ((1, 8, 8, 128, 131072), True),
        ((3, 5, 5, 300, 20000), True),
        ((1, 8, 8, 128, 256), False),
        ((1, 4, 4, 2048, 1024), False),
        ((19, 64, 8, 1, 3000), False),
        ((4, 32, 32, 4096, 4096), False),
    ],
)
def test_keys_are_split_where_the_tiles_would_leave_the_card_idle(plan_of, sizes, is_split):
    assert ("merge_splits" in str(plan_of(*sizes))) == is_split


def test_the_heads_of_a_group_share_a_tile_for_one_query(plan_of):
    assert re.search(r"tensor_map\(q, [^)]*box=\[1, 4, 16, 64\]", str(plan_of(2, 32, 8, 1, 9000)))


def test_the_scratch_of_splits_is_bounded_by_the_card(plan_of):
    rng = np.random.default_rng(0)
    for _ in range(40):
        heads, q_len, kv_len = (int(2 ** rng.uniform(low, high)) for low, high in ((0, 7), (6.1, 13), (8, 24)))
        plan = plan_of(1, heads, heads, q_len, kv_len)
        total = sum(eval(str(size), {"sm_count": 132}) for size in plan._core.scratch_bytes())
        # Four tasks for each SM, of 128 rows with their sums and weights, and the queue's counters.
        assert total <= 4 * 132 * 128 * 4 * (128 + 2) + 8, plan


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_few_queries_over_many_keys_with_random_options(seed):
    rng = np.random.default_rng(seed)
    choices = {
        "heads": [(8, 2), (7, 1), (40, 1), (4, 4), (6, 3)][seed % 5],
        "q_len": int(rng.choice([1, 2, 5, 16, 37, 64, 130])),
        "kv_len": int(rng.integers(1500, 5000)),
        "causal": [False, "bottom_right"][seed // 2 % 2],
        "segments": "pair" if seed % 7 == 3 else None,
        "dim": [128, 64, 256, 40, 192][seed // 3 % 5],
    }
    check(random_case(seed, **choices), backward=False)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_many_short_sequences_with_random_options(seed):
    batch, length, dim = [(96, 49, 32), (16, 197, 64), (32, 100, 64), (12, 290, 40)][seed % 4]
    sizes = {"batch": batch, "heads": (12, 12), "q_len": length, "kv_len": length, "dim": dim}
    # With few rules, dim 64 has tilings of its own.
    rules = {} if seed < 4 else {"segments": None, "window": None, "kv_lengths": False, "causal": seed % 2 == 1}
    check(random_case(seed, block_size=None, **sizes, **rules), backward=False)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("dim", [64, 128])
def test_a_late_key_far_above_the_rest_takes_the_weight(dtype, dim):
    case = normal_case("late", (1, 200, 2, dim), (1, 1000, 2, dim), dtype=dtype)
    for key, factor in ((300, 4), (555, 16), (900, 100)):
        case.k[:, key] *= factor
    check(case, backward=False, config={"forward_splits": 1})


@pytest.mark.gpu
def test_split_keys_give_the_same_bits_every_time():
    case = normal_case("split", (1, 3, 8, 128), (1, 30000, 2, 128), deterministic=True)
    first = check(case)
    for _ in range(3):
        for name, again in run(case).items():
            np.testing.assert_array_equal(again, first[name])


def test_keys_that_may_be_split_export_with_symbolic_sizes(for_hopper):
    """JAX does not finish simplifying the exact size of the splits' scratch."""
    q = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length, 2, 64"), "bfloat16")
    checks = [jax.export.DisabledSafetyCheck.custom_call(cb._core.xla_gpu_target()[0])]
    attend = jax.jit(lambda q: cb.attention(q, q, q, causal=True))
    exported = jax.export.export(attend, platforms=["cuda"], disabled_checks=checks)(q)
    assert "merge_splits" in exported.mlir_module()
