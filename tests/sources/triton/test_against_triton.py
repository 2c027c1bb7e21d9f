"""A Plan has the cubin of Triton's own launch, and gives its result."""

import types

import jax
import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.tools.tensor_descriptor import TensorDescriptor

import cubind as cb
from tests.sources.triton.cases import CASES


def cubin_in(plan):
    ((_, binary),) = plan._core.binaries()
    return binary.cubin


def tritons_own(case, device):
    """Without a GPU, Triton stops where it would load the kernel."""
    arrays = [*case.inputs, np.zeros_like(case.expected)]
    tensors = [torch.tensor(x.astype(np.float32), dtype=getattr(torch, x.dtype.name), device=device) for x in arrays]
    args = case.args(TensorDescriptor.from_tensor, *tensors)
    return case.kernel.run(*args, grid=case.grid, warmup=device == "cpu", **case.constants), tensors[-1]


@pytest.mark.parametrize(
    ("name", "sm"), [*((name, 90) for name in CASES), ("host_descriptors", 80), ("pipelined_product", 100)]
)
def test_the_cubin_is_tritons(name, sm, monkeypatch):
    monkeypatch.setenv("CUBIND_ARCH", f"sm_{sm}a" if sm >= 90 else f"sm_{sm}")
    plan = CASES[name].op().plan(*CASES[name].inputs)
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", sm, 32),
        get_current_device=lambda: f"no GPU, sm_{sm}",
        get_current_stream=lambda device: 0,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    assert cubin_in(plan) == tritons_own(CASES[name], "cpu")[0].asm["cubin"]


@pytest.mark.parametrize(("name", "arch"), [*((name, "sm_90a") for name in CASES), ("host_descriptors", "sm_80")])
def test_the_result_in_the_emulator(name, arch):
    with cb.emulate(arch):
        np.testing.assert_array_equal(CASES[name].op()(*CASES[name].inputs), CASES[name].expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_cubin_is_that_of_a_real_launch(name):
    case = CASES[name]
    plan = case.op().plan(*case.inputs)
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.uint8, device="cuda"))
    compiled, result = tritons_own(case, "cuda")
    assert cubin_in(plan) == compiled.asm["cubin"]
    np.testing.assert_array_equal(result.float().cpu(), case.expected.astype(np.float32))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_result_in_a_graph(name):
    case = CASES[name]
    op = case.op()
    jitted = jax.jit(lambda *arrays: op(*arrays))
    for _ in range(3):
        np.testing.assert_array_equal(jitted(*case.inputs), case.expected)
