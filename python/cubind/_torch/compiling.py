"""Lets torch.compile take a call of an op whole. Its later stages run our Python, and see only tensor operations."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import _pytree as pytree

from cubind import _entry
from cubind._containers import Container, map_leaves
from cubind._import_hook import when_imported


def register(container: Container) -> None:
    def flatten(instance: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children = [getattr(instance, field) for field in container.arrays]
        return children, tuple(getattr(instance, field) for field in container.static)

    def flatten_with_keys(instance: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, static = flatten(instance)
        return [
            (pytree.GetAttrKey(field), child) for field, child in zip(container.arrays, children, strict=True)
        ], static

    pytree.register_pytree_node(
        container.cls,
        flatten,
        lambda children, static: container.rebuild(static, list(children)),
        serialized_type_name=f"cubind.{container.cls.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


def _call(handle: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_leaves(_static, (args, kwargs))
    return _entry.functions[handle](*args, **kwargs)


def _static(value: Any) -> Any:
    """Taking a symbolic number's value makes torch.compile compile again for another."""
    for symbolic, plain in ((torch.SymInt, int), (torch.SymFloat, float), (torch.SymBool, bool)):
        if isinstance(value, symbolic):
            return plain(value)
    return value


def _install() -> None:
    _entry.call_opaquely = torch._dynamo.nonstrict_trace(_call)
    _entry.is_compiling = torch.compiler.is_dynamo_compiling


# Importing it takes seconds, which a program that never compiles should not pay.
when_imported("torch._dynamo", _install)
