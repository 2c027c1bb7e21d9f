"""Traces a function with JAX. What does not depend on its arguments is computed outside, and then captured."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from cubind._base.errors import Error, InvalidArgument, Unsupported
from cubind._base.spec import Array
from cubind._ops.attention.functions import arithmetic as math_
from cubind._ops.attention.functions import values
from cubind._ops.attention.functions.function import ARGUMENTS, Function, arguments_of, store
from cubind._ops.attention.functions.graph import Graph, Node, type_of
from cubind._ops.attention.functions.values import Value, apply, where

_MOST_LITERALS = 4
"""An array of constants that is no larger, such as a gather's indices, stays in the function."""


@dataclasses.dataclass
class _Variable:
    value: Callable[[], Value]
    outside: Callable[[], Array] | None = None
    """None if it depends on an argument."""
    is_literal: bool = False


def trace(role: str, function: Callable[..., Any]) -> Function:
    types = [jax.ShapeDtypeStruct((), "float32" if leaf == "score" else "int32") for leaf in ARGUMENTS[role]]
    try:
        # JAX remembers the trace of a function, and with it the closure's old values. So it gets a new one each time.
        closed = jax.make_jaxpr(lambda *leaves: function(*leaves))(*types)
    except jax.errors.TracerBoolConversionError as error:
        message = "it needs the truth of a traced value; use where, & and | in place of if, and and or"
        raise InvalidArgument(message).with_traceback(error.__traceback__) from None
    reader = _Reader()
    arguments = [_Variable(functools.partial(lambda x: x, leaf)) for leaf in arguments_of(reader.graph, role)]
    results = [result.value() for result in reader.run(closed, arguments)]
    text, used = store(reader.graph, role, results[0] if len(results) == 1 else f"{len(results)} values")
    return Function(tuple(reader.arrays[at] for at in used), text)


class _Reader:
    def __init__(self) -> None:
        self.graph = Graph()
        self.arrays: list[Array] = []

    def run(self, closed: Any, arguments: Sequence[_Variable]) -> list[_Variable]:
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = [self._captured(functools.partial(lambda x: x, each)) for each in getattr(closed, "consts", ())]
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

        def read(atom: Any) -> _Variable:
            return self._literal(atom) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            try:
                known.update(zip(equation.outvars, self._step(equation, list(map(read, equation.invars))), strict=True))
            except Error as error:
                vars(error).setdefault("place", source_info_util.summarize(equation.source_info))
                raise
        return list(map(read, jaxpr.outvars))

    def _captured(self, compute: Callable[[], Array]) -> _Variable:
        @functools.cache
        def value() -> Value:
            self.arrays.append(array := compute())
            return Value.captured(self.graph, len(self.arrays) - 1, array.shape, np.dtype(array.dtype).name)

        return _Variable(value, compute)

    def _literal(self, atom: Any) -> _Variable:
        if atom.aval.shape:
            return self._captured(lambda: jnp.asarray(atom.val, atom.aval.dtype))
        number = np.asarray(atom.val, atom.aval.dtype).item()
        node = functools.partial(self.graph.constant, number)
        return _Variable(lambda: Value.scalar(self.graph, node(), _type_of(atom.aval, True)), lambda: atom.val, True)

    def _step(self, equation: Any, inputs: list[_Variable]) -> list[_Variable]:
        name, params = equation.primitive.name, equation.params
        is_outside = all(each.outside for each in inputs)
        if name in ("jit", "pjit") and params["name"] in ("floor_divide", "remainder"):
            name, params = params["name"], {}
        elif name in ("jit", "pjit"):
            return self.run(params["jaxpr"], inputs)
        elif name == "custom_jvp_call" and not is_outside and _is_jaxs_own(params["call_jaxpr"]):
            return self.run(params["call_jaxpr"], inputs)

        @functools.cache
        def outside() -> Sequence[Array]:
            bound = equation.primitive.get_bind_params(equation.params)
            functions, keywords = bound if isinstance(bound, tuple) else ((), bound)  # JAX has had both forms.
            results = equation.primitive.bind(
                *functions, *(each.outside and each.outside() for each in inputs), **keywords
            )
            return results if equation.primitive.multiple_results else [results]

        def result(at: int) -> Array:
            return outside()[at]

        is_literal = all(each.is_literal for each in inputs) and all(_is_small(x.aval) for x in equation.outvars)
        if is_outside and not (is_literal and inputs and name in _RULES):
            return [self._captured(functools.partial(result, at)) for at in range(len(equation.outvars))]
        if name not in _RULES:
            raise Unsupported(f"it uses {name}, which is no operation that a function may use")
        result_type = _type_of(equation.outvars[0].aval, is_outside)
        value = _RULES[name](params, *(each.value() for each in inputs)).to(result_type)
        return [_Variable(lambda: value, functools.partial(result, 0) if is_outside else None, is_outside)]


