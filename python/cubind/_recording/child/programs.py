"""Makes a Program of a stretch of the tape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from cubind._base.spec import Spec
from cubind._calls.knobs import Knobs
from cubind._recording.child import tape
from cubind._recording.child.torch_cuda import Properties
from cubind._recording.program import Program, Scratch


def program_of(steps: range, inputs: Sequence[int], outputs: Mapping[int, Spec], knobs: Knobs) -> Program:
    entries = [tape.entries[at] for at in steps]
    return Program(
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        output_specs=tuple(outputs.values()),
        overwritten=frozenset(inputs) & frozenset().union(*(entry.written for entry in entries)),
        scratch=_scratch(steps, {*inputs, *outputs}),
        steps=tuple(entry.step for entry in entries),
        knobs=knobs,
        sm_count=Properties.told_sm_count,
    )


def _scratch(steps: range, operands: set[int]) -> tuple[Scratch, ...]:
    """Memory is used again once its tensors are gone, as under PyTorch's allocator."""
    groups: list[list[tape.Allocation]] = []
    placed = set(operands)
    for at in steps:
        for allocation in (tape.allocations[index] for index in sorted(tape.entries[at].used - placed)):
            free = (g for g in groups if g[-1].size_bytes == allocation.size_bytes and g[-1].last_step < at)
            if (group := next(free, None)) is None:
                groups.append(group := [])
            group.append(allocation)
            placed.add(allocation.index)
    return tuple(Scratch(group[0].size_bytes, tuple(each.index for each in group)) for group in groups)
