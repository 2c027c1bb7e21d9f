"""From a caller's function to a Function, by the tracer of the arrays' framework."""

from __future__ import annotations

import contextlib
import functools
import os
import traceback
from typing import Any, NoReturn

from cubind._adapters import frameworks
from cubind._base.arrays import framework_of
from cubind._base.errors import Error, InvalidArgument
from cubind._base.spec import Array, to_dtype
from cubind._calls import handles
from cubind._ops.attention.functions.function import ARGUMENTS, Function
from cubind._ops.attention.functions.replay import StepError, replay
from cubind._ops.attention.functions.tape import Tape, record

_remembered_replay = functools.lru_cache(maxsize=256)(replay)


def traced_early(op: str, role: str, function: Any, model: Array) -> Any:
    """In PyTorch, a form of the function that shows all that it depends on, and that torch.compile can pass on."""
    if not callable(function) or not hasattr(model, "requires_grad"):
        return function
    if not handles.is_compiling():
        return traced(op, role, function, model)
    from cubind._ops.attention.functions.torch_indexing import IndexingMode  # It imports PyTorch.

    with IndexingMode():
        return record(role, function, model)


def traced(op: str, role: str, function: Any, model: Array) -> Function:
    """`function` may have been through `traced_early`."""
    if isinstance(function, Function):
        return function
    if not (callable(function) or isinstance(function, Tape)):
        raise InvalidArgument(f"{op}: {role} is {function!r:.80}; pass a function of {', '.join(ARGUMENTS[role])}")
    try:
        result = _by_framework(role, function, model)
    except Error as error:
        _blame(f"{op}: {role}", error)
    return Function(tuple(map(_readable, result.arrays)), result.text)


def _by_framework(role: str, function: Any, model: Array) -> Function:
    """NumPy arrays and Specs go along with a function of either framework, and only running it tells which."""
    if (framework := framework_of(model)) == "jax":
        return _by_jax(role, function)
    try:
        return _replayed(role, function, model)
    except (Error, TypeError, IndexError):
        if framework != "torch" and "jax" in frameworks.loaded:
            with contextlib.suppress(Error, TypeError, IndexError):
                return _by_jax(role, function)
        raise


def _by_jax(role: str, function: Any) -> Function:
    from cubind._ops.attention.functions import jaxprs  # It imports JAX.

    return jaxprs.trace(role, function)


def _replayed(role: str, function: Any, model: Array) -> Function:
    tape = function if isinstance(function, Tape) else record(role, function, model)
    specs = tuple([(tuple(array.shape), to_dtype(array.dtype).name) for array in tape.arrays])
    has_fixed_sizes = all(type(size) is int for shape, _ in specs for size in shape)
    try:
        text, used = (_remembered_replay if has_fixed_sizes else replay)(role, tape.text, specs)
    except StepError as failure:
        step, error = failure.args
    else:
        return Function(tuple([tape.arrays[at] for at in used]), text)
    if callable(function):
        record(role, function, model, (step, error))
    raise error


def _readable(array: Array) -> Array:
    name = to_dtype(array.dtype).name
    wider = "float32" if name.startswith("float8") else "int32" if name == "uint16" else None
    return array if wider is None else frameworks.cast(array, wider)


def _blame(owner: str, error: Error) -> NoReturn:
    """Names the innermost line that is neither ours nor a framework's."""
    packages = [os.path.dirname(__file__), *(os.sep + name + os.sep for name in ("torch", "jax", "numpy"))]
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not any(package in frame.filename for package in packages)]
    place = vars(error).get("place") or (own and f"{own[-1].filename}:{own[-1].lineno}")
    message = f"{owner} cannot be traced{f' at {place}' if place else ''}: {error}"
    raise type(error)(message).with_traceback(error.__traceback__) from None
