"""Lets torch.compile take a call of an op whole. Its later stages run our Python, and see only tensor operations."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, cast

import numpy as np
import torch

from cubind._adapters.torch import private
from cubind._adapters.torch.private import pytree
from cubind._base.containers import Container, leaves_of, map_leaves
from cubind._base.errors import Error
from cubind._base.import_hook import when_imported
from cubind._calls import handles


@dataclasses.dataclass(frozen=True)
class _Static:
    """A value that a graph cannot hold. As a pytree with no leaves, it travels in the structure."""

    value: Any


@dataclasses.dataclass(frozen=True)
class _WithNones:
    """A result in which each None is a _Static."""

    tree: Any


def _hide_nones(tree: Any) -> Any:
    return pytree.tree_map(lambda leaf: _Static(None) if leaf is None else leaf, tree)


def _reveal_nones(tree: Any) -> Any:
    return pytree.tree_map(lambda leaf: None if _is_static(leaf) else leaf, tree, is_leaf=_is_static)


def _is_static(node: Any) -> bool:
    return isinstance(node, _Static)


def register(container: Container) -> None:
    pytree.register_pytree_node(
        container.cls,
        container.flatten,
        lambda children, static: container.rebuild(static, list(children)),
        serialized_type_name=f"cubind.{container.cls.__name__}",
        # A saved program holds them as JSON, which would give a list back.
        to_dumpable_context=list,
        from_dumpable_context=tuple,
        flatten_with_keys_fn=container.flatten_with_keys(pytree.GetAttrKey),
    )


def _call_opaquely(handle: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """torch.compile reads this function, and puts `_call` in its graph."""
    plain_args, plain_kwargs = _for_a_graph((args, kwargs))
    result = _call(handle, plain_args, plain_kwargs, _sizes_in((args, kwargs)))
    if isinstance(result, _Static):
        kind, message = result.value
        raise kind(message)
    return _reveal_nones(result.tree) if isinstance(result, _WithNones) else result


def _call(handle: str, args: tuple[Any, ...], kwargs: dict[str, Any], sizes: list[Any]) -> Any:
    remaining = iter(sizes)

    def restore(instance: Any, field: str) -> Any:
        return next(remaining) if _is_size(instance, field) else getattr(instance, field)

    args, kwargs = map_leaves(_reveal, (args, kwargs), restore)
    try:
        result = _run(handle, args, kwargs)
    except Error as error:
        if not private.is_making_a_graph():
            raise
        # torch.compile would drop the message of an error that is raised here.
        return _Static((type(error), str(error)))
    return _WithNones(_hide_nones(result)) if any(leaf is None for leaf in pytree.tree_leaves(result)) else result


def _run(handle: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """After a graph break `_call` is an ordinary function, and torch.compile would read on into our Python."""
    return handles.functions[handle](*args, **kwargs)


def _for_a_graph(arguments: Any) -> Any:
    devices = [leaf.device for leaf in leaves_of(arguments, _constant_field) if isinstance(leaf, torch.Tensor)]

    def convert(value: Any) -> Any:
        # torch.compile refuses to ask whether a tensor is an instance of a class with a metaclass, such as Enum.
        if isinstance(value, torch.Tensor):
            return value
        # Here a NumPy scalar, which may be an attribute, passes for an array too.
        if isinstance(value, np.ndarray) and value.ndim > 0 and devices:
            return torch.from_numpy(value).to(devices[0], copy=True)
        if _is_node(value):
            return _hide_nones(value)
        return _Static(value) if value is None or isinstance(value, (enum.Enum, type, np.dtype)) else value

    return map_leaves(convert, arguments, _constant_field)


def _is_node(value: Any) -> bool:
    """Of a pytree that `map_leaves` does not go through."""
    return isinstance(value, tuple) or type(value) in pytree.SUPPORTED_NODES


def _is_size(instance: Any, field: str) -> bool:
    """A private number is a size that a mask was built for. It is only compared, so it may stay symbolic."""
    return field.startswith("_") and isinstance(getattr(instance, field), int)


def _sizes_in(arguments: Any) -> list[Any]:
    sizes: list[Any] = []

    def note(instance: Any, field: str) -> None:
        if _is_size(instance, field):
            sizes.append(getattr(instance, field))

    map_leaves(lambda leaf: leaf, arguments, note)
    return sizes


def _constant_field(instance: Any, field: str) -> Any:
    """A structure cannot hold a symbolic number, so sizes travel beside it."""
    value = getattr(instance, field)
    if not isinstance(value, int):
        return value
    return 0 if _is_size(instance, field) else torch.fx.experimental.symbolic_shapes.guard_scalar(value)


def _reveal(value: Any) -> Any:
    if isinstance(value, _Static):
        return value.value
    if _is_node(value):
        return _reveal_nones(value)
    # Taking a symbolic number's value makes torch.compile compile again for another.
    for symbolic, plain in ((torch.SymInt, int), (torch.SymFloat, float), (torch.SymBool, bool)):
        if isinstance(value, symbolic):
            return plain(cast(Any, value))
    return value


def _install() -> None:
    global _call, _run
    _run = torch.compiler.disable(_run)
    _call = private.nonstrict_trace(_call)
    register(Container(_Static, (), ("value",)))
    register(Container(_WithNones, ("tree",), ()))
    handles.call_opaquely = _call_opaquely
    handles.call_unread = torch.compiler.disable(lambda function, *args: function(*args))
    handles.is_compiling = torch.compiler.is_dynamo_compiling


# Importing it takes seconds, which a program that never compiles should not pay.
when_imported(private.COMPILER_MODULE, _install)
