"""Pickles that are the same in each process, and that refer to some objects by number."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import io
import linecache
import marshal
import pickle
import re
import threading
import types
from collections.abc import Callable
from typing import Any

import cloudpickle

from cubind._base.by_name import is_instance

_RANDOM_ID = re.compile("[0-9a-f]{32}")
_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}


def is_tensor(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor")


def give_number(value: Any, number: int, numbers: dict[int, int]) -> None:
    """Python shares equal constants as it likes, which must not change a pickle."""
    if type(value) not in (type(None), bool, int, float, str, bytes, tuple):
        numbers.setdefault(id(value), number)


def dumps(value: Any, numbers: dict[int, int] | None = None) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, numbers or {}).dump(value)
    return stream.getvalue()


def dumps_or_none(value: Any, numbers: dict[int, int]) -> bytes | None:
    with contextlib.suppress(Exception):
        return dumps(value, numbers)
    return None


def loads(pickled: bytes, variable: Callable[[int], Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return variable(number)

    return Unpickler(io.BytesIO(pickled)).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, numbers: dict[int, int]) -> None:
        super().__init__(stream)
        self._numbers = numbers

    def persistent_id(self, value: Any) -> int | None:
        return self._numbers.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # With its file, which CuTe DSL reads and messages name.
            return marshal.loads, (marshal.dumps(value, 2),)  # Later versions depend on reference counts.
        if inspect.ismodule(value) and type(value) is not types.ModuleType:  # Such as torch.ops.
            return importlib.import_module, (value.__name__,)
        if type(value) in _LOCKS:
            return _new_lock, (_LOCKS[type(value)],)
        if is_tensor(value) and not value.is_cpu:
            raise pickle.PicklingError("it holds a tensor on a GPU, which must be one of its arguments")
        if is_instance(value, "triton.runtime.jit", "JITCallable"):
            return _of_triton(value)
        reduced = super().reducer_override(value)
        is_whole_class = isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) > 2
        return _alike_in_each_process(*reduced) if is_whole_class else reduced


def _alike_in_each_process(make: Any, args: tuple[Any, ...], state: Any, *rest: Any) -> Any:
    """cloudpickle gives a class a random id, and PyTorch gives an autograd function a numbered twin."""
    state[0].pop("_backward_cls", None)
    return make, tuple(None if isinstance(x, str) and _RANDOM_ID.fullmatch(x) else x for x in args), state, *rest


def _new_lock(kind: str) -> Any:
    return getattr(threading, kind)()


def _of_triton(kernel: Any) -> Any:
    """Without what it has compiled. It reads its source when it is made, and a notebook's is in no file."""
    settings = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
    keywords = {name: getattr(kernel, name) for name in settings if hasattr(kernel, name)}
    return _triton_function, (type(kernel), kernel.fn, kernel.raw_src, kernel.starting_line_number, keywords)


def _triton_function(cls: type, function: Any, lines: list[str], first_line: int, keywords: dict[str, Any]) -> Any:
    file = function.__code__.co_filename
    linecache.cache[file] = (0, None, ["\n"] * (first_line - 1) + lines, file)
    try:
        return cls(function, **keywords)
    finally:
        del linecache.cache[file]
