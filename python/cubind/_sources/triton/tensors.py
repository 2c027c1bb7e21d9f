"""A plan's buffers as Triton's binder, heuristics and hooks see them, which were written for PyTorch's tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubind import _core
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Dim, to_dtype
from cubind._kernels.arguments import Buffer, Pointer

ALIGNMENT_BYTES = 16
"""Triton specializes a kernel on which of its pointers and integers are multiples of this."""


def is_surely_aligned(value: Dim) -> bool:
    return (value % ALIGNMENT_BYTES == 0) is True


def dense_strides(shape: Sequence[Dim]) -> tuple[Dim, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class DType:
    """Equal to the same dtype of any framework."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        self.itemsize = dtype.itemsize
        self.is_floating_point = "float" in dtype.name

    def __eq__(self, other: object) -> bool:
        try:
            return bool(self._dtype == to_dtype(other._dtype if isinstance(other, DType) else other))
        except InvalidArgument:
            return False

    def __hash__(self) -> int:
        return hash(self._dtype.name)

    def __repr__(self) -> str:
        return self._dtype.name


class Tensor:
    def __init__(self, value: Buffer | Pointer, on_zero: Callable[[Any], None]) -> None:
        self.pointer = value if isinstance(value, Pointer) else Pointer(value)
        self.dtype = DType(to_dtype(self.pointer.buffer.dtype if value.dtype is None else value.dtype))
        self._value = value
        self._on_zero = on_zero

    @property
    def shape(self) -> tuple[Dim, ...]:
        if isinstance(self._value, Pointer):
            raise InvalidArgument("a Pointer has no shape; pass a whole buffer, or give a TensorMap its shape")
        return self._value.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def stride(self, axis: int | None = None) -> Any:
        return dense_strides(self.shape) if axis is None else dense_strides(self.shape)[axis]

    def numel(self) -> Dim:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def data_ptr(self) -> int:
        """As if the buffer were at 256, the most that a launch can check."""
        offset = self.pointer.offset * self.pointer.buffer.dtype.itemsize
        if isinstance(offset, _core.Size):
            offset = ALIGNMENT_BYTES if is_surely_aligned(offset) else 1
        return 256 + int(offset)

    def zero_(self) -> Tensor:
        self._on_zero(self._value)
        return self
