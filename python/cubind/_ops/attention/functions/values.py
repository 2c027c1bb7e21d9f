"""The arrays inside a function. Each is only a rule for the node of one element, so what is not read costs nothing."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubind._base.errors import InvalidArgument, Unsupported
from cubind._ops.attention.functions.graph import MAX_INDICES, MAX_NODES, Graph, Node, type_of
from cubind._ops.attention.functions.integers import RANGES, fits

Indices = tuple[Node, ...]
"""One may be negative or out of range: it wraps, and then it is clamped."""


def _binary(kind: str, lowest: str = "bool", reflected: bool = False) -> Callable[[Value, Any], Value]:
    return lambda self, other: apply(kind, *((other, self) if reflected else (self, other)), lowest=lowest)


class Value:
    def __init__(self, graph: Graph, shape: Sequence[Any], dtype: str, at: Callable[[Indices], Node]) -> None:
        self.graph, self.shape, self.at = graph, tuple(shape), functools.cache(at)
        self.type = dtype
        """As `type_of` gives it, or "number" for a Python integer, which takes the type of what it meets."""
        # An error then comes from the step that has caused it, and a long chain needs no deep recursion.
        self.at((graph.constant(0),) * len(self.shape))

    @classmethod
    def scalar(cls, graph: Graph, node: Node, dtype: str | None = None) -> Value:
        own = graph.types[node]
        return cls(graph, (), dtype or {"int": "int32", "long": "int64"}.get(own, own), lambda _: node)

    @classmethod
    def captured(cls, graph: Graph, array: int, shape: Sequence[Any], dtype: str) -> Value:
        if len(shape) > MAX_INDICES:
            raise InvalidArgument(f"it reads an array of {len(shape)} axes, and the limit is {MAX_INDICES}; reshape it")
        own = type_of(dtype)
        stored = "long" if own == "int64" else "int" if own in RANGES else own
        return cls(graph, shape, own, lambda at: graph.add("load", stored, array, *at, within=RANGES.get(own)))

    def beside(self, other: Any) -> Value:
        if isinstance(other, Value):
            return other
        if not isinstance(other, int | float):
            raise InvalidArgument(f"it computes with {other!r:.60}, which is no number")
        return Value.scalar(self.graph, self.graph.constant(other), "number" if type(other) is int else None)

    def to(self, result: str) -> Value:
        if self.type == "number" and result in RANGES and not fits(own := self.graph.range(self.at(())), result):
            raise Unsupported(f"it computes with {own[0]} in {result}, which cannot hold that; cast to a wider type")
        return Value(self.graph, self.shape, result, lambda indices: self.graph.cast(self.at(indices), result))

    __add__, __radd__ = _binary("add", "number"), _binary("add", "number", True)
    __sub__, __rsub__ = _binary("sub", "number"), _binary("sub", "number", True)
    __mul__, __rmul__ = _binary("mul", "number"), _binary("mul", "number", True)
    __truediv__, __rtruediv__ = _binary("div", "float"), _binary("div", "float", True)
    __lt__, __gt__ = _binary("lt", "number"), _binary("lt", "number", True)
    __le__, __ge__ = _binary("le", "number"), _binary("le", "number", True)
    __and__, __or__ = _binary("and"), _binary("or")

    def __neg__(self) -> Value:
        return apply("neg", self, lowest="number")


def _values(operands: Sequence[Any]) -> list[Value]:
    model = next(each for each in operands if isinstance(each, Value))
    return [model.beside(each) for each in operands]


def _broadcast(function: Callable[..., Node], values: Sequence[Value], dtype: str) -> Value:
    graph, rank = values[0].graph, max(len(value.shape) for value in values)
    shape = [1] * rank
    for value in values:
        for axis, size in enumerate(value.shape, rank - len(value.shape)):
            if shape[axis] != 1 and size not in (1, shape[axis]):
                raise InvalidArgument(f"the shapes {[each.shape for each in values]} do not broadcast")
            shape[axis] = shape[axis] if size == 1 else size

    def element(value: Value, indices: Indices) -> Node:
        pairs = zip(value.shape, indices[rank - len(value.shape) :], strict=True)
        return value.at(tuple(graph.constant(0) if size == 1 else index for size, index in pairs))

    return Value(graph, shape, dtype, lambda indices: function(*(element(value, indices) for value in values)))


def common_type(*operands: Any, lowest: str = "bool") -> str:
    """`lowest` is "bool", "number" or "float"."""
    types = {lowest, *(value.type for value in _values(operands))} - {"bool"}
    if "float" in types or not types:
        return "float" if types else "bool"
    return np.result_type(*(types - {"number"} or {"int64"})).name


def apply(kind: str, *operands: Any, lowest: str = "bool") -> Value:
    """One operation on each element, in the operands' common type, or in `lowest` if that is higher."""
    values, common = _values(operands), common_type(*operands, lowest=lowest)
    graph = values[0].graph
    if common == "float" and kind in ("and", "or", "xor", "not", "shl", "shr"):
        raise InvalidArgument("it applies a bitwise operation to a float; convert it to an integer first")
    result = "bool" if kind in ("lt", "le", "eq", "ne") else common
    return _broadcast(functools.partial(graph.compute, kind, common), [value.to(common) for value in values], result)


