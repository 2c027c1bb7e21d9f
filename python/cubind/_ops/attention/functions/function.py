"""A function as the ops take it."""

from __future__ import annotations

import dataclasses

from cubind._adapters.frameworks import adapter_of, container
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array
from cubind._ops.attention.functions.graph import Graph, Node
from cubind._ops.attention.functions.values import Value

ARGUMENTS = {"score_mod": ("score", "batch", "head", "query", "key"), "mask_mod": ("batch", "head", "query", "key")}
"""By the role of a function, the leaves that it is called with."""


@container(arrays=("arrays",), static=("text",))
@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    arrays: tuple[Array, ...]
    text: str

    def reads(self, leaf: str) -> bool:
        return leaf in self.text.split(";")

    def operands(self, role: str) -> dict[str, Array]:
        return {f"{role.removesuffix('mod')}array{at}": array for at, array in enumerate(self.arrays)}

    def with_own_arrays(self) -> Function:
        """For a mask, whose lists would not follow a later change of the caller's arrays."""
        return Function(tuple(adapter_of(x).copy(adapter_of(x).stop_gradient(x)) for x in self.arrays), self.text)

    def both(self, other: Function) -> Function:
        """The mask that shows what this one and `other` both show."""
        graph, results, arrays = Graph(), [], self.arrays + other.arrays
        for function, first in ((self, 0), (other, len(self.arrays))):
            lines = [line.split() for line in function.text.split(";")[1:]]
            nodes: list[int] = []
            for kind, *words in lines[len(function.arrays) :]:
                if kind == "constant":
                    nodes.append(graph.add(kind, "", (words[0], int(words[1]))))
                    continue
                array = int(words.pop(0)) if kind == "load" else None
                fixed = ("", None) if array is None else (lines[array][1], first + array)
                nodes.append(graph.add(kind, *fixed, *(nodes[int(word)] for word in words)))
            results.append(nodes[-1])
        text, used = graph.store(graph.apply("and", *results))
        return Function(tuple(arrays[at] for at in used), text)


def arguments_of(graph: Graph, role: str) -> list[Value]:
    def leaf(name: str) -> Node:
        if name == "score":
            return graph.add(name, "float")
        # The longest sequence is that of a ring, with its padding.
        return graph.add(name, "int", within=(0, 2**31 - 1 if name in ("batch", "head") else 3 * 2**29))

    return [Value.scalar(graph, leaf(name)) for name in ARGUMENTS[role]]


def store(graph: Graph, role: str, result: object) -> tuple[str, tuple[int, ...]]:
    """As `Graph.store`, for what a function has returned."""
    if isinstance(result, int | float):
        result = Value.scalar(graph, graph.constant(result))
    if not isinstance(result, Value) or any(size != 1 for size in result.shape):
        shown = f"an array of shape {result.shape}" if isinstance(result, Value) else f"{result!r:.60}"
        raise InvalidArgument(f"it returns {shown}; return one value")
    if role == "mask_mod" and result.type != "bool":
        raise InvalidArgument(f"it returns a number of type {result.type}; return a bool, as a comparison gives")
    node = result.at((graph.constant(0),) * len(result.shape))
    return graph.store(node if role == "mask_mod" else graph.cast(node, "float"))
