"""Configs, sizes that are not known, and mistakes."""

import threading

import jax
import numpy as np
import pytest
import triton
import triton.language as tl

import cubind as cb
from cubind._sources.triton.target import compiling_for
from tests.sources.triton.cases import CASES, axpy, double_tiles, product
from tests.support.transform_ops import plans_in
from tests.support.user_kernels import lower_for_gpu

pytestmark = pytest.mark.usefixtures("for_hopper")
ROW = cb.Spec((1024,), "float32")


def op_of(kernel, args, grid=1, **options):
    @cb.op(outputs=lambda x: x, knobs={"config": cb.triton.configs(kernel)})
    def launched(plan, x, out, *, config):
        cb.triton.launch(plan, kernel, grid=grid, args=args(x, out), config=config, **options)

    return launched


def ptx_lines(name):
    plan = CASES[name].op().plan(*CASES[name].inputs)
    return plan._core.binaries()[0][1].cubin.decode("latin1").split("\0")


def test_a_product_is_pipelined_and_vectorized():
    lines = ptx_lines("pipelined_product")
    assert any("cp.async.cg" in line for line in lines) and not any("ld.global.b16" in line for line in lines)


def test_descriptors_become_tensor_maps_or_get_scratch():
    host, device = (
        str(CASES[name].op().plan(*CASES[name].inputs)) for name in ["host_descriptors", "device_descriptors"]
    )
    assert "shape=[40, 72], box=[16, 32], swizzle=128), 40, 72, 72, 1, tensor_map(" in host
    assert "scratch0: uint8[9, 256]" in device and "40, 72, scratch0, null)" in device


def test_a_cluster_multiplies_the_grid():
    assert "grid=4 block=128 cluster=2" in str(CASES["cluster"].op().plan(*CASES["cluster"].inputs))


@triton.jit
def first_block(x, out, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 512, "too wide")
    tl.store(out + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)))


def test_the_default_config_is_the_first_that_is_not_pruned_and_compiles():
    configs = [
        triton.Config({"BLOCK": 32}, num_warps=1),
        triton.Config({"BLOCK": 1024}, pre_hook=lambda args: args["out"].zero_()),
        triton.Config({"BLOCK": 64}, num_warps=2),
        triton.Config({"BLOCK": 256}, num_warps=8, pre_hook=lambda args: args["out"].zero_()),
    ]
    prune = {"early_config_prune": lambda configs, args, **_: configs[args["x"].numel() // 1024 :]}
    tuned = triton.autotune(configs, key=[], prune_configs_by=prune)(first_block)
    names, op = cb.triton.configs(tuned), op_of(tuned, lambda x, out: (x, out))
    assert names[:2] == ("default", "BLOCK=32 num_ctas=1 num_stages=3 num_warps=1")
    assert "block=64" in str(op.plan(ROW)) and "fill" not in str(op.plan(ROW))
    assert "block=256" in str(op.plan(ROW, config=names[4])) and "fill    out" in str(op.plan(ROW, config=names[4]))
    with pytest.raises(cb.Unsupported, match="rules out BLOCK=32"):
        op.plan(ROW, config=names[1])
    with pytest.raises(cb.CompileError, match="too wide"):
        op.plan(ROW, config=names[2])
    with pytest.raises(cb.InvalidArgument, match=r"its configs set \['BLOCK'\]"):
        op_of(tuned, lambda x, out: (x, out), constants={"BLOCK": 8}).plan(ROW)


def test_a_hook_may_set_a_descriptors_block():
    def hook(args):
        args["source"].block_shape = args["target"].block_shape = [16, 32]

    tuned = triton.autotune([triton.Config({}, pre_hook=hook)], key=[])(double_tiles)
    op = op_of(tuned, lambda *buffers: [cb.TensorMap(each, box=(1, 1)) for each in buffers])
    assert "box=[16, 32]" in str(op.plan(cb.Spec((16, 32), "float32")))


def test_a_kernel_that_needs_too_much_shared_memory_declines(monkeypatch):
    monkeypatch.setenv("CUBIND_ARCH", "sm_86")
    op = op_of(product, lambda x, out: (x, x, out), constants={"K": 1024, "num_stages": 8})
    with pytest.raises(cb.Unsupported, match=r"needs \d+ bytes of shared memory"):
        op.plan(cb.Spec((64, 1024), "bfloat16"))


@pytest.mark.parametrize(
    ("shape", "offset", "is_vectorized"), [("b, 32", 4, True), ("b, 3", 4, False), ("b, 32", 1, False)]
)
def test_only_what_is_sure_of_a_size_or_an_address_is_assumed(shape, offset, is_vectorized):
    op = op_of(
        axpy,
        lambda x, out: (cb.Pointer(x, offset), None, out, x.size, 2.0, False),
        grid=lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),),
    )
    (plan,) = plans_in(lower_for_gpu(op, jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "float32")))
    assert (b"ld.global.v4" in plan.binaries()[0][1].cubin) == is_vectorized


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"args": lambda x, out: (x,)}, cb.InvalidArgument, r"takes \(x, out, BLOCK\): missing"),
        ({"args": lambda x, out: (np.zeros(3), out)}, cb.InvalidArgument, "make any other array an input"),
        ({"args": lambda x, out: ([1], out)}, cb.InvalidArgument, "list"),
        ({"grid": (1.5,)}, cb.InvalidArgument, r"grid is \(1.5,\)"),
        ({"constants": {"BLOCK": 64, "warps": 2}}, cb.InvalidArgument, "warps"),
        ({"constants": {"BLOCK": 48}}, cb.CompileError, "power of 2"),
        ({"constants": {"BLOCK": cb._core.Size._sm_count()}}, cb.Unsupported, "BLOCK is a constexpr"),
        ({"kernel": print}, cb.InvalidArgument, "pass a @triton.jit function"),
    ],
)
def test_mistakes_are_named(change, error, message):
    right = {"kernel": first_block, "args": lambda x, out: (x, out), "constants": {"BLOCK": 64}}
    with pytest.raises(error, match=message):
        op_of(**right | change).plan(ROW)


def test_other_threads_and_later_launches_keep_tritons_driver(monkeypatch):
    driver, seen = triton.runtime.driver, []
    monkeypatch.setattr(driver, "_active", real := type("Real", (), {"get_current_device": lambda self: 7})())
    with compiling_for("sm_100a"):
        assert driver.active.get_current_target().arch == 100
        other = threading.Thread(target=lambda: seen.append(driver.active.get_current_device()))
        other.start()
        other.join()
    assert seen == [7] and driver.active is real


def test_random_sizes_and_offsets_are_right_whatever_triton_specializes_on():
    @cb.op(outputs=lambda x, *, offset: cb.Spec(x.size - offset, x.dtype))
    def doubled_tail(plan, x, out, *, offset):
        args = cb.Pointer(x, offset), None, out, out.size, 2.0, False
        cb.triton.launch(plan, axpy, grid=cb.ceil_div(out.size, 512), args=args)

    rng = np.random.default_rng(0)
    for _ in range(12):
        offset, n = int(rng.integers(0, 9)), int(rng.integers(1, 80) * rng.choice([1, 16]))
        x = rng.standard_normal(offset + n, np.float32)
        with cb.emulate("sm_90a"):
            np.testing.assert_array_equal(doubled_tail(x, offset=offset), 2 * x[offset:])
