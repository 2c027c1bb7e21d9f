"""A whole Plan in the emulator: its memory, its steps, the architecture's limits, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import cubind as cb
from cubind import _core
from tests.support.user_kernels import add_one_from, module, reversed_in_smem, scaled

X = np.arange(64, dtype=np.float32)

kernels = cb.Module(r"""
#include <cooperative_groups.h>
__global__ void add(const float* x, float* total) { total[threadIdx.x] += x[threadIdx.x]; }

__global__ void count_blocks(int* count, int* seen) {
  atomicAdd(count, 1);
  cooperative_groups::this_grid().sync();
  seen[blockIdx.x] = *count;
}

__global__ void many_registers(const volatile float* x, float* out) {
  float held[100];
  for (int at = 0; at < 100; ++at) held[at] = x[at % 64];
  for (int at = 99; at >= 0; --at) static_cast<volatile float*>(out)[at % 64] = held[at];
}""")


@pytest.fixture(autouse=True)
def emulated():
    with cb.emulate("sm_90a"):
        yield


@cb.op(outputs=lambda x, total: total, aliases={1: 0})
def accumulated(plan, x, total, out):
    plan.launch(kernels["add"], grid=1, block=x.size, args=(x, out))


def test_an_aliased_input_is_copied_unless_it_is_the_output():
    total = np.ones_like(X)
    assert_array_equal([accumulated(X, total), accumulated(jnp.asarray(X), total), total + X], [X + 1] * 3)
    assert accumulated.plan(X, total).run(X, total, out=total) is total
    assert_array_equal(total, X + 1)


def test_scratch_and_fresh_outputs_start_as_nan_and_an_input_cannot_be_written():
    @cb.op(outputs=lambda x, to: (x, x, x))
    def steps(plan, x, unwritten, copied, filled, *, to):
        plan.copy(copied, plan.scratch(x.shape, x.dtype))
        plan.fill(filled, 1.5)
        plan.launch(kernels["add"], grid=1, block=x.size, args=(x, {"input": x, "output": filled}[to]))

    assert_array_equal(steps(X, to="output"), [X * np.nan, X * np.nan, X + 1.5])
    with pytest.raises(cb.KernelFault) as caught:
        steps(X, to="input")
    assert (caught.value.buffer, X[-1]) == ("x", 63)


@pytest.mark.parametrize("run", [lambda function: function, jax.jit], ids=["numpy", "jax"])
def test_an_unwritten_count_is_large(run):
    """Were it 0 or -1, a loop up to it would hide the fault."""

    @cb.op(outputs=lambda x: [cb.Spec(1, "int32")] * 2)
    def counts(plan, x, unwritten, copied):
        plan.copy(copied, plan.scratch(1, "int32"))

    assert_array_equal(run(counts)(X), 0x7FFF7FFF)


def test_a_cooperative_launch_holds_only_what_fits_the_sms():
    @cb.op(outputs=lambda x: cb.Spec(x.size, "int32"))
    def blocks_seen(plan, x, seen):
        count = plan.scratch(1, "int32")
        plan.fill(count, 0)
        plan.launch(kernels["count_blocks"], grid=x.size, block=1, args=(count, seen))

    assert_array_equal(blocks_seen(X), 64)
    with cb.emulate(sm_count=1), pytest.raises(cb.InvalidArgument, match="all its 64 blocks must be resident"):
        blocks_seen(X)


def test_the_limits_are_those_of_the_architecture():
    x = np.arange(30000, dtype=np.float32)
    assert_array_equal(reversed_in_smem(x), x[::-1])
    with cb.emulate("sm_89"), pytest.raises(cb.InvalidArgument, match="a block on sm_89 can have 101376"):
        reversed_in_smem(x)

    @cb.op(outputs=lambda x, **_: x)
    def launched(plan, x, out, *, kernel, **shape):
        plan.launch(kernels[kernel], grid=2, args=(x, out), **shape)

    with pytest.raises(cb.InvalidArgument, match="registers"):
        launched(X, kernel="many_registers", block=1024)
    with cb.emulate("sm_80"), pytest.raises(cb.Unsupported, match="clusters and programmatic launch need sm_90"):
        launched(X, kernel="add", block=1, cluster=2)


def test_ptx_runs_and_a_cubin_is_refused_by_name():
    binary = module["add_one"].compile("sm_90a")
    assert_array_equal(add_one_from(cb.Module.from_ptx(binary.ptx))(X), X + 1)
    for x in (X, jnp.asarray(X), torch.tensor(X)):
        with pytest.raises(cb.Unsupported, match="add_one is a cubin, and the emulator runs only PTX"):
            add_one_from(cb.Module.from_cubin(binary.cubin))(x)


def test_a_plan_runs_on_any_cpu_array_and_survives_a_file(tmp_path):
    scaled.plan(X, factor=2.0).save(tmp_path / "scaled.plan")
    plan, out = cb.Plan.load(tmp_path / "scaled.plan"), torch.zeros(64)
    assert plan.run(jnp.asarray(X), out=out) is out
    assert_array_equal([plan.run(X), plan.run(torch.tensor(X)), out], [2 * X] * 3)
    frozen = np.zeros_like(X)
    frozen.flags.writeable = False
    for arguments, keywords, words in [
        ((X[:8],), {}, r"x is float32\[8\], but this Plan is for float32\[64\]"),
        ((np.tile(X, 2)[::2],), {}, "x is not a dense"),
        ((torch.zeros(128)[::2],), {}, "x is not a dense"),
        ((X,), {"out": X}, "out overlaps x"),
        ((X,), {"out": frozen}, "out is read-only"),
        ((X,), {"stream": 0}, "no streams"),
    ]:
        with pytest.raises(cb.InvalidArgument, match=words):
            plan.run(*arguments, **keywords)
    with cb.emulate("sm_80"), pytest.raises(cb.Unsupported, match="compiled for sm_90a"):
        plan.run(X)


def test_an_ordinary_plan_stays_as_it_was(for_hopper):
    with cb.emulate(None):
        before = scaled.plan(X, factor=2.0)
    assert scaled.plan(X, factor=2.0).__getstate__() != before.__getstate__()
    with cb.emulate(None):
        assert scaled.plan(X, factor=2.0).__getstate__() == before.__getstate__()
    with pytest.raises(cb.Unsupported, match="make the Plan under emulation"):
        before.run(X)


def test_a_fault_names_the_file_and_line_of_each_copy_of_a_source(tmp_path):
    (tmp_path / "store.cuh").write_text("\n\n__device__ void store(float* to) {\n  to[threadIdx.x] = 1;\n}\n")
    text = '#include "store.cuh"\n__global__ void add_one(const float* x, float* out, int n) {\n  store(out);\n}\n'
    for name in ("plain.cu", 'größe .loc 1 2".cu'):
        (tmp_path / name).write_text(text)
        compilations = _core.cache_stats()["compilations"]
        with pytest.raises(cb.KernelFault) as caught:
            add_one_from(cb.Module.from_file(tmp_path / name))(X)
        assert "store.cuh:4" in str(caught.value)
        assert f"{tmp_path / name}:3".replace('"', "?") in str(caught.value)
    assert _core.cache_stats()["compilations"] == compilations


def test_only_the_emulators_build_has_its_macro():
    telling = cb.Module("""
__global__ void add_one(const float* x, float* out, int n) {
#ifdef CUBIND_EMULATED
  if (threadIdx.x < n) out[threadIdx.x] = 7;
#endif
}""")
    assert_array_equal(add_one_from(telling)(X), 7)
    assert "st.global" not in telling["add_one"].compile("sm_90a").ptx
