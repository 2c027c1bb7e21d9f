"""The device APIs of CUB and CUTLASS."""

import functools
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import cubind as cb
from tests import ROOT
from tests.support.saved import FOLDER, saved
from tests.support.user_kernels import lower_for_gpu

M, N, K = 200, 136, 328


@functools.cache
def cub_sort():
    return runpy.run_path(str(ROOT / "examples" / "cub_sort.py"))["sort"]


@pytest.mark.long
def test_the_sort_is_one_call_that_xla_may_record(for_hopper):
    assert "@cubind_plan_v1(" in lower_for_gpu(cub_sort())
    assert "call    sort<float>(stream, keys, out, 1000, scratch0, " in str(cub_sort().plan(cb.Spec(1000, "float32")))


@pytest.mark.gpu
@pytest.mark.parametrize("n", [1, 1000, 100_000, 20_000_001])
def test_the_sort_in_a_graph(n):
    sort = jax.jit(cub_sort())
    for seed in range(2):
        keys = np.random.default_rng(seed).standard_normal(n, np.float32)
        np.testing.assert_array_equal(sort(keys), np.sort(keys))


@cb.op(outputs=lambda a, b: cb.Spec((a.shape[0], b.shape[0]), "float32"))
def gemm(plan, a, b, out):
    module = cb.Module.from_file(Path(__file__).with_name("cutlass_gemm.cu"), defines={"NDEBUG": 1})
    plan.call(module["gemm"], args=(a, b, out, *out.shape, a.shape[1], 0.5))


def gemm_plan(k):
    if cb._core.cutlass_include_dir() is None and not FOLDER:
        pytest.skip("needs CUTLASS's headers, or what `make save-for-gpu` saved")
    return saved(("cutlass_gemm", k), lambda: gemm.plan(cb.Spec((M, k), "bfloat16"), cb.Spec((N, k), "bfloat16")))


@pytest.mark.long
@pytest.mark.saves
def test_the_gemm_is_one_call(for_hopper):
    for k in (K, K + 1):
        assert f"call    gemm(stream, a, b, out, {M}, {N}, {k}, 0.5)" in str(gemm_plan(k))


@pytest.mark.gpu
def test_the_gemm_in_a_graph_and_its_refusal(capture):
    torch = pytest.importorskip("torch")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")

    def operands(k):
        return [torch.randint(-4, 5, (rows, k), device="cuda").bfloat16() for rows in (M, N)]

    (a, b), out, graph, plan = operands(K), torch.empty(M, N, device="cuda"), torch.cuda.CUDAGraph(), gemm_plan(K)
    with capture(graph):
        plan.run(a, b, out=out, stream=torch.cuda.current_stream())
    for _ in range(2):
        a.copy_(operands(K)[0])
        graph.replay()
        assert torch.equal(out.cpu(), 0.5 * a.cpu().float() @ b.cpu().float().T)
    with pytest.raises(cb.Error, match="gemm failed: it returned the status"):
        gemm_plan(K + 1).run(*operands(K + 1))
