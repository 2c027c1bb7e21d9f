"""Source text as people write and save it, and the errors that point into it."""

import codecs
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cubind as cb

KERNEL = '#include "sub/outer.h"\n// Größe: \U0001f600\n__global__ void run(int* out) {\n  *out = VALUE;\n}\n'

SAVED_AS = {
    "plain": lambda text: text.encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16, big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252", "replace"),
}


def ptx_of(module, kernel="run"):
    return module[kernel].compile("sm_90a").ptx


def error_of(module, kernel="run"):
    with pytest.raises(cb.CompileError) as caught:
        ptx_of(module, kernel)
    return str(caught.value)


def write(folder, files, save=str.encode):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(save(text))


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_are_read_however_they_were_saved(form, tmp_path):
    folder = tmp_path / "Мои kernels (2)"
    files = {"kernel.cu": KERNEL, "sub/outer.h": '// Größe\n#pragma once\n#include "inner.h"\n'}
    write(folder, files | {"wrong.cu": KERNEL.replace("VALUE", "nothing /* ö */")}, SAVED_AS[form])
    for value, save in ((1234, SAVED_AS[form]), (5678, str.encode)):
        write(folder, {"sub/inner.h": f"#define VALUE {value}\n"}, save)
        assert str(value) in ptx_of(cb.Module.from_file(folder / "kernel.cu"))
    assert f"{folder / 'wrong.cu'}:4: error" in error_of(cb.Module.from_file(folder / "wrong.cu"))


def test_a_marked_header_is_not_confused_with_its_namesake(tmp_path):
    write(tmp_path, {"kernel.cu": KERNEL, "inner.h": "#define VALUE 1", "sub/inner.h": "#define VALUE 2"})
    write(tmp_path, {"sub/outer.h": '#include "inner.h"'}, SAVED_AS["utf-8 with a mark"])
    assert "sub/outer.h is saved as UTF-8 with no byte order mark" in error_of(
        cb.Module.from_file(tmp_path / "kernel.cu")
    )


def test_the_working_folder_hides_no_header(tmp_path, monkeypatch):
    write(tmp_path, {"own/kernel.cu": KERNEL, "own/sub/outer.h": "#define VALUE 1111"})
    write(tmp_path, {"sub/outer.h": "#define VALUE 2222"})
    monkeypatch.chdir(tmp_path)
    modules = [cb.Module.from_file("own/kernel.cu"), cb.Module(KERNEL, include_dirs="own")]
    assert all("1111" in ptx_of(module) for module in modules)
    assert "include_dirs" in error_of(cb.Module(KERNEL))
    monkeypatch.chdir("/")
    assert all("1111" in ptx_of(module) for module in modules)


def test_a_header_above_the_file_is_found_and_watched(tmp_path):
    write(tmp_path, {"own/kernel.cu": KERNEL.replace("sub/", "../")})
    for value in (1111, 2222):
        write(tmp_path, {"outer.h": f"#define VALUE {value}"})
        assert str(value) in ptx_of(cb.Module.from_file(tmp_path / "own/kernel.cu"))


def test_defines_and_options_reach_the_compiler():
    source = "__global__ void run(TYPE* out) { if (FLAG) *out = VALUE / *out; }"
    defines = {"TYPE": "volatile float", "FLAG": True, "VALUE": 3}
    assert "div.rn.f32" in ptx_of(cb.Module(source, defines=defines))
    assert "div.approx.ftz.f32" in ptx_of(cb.Module(source, defines=defines, options="--use_fast_math -std=c++17"))


def test_an_error_names_the_python_file_the_line_and_the_text():
    line = sys._getframe().f_lineno
    module = cb.Module(r"""
    template <class T> __device__ void store(T* out) {
      out->missing = 1;
    }
    __global__ void run(int* out) { store(out); }""")
    message = error_of(module)
    assert f"{__file__}:{line + 3}: error" in message
    assert "out->missing = 1;" in message
    assert f"{__file__}:{line + 5}" in message, "the note on who instantiated it"


