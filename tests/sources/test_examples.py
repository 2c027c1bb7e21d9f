"""The examples whose kernels come from CuTe and from Triton. Without a card the ops run their references."""

import functools
import gc
import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from tests import ROOT
from tests.support.transform_ops import plans_in
from tests.support.user_kernels import lower_for_gpu

EXAMPLES = ROOT / "examples"


@functools.cache
def example(name):
    if name == "cute_gemm" and cb._core.cutlass_include_dir() is None:
        pytest.skip("needs CUTLASS's headers: the cutlass extra, or CUBIND_TEST_CUTLASS_PATH")
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.fixture(autouse=True)
def cold_triton(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


def gemm_case(rng, batch, m=200, n=136, k=328):
    """Small integers, so that the result is exact."""
    a, b = (rng.integers(-4, 5, (*batch, rows, k)).astype(np.float32) for rows in (m, n))
    return [jnp.asarray(each, jnp.bfloat16) for each in (a, b)], a @ b.swapaxes(-1, -2)


def softmax_case(rng, batch, rows=37, n=1000):
    x = rng.standard_normal((*batch, rows, n), np.float32)
    weights = np.exp(x.astype(np.float64))
    return [jnp.asarray(x)], weights / weights.sum(-1, keepdims=True)


# The op, its cases, the relative tolerance, and sizes for the corners.
OPS = {
    "cute_gemm": ("times_transposed", gemm_case, 0, [(1, 1, 8), (64, 64, 64), (65, 129, 1032)]),
    "triton_softmax": ("softmax", softmax_case, 1e-5, [(1, 1), (3, 1024)]),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.long] * (name == "cute_gemm")) for name in OPS])
def test_matches_under_jit_and_vmap_and_in_a_graph_between_collections(device, name, tmp_path):
    op_name, make_case, rtol, corners = OPS[name]
    op, rng = example(name)[op_name], np.random.default_rng(0)

    def check(function, *case):
        arrays, expected = make_case(rng, *case)
        np.testing.assert_allclose(function(*arrays), expected, rtol=rtol)

    for sizes in [(), *corners]:
        check(jax.jit(op), (), *sizes)
    check(jax.jit(jax.vmap(op)), (3,))
    check(jax.jit(jax.vmap(jax.vmap(op))), (2, 3))

    lowered = jax.jit(lambda *arrays: op(*arrays)).lower(*make_case(rng, ())[0])
    compiled = lowered.compile({"xla_dump_to": str(tmp_path)})
    kept = []
    for _ in range(4):
        cb._core.clear_memory_cache()
        gc.collect()
        kept.append(make_case(rng, ()))  # Holding them moves the next arrays, and so the graph's pointers.
        for arrays, expected in kept:
            np.testing.assert_allclose(compiled(*arrays), expected, rtol=rtol)
    if device == "cuda":
        thunks = "".join(path.read_text() for path in tmp_path.glob("*thunk_sequence*.txt"))
        assert re.search("CommandBuffer|command_buffer", thunks), thunks or sorted(tmp_path.iterdir())


@pytest.mark.long
def test_the_gemm_lowers_to_one_launch_with_tma_and_wgmma(monkeypatch):
    variables = example("cute_gemm")
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    arrays, _ = gemm_case(np.random.default_rng(0), (3,))
    (plan,) = plans_in(lower_for_gpu(jax.vmap(variables["times_transposed"]), *arrays))
    assert "gemm_tn(tensor_map(a, shape=[3, 200, 328], box=[1, 64, 64]" in str(plan)
    binary = variables["module"]["gemm_tn"].compile()
    assert "UTMALDG.3D" in binary.sass and "HGMMA.64x64x16.F32.BF16" in binary.sass
    assert binary.resources.stack_bytes == 0 and "serialized" not in binary.log


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_the_softmax_lowers_with_its_hidden_parameters(monkeypatch, arch):
    variables = example("triton_softmax")
    monkeypatch.setenv("CUBIND_ARCH", arch)
    (plan,) = plans_in(lower_for_gpu(jax.vmap(variables["softmax"]), jnp.zeros((3, 37, 1000))))
    assert "softmax_rows(x, out, 1000, null, null)" in str(plan)
    assert "MUFU.EX2" in plan.binaries()[0][1].sass
