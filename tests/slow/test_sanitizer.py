"""Our kernels under compute-sanitizer."""

import shutil

import pytest

from tests.slow.sanitizer_workloads import WORKLOADS
from tests.support.stand_in_driver import output_of, start_python

pytestmark = pytest.mark.sanitizer

FOUND = {
    "memcheck": "Invalid __global__ read",
    "racecheck": "Race reported",
    "initcheck": "Uninitialized __global__ memory read",
    "synccheck": "Barrier error detected",
}
MISJUDGED = {
    # It does not see TMA's stores, which a later kernel of these reads.
    "initcheck": {"experts_tuned", "sequences_tuned"},
    # It rejects a named barrier on which a block's two warpgroups wait in different places.
    "synccheck": {"gathered_latent"},
}


def under_sanitizer(tool, program):
    """The exit status, and all that was printed."""
    path = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    assert path, "compute-sanitizer is not on PATH; install CUDA's toolkit, or pass -m 'not sanitizer'"
    # By default only ten sanitizers can run at once.
    command = [path, "--tool", tool, "--error-exitcode", "86", "--max-connections", "64"]
    command += ["--print-limit", "10", "--show-backtrace", "device"]
    if tool == "synccheck":
        command += ["--num-cuda-barriers", "256"]  # The compiler may count too few of those in a ring.
    with start_python(program, under=command) as process:
        try:
            printed = "".join(process.communicate(timeout=300))
        finally:
            process.kill()
    return process.returncode, printed


@pytest.mark.gpu
@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_workload_is_clean(workload):
    program, reports = f"from tests.slow.sanitizer_workloads import WORKLOADS; WORKLOADS[{workload!r}]()", []
    for tool in FOUND:
        if workload in MISJUDGED.get(tool, ()):
            continue
        status, printed = under_sanitizer(tool, program)
        summary = "RACECHECK SUMMARY: 0 hazards" if tool == "racecheck" else "ERROR SUMMARY: 0 errors"
        if status != 0 or summary not in printed:
            reports.append(f"{tool} on {workload} ended with {status}:\n{printed}")
    if reports:
        pytest.fail("\n".join(reports), pytrace=False)


@pytest.mark.gpu
@pytest.mark.parametrize("tool", FOUND)
def test_a_planted_fault_is_found(tool):
    _, printed = under_sanitizer(
        tool, f"from tests.slow.sanitizer_workloads import planted_fault; planted_fault({tool!r})"
    )
    assert FOUND[tool] in printed, printed


@pytest.mark.long
def test_every_workload_launches_something_and_every_op_is_in_one():
    program = f"""
        from functools import partial
        import cubind as cb
        from tests.slow.sanitizer_workloads import WORKLOADS, planted_fault
        from tests.support.stand_in_driver import take_work

        left_out, run = set(cb._core.op_names()), cb.Plan.run
        cb.Plan.run = lambda plan, *arrays: left_out.discard(plan.name) or run(plan, *arrays)
        for workload in [*WORKLOADS.values(), *(partial(planted_fault, tool) for tool in {list(FOUND)})]:
            workload()
            assert any(work["kind"] == "launch" for work in take_work()), workload
        assert not left_out, left_out
    """
    output_of(start_python(program, stand_in=True), timeout=None)
