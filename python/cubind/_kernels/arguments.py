"""The values that a launch passes to a kernel."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubind import _core
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Dim, Spec, dtype_name, to_dtype


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Buffer(Spec):
    """An input, output or scratch array of a plan. As a kernel's argument it is a pointer to its first element.

    Its dtype must be that of the parameter, but `unsigned short*` takes any of 16 bits. A pointer to vectors, arrays or
    structs of one type takes that type or uint8, and one to pairs of floats also complex numbers. A pointer to `void`,
    `char`, unsigned vectors such as `uint4`, or mixed structs takes any dtype that fits.
    """

    _plan: _core.Plan
    _index: int

    def __init__(self, spec: Spec, plan: _core.Plan, index: int) -> None:
        super().__init__(spec.shape, spec.dtype)
        object.__setattr__(self, "_plan", plan)
        object.__setattr__(self, "_index", index)


@dataclasses.dataclass(frozen=True, eq=False)
class Pointer:
    """The address `offset` elements into a buffer. With `dtype`, the kernel may take its bits as that type."""

    buffer: Buffer
    offset: Dim = 0
    dtype: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Scalar:
    """A number with a type, where the kernel declares none. Unlike a NumPy scalar, it takes a size not known yet."""

    value: Dim | float | complex
    dtype: Any


@dataclasses.dataclass(frozen=True, eq=False)
class TensorMap:
    """A tiled TMA descriptor, for a `const __grid_constant__ CUtensorMap`, or 128 bytes aligned to 64 or 128.

    Dimensions are listed outermost first, as in a shape. The kernel gives coordinates in the reverse order. A store
    writes whole pieces of 16 bytes, also past the end of a row whose length is no multiple of that.

    Attributes:
        base: a buffer or a Pointer, at a multiple of 16 bytes. Its dtype is that of the elements.
        box: the tile that one instruction moves. Its rows are multiples of 16 bytes, and no longer than a swizzle.
        shape: one to five sizes. By default the buffer's.
        strides: in elements, for every dimension but the last, each a multiple of 16 bytes. By default dense.
        swizzle_bytes: 0, 32, 64 or 128.
        l2_promotion_bytes: 0, 64, 128 or 256.
        fill_nan: a load outside the tensor gives NaN instead of 0.
    """

    base: Buffer | Pointer
    _: dataclasses.KW_ONLY
    box: Sequence[int]
    shape: Sequence[Dim] | None = None
    strides: Sequence[Dim] | None = None
    swizzle_bytes: int = 0
    l2_promotion_bytes: int = 128
    fill_nan: bool = False


def to_argument(plan: _core.Plan, value: Any, where: str) -> _core.Argument:
    if value is None:
        return _core.Argument.null()
    if isinstance(value, Buffer | Pointer):
        buffer, offset = _address(plan, value, where)
        dtype = buffer.dtype if value.dtype is None else to_dtype(value.dtype, f"{where}: ")
        return _core.Argument.pointer(buffer._index, offset * buffer.dtype.itemsize, dtype_name(dtype))
    if isinstance(value, np.generic):
        value = Scalar(value.item(), value.dtype)
    if isinstance(value, Scalar):
        return _scalar(value, where)
    if isinstance(value, complex):
        return _core.Argument.complex(value.real, value.imag, "")
    if isinstance(value, int | float | _core.Size):
        return _core.Argument.number(value)
    if isinstance(value, TensorMap):
        return _tensor_map(plan, value, where)
    if isinstance(value, tuple):
        _check_struct(value, where)
        fields = [to_argument(plan, field, f"{where}, field {at}") for at, field in enumerate(value)]
        return _core.Argument.struct(fields, getattr(value, "_fields", ()))
    raise InvalidArgument(
        f"{where} is {type(value).__name__}; pass a number, None, a tuple for a struct or one of this plan's own "
        "buffers, and make any other array an input of the op"
    )


def _scalar(scalar: Scalar, where: str) -> _core.Argument:
    number: Any = scalar.value.item() if isinstance(scalar.value, np.generic) else scalar.value
    dtype = to_dtype(scalar.dtype, f"{where}: ")
    if dtype.kind == "c" and isinstance(number, int | float | complex):
        return _core.Argument.complex(number.real, number.imag, f"float{4 * dtype.itemsize}")
    return _core.Argument.scalar(dtype_name(dtype), number)


def _check_struct(fields: tuple[Any, ...], where: str) -> None:
    """Tuples may share their parts, so a few can stand for more fields than could ever be converted and laid out."""
    level = [fields]
    for _ in range(_core.max_struct_depth):
        if sum(map(len, level)) > _core.max_argument_bytes:
            raise InvalidArgument(f"{where} passes the limit of {_core.max_argument_bytes} bytes of arguments")
        if not (level := [field for struct in level for field in struct if isinstance(field, tuple)]):
            return
    raise InvalidArgument(f"{where}: structs may nest {_core.max_struct_depth} deep")


def _address(plan: _core.Plan, value: Buffer | Pointer, where: str) -> tuple[Buffer, Dim]:
    buffer, offset = (value.buffer, value.offset) if isinstance(value, Pointer) else (value, 0)
    if not isinstance(buffer, Buffer) or buffer._plan is not plan:
        raise InvalidArgument(f"{where} points to {buffer!r}; use one of this plan's own buffers")
    return buffer, _size(offset, f"{where}: offset")


def _tensor_map(plan: _core.Plan, tensor: TensorMap, where: str) -> _core.Argument:
    buffer, _ = _address(plan, tensor.base, where)
    dtype = buffer.dtype if tensor.base.dtype is None else to_dtype(tensor.base.dtype, f"{where}: ")
    if tensor.shape is None and dtype.itemsize != buffer.dtype.itemsize:
        raise InvalidArgument(f"{where}: a tensor map of {dtype} over {buffer!r} needs a shape of its own")
    strides = [] if tensor.strides is None else _sizes(tensor.strides, f"{where}: strides")
    return _core.Argument.tensor_map(
        to_argument(plan, tensor.base, where),
        buffer.shape if tensor.shape is None else _sizes(tensor.shape, f"{where}: shape"),
        [stride * dtype.itemsize for stride in strides],
        [operator.index(size) for size in _sizes(tensor.box, f"{where}: box")],
        operator.index(_size(tensor.swizzle_bytes, f"{where}: swizzle_bytes")),
        operator.index(_size(tensor.l2_promotion_bytes, f"{where}: l2_promotion_bytes")),
        bool(tensor.fill_nan),
    )


def _sizes(values: Any, what: str) -> list[Dim]:
    return [_size(value, what) for value in (values if isinstance(values, tuple | list) else [values])]


def _size(value: Any, what: str) -> Dim:
    if isinstance(value, _core.Size):
        return value
    if not isinstance(value, int | np.integer) or abs(int(value)) >= 2**63:
        raise InvalidArgument(f"{what} has {value!r}; pass integers of 64 bits, and divide sizes with //")
    return int(value)
