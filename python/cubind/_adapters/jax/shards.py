"""Chooses the mesh axes that cut each dimension of a product or a cast, from those that cut its operands."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from cubind import _core
from cubind._base.spec import Spec, to_core

Names = tuple[Any, ...]
"""The mesh axes that shard one dimension, outermost first."""


@dataclasses.dataclass(frozen=True)
class Factor:
    """Dimensions that are cut together."""

    parts: int
    """The number of shards must divide it. 0 allows any."""
    axes: Sequence[int | None]
    """Of the inputs, and then the outputs. An input that lacks it is shared, and such an output is summed."""


@dataclasses.dataclass(frozen=True)
class Operand:
    name: str
    spec: Spec
    sharding: Sequence[Names]


class Shards:
    """It follows XLA's choices for its own product. What it gathers beyond those is a fallback."""

    def __init__(
        self, factors: Sequence[Factor], inputs: Sequence[Operand], outputs: Sequence[Operand], sizes: Mapping[Any, int]
    ) -> None:
        self._factors, self._inputs, self._operands, self._sizes = factors, inputs, [*inputs, *outputs], sizes
        self.input_count = len(inputs)
        self._names: list[Names] = [()] * len(factors)
        self._reasons: list[str] = []
        sums = [at for at, factor in enumerate(factors) if self._is_summed(factor)]
        for at in sums:
            first, *others = self._offers(at, range(len(inputs)))
            if others and all(other == first for other in others):
                self._take(at, first)
        for at in (at for at in range(len(factors)) if at not in sums or not self._is_product(factors[at])):
            # XLA weighs whether to gather one operand of a product or the other, and shows its choice in the result.
            order = list(range(len(self._operands)))
            if None in factors[at].axes[: len(inputs)] and sums:
                order = order[len(inputs) :] + order[: len(inputs)]
            for names in self._offers(at, order):
                self._take(at, names)
        for at in sums:
            if self._summing_moves_less(at):
                for names in self._offers(at, range(len(inputs))):
                    self._take(at, names)
        self._note_uncut()

    def sharding_of(self, operand: int) -> list[Names]:
        sharding: list[Names] = [()] * self._operands[operand].spec.ndim
        for factor, names in zip(self._factors, self._names, strict=True):
            if (axis := factor.axes[operand]) is not None:
                sharding[axis] = names
        return sharding

    def names_along(self, factor: int) -> Names:
        return self._names[factor]

    def sharding_after_sum(self) -> list[Names]:
        """Of the first output. Where the first input had to give up a mesh axis to the sum, the output gets it back."""
        sharding, summed = self.sharding_of(self.input_count), self.summed_over(self.input_count)
        for factor, names in zip(self._factors, self._names, strict=True):
            source, axis = factor.axes[0], factor.axes[self.input_count]
            if source is not None and axis is not None:
                offer = self._inputs[0].sharding[source]
                if tuple(name for name in offer if name not in summed) == names:
                    sharding[axis] = offer
        return sharding

    def summed_over(self, operand: int) -> Names:
        pairs = zip(self._factors, self._names, strict=True)
        return tuple(name for factor, names in pairs if factor.axes[operand] is None for name in names)

    def report(self, op: str, settings: _core.PlanSettings) -> None:
        if self._reasons:
            operands = [(each.name, to_core(each.spec)) for each in self._inputs]
            _core.report_fallback(op, operands, "gathering", list(dict.fromkeys(self._reasons)), settings)

    def _is_summed(self, factor: Factor) -> bool:
        return None in factor.axes[len(self._inputs) :]

    def _is_product(self, factor: Factor) -> bool:
        """Unlike the rows of a cast that also sums them, it is in no output."""
        return all(axis is None for axis in factor.axes[len(self._inputs) :])

    def _offers(self, at: int, order: Sequence[int]) -> list[Names]:
        axes = self._factors[at].axes
        return [self._operands[each].sharding[axis] for each in order if (axis := axes[each]) is not None]

    def _count(self, names: Names) -> int:
        return math.prod(self._sizes[name] for name in names)

    def _take(self, at: int, offer: Names) -> None:
        if self._names[at]:
            return
        names = tuple(name for name in offer if not any(name in taken for taken in self._names))
        factor = self._factors[at]
        if factor.parts % self._count(names) != 0:
            for operand, axis in zip(self._inputs, factor.axes, strict=False):
                if axis is not None and operand.sharding[axis] == offer:
                    self._blame(operand, axis, "its blocks would cross them; give each shard whole blocks")
                    break
        while factor.parts % self._count(names) != 0:
            names = names[:-1]
        self._names[at] = names

    def _summing_moves_less(self, at: int) -> bool:
        """Than gathering the operands that are cut along it. An all-reduce moves its array twice."""

        def local_bytes(operand: int) -> float:
            spec = self._operands[operand].spec
            size = math.prod(dim if isinstance(dim, int) else 1 << 20 for dim in spec.shape) * spec.dtype.itemsize
            return float(size / math.prod(map(self._count, self.sharding_of(operand))))

        axes = enumerate(self._factors[at].axes[: len(self._inputs)])
        cut = [each for each, axis in axes if axis is not None and self._inputs[each].sharding[axis]]
        return 2 * local_bytes(len(self._inputs)) <= sum(map(local_bytes, cut))

    def _note_uncut(self) -> None:
        """An axis that cuts another dimension of the call is gathered by XLA's product too."""
        for at, operand in enumerate(self._inputs):
            for axis, names in enumerate(operand.sharding):
                is_idle = any(all(name not in taken for taken in self._names) for name in names)
                has_factor = any(factor.axes[at] == axis for factor in self._factors)
                if is_idle and not has_factor and self._count(names) > 1 and operand.spec.ndim > 1:
                    self._blame(operand, axis, "it cannot be cut there; shard another axis, or in whole blocks")

    def _blame(self, operand: Operand, axis: int, why: str) -> None:
        shards = self._count(operand.sharding[axis])
        self._reasons.append(f"axis {axis} of {operand.name} is in {shards} shards, but {why}")
