"""Chooses the adapter for a call's arrays. No framework is imported until the user has imported it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from cubind import _core
from cubind._errors import Error, InvalidArgument
from cubind._import_hook import when_imported
from cubind._invocation import Invocation
from cubind._spec import Array, Spec

Class = TypeVar("Class", bound=type)

XLA_TARGETS = (_core.xla_gpu_target()[0], _core.xla_cpu_target()[0])
"""The names of cubind's custom calls, which `jax.export` must be told to allow."""


class Adapter(Protocol):
    """The functions of an adapter module."""

    xp: ModuleType
    """The framework's NumPy-like namespace."""

    def call(self, invocation: Invocation, inputs: Sequence[Array]) -> list[Array]: ...

    def specs_of(self, arrays: Sequence[Array]) -> list[Spec]: ...

    def with_gradient(
        self, function: Callable[..., Any], forward: Callable[..., Any], backward: Callable[..., Any]
    ) -> Callable[..., Any]:
        """`function` of arrays, with a gradient in the convention of `jax.custom_vjp`."""


def adapter_for(op: str, operands: Mapping[str, Array]) -> Adapter:
    """NumPy arrays go along with any framework's."""
    jax = sys.modules.get("jax")
    name = "_numpy" if operands else "_jax"
    for operand, array in operands.items():
        if isinstance(array, np.ndarray | np.generic):
            continue
        if not isinstance(array, getattr(jax, "Array", ())):
            raise InvalidArgument(f"{op}: {operand} is a {type(array).__name__}; pass a JAX or NumPy array")
        name = "_jax"
    return load_adapter(name)


def load_adapter(name: str) -> Adapter:
    try:
        return cast(Adapter, sys.modules.get(f"cubind.{name}") or importlib.import_module(f"cubind.{name}"))
    except (ImportError, AttributeError) as error:
        framework = sys.modules.get(name[1:])
        where = list(getattr(framework, "__path__", ())) or "nowhere"
        raise Error(
            f"cubind cannot use {name[1:]}, which comes from {where}: {error}; install a supported version, "
            "and rename any folder of your own that has its name"
        ) from error


def container(arrays: Sequence[str], static: Sequence[str] = ()) -> Callable[[Class], Class]:
    """Makes a class with these fields a pytree, once JAX is imported. Rebuilding one skips `__init__`."""

    def register(cls: Class) -> Class:
        def rebuild(static_values: tuple[Any, ...], children: Sequence[Any]) -> Any:
            instance: Any = object.__new__(cls)
            for field, value in zip((*arrays, *static), (*children, *static_values), strict=True):
                object.__setattr__(instance, field, value)
            return instance

        when_imported("jax", lambda: importlib.import_module("cubind._jax").register(cls, arrays, static, rebuild))
        return cls

    return register


# An exported program needs our custom calls before any op is used.
when_imported("jax", lambda: importlib.import_module("cubind._jax"))
