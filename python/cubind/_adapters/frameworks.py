"""Finds the adapter for arrays. No framework is imported until the user has imported it, or an op has no input."""

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from cubind import _core
from cubind._adapters.adapter import Adapter, Planner
from cubind._base.arrays import FRAMEWORKS, framework_of
from cubind._base.containers import CONTAINERS, Container, get_state, set_state
from cubind._base.errors import Error, InvalidArgument
from cubind._base.import_hook import when_imported
from cubind._base.spec import Array, to_dtype
from cubind._calls import watching

Class = TypeVar("Class", bound=type)

XLA_TARGETS = (_core.xla_gpu_target()[0], _core.xla_cpu_target()[0], _core.xla_unrecorded_gpu_target()[0])
"""The names of cubind's custom calls, which `jax.export` must be told to allow."""

PLANNER = Planner()
loaded: dict[str, Adapter] = {"numpy": Adapter()}


def adapter_for(op: str, operands: Mapping[str, Array]) -> Adapter:
    """NumPy arrays go along with any framework's."""
    if watching.planned.get() is not None:
        return PLANNER
    owners: dict[str, str] = {}
    for operand, array in operands.items():
        if (name := framework_of(array)) is None:
            raise InvalidArgument(f"{op}: {operand} is a {type(array).__name__}; pass a JAX, PyTorch or NumPy array")
        if name != "numpy":
            owners.setdefault(name, operand)
    if len(owners) > 1:
        kinds = " but ".join(f"{owners[name]} is {FRAMEWORKS[name][1]}" for name in sorted(owners))
        raise InvalidArgument(f"{op}: {kinds}; convert one with from_dlpack")
    return load(next(iter(owners), "numpy" if operands else "jax"))


def adapter_of(array: Array) -> Adapter:
    return load(framework_of(array) or "numpy")


def load(name: str) -> Adapter:
    if name in loaded:
        return loaded[name]
    try:
        importlib.import_module(name)  # If this is its first import, the hook below loads the adapter.
        if name not in loaded:
            if name == "jax":
                from cubind._adapters.jax import ADAPTER
            elif name == "torch":
                from cubind._adapters.torch import ADAPTER
            else:
                raise Error(f"cubind has no adapter for {name}")
            for described in CONTAINERS.values():
                ADAPTER.register(described)
            loaded[name] = ADAPTER
    except (ImportError, AttributeError) as error:
        where = list(getattr(sys.modules.get(name), "__path__", ())) or "nowhere"
        raise Error(
            f"cubind cannot use {name}, which comes from {where}: {error}; install a supported version, "
            "and rename any folder of your own that has its name"
        ) from error
    return loaded[name]


def container(arrays: Sequence[str], static: Sequence[str] = ()) -> Callable[[Class], Class]:
    """Makes a class with these fields a pytree of each framework, once that is imported."""

    def register(cls: Class) -> Class:
        CONTAINERS[cls] = Container(cls, arrays, static)
        for name, method in (("__getstate__", get_state), ("__setstate__", set_state)):
            if name not in vars(cls):
                setattr(cls, name, method)
        for adapter in loaded.values():
            adapter.register(CONTAINERS[cls])
        return cls

    return register


@contextlib.contextmanager
def watched(watcher: watching.Watcher) -> Iterator[None]:
    """Meanwhile it sees the ops that this thread runs, also in a framework that is only imported then."""
    with watching.setting(watching.watcher, watcher), in_each(lambda adapter: adapter.reporting_to(watcher)):
        yield


@contextlib.contextmanager
def in_each(context_of: Callable[[Adapter], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """Enters a context of each framework that is loaded, or that this thread imports meanwhile."""
    thread = threading.get_ident()

    def enter(name: str) -> None:
        if threading.get_ident() == thread:
            stack.enter_context(context_of(load(name)))

    with contextlib.ExitStack() as stack:
        for name in FRAMEWORKS:
            stack.callback(when_imported(name, functools.partial(enter, name)))
        yield


def cast(array: Array, dtype: Any) -> Array:
    return adapter_of(array).cast(array, dtype)


def to_host(array: Array) -> Array:
    return adapter_of(array).to_host(array)


def like(host: Array, model: Array) -> Array:
    """A copy of `host` in the framework of `model`, and on its device."""
    adapter = adapter_of(model)
    return adapter.from_host(host, adapter.device_of(model))


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """JAX multiplies fp32 matrices in TF32 by default, which would make a reference the less accurate side."""
    return sys.modules["jax"].default_matmul_precision("highest") if "jax" in loaded else contextlib.nullcontext()


def gradients(function: Callable[..., list[Array]], primals: Sequence[Array]) -> list[Array]:
    """On the host, for seeded normal cotangents. `function` gives a list of floating arrays."""

    def cotangents_for(results: Sequence[Array]) -> list[Array]:
        # Under a seed that a user would choose, a cotangent may equal an input, and a rule that confuses them passes.
        generator = np.random.default_rng(list(b"cotangents"))
        drawn = (generator.standard_normal(tuple(x.shape), np.float32) for x in results)
        return [like(values.astype(to_dtype(x.dtype)), x) for values, x in zip(drawn, results, strict=True)]

    return [to_host(gradient) for gradient in adapter_of(primals[0]).vjp(function, primals, cotangents_for)]


# An exported program needs our custom calls before any op is used.
when_imported("jax", lambda: load("jax"))
# torch.compile may meet an op before any eager call of one.
when_imported("torch", lambda: load("torch"))
