"""A saved Plan in processes that have only parts of the DSL, on the stand-in driver."""

import importlib.metadata
import shutil
import subprocess
from pathlib import Path

import pytest

import cubind as cb
from tests.sources.cutedsl.programs import WITHOUT_TORCH, needs_dsl, sum_rows
from tests.support.stand_in_driver import run_python

HIDE_THE_DSL = """
    import glob, importlib.util, sys, warnings, ml_dtypes, numpy
    spec = importlib.util.find_spec("cubind")
    sys.path[:] = [folder for folder in sys.path if not glob.glob(folder + "/*cutlass*")]
    cb = sys.modules["cubind"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(cb)
"""


@pytest.fixture
def run_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    sum_rows.plan(cb.Spec((300, 64), "float32")).save(tmp_path / "sum.plan")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    program = f"""
    plan, x = cb.Plan.load("{tmp_path}/sum.plan"), cb.DeviceArray(cb.Spec((300, 64), "float32"))
    try:
        for _ in range(2):
            plan.run(x, stream=0x50)
    except cb.Error as error:
        print(type(error).__name__, error)
    """
    return lambda start=HIDE_THE_DSL: run_python(start + program, stand_in=True)


@needs_dsl
def test_the_error_names_the_missing_runtime(run_saved):
    output = run_saved()
    assert output.startswith("Unsupported sum_rows") and "libcute_dsl_runtime.so" in output
    assert "not the DSL's compiler" in output


@needs_dsl
def test_a_saved_plan_loads_once_and_launches_on_the_stream(run_saved, tmp_path):
    shutil.copy(importlib.metadata.distribution("apache-tvm-ffi").locate_file("tvm_ffi/lib/libtvm_ffi.so"), tmp_path)
    source, runtime = Path(__file__).with_name("recording_runtime.c"), "libcute_dsl_runtime.so"
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{runtime}", source, "-o", tmp_path / runtime], check=True)
    lines = [line.split() for line in run_saved().splitlines()]
    zero, add = ["launch", "1", "64", "0x50"], ["launch", "300", "64", "0x50"]
    assert [line[:4] for line in lines] == [["load"], zero, add, zero, add]
    assert lines[2][4] == lines[4][4] != lines[1][4]


@needs_dsl
def test_a_failure_of_the_real_runtime_is_an_error(run_saved):
    assert run_saved("\n    import cubind as cb").startswith("Error sum_rows failed: ")


@pytest.mark.parametrize(("policy", "expected"), [("warn", "FallbackWarning"), ("error", "FallbackError")])
def test_without_the_extra_the_policy_decides(policy, expected):
    program = """
    warnings.simplefilter("error")
    op = cb.cutedsl.op("tests.sources.cutedsl.launchers:scale", outputs=lambda x: x, reference=lambda x: x)
    try:
        op.plan(cb.Spec(8, "float32"))
    except Exception as error:
        print(type(error).__name__, error)
    """
    output = run_python(HIDE_THE_DSL + program, CUBIND_ON_FALLBACK=policy, CUBIND_ARCH="sm_90a")
    assert output.startswith(expected)
    assert "back to reference" in output and "install cubind[cutedsl]" in output


@needs_dsl
def test_the_gpu_tests_get_their_launchers_from_a_saved_folder(tmp_path):
    program = """
    import hashlib, pickle
    from tests.support import saved
    saved.serve_launchers()
    op = cb.cutedsl.op("tests.sources.cutedsl.launchers:scale", outputs=lambda x, factor: x)
    for factor in FACTORS:
        try:
            print(hashlib.sha256(pickle.dumps(op.plan(cb.Spec(1000, "float32"), factor=factor))).hexdigest())
        except AssertionError as error:
            print(error)
    """
    variables = {"CUBIND_TEST_SAVED_DIR": tmp_path, "CUBIND_ARCH": "sm_90a"}
    made = run_python(WITHOUT_TORCH + "\n    import cubind as cb" + program.replace("FACTORS", "[2.0]"), **variables)
    hidden = "\n    import pytest" + HIDE_THE_DSL
    found, missed = run_python(hidden + program.replace("FACTORS", "2.0, 3.0"), **variables).splitlines()
    assert found == made.strip()
    assert "lacks ('scale'" in missed
