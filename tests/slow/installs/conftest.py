"""New environments outside the checkout. These tests download packages, so pytest runs them only when asked to."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests import ROOT

UNSET = (
    "PYTHON",
    "VIRTUAL_ENV",
    "CUDA_HOME",
    "CUDA_PATH",
    "LD_LIBRARY_PATH",
    "LIBRARY_PATH",
    "CUBIND_",
    "JAX_",
    "XLA_",
)


@functools.cache
def hiding_the_toolkit():
    """A command that runs another with the machine's CUDA toolkit covered. None where that is not allowed."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    if not (toolkit / "include" / "nvrtc.h").exists():
        return ()
    # An nvcc that is still on the path may be a script that calls the toolkit's.
    script = 'mount -t tmpfs none "$0"; if nvcc=$(command -v nvcc); then mount --bind /dev/null "$nvcc"; fi; exec "$@"'
    command = ("unshare", "--map-root-user", "--mount", "sh", "-ec", script, toolkit)
    return command if subprocess.run([*command, "true"], capture_output=True).returncode == 0 else None


class Environment:
    def __init__(self, folder):
        self.folder, self.prefix = folder, folder / "venv"
        self.toolkit_is_hidden = hiding_the_toolkit() is not None
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith(UNSET)}
        self.variables["PATH"] = f"{self.prefix / 'bin'}:{os.environ['PATH']}"
        self.variables["CUBIND_CACHE_DIR"] = str(folder / "cache")
        self.run("uv", "venv", "--python", sys.executable, self.prefix)

    def run(self, *command, status=0, **variables):
        """What it printed, on either stream."""
        done = subprocess.run(
            [*(hiding_the_toolkit() or ()), *command],
            cwd=self.folder,
            env=self.variables | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def uv_pip(self, *arguments):
        return self.run("uv", "pip", *arguments, "--python", self.prefix)

    def python(self, program, **settings):
        return self.run("python", "-c", program, **settings)

    def pytest(self, *paths):
        """Runs tests of the checkout on the installed package."""
        self.uv_pip("install", "pytest", "flatbuffers", "nvidia-cuda-nvdisasm", "nvidia-nvjitlink", "nvidia-nvtx")
        # That test cannot hide nvdisasm from an installed wheel, which finds NVIDIA's packages beside itself.
        options = ("-q", "--tb=short", "-p", "no:cacheprovider", "-k", "not a_missing_part_of_cuda")
        self.run("pytest", *options, *(ROOT / "tests" / path for path in paths))

    def doctor(self, **settings):
        """Each check's status, and each one's facts."""
        checks = json.loads(self.run("cubind", "doctor", "--json", **settings))["checks"]
        return [{check["name"]: check[part] for check in checks} for part in ("status", "facts")]


@pytest.fixture
def environment():
    with tempfile.TemporaryDirectory(prefix="cubind-install-") as folder:
        yield Environment(Path(folder))


@pytest.fixture(scope="session")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    program = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, folder], cwd=ROOT, check=True)
    return next(folder.glob("cubind-*.tar.gz"))


@pytest.fixture(scope="session")
def wheel(request, tmp_path_factory):
    """The one that CUBIND_TEST_WHEEL names, or else what pip builds from the sdist."""
    if named := os.environ.get("CUBIND_TEST_WHEEL"):
        return Path(named).resolve(strict=True)
    builder = Environment(tmp_path_factory.mktemp("wheel"))
    builder.uv_pip("install", "pip")
    builder.run("pip", "wheel", "--no-deps", "--no-cache-dir", request.getfixturevalue("sdist"))
    shutil.rmtree(builder.prefix)
    return next(builder.folder.glob("cubind-*.whl"))
