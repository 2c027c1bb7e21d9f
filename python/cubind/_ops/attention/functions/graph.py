"""The scalar nodes of one function, and their stored form. docs/internals/functions.md describes it."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from cubind._base.errors import InvalidArgument, Unsupported
from cubind._ops.attention.functions.integers import RANGES, Range, fits, range_of

Node = int
"""A node's place in its graph."""

MAX_NODES = 4096
MAX_ARRAYS = 16
MAX_INDICES = 4

_RESULTS = dict.fromkeys(("lt", "le", "eq", "ne"), "bool") | {f"to_{name}": name for name in ("int", "long", "float")}
_WHOLE = {"bool": (0, 1), "int": RANGES["int32"], "long": RANGES["int64"]}
_TOO_LONG = f"it takes more than {MAX_NODES} scalar operations; compute more of it beforehand, into an array"


def type_of(dtype: str) -> str:
    """For the name of a dtype: "bool", "float", or a key of RANGES."""
    if dtype == "float64":
        raise Unsupported("it computes in float64, and floats have 32 bits; cast that to float32 yourself")
    if dtype.startswith(("float", "bfloat")):
        return "float"
    if dtype != "bool" and dtype not in RANGES:
        raise Unsupported(f"it computes in {dtype}; use bool, int32, int64 or float32")
    return dtype


class Graph:
    """It leaves simplifying to C++."""

    def __init__(self) -> None:
        self.nodes: list[tuple[Any, ...]] = []
        """Each is an operation, what is fixed about it, and then its operands."""
        self.types: list[str] = []
        """Those of the stored form: "bool", "int", "long" or "float"."""
        self._ranges: dict[Node, Range] = {}
        self._places: dict[tuple[Any, ...], Node] = {}

    def add(self, kind: str, result: str, fixed: Any = None, *operands: Node, within: Range | None = None) -> Node:
        node = (kind, fixed, *operands)
        if node not in self._places:
            if len(self.nodes) > 8 * MAX_NODES:
                raise InvalidArgument(_TOO_LONG)
            self._places[node] = len(self.nodes)
            self.nodes.append(node)
            self.types.append(result)
        if within is not None and fits(within, "int64" if result == "long" else "int32"):
            self._ranges[self._places[node]] = within
        return self._places[node]

    def range(self, node: Node) -> Range:
        return self._ranges.get(node) or _WHOLE[self.types[node]]

    def apply(self, kind: str, *operands: Node, within: Range | None = None) -> Node:
        """On operands that have the types which the stored form asks for."""
        return self.add(kind, _RESULTS.get(kind, self.types[operands[-1]]), None, *operands, within=within)

    def compute(self, kind: str, dtype: str, *operands: Node) -> Node:
        """As a framework does in a type that `type_of` gives."""
        if dtype not in RANGES:
            return self.apply(kind, *operands)
        exact = (0, 1) if kind in _RESULTS else range_of(kind, *map(self.range, operands))
        if dtype == "int64" and (not fits(exact, "int32") or any(self.types[node] == "long" for node in operands)):
            operands = tuple(self._convert(node, "long") if self.types[node] == "int" else node for node in operands)
        if kind == "ushr" and dtype in ("int8", "int16"):
            operands = self.cast(operands[0], f"u{dtype}"), operands[1]
        result = self.apply(kind, *operands, within=exact)
        return result if kind in _RESULTS else self.cast(result, dtype)

    def constant(self, value: Any) -> Node:
        if isinstance(value, float):
            with np.errstate(over="ignore"):
                return self.add("constant", "float", ("float", struct.unpack("i", np.float32(value).tobytes())[0]))
        exact = int(value), int(value)
        if fits(exact, "int32"):
            result = "bool" if isinstance(value, bool) else "int"
            return self.add("constant", result, (result, int(value)), within=exact)
        if not fits(exact, "int64"):
            raise Unsupported(f"it computes with {value}, and integers have at most 64 bits")
        low, high = struct.unpack("<ii", struct.pack("<Q", (value + (value & 2**31) * 2) % 2**64))
        low, high, width = (self._convert(self.constant(each), "long") for each in (low, high, 32))
        return self.apply("add", self.apply("shl", high, width), low, within=exact)

    def integer_at(self, node: Node) -> int | None:
        kind, fixed, *_ = self.nodes[node]
        return fixed[1] if kind == "constant" and fixed[0] == "int" else None

    def cast(self, node: Node, dtype: str) -> Node:
        """To a type that `type_of` gives. Integers wrap."""
        own = self.types[node]
        if dtype == "bool" and own != "bool":
            zero = self.constant(0.0 if own == "float" else 0)
            return self.apply("ne", node, self._convert(zero, own))
        if dtype not in RANGES:
            return self._convert(node, dtype)
        is_wide = dtype == "int64" and (own == "float" or not fits(self.range(node), "int32"))
        node = self._convert(node, "long" if is_wide else "int")
        if fits(self.range(node), dtype):
            return node
        low, high = RANGES[dtype]
        bits = self.apply("and", self.apply("sub", node, self.constant(low)), self.constant(high - low))
        return self.apply("add", bits, self.constant(low), within=RANGES[dtype])

    def _convert(self, node: Node, result: str) -> Node:
        own = self.types[node]
        keeps_range = "float" not in (own, result)
        return (
            node
            if own == result
            else self.apply(f"to_{result}", node, within=self.range(node) if keeps_range else None)
        )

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
