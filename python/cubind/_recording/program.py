"""A recorded function as plain data, and its steps in a Plan."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from cubind import _core
from cubind._base.errors import Unsupported
from cubind._base.spec import Spec, ceil_div
from cubind._calls.knobs import Knobs
from cubind._kernels.arguments import Buffer, Pointer
from cubind._kernels.builder import PlanBuilder
from cubind._kernels.module import Module
from cubind._op.structure import Structure
from cubind._sources.triton.step import Step as TritonStep

MAX_CONSTANT_BYTES = 1 << 20
_MAX_ALIGNMENT_BYTES = 256


@dataclasses.dataclass(frozen=True)
class Place:
    """An address in one of the function's allocations, which are numbered."""

    allocation: int
    offset_bytes: int = 0
    dtype: str = "uint8"


Locate: TypeAlias = Callable[[Place], Pointer]


@dataclasses.dataclass(frozen=True)
class Zero:
    """Clears a whole allocation."""

    place: Place

    def add_to(self, plan: PlanBuilder, locate: Locate) -> None:
        plan.fill(locate(self.place).buffer, 0)


@dataclasses.dataclass(frozen=True)
class Constant:
    """Data from the host, which becomes part of a kernel."""

    place: Place
    data: bytes = dataclasses.field(repr=False)

    def add_to(self, plan: PlanBuilder, locate: Locate) -> None:
        module = Module(f"""
        __device__ const unsigned char kData[] = {{{",".join(map(str, self.data))}}};
        __global__ void write_constant(unsigned char* to) {{
          const unsigned at = blockIdx.x * 256 + threadIdx.x;
          if (at < sizeof(kData)) to[at] = kData[at];
        }}""")
        plan.launch(module["write_constant"], grid=ceil_div(len(self.data), 256), block=256, args=[locate(self.place)])


@dataclasses.dataclass(frozen=True)
class DslStep:
    """A call of a CuTe DSL launcher. It takes buffers, an offset in bytes into each, and other integers."""

    name: str
    library: bytes = dataclasses.field(repr=False)
    pointers: tuple[tuple[Place | None, int], ...]
    """With the alignment of each. The offset of a null pointer is -1."""
    numbers: tuple[int, ...]
    workspace_bytes: tuple[int, ...]

    def add_to(self, plan: PlanBuilder, locate: Locate) -> None:
        indices = []
        for place, alignment_bytes in self.pointers:
            buffer = locate(Place(place.allocation)).buffer if place else plan.scratch(0, "uint8")
            plan.require_aligned(buffer, min(alignment_bytes, _MAX_ALIGNMENT_BYTES))
            indices.append(buffer._index)
        offsets = [place.offset_bytes if place else -1 for place, _ in self.pointers]
        workspaces = [plan.scratch(size_bytes, "uint8")._index for size_bytes in self.workspace_bytes]
        numbers = [*offsets, *self.numbers]
        _core.add_host_call(plan._plan, self.name, plan.arch, self.library, indices, numbers, workspaces)


Step: TypeAlias = Zero | Constant | DslStep | TritonStep


@dataclasses.dataclass(frozen=True)
class Scratch:
    """Allocations of one size that are never alive together."""

    size_bytes: int
    allocations: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Program:
    """One pass, forward or backward."""

    inputs: tuple[int, ...]
    """The allocation of each, as for the outputs. An allocation that is both is changed in place."""
    outputs: tuple[int, ...]
    output_specs: tuple[Spec, ...]
    overwritten: frozenset[int]
    """The inputs' allocations that the steps write to."""
    scratch: tuple[Scratch, ...]
    steps: tuple[Step, ...]
    knobs: Knobs
    sm_count: int
    """What the function was told, or 0 if it did not ask."""

    @property
    def aliases(self) -> dict[int, int]:
        return {at: self.outputs.index(each) for at, each in enumerate(self.inputs) if each in self.outputs}

    def add_to(self, plan: PlanBuilder, buffers: Sequence[Buffer]) -> None:
        homes = dict(zip((*self.inputs, *self.outputs), buffers, strict=True))
        aliases = plan._plan.aliases()
        if not aliases.items() <= self.aliases.items():
            raise Unsupported(
                "for these shapes it no longer returns the input that it changes; leave out the signature"
            )
        for at, (allocation, given) in enumerate(zip(self.inputs, buffers, strict=False)):
            if allocation in self.overwritten and at not in aliases:
                if allocation not in self.outputs:
                    homes[allocation] = plan.scratch(given.shape, given.dtype)
                plan.copy(homes[allocation], given)
        for scratch in self.scratch:
            homes |= dict.fromkeys(scratch.allocations, plan.scratch(scratch.size_bytes, "uint8"))
        if self.sm_count:
            # A kernel may count on having all its blocks on the card at once.
            plan.require(
                plan.sm_count >= self.sm_count,
                f"it was recorded for {self.sm_count} SMs, and this card has fewer; record it on this card with "
                "CUBIND_ARCH unset, or give from_torch the sm_count",
            )
        for step in self.steps:
            step.add_to(plan, lambda place: _pointer(homes, place))


def _pointer(homes: Mapping[int, Buffer], place: Place) -> Pointer:
    buffer = homes[place.allocation]
    offset, rest = divmod(place.offset_bytes, buffer.dtype.itemsize)
    if rest:
        raise Unsupported(f"a kernel gets an address in the middle of an element of {buffer}; pass that array as uint8")
    return Pointer(buffer, offset, place.dtype)


@dataclasses.dataclass(frozen=True)
class Gradient:
    """The backward pass takes the saved arrays and then the cotangents."""

    backward: Program
    saved: tuple[int, ...]
    """Positions among the forward pass's inputs and outputs together."""
    cotangents: tuple[int, ...]
    """The forward pass's outputs that have one."""
    inputs: tuple[int, ...]
    """For each output of the backward pass, the input whose gradient it is."""


@dataclasses.dataclass(frozen=True)
class Recording:
    forward: Program
    """Its outputs are the results, and then what only the backward pass needs."""
    results: Structure
    gradient: Gradient | None = None
