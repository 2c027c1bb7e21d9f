"""Gives the steps of a tape the meaning that they have in PyTorch and NumPy."""

from __future__ import annotations

import functools
import inspect
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from cubind._base.errors import Error, InvalidArgument, Unsupported
from cubind._ops.attention.functions import arithmetic as math_
from cubind._ops.attention.functions import values
from cubind._ops.attention.functions.function import arguments_of, store
from cubind._ops.attention.functions.graph import Graph
from cubind._ops.attention.functions.values import Value, apply, where


class StepError(Exception):
    """Its arguments are the step that has failed, and cubind's error."""


def replay(role: str, text: str, arrays: Sequence[tuple[tuple[Any, ...], str]]) -> tuple[str, tuple[int, ...]]:
    """As `Graph.store`. Each array is a shape and the name of a dtype."""
    graph = Graph()
    results: list[Any] = arguments_of(graph, role)

    def decode(item: Any) -> Any:
        match item:
            case {"step": place}:
                return results[place]
            case {"array": place}:
                return Value.captured(graph, place, *arrays[place])
            case {"float": spelling}:
                return float(spelling)
            case {"slice": parts}:
                return slice(*decode(parts))
        return tuple(map(decode, item)) if isinstance(item, list) else item

    *steps, result = json.loads(text)
    try:
        for name, args, kwargs in steps[len(results) :]:
            results.append(_run(name, decode(args), {key: decode(item) for key, item in kwargs.items()}))
        return store(graph, role, decode(result))
    except Error as error:
        raise StepError(len(results), error) from None


def rule_named(name: str) -> tuple[str, bool]:
    """The rule for a step's name, and whether that takes the arguments in reverse. It raises if there is none."""
    # attn-gym wraps this operator, which only picks a GPU's faster tanh, in an autograd.Function.
    if name in ("approx.tanh", "no_grad approx.tanh"):
        return "tanh", False
    if name.startswith("no_grad "):
        raise Unsupported("it uses torch.no_grad or an autograd.Function; write it with plain operations and detach()")
    name = name.removeprefix("aten.").removesuffix(".default").removeprefix("special_")
    bare = name.strip("_") if name.startswith("__") else name
    if bare in _RULES:
        return bare, False
    if name.startswith("__r") and bare[1:] in _RULES:
        return bare[1:], True
    raise Unsupported(f"it calls {bare}, which is no operation that a function may use")


def _run(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, is_reflected = rule_named(name)
    args = args[::-1] if is_reflected else args
    kwargs = {"dim" if key == "axis" else key: value for key, value in kwargs.items() if key != "device"}
    try:
        inspect.signature(_RULES[name]).bind(*args, **kwargs)
        return _RULES[name](*args, **kwargs)
    except (TypeError, AttributeError, IndexError) as error:
        raise Unsupported(f"it calls {name} with arguments that a function may not use ({error})") from None


def _getitem(value: Value, key: Any) -> Value:
    items = list(key) if isinstance(key, tuple) else [key]
    spare = len(value.shape) - sum(item is not None and not isinstance(item, str) for item in items)
    if spare < 0:
        raise InvalidArgument(f"it has too many indices for an array of shape {value.shape}")
    vectors = sum(isinstance(item, Value) and item.shape != () for item in items)
    if vectors > 1 or (vectors and not all(isinstance(item, Value | int) for item in items)):
        raise Unsupported("it indexes with a vector beside a slice or another vector; take one axis at a time")
    axis = 0
    for item in items:
        if item is None:
            value, axis = values.unsqueezed(value, axis), axis + 1
        elif isinstance(item, str):  # An ellipsis.
            axis += spare
        elif not isinstance(item, slice):
            index = value.beside(item)
            value, axis = values.taken(value, axis, index), axis + len(index.shape)
        else:
            if item != slice(None):
                kept = range(*item.indices(values.fixed_size(value.shape[axis])))
                value = values.strided(value, axis, kept.start, len(kept), kept.step)
            axis += 1
    return value


def _axes(x: Value, dim: Any) -> list[int]:
    axes = range(len(x.shape))
    return (
        list(axes) if dim is None or not axes else [axes[each] for each in (dim if isinstance(dim, tuple) else [dim])]
    )


def _squeeze(x: Value, dim: Any = None) -> Value:
    return values.reshaped(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in _axes(x, dim)])


def _reduction(kind: str, prepare: Callable[[Value], Value]) -> Callable[..., Value]:
    return lambda x, dim=None, keepdim=False: values.reduced(kind, prepare(x), _axes(x, dim), keepdim)


def _as_number(x: Value) -> Value:
    return x.to(values.common_type(x, lowest="number"))


_sum = _reduction("add", lambda x: x if x.type == "float" else x.to("int64"))


