"""What a wheel holds, and the container's check of it."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import cubind as cb
from tests import ROOT

BUILT = r"cubind/(_core\.[\w-]+\.so|lib/libcubind\.so|lib/cmake/cubind/[\w-]+\.cmake|include/cubind/[\w/]+\.(h|cuh))"


def test_it_holds_the_package_and_nothing_else(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if not name.endswith("/")}
    written = {path for pattern in ("*.py", "*.pyi", "py.typed") for path in (ROOT / "python").rglob(pattern)}
    others = {name for name in names if ".dist-info/" not in name and not re.fullmatch(BUILT, name)}
    assert others == {str(path.relative_to(ROOT / "python")) for path in written}
    assert {"cubind/py.typed", "cubind/_core.pyi"} <= names
    assert {"cubind/include/cubind/cubind.h", "cubind/lib/cmake/cubind/cubindConfig.cmake"} <= names
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


def test_it_has_the_version_and_one_extension_for_the_python_that_its_name_says(wheel):
    python, extension = ("cp312-abi3", "abi3") if sys.version_info >= (3, 12) else ("cp311-cp311", "cpython-311")
    assert wheel.name.startswith(f"cubind-{cb.__version__}-{python}-")
    (name,) = [name for name in zipfile.ZipFile(wheel).namelist() if re.fullmatch(r"cubind/_core.*\.so", name)]
    assert name.startswith(f"cubind/_core.{extension}")


def test_it_depends_on_nothing_of_the_machine_that_built_it(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        assert not re.findall(rb"/\S*(?:site-packages|/src/cubind)/\S*", path.read_bytes()), path
    dynamic = subprocess.check_output(["readelf", "--dynamic", *tmp_path.rglob("*.so")], text=True)
    assert re.findall(r"\((?:RPATH|RUNPATH)\).*\[(.*)\]", dynamic) == ["$ORIGIN/lib"]
    needed = {name for name in re.findall(r"\(NEEDED\).*\[(.*)\.so", dynamic) if not name.startswith("ld-linux")}
    assert needed <= {"libcubind", "libstdc++", "libgcc_s", "libc", "libm", "libdl", "libpthread"}


def test_the_containers_check_gives_each_example_a_verdict(wheel, environment):
    """As docker/Dockerfile has it, over an image with JAX and Flax."""
    environment.uv_pip("install", f"{wheel}[cutedsl]", "jax", "flatbuffers", "flax", "optax")
    for folder in ("docker", "examples"):
        shutil.copytree(ROOT / folder, environment.folder / folder)
    printed = environment.run("python", "docker/check.py", CUDA_VISIBLE_DEVICES="")
    print(printed)
    verdicts = {name: word for word, name in re.findall(r"^(pass|skipped) +(\S+)", printed, re.MULTILINE)}
    assert set(verdicts) == {"doctor", "cpp", "library_op", *(path.name for path in (ROOT / "examples").glob("*.py"))}
    lacking = {"cudnn_attention.py", "cute_gemm.py", "mxfp8_perplexity.py", "torch_op.py", "triton_softmax.py"}
    lacking |= {"cudnn_nsa.py", "fla_delta_rule.py", "flash_attention.py", "liger_swiglu.py", "quack_norm.py"}
    lacking |= {"continuous_batching.py"}
    del verdicts["cub_sort.py"]  # It is skipped only where the machine's nvcc can be hidden.
    assert {name for name, word in verdicts.items() if word == "skipped"} == {"cpp", "library_op", *lacking}
    assert "it builds" in printed and "on 8 CPU devices" in printed
