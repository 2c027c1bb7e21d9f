"""`cb.check` on whole functions: how it finds their ops, their gradients, its report and its refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from cubind._tools.check import sanitizer
from cubind._tools.check.report import Section
from tests.support.stand_in_driver import run_python
from tests.support.user_kernels import module

X = np.random.default_rng(0).standard_normal((4, 8), np.float32)
QKV = [np.random.default_rng(seed).standard_normal((1, 24, 2, 8), np.float32) for seed in range(3)]


def in_framework(name, array, device="cpu"):
    if name == "torch":
        import torch

        return torch.tensor(array, device=device)
    return jnp.asarray(array)


def titles(report):
    return [line.partition(":")[0] for line in str(report).splitlines()[:-1] if line and line[0] != " "]


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_a_wrong_gradient_rule_is_named(framework, device):
    def tripled_with(factor):
        @cb.op(outputs=lambda x: x, reference=lambda x: x * 3)
        def tripled(plan, x, out):
            plan.launch(module["scale<float>"], grid=1, block=256, args=(x, out, x.size, 3.0))

        tripled.defvjp(lambda x: (tripled(x), None), lambda _, g: (g * factor,))
        return tripled

    right, wrong, x = tripled_with(3), tripled_with(1.5), in_framework(framework, X, device)
    report = cb.check(lambda a, b: (right(a), wrong(b)), x, x, repeats=1)
    assert "output d_a: float32[4, 8]" in str(report)
    (fault,) = report.faults
    assert (fault.kind, fault.buffer) == ("gradient", "d_b") and "0.5 times" in fault.message


def test_a_rule_that_takes_the_input_for_the_cotangent_is_found():
    @cb.op(outputs=lambda x: x, reference=lambda x: x * 3)
    def tripled(plan, x, out):
        plan.launch(module["scale<float>"], grid=1, block=256, args=(x, out, x.size, 3.0))

    tripled.defvjp(lambda x: (tripled(x), x), lambda x, g: (x * 3,))
    assert [fault.kind for fault in cb.check(tripled, jnp.asarray(X), repeats=1).faults] == ["gradient"]


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_the_backward_op_is_examined_once_and_a_repeat_is_not_missed(framework):
    arrays = [in_framework(framework, array) for array in QKV]
    before = cb.attention(*arrays, causal=True)
    report = cb.check(cb.attention, *arrays, causal=True)
    assert report and titles(report) == ["attention", "attention.backward", "attention"]
    assert str(report).count(f"{framework} and Plan.run agree") == 2
    assert (cb.attention(*arrays, causal=True) == before).all()


def test_a_given_reference_judges_results_and_gradients():
    arrays = list(map(jnp.asarray, QKV))

    @jax.custom_vjp
    def halved_gradient(x):
        return x

    halved_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))

    def reference(q, k, v, causal):
        return jax.nn.dot_product_attention(q, halved_gradient(k), v, is_causal=causal)

    report = cb.check(cb.attention, *arrays, causal=True, backend="cpu", reference=reference)
    assert [(fault.kind, fault.buffer) for fault in report.faults] == [("gradient", "d_k")]
    report = cb.check(cb.attention, *arrays, causal=True, reference=lambda *qkv, causal: reference(*qkv, False))
    assert [(fault.kind, fault.buffer) for fault in report.faults] == [("mismatch", "result")]


def test_ops_are_found_under_jit_vmap_and_scan():
    @jax.jit
    def function(x):
        def step(carry, row):
            return carry, cb.mxfp8.dequantize(cb.mxfp8.quantize(row))

        return jax.vmap(lambda rows: jax.lax.scan(step, 0, rows)[1])(x)

    x = jnp.asarray(X.reshape(2, 2, 8))
    compiled = function(x)
    report = cb.check(function, x)
    assert report and titles(report) == ["mxfp8.quantize", "mxfp8.dequantize"] * 2 + ["function"]
    assert "gradients are not checked: mxfp8.quantize: it has no gradient" in str(report)
    assert (function(x) == compiled).all()
    with pytest.raises(cb.Unsupported, match="no gradient"):
        cb.check(function, x, gradients=True)


def test_a_kernel_that_did_not_run_does_not_pass(monkeypatch):
    monkeypatch.setenv("CUBIND_ON_FALLBACK", "ignore")

    @cb.op(outputs=lambda x: x, reference=lambda x: x)
    def declining(plan, x, out):
        raise cb.Unsupported("not today")

    report = cb.check(declining, X)
    assert not report
    assert repr(report).startswith("<CheckReport FAILED\n  declining: not_run: ") and "not today" in repr(report)


def test_empty_arrays_pass():
    assert cb.check(cb.mxfp8.quantize, np.zeros((0, 64), np.float32))
    assert cb.check(cb.attention, QKV[0], QKV[1][:, :0], QKV[2][:, :0])


def test_the_error_map_shows_the_bad_columns(tmp_path):
    import matplotlib.image

    def round_trip(x):
        return cb.mxfp8.dequantize(cb.mxfp8.quantize(x))

    report = cb.check(round_trip, X, reference=lambda x: np.where(np.arange(8) < 2, np.nan, x), rtol=0.1)
    report.save_error_map(tmp_path / "map.png")
    magenta = (matplotlib.image.imread(tmp_path / "map.png")[..., :3] == (1, 0, 1)).all(-1)
    height, width = magenta.shape
    assert magenta.sum() == magenta[: height // 4, : width // 3].sum() > magenta.size // 100


def sharded_cast(x):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "rows")
    return jax.shard_map(cb.mxfp8.quantize, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))(x)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: cb.check(X), "pass the op itself"),
        (lambda: cb.check(np.sin, X), "sin ran no cubind op"),
        (lambda: cb.check(cb.mxfp8.quantize, X, repeats=0), "repeats is 0"),
        (lambda: cb.check(cb.mxfp8.quantize, X, rtol=float("nan")), "rtol is nan"),
        (lambda: cb.check(cb.mxfp8.quantize, X, timeout="long"), "timeout is 'long'"),
        (lambda: cb.check(cb.mxfp8.quantize, X, direction="sideways"), "direction"),
        (lambda: cb.check(cb.mxfp8.quantize, X, reference=lambda x: x), r"reference gave the shapes \[\(4, 8\)\]"),
        (lambda: cb.check(cb.attention, *QKV, configs={"atention": {"l2_mib": 4}}), "atention, which did not run"),
        (lambda: cb.check(cb.attention, *QKV, configs={"attention": {"l3_mib": 4}}), "no knob l3_mib"),
        (lambda: cb.check(cb.attention, *QKV, configs={"l2_mib": 4}), "configs is"),
        (lambda: cb.check(cb.attention, *QKV, configs={1: {}}), "configs is"),
        (lambda: cb.check(cb.attention, *QKV, rtol=10**400), "rtol is"),
        (lambda: cb.check(cb.attention, *QKV, gradients="no"), "gradients is 'no'"),
        (lambda: cb.check(cb.attention, *QKV, sanitize="no"), "sanitize is 'no'"),
        (lambda: cb.check(cb.mxfp8.quantize, X, reference=lambda x, y: x), "reference must take the arguments of"),
        (lambda: cb.check(cb.mxfp8.quantize, X).save_error_map("errors.svg"), "name a .png file"),
        (lambda: jax.jit(lambda x: cb.check(cb.mxfp8.quantize, x))(X), "outside jit"),
        (lambda: cb.check(sharded_cast, X), "mxfp8.quantize is inside a shard_map"),
    ],
)
def test_bad_input_is_refused(call, words):
    with pytest.raises(cb.InvalidArgument, match=words):
        call()


def test_a_driver_that_runs_no_kernel_leaves_everything_unwritten(tmp_path):
    """It covers the second process, and the sanitizer's under a script that only runs its command."""
    script = tmp_path / "compute-sanitizer"
    script.write_text('#!/bin/sh\nwhile [ ! -x "$1" ]; do shift; done\n"$@" && echo "ERROR SUMMARY: 0 errors"\n')
    script.chmod(0o755)
    program = """
        import os
        import numpy as np
        import cubind as cb
        from cubind._tools.check import sanitizer
        from tests.support.user_kernels import scaled

        sanitizer.find = lambda: os.environ["SCRIPT"]
        print(cb.check(scaled, np.ones(300, np.float32), factor=2.0, sanitize=True))
    """
    printed = run_python(program, stand_in=True, SCRIPT=script)
    assert "FAILED\n  scaled: unwritten: nothing wrote all of out." in printed
    assert "memcheck found nothing" in printed and "racecheck found nothing" in printed