def _type_of(aval: Any, is_literal: bool) -> str:
    """With jax_enable_x64, Python's floats have 64 bits until they meet an array."""
    name = np.dtype(aval.dtype).name
    return "float" if name == "float64" and (is_literal or aval.weak_type) else type_of(name)


def _is_small(aval: Any) -> bool:
    return all(isinstance(size, int) for size in aval.shape) and math.prod(aval.shape) <= _MOST_LITERALS


def _is_jaxs_own(closed: Any) -> bool:
    """The custom derivatives of JAX's own functions are the true ones. Those of a user need not be."""
    return "jax/_src/" in closed.jaxpr.debug_info.func_src_info


def _clamped(graph: Graph, index: Node, size: Any) -> Value:
    """An index that a load treats as JAX does, which only clamps. Its own wrapping comes before, and is taken back."""
    match graph.nodes[index]:
        case ("select", None, negative, moved, raw) if isinstance(size, int):
            zero, end = graph.constant(0), graph.constant(size)
            if (graph.nodes[negative], graph.nodes[moved]) == (("lt", None, raw, zero), ("add", None, raw, end)):
                return Value.scalar(graph, raw)
    if (known := graph.integer_at(index)) is not None:
        return Value.scalar(graph, graph.constant(max(known, 0)))
    return math_.maximum(Value.scalar(graph, index), 0)


def _dynamic_slice(x: Value, starts: Sequence[Value], sizes: Sequence[Any]) -> Value:
    for axis, (start, size, whole) in enumerate(zip(starts, sizes, x.shape, strict=True)):
        if size == 1:
            x = values.taken(x, axis, values.reshaped(_clamped(x.graph, start.at(()), whole), (1,)))
        elif size != whole:
            x = values.strided(x, axis, math_.clamp(start, 0, values.fixed_size(whole) - size), size)
    return x


def _gather(params: Any, x: Value, indices: Value) -> Value:
    graph, numbers, sizes = x.graph, params["dimension_numbers"], params["slice_sizes"]
    if numbers.operand_batching_dims:
        raise Unsupported("it gathers along a batch axis, as take_along_axis does; index the array plainly")
    kept = [axis for axis in range(len(x.shape)) if axis not in numbers.collapsed_slice_dims]
    own = dict(zip(numbers.offset_dims, kept, strict=True))
    batch = iter(indices.shape)
    shape = [sizes[own[axis]] if axis in own else next(batch) for axis in range(len(kept) + len(indices.shape) - 1)]

    def at(place: values.Indices) -> Node:
        of_batch = [index for axis, index in enumerate(place) if axis not in own]
        starts = [x.beside(0)] * len(x.shape)
        for entry, axis in enumerate(numbers.start_index_map):
            starts[axis] = Value.scalar(graph, indices.at((*of_batch, graph.constant(entry))))
        within = {own[axis]: index for axis, index in enumerate(place) if axis in own}
        node = _dynamic_slice(x, starts, sizes).at(
            tuple(within.get(axis, graph.constant(0)) for axis in range(len(sizes)))
        )
        element = Value.scalar(graph, node, x.type)
        for axis in numbers.start_index_map if params["mode"].name == "FILL_OR_DROP" else ():
            fits = (starts[axis] >= 0) & (starts[axis] <= values.fixed_size(x.shape[axis]) - sizes[axis])
            element = where(fits, element, np.asarray(params["fill_value"]).item())
        return element.at(())

    return Value(graph, shape, x.type, at)


