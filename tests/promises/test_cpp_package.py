"""Builds programs against the installed package, as a user would, and runs them on the card or the stand-in driver."""

import os
import subprocess
from pathlib import Path

import cubind as cb
from cubind._base import toolkit as _toolkit
from tests import ROOT
from tests.support.stand_in_driver import stand_in_folder
from tests.support.user_kernels import scaled

PACKAGE = Path(cb.__file__).parent


def run(*command, **variables):
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(project, folder):
    flags = "-DCMAKE_CXX_FLAGS=-Wall -Werror"
    run("cmake", "-S", ROOT / project, "-B", folder, f"-DCMAKE_PREFIX_PATH={PACKAGE}", "-DCMAKE_BUILD_TYPE=None", flags)
    run("cmake", "--build", folder)


def environment(device):
    """A checkout, unlike an installed wheel, has no NVRTC beside it."""
    variables = {"CUBIND_NVRTC_PATH": _toolkit.locate("nvrtc")[0]}
    return variables if device == "cuda" else variables | {"LD_LIBRARY_PATH": str(stand_in_folder())}


def test_the_example_runs_a_kernel_a_library_op_and_a_saved_plan(device, tmp_path, monkeypatch):
    if device == "cpu":
        monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    scaled.plan(cb.Spec((4, 64), "float32"), factor=5.0).save(tmp_path / "scaled.plan")
    build("examples/cpp", tmp_path)
    printed = run(tmp_path / "example", tmp_path / "scaled.plan", **environment(device))
    results = dict(line.split(": ") for line in printed.splitlines())
    assert list(results) == ["scaled", "through MXFP8", "saved scaled"]
    assert device == "cpu" or list(results.values()) == ["6", "3", "15"]  # The stand-in runs no kernel.


def test_the_launch_benchmark_runs(device, tmp_path):
    build("benchmarks", tmp_path)
    assert run(tmp_path / "launch", "1", **environment(device)).count("median") == 3


def test_a_project_that_asks_for_an_earlier_release_finds_this_one(tmp_path):
    lines = ["cmake_minimum_required(VERSION 3.25)", "project(old NONE)", "find_package(cubind 0.1 REQUIRED)"]
    (tmp_path / "CMakeLists.txt").write_text("\n".join([*lines, 'message(STATUS "found ${cubind_VERSION}")']))
    printed = run("cmake", "-S", tmp_path, "-B", tmp_path / "built", f"-DCMAKE_PREFIX_PATH={PACKAGE}")
    assert f"found {cb.__version__}\n" in printed


def test_the_package_stands_alone():
    for path in (PACKAGE / "lib" / "cmake" / "cubind").iterdir():
        assert str(ROOT) not in path.read_text(), path
    headers = [path.read_text() for path in (PACKAGE / "include").rglob("*.h")]
    assert headers and not any(name in text for text in headers for name in ("<cuda", "<nvrtc", "<nanobind"))
    needed = run("readelf", "--dynamic", PACKAGE / "lib" / "libcubind.so")
    assert not any(name in needed for name in ("libcuda", "libnvrtc", "libtorch", "libpython"))
