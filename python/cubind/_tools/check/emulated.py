"""Checking in the emulator: when it is used, its runs, and what its faults are called in a report."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

from cubind import _core
from cubind._base.errors import InvalidArgument, KernelFault
from cubind._base.spec import Array, Spec
from cubind._calls.invocation import Invocation
from cubind._kernels.plan import Plan
from cubind._tools.addresses import Tensors
from cubind._tools.check import harness
from cubind._tools.target import ARCH_WITHOUT_GPU

LIBRARY_BYTES = 1 << 20
"""Unless emulation is asked for, a library op with larger inputs is checked on its CPU backend."""

STATES = dict.fromkeys(harness.STATES, "with another seed") | {
    _core.CardState.FEW_SMS: harness.STATES[_core.CardState.FEW_SMS]
}

_FEW_SMS = 16
_INSTRUCTIONS_PER_SECOND = 1 << 20
"""Far fewer than it runs, so that a kernel which never ends is stopped and named before the timeout."""

_KINDS = {
    "out of bounds": "out_of_bounds",
    "write to an input": "changed_input",
    "read of unwritten shared memory": "uninitialized",
    "data race": "race",
    "missing proxy fence": "race",
    "wgmma in flight": "race",
    "deadlock": "hang",
    "endless loop": "hang",
}


def emulation_for(invocation: Invocation, inputs: Sequence[Spec], on_host: bool) -> _core.Emulation | None:
    """The caller's, and else one that stands in for a missing GPU."""
    if not on_host or invocation.named_backend() == "cpu":
        return None
    if invocation.emulation is not None or not _core.why_no_gpu():
        return invocation.emulation
    size_bytes = sum(int(spec.size) * spec.dtype.itemsize for spec in inputs)
    if invocation.cpu_call(inputs) is not None and size_bytes > LIBRARY_BYTES and invocation.named_backend() is None:
        return None
    return _core.Emulation.parse(invocation.settings.arch or ARCH_WITHOUT_GPU)


def make_harness(plan: Plan, setting: str, timeout: float, inputs: Sequence[Array]) -> harness.Harness:
    """Repeats take new seeds. Runs in poison keep the first, so that what differs in them is the poison's doing."""
    given = _parse(setting)
    limit = max(min(given.max_instructions, int(timeout * _INSTRUCTIONS_PER_SECOND)), 1)
    seeds = itertools.count(given.seed + 1)

    def run(tensors: Tensors, seed: int, sm_count: int) -> None:
        emulation = _parse(f"{setting},seed={seed},max_instructions={limit},sm_count={sm_count}")
        try:
            _core.EmulatedPlan(plan._core, emulation).run(tensors)
        except KernelFault as fault:
            how = f'cubind.emulate("{given.arch}", seed={seed}, sm_count={sm_count})'
            raise KernelFault(f"{fault}\n  seen under {how}", fault.kind, fault.buffer) from None

    def launch(tensors: Tensors, state: _core.CardState) -> None:
        seed = given.seed if state == _core.CardState.HOT_L2 else next(seeds) % 2**63
        if state == _core.CardState.FEW_SMS:
            with contextlib.suppress(InvalidArgument):  # The Plan needs more SMs, or more scratch with fewer.
                return run(tensors, seed, min(given.sm_count, _FEW_SMS))
        return run(tensors, seed, given.sm_count)

    # The emulator sees any access outside a buffer, so they need no guards.
    return harness.Harness(harness.buffers_with(plan._core, given.sm_count), inputs, launch, guard_bytes=0)


def kind_of(fault: KernelFault) -> str:
    return _KINDS.get(fault.kind, "crash")


def _parse(setting: str) -> _core.Emulation:
    emulation = _core.Emulation.parse(setting)
    assert emulation is not None
    return emulation