def test_an_error_in_generated_text_or_a_header_is_located(tmp_path):
    assert ">:3: error" in error_of(cb.Module("\n\n" + "__global__ void run() { nothing; }".strip()))
    write(tmp_path, {"sub/outer.h": "\nnonsense here;"})
    assert f"{tmp_path}/sub/outer.h(2)" in error_of(cb.Module(KERNEL, include_dirs=[tmp_path]))


def test_a_missing_brace_shows_only_the_users_text():
    message = error_of(cb.Module("__global__ void run(int* out) {\n  *out = 1;\n"))
    assert 'expected a "}"' in message
    assert "signature" not in message and "must name" not in message


@pytest.mark.parametrize("name", ["nothing", "tile", "tile<1, 2>", "helper", "inner", "tile<1>()"])
def test_a_wrong_kernel_name_says_what_a_name_is(name):
    module = cb.Module(r"""
    template <int> __global__ void tile() {}
    __device__ void helper() {}
    namespace space { __global__ void inner() {} }""")
    message = error_of(module, name)
    assert f'"{name}" must name one __global__ function' in message
    assert "signature" not in message


def test_a_failed_assertion_of_a_template_is_shown():
    module = cb.Module('template <int N> __global__ void tile() { static_assert(N % 8 == 0, "needs eights"); }')
    assert "needs eights" in error_of(module, "tile<3>")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cb.Module("kernel.cu"), "use Module.from_file"),
        (lambda: cb.Module(b"bytes"), "pass text"),
        (lambda: cb.Module("a\0b"), "NUL"),
        (lambda: cb.Module.from_file("/no/such.cu"), "cannot read /no/such.cu"),
        (lambda: cb.Module.from_file("/"), "cannot read /"),
        (lambda: cb.Module("", include_dirs=["/no/such"]), "/no/such is not a folder"),
        (lambda: cb.Module("", defines=["A=1"]), "pass a dict"),
        (lambda: cb.Module("", defines={"-DA": 1}), "not a macro name"),
        (lambda: cb.Module("", defines={"A": "1\n2"}), "must be one line"),
        (lambda: cb.Module("", options=["-I/tmp"]), "use include_dirs"),
        (lambda: cb.Module("", options=["-arch=sm_80"]), "CUBIND_ARCH"),
        (lambda: cb.Module("")[0], "name is text"),
        (lambda: cb.Module("")[" "].compile("sm_90a"), "not a kernel's name"),
        (lambda: cb.Module("")["run"].compile("H100"), "not a GPU architecture"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(cb.InvalidArgument, match=message):
        make()


@pytest.mark.own_process
@pytest.mark.parametrize("options", [[], ["-G"], ["-Ofc=max"]])
def test_a_debug_compilation_does_not_slow_the_kernels_after_it(monkeypatch, tmp_path, options):
    """cubind makes one itself, to learn the layout of a struct."""
    monkeypatch.setenv("CUBIND_CACHE_DIR", str(tmp_path))
    source = "struct P { int* p; int n; }; __global__ void k(const __grid_constant__ P a) { a.p[threadIdx.x] = a.n; }"
    cb.Module(source, options=options)["k"].compile("sm_90a")
    assert "cvta.param" not in cb.Module(source + " ")["k"].compile("sm_90a").ptx


@pytest.mark.own_process
def test_threads_share_one_copy_of_nvrtc_for_debug_compilations(monkeypatch, tmp_path):
    monkeypatch.setenv("CUBIND_CACHE_DIR", str(tmp_path))
    kernels = [cb.Module(f"__global__ void k(int* p) {{ *p = {n}; }}", options=["-G"])["k"] for n in range(8)]
    with ThreadPoolExecutor(len(kernels)) as pool:
        list(pool.map(lambda kernel: kernel.compile("sm_90a"), kernels))
    opened = [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
    assert sum("memfd:libnvrtc" in name for name in opened) == 1
