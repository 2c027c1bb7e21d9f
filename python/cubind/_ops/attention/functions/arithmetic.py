"""The elementwise operations that the frameworks share, in terms of the few that the stored form has."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from cubind._base.errors import Unsupported
from cubind._ops.attention.functions.graph import type_of
from cubind._ops.attention.functions.values import Value, apply, common_type, where


def of_floats(kind: str) -> Callable[..., Value]:
    return functools.partial(apply, kind, lowest="float")


def of_numbers(kind: str) -> Callable[..., Value]:
    return functools.partial(apply, kind, lowest="number")


def either(of_bools: str, kind: str) -> Callable[..., Value]:
    return lambda x, y: apply(of_bools if common_type(x, y) == "bool" else kind, x, y)


def rounding(kind: str) -> Callable[[Value], Value]:
    return lambda x: apply(kind, x) if x.type == "float" else x


floor, absolute, minimum, maximum = rounding("floor"), of_numbers("abs"), either("and", "min"), either("or", "max")
exp, log, tanh, erf, sqrt, sigmoid = map(of_floats, ("exp", "log", "tanh", "erf", "sqrt", "sigmoid"))


def sign(x: Value) -> Value:
    return ((x > 0) - (x < 0)).to(common_type(x, lowest="number"))


def trunc(x: Value) -> Value:
    return where(x < 0, -floor(-x), floor(x)) if x.type == "float" else x


def floor_divide(x: Any, y: Any) -> Value:
    return floor(x / y) if common_type(x, y) == "float" else apply("floor_div", x, y, lowest="number")


def remainder(x: Any, y: Any) -> Value:
    return x - floor(x / y) * y if common_type(x, y) == "float" else apply("mod", x, y, lowest="number")


def trunc_divide(x: Any, y: Any) -> Value:
    if common_type(x, y) == "float":
        return trunc(x / y)
    quotient = floor_divide(x, y)
    return quotient + ((quotient < 0) & apply("ne", remainder(x, y), 0))


def trunc_remainder(x: Any, y: Any) -> Value:
    return apply("sub", x, trunc_divide(x, y) * y)


def power(x: Any, y: Any) -> Value:
    is_float = common_type(x, y) == "float"
    if not isinstance(y, Value) and y in range(-16 * is_float, 17):
        base = x.to(common_type(x, y, lowest="number"))
        product: Value = functools.reduce(operator.mul, [base] * abs(int(y)), base.beside(1).to(base.type))
        return product if y >= 0 else 1 / product
    if not is_float and not isinstance(x, Value) and x == 2:
        return apply("shl", 1, y)
    if not is_float:
        raise Unsupported("it raises an integer to a large or traced power; convert it to a float first")
    return apply("pow", x, y)


def clamp(x: Value, low: Any, high: Any) -> Value:
    """On a bound, the gradient goes to x."""
    for bound, kind, is_past in ((low, "max", operator.lt), (high, "min", operator.gt)):
        if bound is not None:
            x = where(is_past(x, bound), bound, x) if common_type(x, bound) == "float" else of_numbers(kind)(x, bound)
    return x


def log1p(x: Value) -> Value:
    return where(absolute(x) < 2**-7, x - x * x * (0.5 - x / 3), log(x + 1.0))


def expm1(x: Value) -> Value:
    return where(absolute(x) < 2**-7, x + x * x * (0.5 + x / 6), exp(x) - 1)


def converted(x: Value, dtype: str) -> Value:
    if dtype.startswith("float8"):
        raise Unsupported(f"it casts to {dtype}; use a float of 16 or 32 bits")
    kind = {"bfloat16": "round_bf16", "float16": "round_fp16"}.get(dtype)
    return x.to(type_of(dtype)) if kind is None else apply(kind, x, lowest="float")


ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **{kind: of_floats(kind) for kind in ("exp", "exp2", "log", "log2", "tanh", "erf", "sqrt", "sin", "cos")},
    **{kind: functools.partial(apply, kind) for kind in ("eq", "ne", "and", "or", "xor", "not")},
    **{kind: getattr(operator, kind) for kind in ("sub", "neg", "lt", "le", "gt", "ge")},
    "add": either("or", "add"),
    "mul": either("and", "mul"),
    "abs": absolute,
    "sign": sign,
    "floor": floor,
    "ceil": lambda x: -floor(-x),
    "pow": power,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "erfc": lambda x: 1 - erf(x),
    "log1p": log1p,
    "log10": lambda x: log(x) / math.log(10),
    "expm1": expm1,
    "floor_divide": floor_divide,
    "remainder": remainder,
}
"""By the names that PyTorch and JAX both give them."""