def where(condition: Any, chosen: Any, other: Any) -> Value:
    condition, chosen, other = _values((condition, chosen, other))
    common = common_type(chosen, other)
    select = functools.partial(condition.graph.compute, "select", common)
    return _broadcast(select, (condition.to("bool"), chosen.to(common), other.to(common)), common)


def in_range(graph: Graph, index: Node, size: Any) -> Node:
    """What a load would make of the index."""
    size = fixed_size(size)
    if (known := graph.integer_at(index)) is not None:
        return graph.constant(max(min(known + size if known < 0 else known, size - 1), 0))
    value = Value.scalar(graph, index)
    return apply("max", apply("min", where(value < 0, value + size, value), size - 1), 0).at(())


def fixed_size(size: Any) -> int:
    """It makes torch.compile specialize on a symbolic one."""
    if not hasattr(size, "__index__") or type(size).__module__.startswith("jax"):
        raise Unsupported(f"it slices or reduces an axis of the symbolic size {size}; give that a fixed size")
    return int(size)


def rearranged(value: Value, shape: Sequence[Any], sources: Sequence[int | None]) -> Value:
    """Each axis of `value` takes the index of that axis of the result, or 0 for None."""
    zero = value.graph.constant(0)
    return Value(
        value.graph,
        shape,
        value.type,
        lambda indices: value.at(tuple(zero if at is None else indices[at] for at in sources)),
    )


def reshaped(value: Value, shape: Sequence[Any]) -> Value:
    kept = iter([axis for axis, size in enumerate(shape) if size != 1])
    if [size for size in shape if size != 1] != [size for size in value.shape if size != 1]:
        raise Unsupported(f"it reshapes {value.shape} to {tuple(shape)}; reshape the array before indexing it")
    return rearranged(value, shape, [None if size == 1 else next(kept) for size in value.shape])


def unsqueezed(value: Value, dim: int) -> Value:
    axis = range(len(value.shape) + 1)[dim]
    return reshaped(value, (*value.shape[:axis], 1, *value.shape[axis:]))


def strided(value: Value, axis: int, start: Any, count: int, step: int = 1) -> Value:
    """`count` entries of one axis. `start` may be a scalar Value."""
    graph = value.graph

    def at(indices: Indices) -> Node:
        index = in_range(graph, indices[axis], count)
        known = graph.integer_at(index)
        moved = value.beside((Value.scalar(graph, index) if known is None else known) * step + start).to("int32")
        return value.at((*indices[:axis], moved.at(()), *indices[axis + 1 :]))

    return Value(graph, (*value.shape[:axis], count, *value.shape[axis + 1 :]), value.type, at)


def _saturated(graph: Graph, node: Node) -> Node:
    if graph.types[node] != "long":
        return node
    return apply("max", apply("min", Value.scalar(graph, node), RANGES["int32"][1]), RANGES["int32"][0]).at(())


def taken(value: Value, axis: int, index: Value) -> Value:
    """The axes of `index` take the place of `axis`."""
    if index.type in ("bool", "float"):
        raise InvalidArgument(f"it indexes with a {index.type}; use an integer")
    index = _broadcast(functools.partial(_saturated, value.graph), [index], "int32")
    end = axis + len(index.shape)
    shape = (*value.shape[:axis], *index.shape, *value.shape[axis + 1 :])
    return Value(value.graph, shape, value.type, lambda at: value.at((*at[:axis], index.at(at[axis:end]), *at[end:])))


def concatenated(values: Sequence[Value], axis: int) -> Value:
    graph, first = values[0].graph, values[0]
    ends = list(itertools.accumulate(fixed_size(value.shape[axis]) for value in values))
    common = common_type(*values)

    def at(indices: Indices) -> Node:
        index = Value.scalar(graph, in_range(graph, indices[axis], ends[-1]))
        known, result = graph.integer_at(index.at(())), None
        for value, start, end in reversed(list(zip(values, [0, *ends], ends, strict=False))):
            if known is None or start <= known < end:
                own = value.beside(index - start if known is None else known - start).at(())
                part = Value.scalar(graph, value.at((*indices[:axis], own, *indices[axis + 1 :]))).to(common)
                result = part if result is None else where(index < end, part, result)
        assert result is not None
        return result.at(())

    return Value(graph, (*first.shape[:axis], ends[-1], *first.shape[axis + 1 :]), common, at)


def stacked(values: Sequence[Value], dim: int) -> Value:
    return concatenated([unsqueezed(value, dim) for value in values], range(len(values[0].shape) + 1)[dim])


def reduced(kind: str, value: Value, axes: Sequence[int], keep: bool = False) -> Value:
    graph, sizes = value.graph, [fixed_size(value.shape[axis]) for axis in axes]
    if not 0 < math.prod(sizes) <= MAX_NODES:
        raise Unsupported(f"it reduces {math.prod(sizes)} elements; reduce a few, or do it beforehand")

    def at(indices: Indices) -> Node:
        elements = []
        for places in itertools.product(*map(range, sizes)):
            fixed = dict(zip(axes, map(graph.constant, places), strict=True))
            elements.append(value.at(tuple(fixed.get(axis, index) for axis, index in enumerate(indices))))
        return functools.reduce(functools.partial(graph.compute, kind, value.type), elements)

    result = Value(graph, [1 if axis in axes else size for axis, size in enumerate(value.shape)], value.type, at)
    return result if keep else reshaped(result, [size for axis, size in enumerate(value.shape) if axis not in axes])
