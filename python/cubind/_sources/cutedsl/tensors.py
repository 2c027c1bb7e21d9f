"""How a launcher sees a buffer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from cubind._base.errors import InvalidArgument
from cubind._base.spec import Dim, Spec, dtype_name
from cubind._kernels.arguments import Buffer
from cubind._kernels.builder import PlanBuilder

DSL_TYPES = {
    **{f"{kind}{bits}": f"{kind.title()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"Float{bits}" for bits in (16, 32, 64)},
    **{f"float8_{kind}": f"Float8{kind.upper()}" for kind in ("e4m3fn", "e5m2", "e8m0fnu", "e4m3", "e4m3b11fnuz")},
    "bool": "Boolean",
    "bfloat16": "BFloat16",
    "float4_e2m1fn": "Float4E2M1FN",
    "int4": "Int4",
}
"""By dtype, the name in `cutlass`."""
PER_BYTE = {"float4_e2m1fn": 2, "int4": 2, "float8_e4m3": 1, "float8_e4m3b11fnuz": 1}
"""The DSL's types that a Plan knows only as bytes."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensorSpec:
    """How an array becomes a `cute.Tensor`. A `cutlass.jax.TensorSpec` may stand for it.

    Attributes:
        layout: for each dimension the rank of its stride, with 0 for the smallest. XLA is told, and lays the array
            out so. Elsewhere, and in a sharded call or `launch`, any other order than row-major costs a copy, or two
            for an output. Dimensions of size 1 move for free.
        mode: the order in which the launcher sees the dimensions. It costs nothing.
        static: makes the sizes and strides constants of the compiled code.
        ptr_assumed_align: the alignment of the address in bytes, which is checked before each launch.
        divisibility: for each dimension a factor of its size, or one for the innermost. By default it is the size
            itself, or 1 if that is symbolic or sharded. Shapes with the same factors share their compiled code.
            The factors are checked before each launch.
        cast: `cute.Pointer` or "pointer" gives the launcher the address alone. `cute.Numeric`, "scalar" or the array's
            own type, such as `cutlass.Int32`, gives it the value of a JAX scalar in host memory, which must be ready
            when the program starts. A function gets that value, and gives the argument.
        element_type: what a uint8 array holds: "float4_e2m1fn" or "int4", two to a byte along the innermost
            dimension with the first in the low bits, or "float8_e4m3" or "float8_e4m3b11fnuz".
    """

    layout: Sequence[int] | None = None
    mode: Sequence[int] | None = None
    static: bool | None = None
    ptr_assumed_align: int = 256
    divisibility: Sequence[int | None] | int | None = None
    cast: Any = None
    element_type: str | None = None


@dataclasses.dataclass(frozen=True)
class View:
    """All that the compiled code knows of a buffer."""

    dtype: str
    alignment_bytes: int
    static: bool
    factors: tuple[int, ...]
    """The sizes, if it is static."""
    order: tuple[int, ...]
    """The dimensions as they lie in memory, outermost first."""
    mode: tuple[int, ...]
    form: str = "tensor"
    """Or "pointer", or "scalar"."""
    cast: Any = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True)
class Convention:
    """How a launcher takes its tensors."""

    arrange: Callable[[list[Any]], Sequence[Any]] = list
    """Makes its arguments of them."""
    like_cutlass_jax: bool = False
    """Strides have 64 bits, bool is `Boolean`, and the launcher need launch no kernel."""
    number_count: int = 0
    """The call has this many 64-bit integers after the sizes, and `arrange` gets them after the tensors."""


def is_spec(value: Any) -> bool:
    fields = ("layout", "mode", "static", "ptr_assumed_align", "divisibility")
    return value is None or all(hasattr(value, field) for field in fields)


def to_spec(value: Any, where: str) -> TensorSpec:
    if not is_spec(value):
        raise InvalidArgument(f"{where} has the spec {value!r}; pass a TensorSpec or None")
    names = [field.name for field in dataclasses.fields(TensorSpec)]
    return TensorSpec(**{name: getattr(value, name) for name in names if hasattr(value, name)})


