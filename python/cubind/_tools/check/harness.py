"""Runs one call of an op in memory whose every byte is chosen, and notes what the run did to it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from cubind import _core
from cubind._base.spec import Array, Spec, dtype_name
from cubind._kernels.plan import Plan
from cubind._tools.addresses import Tensors
from cubind._tools.check.comparison import differing_bits
from cubind._tools.check.guarded_memory import GuardedMemory

GUARD_BYTES = 256 << 10

ZERO, NAN, HUGE = 0x00, 0xFF, 0x7B
"""Repeated, these bytes are that in every floating type. As integers they are 0, -1 and a large number."""

STATES = {
    _core.CardState.HOT_L2: "with newly written inputs",
    _core.CardState.COLD_L2: "with a cold L2 cache",
    _core.CardState.BUSY: "beside other work",
    _core.CardState.FEW_SMS: "with plan.sm_count at 16",
}


class Buffer(NamedTuple):
    name: str
    role: str
    """"input", "output" or "scratch"."""
    spec: Spec

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.spec.shape))

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.spec.dtype.itemsize


class Place(NamedTuple):
    """Memory that holds garbage when a call starts."""

    part: str
    """"contents" or "guards"."""
    buffer: int


@dataclasses.dataclass(frozen=True)
class Poison:
    byte: int
    only: Place | None = None
    """With a place, all the others hold zeros."""

    def at(self, place: Place) -> int:
        if self.only not in (None, place):
            return ZERO
        # Guards differ, or else a copy from one buffer's guard to another's would leave no trace.
        return self.byte - 1 - place.buffer % 16 if self.byte == HUGE and place.part == "guards" else self.byte


@dataclasses.dataclass
class Trial:
    outputs: list[Array]
    damage: dict[int, list[tuple[int, int, int]]]
    """By buffer, as GuardedMemory gives it."""
    changed: dict[int, Array]
    """By input, which of its elements are no longer as they were."""


Run: TypeAlias = Callable[[Poison, _core.CardState], Trial]


class Harness:
    def __init__(
        self,
        buffers: Sequence[Buffer],
        inputs: Sequence[Array],
        launch: Callable[[Tensors, _core.CardState], None],
        device: int | None = None,
        guard_bytes: int = GUARD_BYTES,
    ) -> None:
        self._buffers, self._inputs, self._launch = buffers, inputs, launch
        self._memory = [GuardedMemory(device, buffer.size_bytes, guard_bytes) for buffer in buffers]

    def run(self, poison: Poison, state: _core.CardState) -> Trial:
        tensors: Tensors = []
        for at, (buffer, memory) in enumerate(zip(self._buffers, self._memory, strict=True)):
            memory.set_guards(poison.at(Place("guards", at)))
            if buffer.role == "input":
                memory.write(self._inputs[at])
            else:
                memory.fill(poison.at(Place("contents", at)))
            tensors.append((memory.address, buffer.shape, dtype_name(buffer.spec.dtype)))
        self._launch(tensors, state)
        changes = enumerate(differing_bits(self._read(at), given) for at, given in enumerate(self._inputs))
        return Trial(
            [self._read(at) for at, buffer in enumerate(self._buffers) if buffer.role == "output"],
            {at: found for at, memory in enumerate(self._memory) if (found := memory.damage())},
            {at: changed for at, changed in changes if changed.any()},
        )

    def _read(self, at: int) -> Array:
        return self._memory[at].read_into(np.empty(self._buffers[at].shape, self._buffers[at].spec.dtype))


def buffers_of_plan(plan: _core.Plan, device: int) -> list[Buffer]:
    return buffers_with(plan, _core.cards()[device].sm_count)


def buffers_with(plan: _core.Plan, sm_count: int) -> list[Buffer]:
    return [Buffer(name, role, Spec(*spec)) for name, role, spec in _core.buffers_of(plan, sm_count)]


def buffers_of_call(call: _core.Call) -> list[Buffer]:
    given = [Buffer(name, "input", Spec(*spec)) for name, spec in _core.inputs_of(call)]
    return given + [Buffer(name, "output", Spec(*spec)) for name, spec in call.infer().items()]


def cpu_harness(call: _core.Call, inputs: Sequence[Array]) -> Harness:
    return Harness(buffers_of_call(call), inputs, lambda tensors, state: call.run_on_cpu(tensors))


def gpu_harness(plan: Plan, device: int, inputs: Sequence[Array], guard_bytes: int = GUARD_BYTES) -> Harness:
    launch = _core.Surroundings(plan._core, device).launch_and_wait
    return Harness(buffers_of_plan(plan._core, device), inputs, launch, device, guard_bytes)
