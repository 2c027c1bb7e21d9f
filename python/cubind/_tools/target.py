"""Planning for the command line, even on a machine that has no card."""

import os

from cubind import _core
from cubind._base.spec import Spec
from cubind._op.library import LibraryOp

ARCH_WITHOUT_GPU = "sm_90a"


def assume_a_card() -> bool:
    """Sets CUBIND_ARCH for this process if there is neither a GPU nor a setting, and says whether it did."""
    if os.environ.get("CUBIND_ARCH", "").strip() or not _core.why_no_gpu():
        return False
    os.environ["CUBIND_ARCH"] = ARCH_WITHOUT_GPU
    return True


def plan_quantize(shape: tuple[int, int], direction: str, backend: str | None = None) -> _core.Choice:
    """What lowering `mxfp8.quantize` of bfloat16 does, with no framework."""
    invocation = LibraryOp("mxfp8.quantize").invocation(("x",), {"direction": direction}, backend)
    return invocation.choose([Spec(shape, "bfloat16")])
