"""Recording calls of CuTe DSL."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import cubind as cb
from tests.recording.programs import use_saved_recordings
from tests.sources.cutedsl.programs import needs_dsl
from tests.support.lowering import lower
from tests.support.saved import needs_dsl_or_saved
from tests.support.stand_in_driver import run_python

FUNCTIONS = "tests.recording.dsl_functions"
X = np.arange(5 * 64, dtype=np.float32).reshape(5, 64)
each_way = pytest.mark.parametrize("way", ["through_tvm_ffi", "at_once"])


@each_way
@pytest.mark.saves
@needs_dsl_or_saved
def test_lowers(way, monkeypatch, for_hopper):
    use_saved_recordings(monkeypatch, way)
    assert "cubind_plan_v1" in lower(cb.from_torch(f"{FUNCTIONS}:{way}"), X)


@each_way
@pytest.mark.gpu
@needs_dsl_or_saved
def test_results(way, monkeypatch):
    use_saved_recordings(monkeypatch, way)
    np.testing.assert_array_equal(jax.jit(cb.from_torch(f"{FUNCTIONS}:{way}"))(X), X[:, 32:] / 2 + 3)


@needs_dsl
def test_a_script_with_its_own_kernels(for_hopper):
    """Its functions have no name in the other process, so they go there whole."""
    script = runpy.run_path(str(Path(__file__).with_name("dsl_functions.py")))
    assert "Affine" in str(cb.from_torch(script["through_tvm_ffi"]).plan(X))


@needs_dsl
@pytest.mark.parametrize(
    ("x", "attributes", "message"),
    [
        (X, {"is_in_place": True}, "Affine may write to the input"),
        (X, {"rows": 4}, r"out of Affine has the shape \[4, 32\].* 4 for 5"),
        (X[:, :48], {}, "16 for 32"),
        (X[:, :34].astype("float16"), {}, "is torch.float16, but the kernel was compiled for Float32"),
    ],
)
def test_a_call_is_checked_as_the_dsl_would(x, attributes, message, for_hopper):
    with pytest.raises(cb.InvalidArgument, match=message):
        cb.from_torch(f"{FUNCTIONS}:through_tvm_ffi").plan(x, **attributes)


@needs_dsl
def test_the_machine_code_is_the_vendors_own(tmp_path, for_hopper):
    program = f"""
    import pathlib, struct, cutlass, quack.softmax, sys
    cubin = sys.modules["quack.softmax"].Softmax.compile(cutlass.BFloat16, cutlass.BFloat16, 1024).__cubin__
    start, count = struct.unpack_from("Q", cubin, 0x28)[0], struct.unpack_from("H", cubin, 0x3C)[0]
    sections = [struct.unpack_from("8xQ8xQQ", cubin, start + 64 * at) for at in range(count)]
    (code,) = [cubin[offset : offset + size] for flags, offset, size in sections if flags & 4]
    pathlib.Path({str(tmp_path)!r}, "code").write_bytes(code)
    """
    settings = {"CUTE_DSL_ARCH": "sm_90a", "CUTE_DSL_KEEP": "cubin", "CUTE_DSL_DUMP_DIR": tmp_path}
    run_python(program, QUACK_CACHE_ENABLED=0, QUACK_ARCH="sm_90", **settings)
    cb.from_torch("quack:softmax").plan(cb.Spec((256, 1024), "bfloat16")).save(tmp_path / "softmax.plan")
    code = (tmp_path / "code").read_bytes()
    assert len(code) > 1000 and code in (tmp_path / "softmax.plan").read_bytes()
