"""Every kernel of the library runs in the emulator with the checkers on, and gives the reference's results."""

import re
import zlib
from pathlib import Path

import numpy as np
import pytest

import cubind as cb
from cubind import _core
from cubind._calls import invocation
from tests import ROOT
from tests.emulator.library_cases import ARCHS, CASES
from tests.ops.experts.checks import moe_operands
from tests.ops.indexer.cases import random_case as indexer_case
from tests.support.stand_in_driver import run_python

OPS = ROOT / "src" / "cubind" / "ops"
KERNEL = re.compile(r"(?<!template )__global__ void\s+(?:__launch_bounds__\(.*\)[\s\\]+)?([\w#]+)\(")


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels in the Plans that reach the emulator."""
    names, make = set(), _core.EmulatedPlan

    def note(plan, emulation):
        names.update(name.partition("<")[0].rpartition("::")[2] for name, _ in plan.binaries())
        return make(plan, emulation)

    monkeypatch.setattr(_core, "EmulatedPlan", note)
    invocation._emulated_plan.cache_clear()
    return names


def on_arch(case, arch):
    """The GPU suite runs the portable kernels on Hopper, so CI emulates them for the other cards."""
    marks = pytest.mark.long if (case.backend, arch) == ("portable", "sm_90a") else ()
    return pytest.param(case, arch, id=f"{case.backend}-{case.name}-{arch}", marks=marks)


@pytest.mark.parametrize(("case", "arch"), [on_arch(case, arch) for case in CASES for arch in case.archs])
def test_a_case(case, arch, launched, request):
    with cb.emulate(arch, seed=zlib.crc32(request.node.name.encode()), sm_count=case.sm_count):
        case.check(case.backend)
    assert launched == set(case.kernels.split())


def run_by(backends, arch):
    cases = (case for case in CASES if case.backend in backends and arch in case.archs)
    return {name for case in cases for name in case.kernels.split()}


def test_no_kernel_of_the_source_is_left_out():
    for path in OPS.rglob("*.cu*"):
        text, place = path.read_text(), str(path.relative_to(OPS))
        names = KERNEL.findall(text)
        assert len(names) == len(re.findall("(?<!template )__global__", text)), f"a kernel of {place} is not understood"
        backends = ["portable"] if "portable" in place else ["tuned"] if "sm90" in place else ["tuned", "portable"]
        for arch in ARCHS if "portable" in place else ARCHS[:1]:
            assert {name for name in names if "##" not in name} <= run_by(backends, arch), f"{place} on {arch}"


def test_no_kernel_that_a_macro_makes_is_left_out(monkeypatch):
    monkeypatch.setenv("CUBIND_ARCH", "sm_80")
    plans = {
        "cast/gpu/portable.cu": cb.mxfp8.quantize.plan(np.zeros((1, 32), np.float32), backend="portable"),
        "cast/gpu/blockwise/portable.cu": cb.fp8.quantize.plan(np.zeros((1, 32), np.float32), backend="portable"),
        "attention/indexer/portable.cu": cb.index_top_k.plan(*indexer_case(0).arrays, 5, backend="portable"),
        "matmul/grouped/rows/portable.cu": cb.moe.plan(*moe_operands(4, 8, 8, 2, 1)[:5], backend="portable"),
    }
    with_macros = [path for path in OPS.rglob("*.cu*") if "##" in "".join(KERNEL.findall(path.read_text()))]
    assert {str(path.relative_to(OPS)) for path in with_macros} == set(plans)
    for plan in plans.values():
        # The portable backend lists no strips, but shares their header.
        names = set(re.findall(r"\.entry (\w+)", plan._core.binaries()[0][1].ptx)) - {"list_strips"}
        for arch in ARCHS:
            assert names and names <= run_by(["portable"], arch)


def test_attention_without_its_proxy_fence_is_caught_at_the_line(tmp_path):
    """In a copy of the library, a ring releases its slots with no fence. TMA may then overwrite q while it is read."""
    fenced, unfenced = b"void release(uint32_t slot, Fence = {})", b"void release(uint32_t slot, NoFence={})"
    library = (Path(cb.__file__).parent / "lib" / "libcubind.so").read_bytes()
    assert library.count(fenced) == 1
    (tmp_path / "libcubind.so").write_bytes(library.replace(fenced, unfenced))
    program = """
        import numpy as np
        import cubind as cb

        q = np.ones((1, 256, 1, 128), "bfloat16")
        try:
            with cb.emulate("sm_90a", sm_count=1):
                cb.attention(q, q, q)
        except cb.KernelFault as fault:
            print(fault.kind, fault, sep="\\n")
    """
    kind, _, message = run_python(program, LD_PRELOAD=tmp_path / "libcubind.so").partition("\n")
    assert kind == "missing proxy fence", message
    places = {
        "cubind/ops/attention/shared/sm90/pipeline.cuh": "load_fragment(pairs, tile, first_row)",
        "cubind/ops/attention/sparse/sm90/row_loader.cuh": "load_queries(smem_.queries[slot]",
    }
    for header, code in places.items():
        lines = (ROOT / "src" / header).read_text().splitlines()
        (number,) = (at for at, line in enumerate(lines, 1) if code in line)
        assert f"{header}:{number}" in message
