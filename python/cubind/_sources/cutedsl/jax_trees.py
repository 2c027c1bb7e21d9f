"""Reads the pytrees that `cutlass_call` is given: of specs, and of aliases."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from cubind._base.errors import InvalidArgument
from cubind._sources.cutedsl.tensors import TensorSpec, is_spec, to_spec


def specs_for(operands: Sequence[Any], given: Any, where: str) -> list[TensorSpec]:
    """One for each array. `given` has one for each array too, or one for each array and None."""
    slots = jax.tree.leaves(operands, is_leaf=lambda node: node is None)
    count = sum(slot is not None for slot in slots)
    specs: list[Any]
    specs = [None] * count if given is None else jax.tree.leaves(given, is_leaf=lambda x: is_spec(x) or _is_mode(x))
    if len(specs) != count:
        pairs = list(zip(slots, specs, strict=False))
        if len(specs) != len(slots) or any(slot is None and spec is not None for slot, spec in pairs):
            raise InvalidArgument(
                f"{where} has {len(specs)} entries for {count} tensors; give each one, and None for an absent one"
            )
        specs = [spec for slot, spec in pairs if slot is not None]
    return [TensorSpec(mode=tuple(spec)) if _is_mode(spec) else to_spec(spec, where) for spec in specs]


def _is_mode(node: Any) -> bool:
    return isinstance(node, tuple | list) and bool(node) and all(isinstance(axis, int) for axis in node)


@dataclasses.dataclass(frozen=True)
class Arguments:
    """Makes a launcher's arguments of its tensors."""

    tree: Any

    def __call__(self, tensors: list[Any]) -> Sequence[Any]:
        return tuple(self.tree.unflatten(tensors))


def resolve_aliases(
    inputs: Sequence[Any], outputs: Sequence[Any], aliases: Mapping[Any, Any], name: str
) -> tuple[dict[int, int], Arguments]:
    """The aliases by the positions of arrays, and the arguments that are left without the aliased outputs."""
    sources, targets = _numbered(inputs), _numbered(outputs)
    found: list[tuple[int, int]] = []
    for source, target in aliases.items():
        where = f"{name}: input_output_aliases maps {source} to {target}"
        (first, first_tree), (second, second_tree) = _part(sources, source, where), _part(targets, target, where)
        if first_tree != second_tree:
            raise InvalidArgument(f"{where}, but they are {first_tree} and {second_tree}; pair up equal trees")
        found += zip(first, second, strict=True)
    taken = {target for _, target in found}
    if len(taken) < len(found) or len(dict(found)) < len(found):
        raise InvalidArgument(f"{name}: input_output_aliases is {aliases}; name each array once")
    kept = [output for at, output in enumerate(targets) if at not in aliases.values()]
    kept = jax.tree.map(lambda at: None if at in taken else at, kept)
    return dict(found), Arguments(jax.tree.structure((*sources, *kept)))


def _numbered(operands: Sequence[Any]) -> tuple[Any, ...]:
    tree: Any = jax.tree.structure(tuple(operands))
    return tuple(tree.unflatten(range(tree.num_leaves)))


def _part(operands: tuple[Any, ...], key: Any, where: str) -> tuple[list[int], Any]:
    parts: dict[Any, Any] = dict(enumerate(operands))
    parts.update(jax.tree.leaves_with_path(operands, is_leaf=lambda node: node is None))
    if isinstance(key, bool) or key not in parts:
        raise InvalidArgument(f"{where}, but there is no {key}; give a position from 0, or the key path of an array")
    return jax.tree.flatten(parts[key])
