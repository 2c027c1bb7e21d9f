"""With no GPU, `check` finds each planted fault in the emulator, and says what it could not try."""

import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from cubind import _core
from tests.support.user_kernels import add_one_from, module, scaled
from tests.tools.check import broken_kernels as kernels
from tests.tools.check.test_broken_kernels import PERSISTENT, found, normal


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    """The suite for the CPU also runs on machines that have a card."""
    monkeypatch.setattr(_core, "why_no_gpu", lambda: "there is none")


def test_each_fault_is_named():
    expected = [
        (kernels.skipped_tile, "unwritten", "out", "out[16:32, 32:48] (tile [1, 2], in tiles of 16 x 16)"),
        (kernels.overrun, "out_of_bounds", "x", "broken_kernels.py:14"),
        (kernels.never_zeroed, "uninitialized", "sums", "plan.fill(sums, 0)"),
        (kernels.scratch_never_zeroed, "uninitialized", "scratch0", "reaches all of sums"),
        # Its accesses are volatile, which PTX lets overlap, so only its results tell.
        (kernels.race, "race", "sums", "runs on the same memory differ"),
        (kernels.transposed_input, "transposed", "x", "strides are [1, 24]"),
        (kernels.transposed_output, "transposed", "out", "strides are [1, 24]"),
        (kernels.wild_index, "out_of_bounds", "x", "runs in zeroed memory, but not"),
        (kernels.changed_input, "changed_input", "x", "broken_kernels.py:52"),
        (kernels.overread, "out_of_bounds", "x", 'seen under cubind.emulate("sm_90a", seed=0, sm_count=144)'),
    ]
    ops = [op for op, *_ in expected]
    report = cb.check(lambda: [op(normal(kernels.SHAPES[op]), broken=True) for op in ops])
    assert found(report) == [(op.__name__, kind, buffer) for op, kind, buffer, _ in expected], report
    for fault, (*_, words) in zip(report.faults, expected, strict=True):
        assert words in fault.message


def test_the_sound_kernels_pass():
    report = cb.check(lambda: [op(jnp.asarray(normal(shape))) for op, shape in kernels.SHAPES.items()])
    assert report, report
    for words in ("in the emulator, as sm_90a", "no GPU ran it", "jax and Plan.run agree"):
        assert str(report).count(words) == len(kernels.SHAPES)


def test_a_kernel_that_never_ends_is_a_hang():
    with cb.emulate("sm_80", max_instructions=10**5):
        report = cb.check(kernels.endless, normal(32), broken=True)
        assert found(report) == [("endless", "hang", None)] and "as sm_80" in str(report)
        assert cb.check(kernels.endless, normal(32), broken=False)


def test_a_persistent_block_gets_many_tiles():
    @cb.op(outputs=lambda x: cb.Spec(x.shape[:1], x.dtype), reference=lambda x: x.sum(1))
    def row_sums(plan, x, sums):
        plan.launch(PERSISTENT["row_sums<false>"], grid=plan.sm_count, block=1, args=(x, sums, *x.shape))

    report = cb.check(row_sums, normal((24, 8)))
    assert found(report) == [("row_sums", "mismatch", "sums")] and "sm_count at 16" in str(report)


def test_a_source_that_does_not_compile_fails():
    with pytest.raises(cb.CompileError, match="cannot compile add_one"):
        cb.check(add_one_from(cb.Module("this is not C++")), normal(8))


def test_what_cannot_be_emulated_does_not_pass():
    report = cb.check(add_one_from(cb.Module.from_cubin(module["add_one"].compile("sm_90a").cubin)), normal(8))
    assert found(report) == [("add_one", "not_run", None)] and "add_one is a cubin" in str(report)


def test_what_is_too_large_does_not_pass():
    @cb.op(outputs=lambda x: x)
    def vast(plan, x, out):
        plan.launch(module["scale<float>"], grid=2**24, block=256, args=(x, out, x.size, 2.0))

    report = cb.check(vast, normal(8), timeout=0.5)
    assert found(report) == [("vast", "not_run", None)] and "it is too large" in str(report)
    assert cb.check(scaled, normal(8), factor=2.0)


def test_a_library_op_that_is_large_or_has_no_kernel_takes_its_cpu_backend():
    small, large, q = normal((8, 64)), np.ones((1024, 512), np.float32), normal((1, 8, 1, 8))
    report = cb.check(lambda: (cb.mxfp8.quantize(small), cb.mxfp8.quantize(large), cb.attention(q, q, q)))
    assert report, report
    first, second, third = str(report).split("\n\n")[:3]
    assert first.startswith("mxfp8.quantize: tuned backend in the emulator")
    assert second.startswith("mxfp8.quantize: cpu backend") and "not emulated: its inputs are over 1 MiB" in second
    assert third.startswith("attention: cpu backend") and "not emulated: no plan serves" in third
