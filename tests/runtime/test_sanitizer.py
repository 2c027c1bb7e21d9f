"""Our kernels under compute-sanitizer."""

import shutil

import pytest

from sanitizer_workloads import WORKLOADS
from stand_in_driver import run_python, start_python

pytestmark = pytest.mark.sanitizer

CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "RACECHECK SUMMARY: 0 hazards"}
FOUND = {"memcheck": "Invalid __global__ read", "racecheck": "Race reported"}


def sanitizer(tool):
    program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    assert program, "compute-sanitizer is not on PATH; install CUDA's toolkit, or pass -m 'not sanitizer'"
    return [program, "--tool", tool, "--error-exitcode", "86", "--print-limit", "10"]


@pytest.mark.gpu
@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_workload_is_clean(workload):
    for tool, summary in CLEAN.items():
        program = f"from sanitizer_workloads import WORKLOADS; WORKLOADS[{workload!r}]()"
        assert summary in run_python(program, under=sanitizer(tool))


@pytest.mark.gpu
@pytest.mark.parametrize("tool", FOUND)
def test_a_planted_fault_is_found(tool):
    program = f"from sanitizer_workloads import planted_fault; planted_fault({tool!r})"
    with start_python(program, under=sanitizer(tool)) as process:
        report = "".join(process.communicate())
    assert FOUND[tool] in report, report


def test_every_workload_launches_something():
    program = """
        from functools import partial
        from sanitizer_workloads import WORKLOADS, planted_fault
        from stand_in_driver import take_work

        for workload in [*WORKLOADS.values(), partial(planted_fault, "memcheck"), partial(planted_fault, "racecheck")]:
            workload()
            assert any(work["kind"] == "launch" for work in take_work()), workload
    """
    run_python(program, stand_in=True)
