"""Gradients past dim 128, and dims past 256, on Hopper."""

import numpy as np
import pytest

from tests.ops.attention.cases import check, normal_case, random_case, run
from tests.ops.attention.plans import plans
from tests.ops.attention.range_cases import pack_case, varlen_case

DIMS = [(192, 128), (256, 256), (512, 512), (136, 72), (192, 192), (264, 136), (40, 208), (256, 64), (64, 448)]


@pytest.mark.parametrize(
    ("dim", "v_dim", "config", "separate"),
    [
        (192, 128, {}, False),
        (256, 256, {"backward_dq": 2, "backward_stages": 2, "dq_stages": 2}, True),
    ],
)
def test_dq_gets_a_pass_of_its_own_unless_the_registers_have_room(monkeypatch, dim, v_dim, config, separate):
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    case = normal_case("plain", (1, 300, 2, dim), (1, 300, 2, dim), v_dim=v_dim)
    assert ("wide_backward_queries" in str(plans(case, config=config)[1])) == separate


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3 * len(DIMS)))
def test_random_options(seed):
    dim, v_dim = DIMS[seed % len(DIMS)]
    check(random_case(seed, dim=dim, v_dim=v_dim), backend="tuned")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_all_three_gradients_in_one_kernel(seed):
    choices = {"block_size": (None, 128)[seed % 2], "softcap": None, "deterministic": False}
    case = random_case(seed, dim=(192, 192, 152)[seed % 3], v_dim=(128, 128, 40)[seed % 3], **choices)
    check(case, backend="tuned", config={"backward_dq": 1 + (seed < 5)})


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_sequences_by_offsets(seed):
    check(varlen_case(seed, *DIMS[seed % 3]), backend="tuned")


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [256, 384])
def test_documents_whose_ids_return(dim):
    check(pack_case("returning", dim, causal=True), backend="tuned")


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "v_dim"), DIMS[:3])
@pytest.mark.parametrize(("q_len", "kv_len"), [(2100, 200), (3, 5000)], ids=["cut_columns", "split_keys"])
def test_work_that_is_split_sums_the_same_every_time(dim, v_dim, q_len, kv_len):
    case = normal_case("split", (1, q_len, 4, dim), (1, kv_len, 1, dim), v_dim=v_dim, deterministic=True)
    first = check(case, backend="tuned")
    for name, again in run(case, backend="tuned").items():
        np.testing.assert_array_equal(again, first[name])
