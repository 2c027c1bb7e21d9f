"""Ops on program.cu."""

from pathlib import Path

import cubind as cb

FILE = Path(__file__).with_name("program.cu")
NONE, WAITS, ALLOCATES, EXITS, ASSERTS, THROWS, HIDES_ERROR, RETURNS_ERROR = range(8)
FAILURES = {
    EXITS: r"run failed: it called exit\(3\)",
    ASSERTS: "the assertion habit != kAsserts of",
    THROWS: "run failed: no tile fits",
    HIDES_ERROR: r"run failed: invalid .*\(cudaErrorInvalid",
    RETURNS_ERROR: "cudaErrorInvalidValue",
}


def by_launcher(**settings):
    """It gives 3x + 4."""
    module = cb.Module.from_file(FILE, **settings)

    @cb.op(outputs=lambda x, **_: x, signature="... n -> ... n")
    def launched(plan, x, out, *, habit=NONE):
        plan.call(module["run"], args=(x, out, x.size, (3.0, 4), 0.5, habit))

    return launched


@cb.op(outputs=lambda x: x)
def by_kernel(plan, x, out):
    kernel = cb.Module.from_file(FILE)[f"transform<{x.cpp_type}>"]
    plan.fill(out, 0)
    plan.launch(kernel, grid=cb.ceil_div(x.size, 128), block=128, args=(x, out, x.size, (3.0, 4)))
