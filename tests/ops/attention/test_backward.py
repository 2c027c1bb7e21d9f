"""How the Hopper backward pass divides its work: whole heads if the keys are few, and pieces if the columns are."""

import types

import numpy as np
import pytest

import cubind as cb
from tests.ops.attention.backward_cases import FEW_KEYS, few_columns_case, few_keys_case, unmasked_case
from tests.ops.attention.cases import check, run
from tests.ops.attention.plans import plans

SHORT = {"backward_short": 1}


@pytest.fixture
def backward_plan(monkeypatch):
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")

    def plan(batch, heads, kv_heads, q_len, kv_len, dim, config=None):
        q, k = cb.Spec((batch, q_len, heads, dim), "bfloat16"), cb.Spec((batch, kv_len, kv_heads, dim), "bfloat16")
        return plans(types.SimpleNamespace(q=q, k=k, v=k, d_out=q, mask=None, options={}), config=config)[1]

    return plan


def kernels_of(plan):
    return [name.rpartition("::")[2] for name, _ in plan._core.binaries()]


@pytest.mark.parametrize(("length", "dim"), [(49, 32), (197, 64), (128, 128)])
def test_few_keys_take_one_kernel_that_neither_spills_nor_serializes(backward_plan, length, dim):
    plan = backward_plan(64, 12, 12, length, length, dim)
    assert kernels_of(plan) == ["backward_short"]
    ((_, binary),) = plan._core.binaries()
    assert binary.resources.stack_bytes == 0
    assert "serialized" not in binary.log


def test_few_heads_with_many_queries_are_cut_although_their_keys_are_few(backward_plan):
    assert "join_pieces" in kernels_of(backward_plan(1, 2, 2, 65536, 77, 128))


def test_too_many_keys_for_one_kernel_are_refused(backward_plan):
    with pytest.raises(cb.InvalidArgument, match="backward_short to 1, but .* 1 to 128 keys"):
        backward_plan(1, 1, 1, 129, 129, 128, SHORT)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3 * len(FEW_KEYS)))
def test_few_keys(seed):
    check(few_keys_case(seed), config=SHORT)


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "dim"), [(49, 32), (197, 64), (100, 64), (100, 128)])
def test_few_keys_in_more_heads_than_the_card_takes_at_once(length, dim):
    case = unmasked_case(length + dim, length, length, dim=dim, batch=50, heads=(12, 12), deterministic=False)
    first = check(case)
    for name, again in run(case).items():
        np.testing.assert_array_equal(again, first[name])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_pieces_of_columns_give_the_same_dk_and_dv_every_time(seed):
    case = few_columns_case(seed)
    first, again = check(case), run(case)
    for name in ("dk", "dv"):
        np.testing.assert_array_equal(again[name], first[name])
