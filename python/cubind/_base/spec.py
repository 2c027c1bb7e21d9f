"""Shapes and dtypes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  (It teaches NumPy the names of bfloat16 and the fp8 types.)
import numpy as np

from cubind import _core
from cubind._base.errors import InvalidArgument, Unsupported

Array: TypeAlias = Any
"""An array of any supported framework."""

Dim: TypeAlias = "int | _core.Size"
"""A size: an int, or an expression where the shape is symbolic or depends on the shard."""

_CPP_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned int",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
    "complex64": "cuda::std::complex<float>",
    "complex128": "cuda::std::complex<double>",
    "float8_e4m3fn": "__nv_fp8_e4m3",
    "float8_e5m2": "__nv_fp8_e5m2",
    "float8_e8m0fnu": "__nv_fp8_e8m0",
}


def to_dtype(dtype: Any, where: str = "") -> np.dtype[Any]:
    """Takes a dtype of NumPy, JAX or PyTorch, or its name. `where` starts the message if it is none."""
    if isinstance(dtype, np.dtype):
        return dtype
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if dtype is not None:
        try:
            return np.dtype(dtype.strip().lower() if isinstance(dtype, str) else dtype)
        except (TypeError, ValueError, SyntaxError):
            pass
    raise InvalidArgument(f"{where}{dtype!r} is not a dtype; pass one such as numpy.float32 or 'bfloat16'")


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy works the name out anew on each use, which is slow for an eager call."""
    return dtype.name


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Spec:
    """The shape and dtype of a dense, row-major array."""

    shape: tuple[Dim, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: Iterable[Dim] | Dim, dtype: Any) -> None:
        dims = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        if not all(isinstance(dim, _core.Size) or (isinstance(dim, int | np.integer) and dim >= 0) for dim in dims):
            raise InvalidArgument(f"Spec: shape is {dims}; its sizes must be integers from 0 up")
        object.__setattr__(self, "shape", tuple(dim if isinstance(dim, _core.Size) else int(dim) for dim in dims))
        object.__setattr__(self, "dtype", to_dtype(dtype))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return math.prod(self.shape)

    @property
    def cpp_type(self) -> str:
        """The dtype in CUDA C++, such as "__nv_bfloat16", for a template's argument. The source includes its header."""
        if self.dtype.name not in _CPP_TYPES:
            raise Unsupported(f"cpp_type: CUDA C++ has no type for {self.dtype}; name one in the source yourself")
        return _CPP_TYPES[self.dtype.name]

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def spec_of(array: Array) -> Spec:
    return Spec(array.shape, array.dtype)


def is_shaped(value: Any) -> bool:
    """True for an array, a Spec, or a framework's own stand-in for an array."""
    return hasattr(value, "shape") and hasattr(value, "dtype")


def symbolic_specs(arrays: Sequence[Array], symbol_of: Callable[[Any], Any]) -> list[Spec]:
    """A size that has a symbol becomes that of the axis where it first occurs, so equal ones stay equal."""
    seen: dict[Any, Dim] = {}

    def size(dim: Any, operand: int, axis: int) -> Dim:
        symbol = symbol_of(dim)
        return int(dim) if symbol is None else seen.setdefault(symbol, _core.Size._dim(operand, axis))

    return [
        Spec([size(dim, operand, axis) for axis, dim in enumerate(array.shape)], array.dtype)
        for operand, array in enumerate(arrays)
    ]


def to_core(spec: Spec) -> tuple[tuple[Dim, ...], str]:
    return spec.shape, dtype_name(spec.dtype)


def ceil_div(numerator: Dim, denominator: Dim, /) -> Dim:
    """The quotient, rounded up."""
    return _core.ceil_div(numerator, denominator)


def minimum(first: Dim, second: Dim, /) -> Dim:
    """Like `min`, but also for sizes that are not known until launch."""
    return _core.minimum(first, second)


def maximum(first: Dim, second: Dim, /) -> Dim:
    """Like `max`, but also for sizes that are not known until launch."""
    return _core.maximum(first, second)
