"""How the Hopper backward pass divides its work: whole heads if the keys are few, and pieces if the columns are."""

import re

import numpy as np
import pytest

import cubind as cb
from cubind._op.library import LibraryOp
from tests.ops.attention.backward_cases import FEW_KEYS, few_columns_case, few_keys_case, unmasked_case
from tests.ops.attention.cases import check, normal_case, run
from tests.ops.attention.plans import plan_of

SHORT = {"backward_short": 1}


@pytest.fixture
def backward_plan(for_hopper):
    def plan(batch, heads, kv_heads, q_len, kv_len, dim, config=None):
        q, k = cb.Spec((batch, q_len, heads, dim), "bfloat16"), cb.Spec((batch, kv_len, kv_heads, dim), "bfloat16")
        saved = {"out": q, "lse": cb.Spec((batch, heads, q_len), "float32"), "d_out": q}
        return plan_of(LibraryOp("attention.backward"), {"q": q, "k": k, "v": k} | saved, {}, config)

    return plan


def kernels_of(plan):
    return [name.rpartition("::")[2] for name, _ in plan._core.binaries()]


@pytest.mark.parametrize(("length", "dim"), [(49, 32), (197, 64), (128, 128)])
def test_few_keys_take_one_kernel_that_neither_spills_nor_serializes(backward_plan, length, dim):
    plan = backward_plan(64, 12, 12, length, length, dim)
    assert kernels_of(plan) == ["backward_short"]
    ((_, binary),) = plan._core.binaries()
    assert binary.resources.stack_bytes == 0
    products = re.findall(r"HGMMA.*", binary.sass)
    assert 0 < sum("gsb0" in product for product in products) <= len(products) / 2


def test_few_heads_with_many_queries_are_cut_although_their_keys_are_few(backward_plan):
    assert "join_pieces" in kernels_of(backward_plan(1, 2, 2, 65536, 77, 128))


def test_too_many_keys_for_one_kernel_are_refused(backward_plan):
    with pytest.raises(cb.InvalidArgument, match=r"backward_short to 1, but .* 1 to 128 keys"):
        backward_plan(1, 1, 1, 129, 129, 128, SHORT)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2 * len(FEW_KEYS)))
def test_few_keys(seed):
    check(few_keys_case(seed), config=SHORT)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "length", "dim"), [(48, 49, 32), (12, 140, 64), (24, 70, 64), (24, 70, 128)])
def test_few_keys_in_more_heads_than_the_card_takes_at_once(batch, length, dim):
    case = unmasked_case(length + dim, length, length, dim=dim, batch=batch, heads=(12, 12), deterministic=False)
    first = check(case)
    for name, again in run(case).items():
        np.testing.assert_array_equal(again, first[name])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_pieces_of_columns_give_the_same_dk_and_dv_every_time(seed):
    case = few_columns_case(seed)
    first, again = check(case), run(case)
    for name in ("dk", "dv"):
        np.testing.assert_array_equal(again[name], first[name])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("q_shape", "kv_shape", "causal"),
    [
        ((1, 20000, 7, 128), (1, 400, 7, 128), False),
        ((1, 5000, 24, 128), (1, 5000, 1, 128), True),
        ((1, 4600, 8, 64), (1, 4600, 8, 64), False),
    ],
    ids=["alike", "unlike", "last_wave"],
)
def test_large_problems_give_with_pieces_what_they_give_without(q_shape, kv_shape, causal):
    case = normal_case("large", q_shape, kv_shape, causal=causal)
    cut, whole = (run(case, config={"backward_split_columns": split}) for split in (1, 0))
    for name in ("dq", "dk", "dv"):
        expected = whole[name].astype(np.float32)
        np.testing.assert_allclose(cut[name].astype(np.float32), expected, 2**-7, 1e-3 * abs(expected).max())
