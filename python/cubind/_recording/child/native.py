"""Refuses the calls of native code that get device memory. Its launches would not be seen, and would be missing."""

from __future__ import annotations

import ctypes
import importlib.machinery
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from cubind._recording.child import tape

_KNOWN_PACKAGES = sys.stdlib_module_names | {"cubind", "cutlass", "jaxlib", "numpy", "torch", "triton", "tvm_ffi"}
"""What their extensions launch is recorded or refused where it is asked for."""
_QUEUES_WORK = re.compile(r"(cu|cuda)(Launch|GraphLaunch|Memcpy|Memset|MemAlloc|Malloc)")
_MAX_DEPTH = 4


def install() -> None:
    execute = importlib.machinery.ExtensionFileLoader.exec_module
    find = ctypes.CDLL.__getitem__

    def exec_module(loader: Any, module: ModuleType) -> None:
        execute(loader, module)
        if module.__name__.partition(".")[0] not in _KNOWN_PACKAGES:
            _guard_members(module)

    def function_of(library: Any, name: str) -> Any:
        if "__call__" not in vars(library._FuncPtr):
            call = library._FuncPtr.__call__
            library._FuncPtr.__call__ = lambda self, *args: _checked(f"{self.__name__}", call, self, *args)
        return find(library, name)

    importlib.machinery.ExtensionFileLoader.exec_module = exec_module  # type: ignore[method-assign,assignment]
    ctypes.CDLL.__getitem__ = function_of  # type: ignore[method-assign]


def guard_tvm_ffi() -> None:
    """Its modules are native code too, such as FlashInfer's, or a CuTe DSL kernel from a vendor's disk cache."""
    module = sys.modules["tvm_ffi"].Module
    find = module.get_function
    module.get_function = lambda self, name, *rest, **options: _guarded(name, find(self, name, *rest, **options))


def holds_an_address(data: bytes) -> bool:
    return any(map(tape.at_address, np.frombuffer(data, np.int64, len(data) // 8).tolist()))


def _guard_members(owner: Any) -> None:
    for name, member in list(vars(owner).items()):
        home = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
        if isinstance(member, type):
            if isinstance(owner, ModuleType) and member.__module__ == home and not member.__flags__ & 1 << 8:
                _guard_members(member)  # The flag is that of a class that cannot be changed.
        elif isinstance(member, ModuleType):
            if member.__name__.startswith(f"{home}.") and not hasattr(member, "__file__"):
                _guard_members(member)
        elif _is_native_function(member) and (not name.startswith("__") or name in ("__call__", "__init__")):
            guarded = _guarded(f"{owner.__name__}.{name}", member)
            is_static = isinstance(owner, type) and not hasattr(member, "__get__")
            setattr(owner, name, staticmethod(guarded) if is_static else guarded)


def _is_native_function(member: Any) -> bool:
    """Of the C API, pybind11, nanobind or Cython."""
    kinds = ("builtin_function_or_method", "instancemethod", "nb_func", "nb_method", "cython_function_or_method")
    return type(member).__name__ in kinds


def _guarded(name: str, function: Callable[..., Any]) -> Any:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return _checked(name, function, *args, **kwargs)

    guarded.__name__, guarded.__doc__ = name.rpartition(".")[2], function.__doc__
    return guarded


def _checked(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _QUEUES_WORK.match(name.rpartition(".")[2]) or _reaches_the_device((*args, *kwargs.values()), 0):
        tape.refuse(f"it calls {name}, which is native code; launch its kernel from a plan function instead")
    return function(*args, **kwargs)


def _reaches_the_device(value: Any, depth: int) -> bool:
    if isinstance(value, int):
        return tape.at_address(value) is not None
    if isinstance(value, ctypes._SimpleCData | ctypes.Structure | ctypes.Array | ctypes._Pointer):
        return holds_an_address(bytes(value))
    if isinstance(value, tuple | list | dict) and depth < _MAX_DEPTH:
        return any(
            _reaches_the_device(each, depth + 1) for each in (value.values() if isinstance(value, dict) else value)
        )
    if type(value).__name__ == "CArgObject":  # What ctypes.byref gives.
        return _reaches_the_device(value._obj, depth)
    return tape.allocation_of(value) is not None
