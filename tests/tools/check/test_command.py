"""`cubind check`, and the repro bundles that it writes."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cubind._cli import repro
from tests.support.command_line import cubind, error_of

GOLDEN = Path(__file__).parent / "golden" / "repro_v1"
TESTS = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def own_imports(monkeypatch, tmp_path):
    """The command imports its target, which must not outlast the test."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def run_bundle(folder, monkeypatch, **variables):
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        return subprocess.run(
            [sys.executable, folder / "repro.py"], capture_output=True, text=True, cwd="/", timeout=120
        )


def test_a_library_op_is_checked_with_its_gradient():
    shapes = ["BF16[1, 20,2,8]", "bfloat16[1,20,1,8]", "bf16[1,20,1,8]:-1..1"]
    outcome = cubind(
        "check", "attention", *shapes, "window=(3, 0)", "causal=TRUE", "kv_lengths=i32[1]:17", "layout=bshd"
    )
    assert outcome.status == 0 and outcome.out.endswith("OK: no fault found\n")
    assert "attention.backward: tuned backend" in outcome.out
    assert re.search(r"input  kv_lengths: int32\[1\], sha256 \w+, sum 17\n", outcome.out)


def test_the_seed_alone_decides_the_arrays():
    def first_input(*options):
        return cubind("check", "mxfp8.quantize", "f32[2,40]", *options).out.splitlines()[1]

    assert first_input() == first_input("--framework", "TORCH") == first_input("--framework", "numpy")
    assert first_input() != first_input("--seed", 1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["attentoin"], "cubind has no function attentoin"),
        (["kernels.py"], "names no function"),
        (["absent.py:f"], "absent.py cannot be imported"),
        (["no_such_module:f"], "there is no module no_such_module"),
        (["attention", "bf16[1,8,1,8]"], "missing a required argument: 'k'"),
        (["mxfp8.quantize", "bf17[8]"], "'bf17' is not a dtype"),
        (["mxfp8.quantize", "f32[8,-1]"], "a shape is whole numbers"),
        (["mxfp8.quantize", "f32[8,,4]"], "a shape is whole numbers"),
        (["mxfp8.quantize", "f32[0,999999999999,999999999999]"], "a shape is whole numbers"),
        (["mxfp8.quantize", f"f32[{'1,' * 70}]"], "at most 32 dimensions"),
        (["mxfp8.quantize", "f16[8]:0..1e9"], "give values that float16 holds"),
        (["mxfp8.quantize", "f32[8]:1.."], "give values that float32 holds"),
        (["mxfp8.quantize", "~no_such_user.npy"], "No such file"),
        (["mxfp8.quantize", "f32[8]", "--repro", f"{__file__}/bug"], "is no writable folder"),
        (["mxfp8.quantize", "f32[8"], "neither an array"),
        (["mxfp8.quantize", "i32[8]"], "give values that int32 holds"),
        (["mxfp8.quantize", "u8[8]:0..300"], "give values that uint8 holds"),
        (["mxfp8.quantize", "f64[8]"], "JAX would narrow"),
        (["mxfp8.quantize", "absent.npy"], "absent.npy"),
        (["mxfp8.quantize", "f32[8]", "format=e4m3", "format=e5m2"], "format is given twice"),
        (["mxfp8.quantize", "f32[8]", "--error-map", "map.jpg"], "name a .png file"),
        (["mxfp8.quantize", "f32[8]", "--repro", TESTS], "not an empty folder"),
        (["mxfp8.quantize", "f32[8]", "--sanitize"], "sanitize needs a GPU"),
    ],
)
def test_a_mistake_is_one_message(arguments, words):
    assert re.search(words, error_of("check", *arguments))


def write_project(folder):
    """An op in one module, its kernel in a file with a header elsewhere, and an input in a file."""
    files = {
        "work/my ops/ops.py": """
import cubind as cb
from parts.arithmetic import times

module = cb.Module.from_file("my ops/scale.cu", include_dirs="../headers")


@cb.op(outputs=lambda x, **_: x, reference=times, knobs={"block": (64, 32)})
def scale(plan, x, out, *, factor, timeout, label, block):
    plan.launch(module["scale"], grid=x.size // 64, block=block, args=(x, out, factor))
""",
        "work/my ops/parts/__init__.py": "",
        "work/my ops/parts/arithmetic.py": "def times(x, factor, **_):\n    return x * factor\n",
        "work/my ops/scale.cu": """#include "at.cuh"
__global__ void scale(const float* x, float* out, float factor) { out[AT] = factor * x[AT]; }
""",
        "work/my ops/private.cu": "// Nothing includes this.\n",
        "headers/at.cuh": "#define AT (blockIdx.x * 64 + threadIdx.x)\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    np.save(folder / "work" / "x.npy", np.arange(128, dtype=">f4"))


def test_a_bundle_stands_alone_and_its_variables_bisect(device, tmp_path, monkeypatch):
    project, bundle = tmp_path / "project", tmp_path / "bundle"
    write_project(project)
    monkeypatch.chdir(project / "work")
    label = "label=\"'''\\\"\\\"\\\"\\nraise SystemExit('ran') # {x}\""
    arguments = ["x.npy", "factor=2.0", "timeout=3", label, "block=32", "--framework", "numpy", "--repro", bundle]
    outcome = cubind("check", "my ops/ops.py:scale", *arguments)
    assert outcome.status == 1
    assert "nothing wrote 64 of 128 elements, out[32:64], out[96:128]" in outcome.out
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(project)
    bundle = bundle.rename(tmp_path / "moved")
    assert not list(bundle.rglob("private.cu")) and str(project) not in (bundle / "repro.py").read_text()

    again = run_bundle(bundle, monkeypatch)
    assert again.returncode == 1 and not again.stderr
    assert again.stdout == (bundle / "evidence.txt").read_text()
    bisected = run_bundle(bundle, monkeypatch, REPRO_SCALE_BLOCK=" 64 ")
    assert "with block=64" in bisected.stdout and bisected.returncode == 0


def test_the_golden_bundle_still_prints_its_evidence(tmp_path, monkeypatch):
    bundle = shutil.copytree(GOLDEN, tmp_path / "golden")
    assert f"FORMAT_VERSION = {repro.FORMAT_VERSION}\n" in (bundle / "repro.py").read_text()
    facts = re.compile(r"sha256 \w+|^  round_trip: mismatch: .*? elements", re.MULTILINE)
    printed = run_bundle(bundle, monkeypatch)
    assert printed.returncode == 1
    assert facts.findall(printed.stdout) == facts.findall((bundle / "evidence.txt").read_text()) != []
    assert run_bundle(bundle, monkeypatch, REPRO_FORMAT="e4m3").returncode == 0
    assert "unknown settings: REPRO_FROMAT" in run_bundle(bundle, monkeypatch, REPRO_FROMAT="e4m3").stderr
