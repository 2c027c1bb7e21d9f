"""Pytrees of any framework. An op's Plan and its framework see only the arrays; its own functions see the trees."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from cubind._adapters import frameworks
from cubind._base.containers import CONTAINERS
from cubind._base.errors import InvalidArgument
from cubind._base.spec import is_shaped

MAX_DEPTH = 32
_LEAF, _NONE = "*", "None"


@dataclasses.dataclass(frozen=True)
class Structure:
    """A tree without its leaves. None is a tree that has none, and a dict's entries are in the order of their keys."""

    kind: Any
    """_LEAF, _NONE, a class that cubind knows, or a framework's own description of one node."""
    static: tuple[Any, ...] = ()
    children: tuple[Structure, ...] = ()

    @functools.cached_property
    def count(self) -> int:
        """Of its leaves."""
        return 1 if self.kind == _LEAF else sum(child.count for child in self.children)

    @property
    def is_flat(self) -> bool:
        """True for one leaf, or a tuple of them."""
        return all(child == LEAF for child in self.operands)

    @property
    def needs_a_framework(self) -> bool:
        """True if only JAX or PyTorch can see into one of its nodes."""
        return not isinstance(self.kind, str | type) or any(child.needs_a_framework for child in self.children)

    @property
    def operands(self) -> tuple[Structure, ...]:
        """A tuple stands for several, and anything else for one."""
        return self.children if isinstance(self.kind, type) and issubclass(self.kind, tuple) else (self,)

    def positions(self) -> list[range]:
        """For each operand, those of its leaves."""
        ranges = [range(0)]
        for operand in self.operands:
            ranges.append(range(ranges[-1].stop, ranges[-1].stop + operand.count))
        return ranges[1:]

    def slots(self) -> list[bool]:
        """In order, True for each leaf and False for each None."""
        if self.kind in (_LEAF, _NONE):
            return [self.kind == _LEAF]
        return [slot for child in self.children for slot in child.slots()]

    def names(self, name: str) -> list[str]:
        """Of its leaves, as in "weights.bias"."""
        if self.kind == _LEAF:
            return [name]
        labels = self.static if self.kind is dict else getattr(self.kind, "_fields", ())
        labels = CONTAINERS[self.kind].arrays if self.kind in CONTAINERS else labels
        if not labels or not all(isinstance(label, str) and label.isidentifier() for label in labels):
            labels = range(len(self.children))
        return [
            each for label, child in zip(labels, self.children, strict=True) for each in child.names(f"{name}.{label}")
        ]

    def build(self, leaves: Iterable[Any]) -> Any:
        return self._build(iter(leaves))

    def build_operands(self, leaves: Iterable[Any]) -> list[Any]:
        remaining = iter(leaves)
        return [operand._build(remaining) for operand in self.operands]

    def leaves_of(self, tree: Any, where: str, covers: Callable[[Any], bool] | None = None) -> list[Any]:
        """A list may stand for a tuple. A value that `covers` accepts stands for each leaf of any part."""
        if self.kind == _LEAF or (covers and (self.kind == _NONE or covers(tree))):
            return [tree] * self.count
        kind, static, children = _open(tree, where)
        is_sequence = all(isinstance(each, type) and issubclass(each, tuple | list) for each in (kind, self.kind))
        if (kind != self.kind and not is_sequence) or static != self.static or len(children) != len(self.children):
            raise InvalidArgument(f"{where} has {flatten(tree, where)[1]} where it needs {self}; * is an array")
        pairs = zip(self.children, children, strict=True)
        return [leaf for structure, child in pairs for leaf in structure.leaves_of(child, where, covers)]

    def _build(self, leaves: Iterator[Any]) -> Any:
        kind = self.kind
        if kind in (_LEAF, _NONE):
            return next(leaves) if kind == _LEAF else None
        children = [child._build(leaves) for child in self.children]
        if kind is dict:
            return dict(zip(self.static, children, strict=True))
        if kind in CONTAINERS:
            return CONTAINERS[kind].rebuild(self.static, children)
        if isinstance(kind, type):
            return kind(children) if kind in (tuple, list) else kind(*children)
        return kind.unflatten(children)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without `count`, since the pickle is part of keys, which must not depend on what was asked before."""
        return Structure, (self.kind, self.static, self.children)

    def __str__(self) -> str:
        children = list(map(str, self.children))
        if self.kind is dict:
            return "{" + ", ".join(f"{key!r}: {child}" for key, child in zip(self.static, children, strict=True)) + "}"
        if self.kind in (_LEAF, _NONE):
            return str(self.kind)
        name = "" if self.kind in (tuple, list) else getattr(self.kind, "__name__", self.kind)
        return f"{name}({', '.join(children)})"


LEAF = Structure(_LEAF)


def flat(count: int) -> Structure:
    return Structure(tuple, (), (LEAF,) * count)


def flatten(tree: Any, where: str) -> tuple[list[Any], Structure]:
    """Whatever is no pytree is a leaf."""
    leaves: list[Any] = []
    return leaves, _describe(tree, where, leaves, 0)


def _describe(tree: Any, where: str, leaves: list[Any], depth: int) -> Structure:
    kind, static, children = _open(tree, where)
    if kind == _LEAF:
        leaves.append(tree)
        return LEAF
    if depth > MAX_DEPTH:
        raise InvalidArgument(f"{where} is nested more than {MAX_DEPTH} deep, or holds itself; pass a flatter tree")
    return Structure(kind, static, tuple([_describe(child, where, leaves, depth + 1) for child in children]))


def _open(node: Any, where: str) -> tuple[Any, tuple[Any, ...], Sequence[Any]]:
    cls = type(node)
    if cls in (tuple, list) or (isinstance(node, tuple) and hasattr(cls, "_fields") and not is_shaped(node)):
        return cls, (), node
    if cls in CONTAINERS:
        children, static = CONTAINERS[cls].flatten(node)
        return cls, static, children
    if node is None or is_shaped(node):
        return _NONE if node is None else _LEAF, (), ()
    if cls is dict:
        try:
            keys = tuple(sorted(node))
        except TypeError:
            raise InvalidArgument(
                f"{where} has a dict with the keys {list(node)}; use keys that can be sorted"
            ) from None
        return dict, keys, [node[key] for key in keys]
    for adapter in list(frameworks.loaded.values()):
        if opened := adapter.open_node(node):
            return opened[1], (), opened[0]
    return (tuple, (), node) if isinstance(node, tuple | list) else (_LEAF, (), ())
