"""Kernels of files that only nvcc compiles, and its cache."""

import os

import jax
import numpy as np
import pytest

import cubind as cb
from cubind import _core
from cubind._base import toolkit
from tests.sources.cuda.program import FILE, by_kernel

HOST_CODE = "int main() {}\n"
STORES_VALUE = HOST_CODE + "__global__ void run(int* out) { *out = VALUE; }\n"


def ptx_of(module, kernel="run"):
    return module[kernel].compile("sm_90a").ptx


def test_a_kernel_of_a_program_has_its_declaration_and_artifacts(for_hopper):
    module = cb.Module.from_file(FILE)
    binary = module["transform<float>"].compile()
    assert binary.resources.registers > 0 and "DFMA" in binary.sass and "registers" in binary.log
    assert "transform<float>(x, out, 300, {3, 4})" in str(by_kernel.plan(cb.Spec(300, "float32")))

    @cb.op(outputs=lambda x: x)
    def too_large(plan, x, out):
        plan.launch(module["transform<float>"], grid=1, block=1, args=(x, out, 1, (1.0, 2**15)))

    with pytest.raises(cb.InvalidArgument, match="32768 does not fit int16"):
        too_large.plan(cb.Spec(1, "float32"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_such_a_kernel_runs(dtype):
    x = np.arange(300, dtype=dtype)
    np.testing.assert_array_equal(jax.jit(by_kernel)(x), 3 * x + 4)


def test_the_emulator_runs_it_and_names_its_lines():
    @cb.op(outputs=lambda x: x)
    def overruns(plan, x, out):
        plan.launch(cb.Module.from_file(FILE)["transform<float>"], grid=1, block=32, args=(x, out, 9, (1.0, 0)))

    x = np.arange(300, dtype=np.float32)
    with cb.emulate("sm_90a"):
        np.testing.assert_array_equal(by_kernel(x), 3 * x + 4)
        with pytest.raises(cb.KernelFault, match=f"{FILE}:19"):
            overruns(x[:8])


def test_errors_name_the_file_and_the_line(tmp_path):
    file = tmp_path / "wrong.cu"
    for text, kernel, message in [
        (STORES_VALUE, "run", f"{file}:2: error: identifier"),
        (HOST_CODE + '#include "absent.h"\n', "run", f"(?s){file}:2:.*absent.h.*include_dirs"),
        (STORES_VALUE.replace("VALUE", "1"), "ran", '"ran" must name one __global__ function .*; it has run'),
    ]:
        file.write_text(text)
        with pytest.raises(cb.CompileError, match=message):
            ptx_of(cb.Module.from_file(file), kernel)


@pytest.mark.parametrize("code", ["int requires;", "template <class T> concept Any = true;"], ids=["17", "20"])
def test_a_file_may_be_of_either_dialect_and_overload_a_kernel(code):
    module = cb.Module(code + STORES_VALUE + "void run(int*, int) {}", defines={"VALUE": 1234})
    assert " 1234;" in ptx_of(module, "run(int*)")


def test_folders_and_defines_never_reach_a_shell(tmp_path, monkeypatch):
    folder = tmp_path / "Мои $HOME `files`, (2)"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    (folder / "value.h").write_text("#define VALUE (1000 * sizeof(TEXT) + SUM)")
    module = cb.Module(
        "#include <value.h>\n" + STORES_VALUE,
        include_dirs=folder,
        defines={"TEXT": '"$HOME `a`, \\"b\\""'},
        options=["-DSUM=(1, 2 + 3)", "-O3"],
    )
    assert " 15005;" in ptx_of(module)
    assert os.listdir(folder) == ["value.h"]
    with pytest.raises(cb.InvalidArgument, match="to a shell"):
        ptx_of(cb.Module(STORES_VALUE, options=["-Xcompiler=$HOME"]))


def test_the_cache_sees_every_header(tmp_path, monkeypatch, cold_cache):
    """cubind's own scan does not look in CPATH, as it does not in the system's folders."""
    own, system = tmp_path / "own", tmp_path / "the system's"
    own.mkdir()
    system.mkdir()
    monkeypatch.setenv("CPATH", str(system))
    module = cb.Module("#include <outer.h>\n" + STORES_VALUE, include_dirs=own)
    (system / "inner.h").write_text("#define VALUE 2222")
    for file, text, value in [
        (system / "outer.h", "#define VALUE 1111", 1111),
        (system / "outer.h", "#include <inner.h>", 2222),
        (system / "inner.h", "#define VALUE 3333", 3333),
        (own / "inner.h", "#define VALUE 4444", 4444),
        (own / "inner.h", "#define VALUE 5555", 5555),
    ]:
        file.write_text(text)
        assert f" {value};" in ptx_of(module)
        _core.clear_memory_cache()
        before = _core.cache_stats()["compilations"]
        assert f" {value};" in ptx_of(module)
        assert _core.cache_stats()["compilations"] == before


@pytest.fixture
def no_nvcc(tmp_path, monkeypatch):
    locate = toolkit.locate
    monkeypatch.setattr(toolkit, "locate", lambda part: [] if part == "nvcc" else locate(part))
    for name in ("PATH", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.setenv(name, str(tmp_path))


@pytest.mark.parametrize("typo", ["nonsense", "flaot twice(float);", "__global void other() {}"])
def test_without_nvcc_a_typo_is_still_an_error(typo, no_nvcc):
    with pytest.raises(cb.CompileError, match=":1: error"):
        ptx_of(cb.Module(typo + "\n__global__ void run() {}"))


def test_without_nvcc_a_function_that_lacks_device_is_located(no_nvcc):
    with pytest.raises(cb.Unsupported, match=r":2: error: .*__device__"):
        ptx_of(cb.Module("\nint one() { return 1; }\n__global__ void run(int* out) { *out = one(); }"))


def test_without_nvcc_host_code_declines(no_nvcc):
    with pytest.raises(cb.Unsupported, match=r"has host code.*cubind\[nvcc\]"):
        ptx_of(cb.Module(STORES_VALUE))
    with pytest.raises(cb.CompileError, match=r"(?s)vector.*cubind\[nvcc\]"):
        ptx_of(cb.Module("#include <vector>\n__global__ void run() {}"))


def test_without_a_host_compiler_it_declines(tmp_path, monkeypatch):
    monkeypatch.setenv("NVCC_CCBIN", str(tmp_path / "g++"))
    with pytest.raises(cb.Unsupported, match=r"and g\+\+"):
        ptx_of(cb.Module(STORES_VALUE))
