"""What a user has declared of an op, and what its signature and aliases mean for the arrays of one call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from cubind import _core
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array
from cubind._calls.invocation import Placement
from cubind._calls.knobs import Config, Knobs
from cubind._op.structure import Structure

PlanFunction: TypeAlias = Callable[..., None]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Definition:
    """All that an op's Plans depend on. With each fallback the op gets a new one, which no cache has seen."""

    name: str
    plan_functions: tuple[PlanFunction, ...]
    operand_names: tuple[str, ...]
    outputs: Callable[..., Any]
    reference: Callable[..., Any] | None = None
    signature: _core.OpSignature | None = None
    aliases: Mapping[int, int] = dataclasses.field(default_factory=dict)
    knobs: Knobs = dataclasses.field(default_factory=dict)
    knob_defaults: Config = dataclasses.field(default_factory=dict)
    placed: Callable[[list[Any], list[Any]], tuple[PlanFunction, Placement]] | None = None
    """From the specs of the inputs and outputs: where XLA should put them, and the plan function that relies on it."""
    takes_shards: bool = True
    """False if it plans only for known sizes, so that XLA has to give it whole arrays."""
    original: Callable[[Sequence[Array]], list[Array]] | None = None
    """As `Invocation.original`."""

    def names(self, count: int) -> list[str]:
        """Of the first operands, even of those that the plan function takes as `*args`."""
        return [*self.operand_names, *(f"operand{at}" for at in range(len(self.operand_names), count))][:count]

    def array_names(self, *sides: Structure) -> list[str]:
        operands = [operand for side in sides for operand in side.operands]
        pairs = zip(self.names(len(operands)), operands, strict=True)
        return [each for name, operand in pairs for each in operand.names(name)]

    def signature_for(self, inputs: Structure, result: Structure | None = None) -> _core.OpSignature | None:
        """With an entry for each array."""
        if self.signature is None or (inputs.is_flat and (result is None or result.is_flat)):
            return self.signature
        input_count, output_count = self.signature.counts
        outputs = [] if result is None else self._entries(result, output_count, "outputs")
        return self.signature.select(self._entries(inputs, input_count, "inputs"), outputs)

    def _entries(self, side: Structure, count: int, role: str) -> list[int]:
        if count == len(side.operands):
            return [at for at, operand in enumerate(side.operands) for _ in range(operand.count)]
        if count == len(side.slots()):
            return [at for at, is_array in enumerate(side.slots()) if is_array]
        raise InvalidArgument(
            f"{self.name}: the signature has {count} {role}, but they are {side}; "
            "give an entry to each of them, or to each array and None inside them"
        )

    def __repr__(self) -> str:
        return f"{self.name}{self.plan_functions}"


def flat_aliases(name: str, aliases: Mapping[int, int], inputs: Structure, result: Structure) -> dict[int, int]:
    """By the positions of arrays, and not of operands."""
    found: dict[int, int] = {}
    for at, output in aliases.items():
        if at >= len(inputs.operands) or output >= len(result.operands):
            raise InvalidArgument(
                f"{name}: aliases is {aliases}, but there are {len(inputs.operands)} inputs and "
                f"{len(result.operands)} outputs; count each from 0"
            )
        source = inputs.operands[at]
        where = f"{name}: output {output}, which aliases input {at},"
        targets = source.leaves_of(result.operands[output].build(result.positions()[output]), where)
        if not all(type(target) is int for target in targets):
            raise InvalidArgument(f"{where} has {result.operands[output]} where it needs {source}; * is an array")
        found.update(zip(inputs.positions()[at], targets, strict=True))
    return found
