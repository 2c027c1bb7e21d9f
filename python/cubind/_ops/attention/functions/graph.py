"""The scalar nodes of one function, and their stored form. docs/internals/functions.md describes it."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from cubind._base.errors import InvalidArgument, Unsupported

Node = int
"""A node's place in its graph."""

TYPES = ("bool", "int", "float")
"""In the order of promotion."""

MAX_NODES = 4096
MAX_ARRAYS = 16
MAX_INDICES = 4

_RESULTS = {"lt": "bool", "le": "bool", "eq": "bool", "ne": "bool", "to_int": "int", "to_float": "float"}
_TOO_LONG = f"it takes more than {MAX_NODES} scalar operations; compute more of it beforehand, into an array"


def type_of(dtype: str) -> str:
    """For the name of a dtype."""
    if dtype.startswith(("float", "bfloat")):
        return "float"
    if dtype not in ("bool", "int8", "uint8", "int16", "uint16", "int32", "int64"):
        raise Unsupported(f"it computes in {dtype}; use bool, int32 or float32")
    return "bool" if dtype == "bool" else "int"


class Graph:
    """It leaves types to its caller, and simplifying to C++."""

    def __init__(self) -> None:
        self.nodes: list[tuple[Any, ...]] = []
        """Each is an operation, what is fixed about it, and then its operands."""
        self.types: list[str] = []
        self._places: dict[tuple[Any, ...], Node] = {}

    def add(self, kind: str, result: str, fixed: Any = None, *operands: Node) -> Node:
        node = (kind, fixed, *operands)
        if node not in self._places:
            if len(self.nodes) > 8 * MAX_NODES:
                raise InvalidArgument(_TOO_LONG)
            self._places[node] = len(self.nodes)
            self.nodes.append(node)
            self.types.append(result)
        return self._places[node]

    def apply(self, kind: str, *operands: Node) -> Node:
        return self.add(kind, _RESULTS.get(kind, self.types[operands[-1]]), None, *operands)

    def constant(self, value: Any) -> Node:
        if isinstance(value, float):
            with np.errstate(over="ignore"):
                return self.add("constant", "float", ("float", struct.unpack("i", np.float32(value).tobytes())[0]))
        if not -(2**31) <= value < 2**31:
            raise Unsupported(f"it computes with {value}, and integers have 32 bits")
        result = "bool" if isinstance(value, bool) else "int"
        return self.add("constant", result, (result, int(value)))

    def integer_at(self, node: Node) -> int | None:
        kind, fixed, *_ = self.nodes[node]
        return fixed[1] if kind == "constant" and fixed[0] == "int" else None

    def cast(self, node: Node, result: str) -> Node:
        if self.types[node] == result:
            return node
        if result == "bool":
            return self.apply("ne", node, self.constant(0 if self.types[node] == "int" else 0.0))
        return self.apply(f"to_{result}", node)

    def store(self, result: Node) -> tuple[str, tuple[int, ...]]:
        """The text of what `result` needs, and which arrays it reads, in the text's order."""
        needed = {result}
        for node in range(result, -1, -1):
            if node in needed:
                needed.update(self.nodes[node][2:])
        if len(needed) > MAX_NODES:
            raise InvalidArgument(_TOO_LONG)
        places = {node: place for place, node in enumerate(sorted(needed))}
        arrays: dict[int, str] = {}
        lines = []
        for node in places:
            kind, fixed, *operands = self.nodes[node]
            if kind == "load":
                arrays.setdefault(fixed, f"array {self.types[node]} {len(operands)}")
                fixed = (list(arrays).index(fixed),)
            lines.append(" ".join(map(str, (kind, *(fixed or ()), *map(places.get, operands)))))
        if len(arrays) > MAX_ARRAYS:
            raise InvalidArgument(f"it reads {len(arrays)} arrays, and the limit is {MAX_ARRAYS}; stack some of them")
        return ";".join(["v1", *arrays.values(), *lines]), tuple(arrays)
