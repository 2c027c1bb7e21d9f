"""The wheel beside the oldest and the newest of its dependencies, and without those that it can lack."""

import re
import shutil
import tomllib

import pytest

from tests import ROOT
from tests.support.stand_in_driver import stand_in_folder

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]

ON_NUMPY = """
import numpy as np, cubind as cb
assert (cb.mxfp8.dequantize(cb.mxfp8.quantize(np.full((2, 32), 3, np.float32))) == 3).all()
"""
ON_THE_STAND_IN = """
import cubind as cb
x = cb.DeviceArray(cb.Spec((64, 96), "bfloat16"))
cb.mxfp8.quantize.plan(x).run(x)
"""


@pytest.mark.parametrize("resolution", ["lowest-direct", "highest"])
def test_jax_without_torch(wheel, environment, resolution):
    environment.uv_pip("install", f"--resolution={resolution}", wheel, *PROJECT["dependencies"], *EXTRAS["jax"])
    statuses, facts = environment.doctor()
    assert (statuses["jax"], statuses["torch"]) == ("ok", "absent")
    assert resolution == "highest" or [f"jax>={facts['jax']['version']}"] == EXTRAS["jax"]
    for command in re.findall(r"^  (\w+)  ", environment.run("cubind", "--help"), re.MULTILINE):
        assert f"Usage: cubind {command}" in environment.run("cubind", command, "--help")
    assert "--arch" in environment.run("cubind", "cache", "fill", __file__, status=2)
    assert "All checks passed" in environment.run("cubind", "demo")
    files = [file for name in ("user_ops", "runtime") for file in sorted((ROOT / "tests" / name).rglob("test_*.py"))]
    without_torch = [file for file in files if "\nimport torch\n" not in file.read_text()]
    environment.pytest("adapters/jax", *without_torch, "promises/test_golden.py")


def test_the_newest_torch_without_jax(wheel, environment):
    """The rest of the suite runs on the oldest."""
    environment.uv_pip("install", f"{wheel}[torch]")
    statuses, _ = environment.doctor()
    assert (statuses["jax"], statuses["torch"]) == ("absent", "ok")
    assert "tensor([0., 2., 4., 6., 8.])" in environment.run("python", ROOT / "examples" / "torch_op.py")
    environment.uv_pip("install", "jax")  # These tests share their ops with those of JAX.
    environment.pytest("adapters/torch")


def test_no_framework(wheel, environment):
    environment.uv_pip("install", wheel)
    statuses, _ = environment.doctor()
    assert (statuses["jax"], statuses["torch"]) == ("absent", "absent")
    assert "pip install 'cubind[jax]'" in environment.run("cubind", "demo", status=1)
    environment.python(ON_NUMPY)
    environment.python(ON_THE_STAND_IN, LD_LIBRARY_PATH=stand_in_folder(), CUBIND_ON_FALLBACK="error")


def test_no_nvrtc(wheel, environment):
    if not environment.toolkit_is_hidden:
        pytest.skip("this machine's toolkit has an NVRTC, and `unshare` cannot cover it")
    environment.uv_pip("install", f"{wheel}[jax]")
    environment.uv_pip("uninstall", "nvidia-cuda-nvrtc")
    statuses, _ = environment.doctor(status=1)
    assert [name for name, status in statuses.items() if status == "problem"] == ["nvrtc"]
    environment.python(ON_NUMPY)
    warned = environment.python(ON_THE_STAND_IN, LD_LIBRARY_PATH=stand_in_folder())
    refused = environment.run("cubind", "demo", status=1)
    assert "falls back to portable" in warned and "Traceback" not in refused
    assert "nvidia-cuda-nvrtc" in warned and "nvidia-cuda-nvrtc" in refused


def test_all_extras_fit_in_one_environment(wheel, environment):
    assert "+ cubind" in environment.uv_pip("install", "--dry-run", f"{wheel}[{','.join(EXTRAS)}]")


def test_the_containers_check_fails_for_what_is_missing_or_broken(wheel, environment):
    environment.uv_pip("install", f"{wheel}[jax]")
    shutil.copytree(ROOT / "docker", environment.folder / "docker")
    assert "has no examples" in environment.run("python", "docker/check.py", status=1)
    examples = environment.folder / "examples"
    examples.mkdir()
    basic = (ROOT / "examples" / "basic.py").read_text()
    (examples / "sound.py").write_text(basic)
    (examples / "kernel.py").write_text(basic.replace("x[i] * factor", "x[i] * fcator"))
    (examples / "result.py").write_text(basic.replace("== 2 * x", "== 3 * x"))
    printed = environment.run("python", "docker/check.py", "--gpu", status=1, CUDA_VISIBLE_DEVICES="")
    assert "cutedsl, launch, jax-cuda must work" in printed and "fcator" in printed and "AssertionError" in printed
    assert printed.endswith("1 passed, 3 failed, 0 skipped\n")