def _slice(params: Any, x: Value) -> Value:
    steps = params["strides"] or [1] * len(x.shape)
    for axis, ends in enumerate(zip(params["start_indices"], params["limit_indices"], steps, strict=True)):
        if ends != (0, x.shape[axis], 1):
            x = values.strided(x, axis, ends[0], len(range(*ends)), ends[2])
    return x


def _broadcast_in_dim(params: Any, x: Value) -> Value:
    pairs = zip(x.shape, params["broadcast_dimensions"], strict=True)
    return values.rearranged(x, params["shape"], [None if size == 1 else axis for size, axis in pairs])


def _dot_general(params: Any, x: Value, y: Value) -> Value:
    if len(x.shape) != 1 or params["dimension_numbers"] != (((0,), (0,)), ((), ())) or len(y.shape) != 1:
        raise Unsupported(f"it multiplies the shapes {x.shape} and {y.shape}; only vectors of one length have a dot")
    return values.reduced("add", x * y, [0])


def _select_n(_: Any, which: Value, first: Value, *others: Value) -> Value:
    for number, other in enumerate(others, 1):
        first = where(which if which.type == "bool" else which >= number, other, first)
    return first


def _convert(params: Any, x: Value) -> Value:
    name = np.dtype(params["new_dtype"]).name
    return x.to("float") if name == "float64" else math_.converted(x, name)  # `_type_of` has let that pass.


def _round(params: Any, x: Value) -> Value:
    is_to_even = params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
    return apply("round", x) if is_to_even else math_.trunc(x + 0.5 * math_.sign(x))


def _reduction(kind: str) -> Callable[..., Value]:
    of_bools = {"min": "and", "max": "or"}.get(kind, kind)
    return lambda params, x: values.reduced(of_bools if x.type == "bool" else kind, x, params["axes"])


def _without_params(rule: Callable[..., Value]) -> Callable[..., Value]:
    return lambda _, *operands: rule(*operands)


_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **math_.ELEMENTWISE,
    **dict.fromkeys(("copy", "copy_p", "pvary", "reshard", "mesh_cast", "name"), lambda x: x),
    "div": lambda x, y: x / y if x.type == "float" else math_.trunc_divide(x, y),
    "rem": math_.trunc_remainder,
    "min": math_.minimum,
    "max": math_.maximum,
    "clamp": lambda low, x, high: math_.clamp(x, low, high),
    "logistic": math_.sigmoid,
    "is_finite": lambda x: math_.absolute(x) < math.inf,
    "shift_left": math_.of_numbers("shl"),
    "shift_right_arithmetic": math_.of_numbers("shr"),
    "shift_right_logical": math_.of_numbers("ushr"),
    "stop_gradient": lambda x: apply("detach", x) if x.type == "float" else x,
}
_RULES: dict[str, Callable[..., Value]] = {
    **{name: _without_params(rule) for name, rule in _ELEMENTWISE.items()},
    **{f"reduce_{kind}": _reduction(kind) for kind in ("and", "or", "min", "max")},
    "reduce_sum": _reduction("add"),
    "reduce_prod": _reduction("mul"),
    "integer_pow": lambda params, x: math_.power(x, params["y"]),
    "convert_element_type": _convert,
    "round": _round,
    "select_n": _select_n,
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": lambda params, x: values.reshaped(x, params["new_sizes"]),
    "squeeze": lambda params, x: values.reshaped(
        x, [size for axis, size in enumerate(x.shape) if axis not in params["dimensions"]]
    ),
    "concatenate": lambda params, *parts: values.concatenated(parts, params["dimension"]),
    "stack": lambda params, *parts: values.stacked(parts, params["axis"]),
    "slice": _slice,
    "dynamic_slice": lambda params, x, *starts: _dynamic_slice(x, starts, params["slice_sizes"]),
    "gather": _gather,
    "dot_general": _dot_general,
}