def test_a_second_process_that_stops_answering_is_a_hang():
    program = """
        import os
        import signal
        import numpy as np
        import cubind as cb
        from cubind._tools.check.remote import RemoteHarness
        from tests.support.user_kernels import scaled

        def load_and_freeze(harness, *arguments, load=RemoteHarness.load):
            load(harness, *arguments)
            harness._worker._process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, harness._worker._process.pid, os.WSTOPPED)

        RemoteHarness.load = load_and_freeze
        print(cb.check(scaled, np.ones(300, np.float32), factor=2.0, timeout=0.1))
    """
    assert "FAILED\n  scaled: hang: it was still running after 0.1 s" in run_python(program, stand_in=True)


MEMCHECK = """\
========= Invalid __global__ write of size 4 bytes
=========     at copy(const float *, float *, int)+0x90
=========     Address 0x7f0000000fa0 is out of bounds
=========     Saved host backtrace up to driver entry point at kernel launch time
=========         Host Frame: main
=========
========= ERROR SUMMARY: 24 errors
"""
RACECHECK = """\
========= Error: Race reported between Read access at sums()+0x10
=========     and Write access at sums()+0x20 [256 hazards]
=========
========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)
"""


def test_what_the_sanitizer_prints_becomes_a_fault_or_an_error(monkeypatch):
    def faults(ready=sanitizer._READY, **printed):
        start = f"========= COMPUTE-SANITIZER\n{ready}\n"
        monkeypatch.setattr(sanitizer, "_run_under", lambda tool, *_: start + printed[tool])
        sanitizer.sanitize(section := Section("op", ""), None, 0, [], 1)
        return [(fault.kind, fault.message.splitlines()[-1].strip()) for fault in section.faults]

    assert faults(memcheck=MEMCHECK) == [("out_of_bounds", "Address 0x7f0000000fa0 is out of bounds")]
    clean = "========= ERROR SUMMARY: 0 errors"
    assert faults(memcheck=clean, racecheck=RACECHECK) == [("race", "and Write access at sums()+0x20 [256 hazards]")]
    with pytest.raises(cb.Unsupported, match=r"does not work here: .*Device not supported"):
        faults("", memcheck="========= Error: Device not supported.\n=========\n========= ERROR SUMMARY: 1 error")