def order_of(spec: TensorSpec, array: Spec, where: str) -> tuple[int, ...]:
    layout = _permutation(spec, "layout", range(array.ndim)[::-1], array, where)
    return tuple(sorted(range(array.ndim), key=lambda axis: -layout[axis]))


def form_of(spec: TensorSpec, where: str) -> str:
    """Without importing the DSL."""
    cast = spec.cast
    if isinstance(cast, type) and cast.__name__ in ("Tensor", "Pointer"):
        return cast.__name__.lower()
    if cast is None or callable(cast):
        return "tensor" if cast is None else "scalar"
    if not isinstance(cast, str) or cast not in ("tensor", "pointer", "scalar"):
        raise InvalidArgument(f"{where} has the cast {cast!r}; pass cute.Pointer, cute.Numeric, a function or None")
    return cast


def shape_of(buffer: Buffer, element_type: str | None, order: Sequence[int]) -> list[Dim]:
    """As the launcher sees it, before `mode`."""
    per_byte = PER_BYTE.get(element_type or "", 1)
    return [size * per_byte if axis == order[-1] else size for axis, size in enumerate(buffer.shape)]


def view_of(plan: PlanBuilder, buffer: Buffer, spec: TensorSpec, static: bool, where: str) -> View:
    """Adds to the plan a check of the alignment and the factors that the view assumes."""
    order, form = order_of(spec, buffer, where), form_of(spec, where)
    if spec.element_type is not None and (spec.element_type not in PER_BYTE or buffer.dtype != "uint8"):
        raise InvalidArgument(
            f"{where} is {buffer}, with the element_type {spec.element_type!r}; pass uint8, and one of {list(PER_BYTE)}"
        )
    if form == "scalar" and buffer.ndim > 0:
        raise InvalidArgument(f"{where} is {buffer}, but its cast reads one value; pass a scalar")
    shape = shape_of(buffer, spec.element_type, order)
    static = form == "tensor" and (static if spec.static is None else bool(spec.static))
    if static and not all(isinstance(size, int) for size in shape):
        raise InvalidArgument(f"{where} is {buffer}, which is not known until launch; it cannot be a static tensor")
    hints = spec.divisibility
    if not isinstance(hints, Sequence):
        hints = [hints if axis == order[-1] else None for axis in range(buffer.ndim)]
    if len(hints) != buffer.ndim or not all(hint is None or (type(hint) is int and hint > 0) for hint in hints):
        raise InvalidArgument(f"{where} is {buffer}, and its divisibility is {hints}; give each size a factor or None")
    factors = []
    for size, hint in zip(shape, hints, strict=True):
        plan.require(size % (hint or 1) == 0, f"{where} is {buffer}, but its divisibility is {tuple(hints)}")
        known = size if isinstance(size, int) else 1
        factors.append(known if static else hint or known or 1)
    alignment_bytes = buffer.dtype.itemsize if form == "scalar" else spec.ptr_assumed_align
    plan.require_aligned(buffer, alignment_bytes)
    mode = _permutation(spec, "mode", range(buffer.ndim), buffer, where)
    dtype = spec.element_type or dtype_name(buffer.dtype)
    return View(
        dtype, alignment_bytes, static, tuple(factors) if form == "tensor" else (), order, mode, form, spec.cast
    )


def _permutation(spec: TensorSpec, field: str, default: Sequence[int], array: Spec, where: str) -> tuple[int, ...]:
    value, axes = default if getattr(spec, field) is None else getattr(spec, field), range(array.ndim)
    if not isinstance(value, Sequence) or len(value) != len(axes) or any(axis not in value for axis in axes):
        raise InvalidArgument(f"{where} is {array}, and its {field} is {value}; list each of {list(axes)} once")
    return tuple(map(int, value))
