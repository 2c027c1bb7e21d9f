"""The device's memory, and the steps that have been queued on it.

A device tensor is a CPU tensor on pages that can be neither read nor written. So views, strides, DLPack and `data_ptr`
are real, an address tells which allocation is meant, and code that reaches the data by another way ends the process.
"""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import dataclasses
import mmap
import numbers
import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import Spec, to_dtype
from cubind._recording.program import Place, Step

_ALIGNMENT_BYTES = 4096
_MACHINERY = ("cubind", "cutlass", "torch", "triton", "contextlib", "functools")


class Refusal(BaseException):
    """It is no Exception, which a vendor would catch to go on without the step."""


@dataclasses.dataclass(eq=False)
class Allocation:
    index: int
    address: int
    size_bytes: int
    dtype: torch.dtype
    storage: StorageWeakRef
    last_step: int = -1
    """The last one that was queued while it was alive."""


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    step: Step
    used: frozenset[int]
    written: frozenset[int]


allocations: list[Allocation] = []
entries: list[Entry] = []
refusals: list[BaseException] = []
_by_address: list[Allocation] = []
_alive: list[Allocation] = []
_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype = ctypes.c_ssize_t
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]


def caller() -> str:
    """The innermost line of the function or of its packages."""
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _MACHINERY:
            return f"{frame.f_code.co_filename}:{line}"
    return "its backward pass"


def refuse(what: str, where: str | None = None) -> NoReturn:
    refusals.append(Unsupported(f"at {where or caller()}, {what}"))
    raise Refusal


@contextlib.contextmanager
def refusing_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        refusals.append(error)
        raise Refusal from None


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    span = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    size_bytes = span * dtype.itemsize
    address = _mmap(None, size_bytes + _ALIGNMENT_BYTES, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if address == -1:
        refuse(f"it allocates {size_bytes} bytes, for which this process has no addresses left")
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size_bytes)
    allocation = Allocation(len(allocations), address, size_bytes, dtype, StorageWeakRef(storage))
    allocations.append(allocation)
    _alive.append(allocation)
    bisect.insort(_by_address, allocation, key=lambda each: each.address)
    return view(storage, 0, shape, strides, dtype)


def view(storage: Any, offset: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor that autograd knows nothing of."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)


def at_address(address: int) -> Allocation | None:
    at = bisect.bisect_right(_by_address, address, key=lambda each: each.address) - 1
    return _by_address[at] if at >= 0 and address <= _by_address[at].address + _by_address[at].size_bytes else None


class Address(int):
    """What `data_ptr` gives. The distance between two allocations would differ at each launch."""

    def __sub__(self, other: int) -> int:
        if isinstance(other, Address) and at_address(other) is not at_address(self):
            refuse("it subtracts two tensors' addresses, and those change with each call; pass both tensors")
        return super().__sub__(other)


def refuse_addresses(taker: str, arguments: Any) -> None:
    for leaf in tree_leaves(arguments):
        number = leaf.value if type(leaf).__name__ == "constexpr" else leaf
        if isinstance(number, numbers.Integral) and at_address(int(number)):
            refuse(f"{taker} gets a tensor's address as a number, and that changes with each call; pass the tensor")


def allocation_of(value: Any) -> Allocation | None:
    """None unless it is a device tensor."""
    if not isinstance(value, torch.Tensor) or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    with torch._C.DisableTorchFunction(), contextlib.suppress(RuntimeError):  # Some tensors have no memory.
        return at_address(value.untyped_storage().data_ptr())
    return None


def place_of(tensor: torch.Tensor, taker: str) -> Place:
    if (allocation := allocation_of(tensor)) is None:
        refuse(f"{taker} gets a tensor that is not on the GPU; make it one of the function's arguments")
    try:
        dtype = to_dtype(tensor.dtype).name
    except InvalidArgument:
        dtype = f"uint{8 * tensor.element_size()}"
    return Place(allocation.index, int(tensor.storage_offset()) * tensor.element_size(), dtype)


def spec_of(tensor: torch.Tensor) -> Spec:
    return Spec(tuple(tensor.shape), tensor.dtype)


def is_whole(tensor: torch.Tensor) -> bool:
    """True if it is its allocation, in row-major order."""
    allocation = allocation_of(tensor)
    return allocation is not None and tensor.is_contiguous() and tensor.nbytes == allocation.size_bytes


def append(name: str, step: Step, used: Iterable[Place | None], written: Iterable[Place | None]) -> None:
    _alive[:] = [each for each in _alive if not each.storage.expired()]
    indices = [frozenset(place.allocation for place in places if place) for places in (used, written)]
    for allocation in (*_alive, *(allocations[index] for index in indices[0])):
        allocation.last_step = len(entries)
    entries.append(Entry(name, step, *indices))
