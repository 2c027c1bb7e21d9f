"""Hopper's product kernels: what ptxas makes of them, and their knobs."""

import re

import numpy as np
import pytest

import cubind as cb
from cubind._op.library import LibraryOp
from tests.ops.matmul.checks import Factor, assert_product


def plan_of(op, operands, config=None, **attributes):
    invocation = LibraryOp(f"mxfp8.{op}").invocation(tuple(operands), attributes, "tuned", config)
    return cb.Plan(invocation.choose(list(operands.values())).plan)


def matmul_plan(m, n, k, config=None):
    operands = {}
    for name, lines in (("a", m), ("b", n)):
        operands[f"{name}_data"] = cb.Spec((lines, k), "float8_e4m3fn")
        operands[f"{name}_scales"] = cb.Spec((lines, k // 32), "float8_e8m0fnu")
    return plan_of("matmul", operands, config)


def projection_plan(t, heads, k):
    table = cb.Spec((t, 64), "float32")
    x, w = cb.Spec((t, k), "bfloat16"), cb.Spec((heads * 192, k), "bfloat16")
    return plan_of("mla_q_projection", {"x": x, "w": w, "cos": table, "sin": table})


@pytest.fixture
def for_hopper(monkeypatch):
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")


@pytest.mark.parametrize(
    ("make", "sizes"),
    [(matmul_plan, (8192, 8192, 8192)), (matmul_plan, (64, 24576, 7168)), (projection_plan, (4096, 128, 1536))],
    ids=["large", "skinny", "projection"],
)
def test_default_kernels_neither_spill_nor_serialize(for_hopper, make, sizes):
    products = []
    for name, binary in make(*sizes)._core.binaries():
        assert binary.resources.stack_bytes == 0, name
        products += re.findall(r"HGMMA.*", binary.sass)
    assert 0 < sum("gsb0" in product for product in products) <= len(products) / 4


def test_a_skinny_product_makes_no_copy_of_its_weights(for_hopper):
    assert sum(matmul_plan(64, 24576, 7168)._core.scratch_bytes()) < 64 * 7168 * 2.1


def test_too_many_stages_are_refused_with_the_reason(for_hopper):
    with pytest.raises(cb.InvalidArgument, match="sets stages to 8, but shared memory holds only 4"):
        matmul_plan(8192, 8192, 8192, {"stages": 8})


def large(columns, cluster, pieces, stages=3):
    return {"skinny": 0, "tile_columns": columns, "cluster": cluster, "pieces": pieces, "stages": stages, "band": 2}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "config", "directions", "dtype"),
    [
        (600, large(256, 2, 2, stages=4), ("rowwise", "rowwise"), "bfloat16"),
        (300, large(256, 2, 4), ("colwise", "colwise"), "float32"),
        (300, large(192, 2, 2), ("rowwise", "colwise"), "float16"),
        (200, large(128, 1, 1, stages=2), ("colwise", "rowwise"), "float32"),
        (200, {"skinny": 1, "warpgroups": 3, "splits": 1, "stages": 2}, ("rowwise", "rowwise"), "bfloat16"),
        (60, {"warpgroups": 3, "splits": 1, "stages": 3}, ("rowwise", "rowwise"), "bfloat16"),
        (100, {"warpgroups": 1, "splits": 2}, ("rowwise", "rowwise"), "float16"),
        (30, {"warpgroups": 4, "splits": 3}, ("colwise", "rowwise"), "float16"),
        (3, {"warpgroups": 1, "splits": 16}, ("rowwise", "rowwise"), "float32"),
    ],
    ids=str,
)
def test_each_config_is_right_and_recomputes_lossy_sums(m, config, directions, dtype):
    rng = np.random.default_rng(0)
    a, b = (Factor.random(rng, (lines, 464), codes=(118, 124)) for lines in (m, 520))
    # bf16 holds neither of these blocks, and their product is of the usual size.
    a.codes[m - 2, 9], b.codes[:, 9] = 250, 0
    b.elements[:515, 9 * 32 : 10 * 32] = 0
    a.elements[: m - 2, 9 * 32 : 10 * 32] = 0
    operands = [x.on("cuda", direction) for x, direction in zip((a, b), directions, strict=True)]
    assert_product(cb.mxfp8.matmul(*operands, dtype=dtype, config=config), a.values(), b.values(), dtype)
