"""Records what a function does to its arguments, in PyTorch or NumPy.

This runs on every eager call, so that no closure goes stale, and torch.compile reads it, so it stays plain and does as
little as it can: it only writes down names and arguments, as JSON. `replay.py` gives them their meaning.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from cubind._adapters.frameworks import container
from cubind._base.errors import Error, InvalidArgument
from cubind._base.spec import Array
from cubind._calls import handles
from cubind._ops.attention.functions.function import ARGUMENTS
from cubind._ops.attention.functions.replay import rule_named


@container(arrays=("arrays",), static=("text",))
@dataclasses.dataclass(frozen=True, eq=False)
class Tape:
    arrays: tuple[Array, ...]
    text: str
    """A list of steps, each with its name, arguments and keywords, and then the result."""


class Recorder:
    def __init__(self, model: Array, fault: tuple[int, Error] | None) -> None:
        self.model, self.fault = model, fault
        self.torch: Any = sys.modules.get("torch")
        self.has_gradients = self.torch is not None and self.torch.is_grad_enabled()
        self.steps: list[str] = []
        self.arrays: list[Array] = []

    def step(self, name: str, args: Any, kwargs: Any, dtype: str | None = None) -> Symbol:
        if self.fault is not None and self.fault[0] == len(self.steps):
            raise self.fault[1]
        if self.has_gradients and not self.torch.is_grad_enabled():
            name = f"no_grad {name}"
        if handles.is_compiling() and name != "argument":
            rule_named(name)  # Later the function is gone, and an error could not name its line.
        keywords = ",".join([f'"{key}":{self.encode(value)}' for key, value in kwargs.items()])
        self.steps.append(f'["{name}",{self.encode(args)},{{{keywords}}}]')
        return Symbol(self, len(self.steps) - 1, dtype)

    def encode(self, value: Any) -> str:
        if isinstance(value, Symbol):
            if value.recorder is not self:
                raise InvalidArgument("it uses a value that it has kept from an earlier call; compute it in each call")
            return f'{{"step":{value.place}}}'
        if isinstance(value, tuple | list):
            return "[" + ",".join([self.encode(item) for item in value]) + "]"
        if isinstance(value, bool | int | float):
            if handles.is_compiling():
                value = self.torch.fx.experimental.symbolic_shapes.guard_scalar(value)
            return f'{{"float":"{value}"}}' if isinstance(value, float) else f"{value}".lower()
        if isinstance(value, slice):
            return f'{{"slice":{self.encode((value.start, value.stop, value.step))}}}'
        if value is None:
            return "null"
        if isinstance(value, np.generic):
            return self.encode(value.item())
        if isinstance(value, np.ndarray) or (self.torch is not None and isinstance(value, self.torch.Tensor)):
            return f'{{"array":{self._place_of(value)}}}'
        text = value.__name__ if isinstance(value, type) else str(value)
        return '"' + "".join([letter for letter in text[:60] if letter.isalnum() or letter in "._ "]) + '"'

    def _place_of(self, array: Array) -> int:
        for place, known in enumerate(self.arrays):
            if known is array:
                return place
        self.arrays.append(array)
        return len(self.arrays) - 1


def _operator(name: str) -> Callable[..., Symbol]:
    return lambda self, *others: self.recorder.step(name, (self, *others), {})


def _reflected(name: str) -> Callable[..., Symbol]:
    return lambda self, other: self.recorder.step(name, (other, self), {})


def first_symbol(values: Any) -> Symbol | None:
    for value in values:
        found = first_symbol(value) if isinstance(value, tuple | list) else value
        if isinstance(found, Symbol):
            return found
    return None


def _record(name: str, args: Any, kwargs: Any) -> Symbol:
    symbol = first_symbol([*args, *kwargs.values()])
    assert symbol is not None
    return symbol.recorder.step(name, args, kwargs)


class Symbol:
    """Stands for an argument of the function, or for what it has computed from them."""

    def __init__(self, recorder: Recorder, place: int, known_dtype: str | None) -> None:
        self.recorder, self.place, self.known_dtype = recorder, place, known_dtype

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Symbol:
        if func is sys.modules["torch"].Tensor.where:
            return _record("where_else", args, kwargs or {})
        is_operator = type(func).__name__.startswith("OpOverload")
        return _record(str(func) if is_operator else func.__name__, args, kwargs or {})

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Symbol:
        return _record(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", args, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Symbol:
        return _record(func.__name__, args, kwargs)

    @property
    def device(self) -> Any:
        return getattr(self.recorder.model, "device", None)

    @property
    def dtype(self) -> Any:
        if self.known_dtype is None:
            return self.recorder.step("dtype", (self,), {})
        return getattr(self.recorder.torch if hasattr(self.recorder.model, "requires_grad") else np, self.known_dtype)

    def _method(self, name: str, /, *args: Any, **kwargs: Any) -> Symbol:
        return self.recorder.step("where_else" if name == "where" else name, (self, *args), kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("shape", "ndim", "requires_grad"):
            raise AttributeError(f"a value inside a score or mask function has no attribute {name}")
        return functools.partial(self._method, name)

    def __bool__(self) -> NoReturn:
        raise InvalidArgument("it needs the truth of a traced value; use where, & and | in place of if, and and or")

    def __iter__(self) -> NoReturn:
        raise InvalidArgument("it loops over a traced value, or unpacks it; index it, as in row[0]")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidArgument("it indexes a NumPy array with a traced value; use an array of PyTorch or JAX")

    def __float__(self) -> NoReturn:
        raise InvalidArgument("it needs a traced value as a Python number; use the framework's functions, not math's")

    __hash__ = object.__hash__
    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _operator("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _operator("pow"), _reflected("pow")
    __matmul__, __rmatmul__ = _operator("dot"), _reflected("dot")
    __and__, __rand__ = _operator("and"), _reflected("and")
    __or__, __ror__ = _operator("or"), _reflected("or")
    __xor__, __rxor__ = _operator("xor"), _reflected("xor")
    __lshift__, __rlshift__ = _operator("lshift"), _reflected("lshift")
    __rshift__, __rrshift__ = _operator("rshift"), _reflected("rshift")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __neg__, __pos__, __abs__, __invert__ = _operator("neg"), _operator("clone"), _operator("abs"), _operator("not")
    __getitem__ = _operator("getitem")


def record(role: str, function: Callable[..., Any], model: Array, fault: tuple[int, Error] | None = None) -> Tape:
    """`fault` is a step and an error to raise there, so that its traceback has the user's line."""
    recorder = Recorder(model, fault)
    leaves = [recorder.step("argument", (), {}, "float32" if leaf == "score" else "int32") for leaf in ARGUMENTS[role]]
    result = recorder.encode(function(*leaves))
    return Tape(tuple(recorder.arrays), "[" + ",".join([*recorder.steps, result]) + "]")