def _mean(x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return _sum(x, dim, keepdim) / math.prod(x.shape[axis] for axis in _axes(x, dim))


def _extreme(kind: str, of_two: Callable[..., Value]) -> Callable[..., Value]:
    def rule(x: Value, other: Value | None = None) -> Value:
        if other is not None and not isinstance(other, Value):
            raise TypeError(f"use a{kind} to reduce along one axis")
        return _reduction(kind, _as_number)(x) if other is None else of_two(x, other)

    return rule


def _dot(x: Value, y: Value) -> Value:
    if len(x.shape) != 1 or x.shape != y.shape:
        raise Unsupported(f"it multiplies the shapes {x.shape} and {y.shape}; only vectors of one length have a dot")
    return _sum(x * y)


def _to(x: Value, *args: Any, dtype: Any = None) -> Value:
    """Devices are ignored."""
    for target in (*args, dtype):
        if isinstance(target, Value):
            x = x.to(target.type)
        elif isinstance(target, str) and not target.startswith(("cpu", "cuda")):
            name = target.removeprefix("torch.")
            x = math_.converted(x, "int64" if name == "int" else name)
    return x


def _full(model: Value, shape: Sequence[int], value: Any, dtype: Any) -> Value:
    return values.rearranged(_to(model.beside(value), model if dtype is None else dtype), shape, ())


def _div(x: Any, other: Any, rounding_mode: str | None = None) -> Value:
    rules = {None: math_.of_floats("div"), "floor": math_.floor_divide, "trunc": math_.trunc_divide}
    return rules[rounding_mode](x, other)


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + math_.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + math_.erf(x * math.sqrt(0.5)))


def _softplus(x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    return where(x * beta > threshold, x, math_.log1p(math_.exp(math_.clamp(x * beta, None, threshold))) / beta)


def _logical(kind: str) -> Callable[..., Value]:
    return lambda x, *others: apply(kind, x.to("bool"), *(x.beside(other).to("bool") for other in others))


_CASTS = {
    "bool": "bool",
    "int": "int32",
    "long": "int64",
    "half": "float16",
    "bfloat16": "bfloat16",
    "float": "float32",
    "double": "float64",
}
_RULES: dict[str, Callable[..., Any]] = {
    **math_.ELEMENTWISE,
    **{f"logical_{kind}": _logical(kind) for kind in ("and", "or", "xor", "not")},
    **{f"bitwise_{kind}": math_.ELEMENTWISE[kind] for kind in ("and", "or", "xor", "not")},
    **{name: functools.partial(_to, dtype=dtype) for name, dtype in _CASTS.items()},
    "to": _to,
    "dtype": lambda x: x.type,
    "clone": lambda x: x,
    "detach": lambda x: apply("detach", x) if x.type == "float" else x,
    "div": _div,
    "fmod": math_.trunc_remainder,
    "reciprocal": lambda x: 1 / x,
    "lshift": math_.of_numbers("shl"),
    "rshift": math_.of_numbers("shr"),
    "round": math_.rounding("round"),
    "trunc": math_.trunc,
    "minimum": math_.minimum,
    "maximum": math_.maximum,
    "min": _extreme("min", math_.minimum),
    "max": _extreme("max", math_.maximum),
    "clamp": lambda x, min=None, max=None: math_.clamp(x, min, max),
    "clamp_min": lambda x, min: math_.clamp(x, min, None),
    "clamp_max": lambda x, max: math_.clamp(x, None, max),
    "where": lambda condition, input, other: where(condition, input, other),
    "where_else": lambda x, condition, other: where(condition, x, other),
    "masked_fill": lambda x, mask, value: where(mask, value, x).to(x.type),
    "isnan": lambda x: apply("ne", x, x),
    "isinf": lambda x: apply("eq", math_.absolute(x), math.inf),
    "isfinite": lambda x: math_.absolute(x) < math.inf,
    "sigmoid": math_.sigmoid,
    "relu": lambda x, inplace=False: where(x <= 0, 0, x),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: where(x > 0, x, x * negative_slope),
    "silu": lambda x, inplace=False: x * math_.sigmoid(x),
    "gelu": _gelu,
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
    "getitem": _getitem,
    "unsqueeze": values.unsqueezed,
    "squeeze": _squeeze,
    "stack": lambda tensors, dim=0: values.stacked(tensors, dim),
    "any": _reduction("or", lambda x: x.to("bool")),
    "all": _reduction("and", lambda x: x.to("bool")),
    "sum": _sum,
    "mean": _mean,
    "amin": _reduction("min", _as_number),
    "amax": _reduction("max", _as_number),
    "dot": _dot,
    "new_zeros": lambda x, size, dtype=None: _full(x, size, 0, dtype),
    "new_ones": lambda x, size, dtype=None: _full(x, size, 1, dtype),
    "new_full": lambda x, size, fill_value, dtype=None: _full(x, size, fill_value, dtype),
    "new_tensor": lambda x, data, dtype=None: _full(x, (), data, dtype),
    "zeros_like": lambda x, dtype=None: _full(x, x.shape, 0, dtype),
    "ones_like": lambda x, dtype=None: _full(x, x.shape, 1, dtype),
    "full_like": lambda x, fill_value, dtype=None: _full(x, x.shape, fill_value, dtype),
}
_OTHER_NAMES = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide true_divide truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "pow": "power",
    "neg": "negative",
    "abs": "absolute",
    "not": "invert",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "ne": "not_equal",
    "lshift": "left_shift bitwise_left_shift",
    "rshift": "right_shift bitwise_right_shift",
    "clamp": "clip",
    "sigmoid": "expit",
    "to": "type type_as astype",
    "clone": "contiguous",
    "dot": "matmul inner",
}
_RULES |= {other: _RULES[name] for name, others in _OTHER_NAMES.items() for other in others.split()}
