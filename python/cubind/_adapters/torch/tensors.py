"""Translates between PyTorch's tensors, whose sizes may be symbolic, and specs."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cubind._adapters.torch import private
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array, Dim, Spec, dtype_name, symbolic_specs


def specs_of(arrays: Sequence[Array]) -> list[Spec]:
    return symbolic_specs(arrays, private.symbol_of)


def to_torch_dim(size: Dim, shapes: Sequence[Sequence[Any]], sm_count: int = 0) -> Any:
    return size if isinstance(size, int) else size._evaluate(shapes, sm_count, torch.sym_max)


@functools.cache
def to_torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    found = getattr(torch, dtype_name(dtype), None)
    if not isinstance(found, torch.dtype):
        raise InvalidArgument(f"PyTorch has no dtype {dtype}; use one that it has")
    return found


def to_tensor(array: Array, device: torch.device) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    host = np.asarray(array)
    # By its bytes, since PyTorch does not know NumPy's bfloat16 and fp8 types.
    raw = np.array(host, host.dtype.newbyteorder("="), order="C").reshape(-1).view(np.uint8)
    dtype = to_torch_dtype(host.dtype)
    tensor = torch.from_numpy(raw).view(dtype) if raw.size else torch.empty(0, dtype=dtype)
    return tensor.reshape(host.shape).to(device)


def is_dtensor(array: Array) -> bool:
    return hasattr(array, "device_mesh")


def on_one_device(op: str, arrays: Sequence[Array]) -> tuple[torch.Tensor, ...]:
    """NumPy arrays are copied to the device of the tensors."""
    tensors = [array for array in arrays if isinstance(array, torch.Tensor)]
    for tensor in tensors:
        if tensor.device != tensors[0].device:
            raise InvalidArgument(f"{op}: its inputs are on {tensors[0].device} and {tensor.device}; move them to one")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise InvalidArgument(f"{op}: an input is a sparse or nested tensor; pass a dense one")
    device = tensors[0].device if tensors else torch.device("cpu")
    return tuple(to_tensor(array, device) for array in arrays)


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
