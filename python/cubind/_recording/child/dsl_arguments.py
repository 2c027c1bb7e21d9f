"""The templates that a launcher is compiled with. Each takes its part of a call apart, and rebuilds it in the trace."""

from __future__ import annotations

import dataclasses
import re
import struct
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import cutlass
import torch
from cuda.bindings import driver
from cutlass import cute
from cutlass._mlir import ir
from cutlass.cutlass_dsl import NumericMeta

from cubind._base.errors import InvalidArgument
from cubind._recording.child import tape
from cubind._recording.program import Place

_PYTHON_NUMBERS = {bool: cutlass.Boolean, int: cutlass.Int32, float: cutlass.Float32}
_MODE = re.compile(r"\?(?:\{[^}]*\})?|-?\d+")


def is_constexpr(annotation: Any) -> bool:
    return (typing.get_origin(annotation) or annotation) is cutlass.Constexpr


def takes_ambient_stream(template: Any) -> bool:
    """Then the caller passes none."""
    return getattr(template, "use_tvm_ffi_env_stream", False) is True


class Values:
    """The pointers and integers of one call."""

    def __init__(self) -> None:
        self.pointers: list[tuple[Place | None, int]] = []
        self.numbers: list[int] = []
        self.sizes: dict[int, int] = {}
        """By the identity of a symbol that several tensors share."""


@dataclasses.dataclass
class Traced:
    stream: Any
    addresses: Iterator[Any]
    numbers: Iterator[Any]

    @classmethod
    def of(cls, stream: Any, buffers: Sequence[Any], numbers: Sequence[Any]) -> Traced:
        pairs = zip(buffers, numbers, strict=False)
        addresses = ((buffer.toint() + offset) * cutlass.Int64(offset >= 0) for buffer, offset in pairs)
        return cls(stream, addresses, iter(numbers[len(buffers) :]))


class Template(Protocol):
    def take(self, value: Any, values: Values) -> None: ...

    def rebuild(self, traced: Traced) -> Any: ...


@dataclasses.dataclass
class _Fixed:
    value: Any

    def take(self, value: Any, values: Values) -> None:
        if self.value is None and value is not None:
            raise InvalidArgument(f"a kernel that was compiled for None gets {value!r:.60}")

    def rebuild(self, traced: Traced) -> Any:
        return self.value


class _Stream:
    def take(self, value: Any, values: Values) -> None:
        pass

    def rebuild(self, traced: Traced) -> Any:
        return traced.stream


@dataclasses.dataclass
class _Number:
    where: str
    dtype: Any
    factor: int = 1

    def take(self, value: Any, values: Values) -> None:
        value = value.value if isinstance(value, cutlass.Numeric) else value
        if self.dtype.is_float:
            values.numbers.append(struct.unpack("q", struct.pack("d", value))[0])
            return
        if tape.at_address(value := int(value)):
            tape.refuse(f"{self.where} is a tensor's address as a number, and that changes with each call")
        limit = 1 << self.dtype.width
        if value % self.factor or not -limit // 2 <= value < limit:
            raise InvalidArgument(f"{self.where} is {value}, but must be {self.dtype}, a multiple of {self.factor}")
        values.numbers.append((value + 2**63) % 2**64 - 2**63)

    def rebuild(self, traced: Traced) -> Any:
        bits = next(traced.numbers)
        value = self.dtype(bits.bitcast(cutlass.Float64) if self.dtype.is_float else bits)
        return cute.assume(value, divby=self.factor) if self.factor > 1 else value


@dataclasses.dataclass
class _Pointer:
    where: str
    dtype: Any
    alignment_bytes: int

    def take(self, value: Any, values: Values) -> None:
        if isinstance(value, torch.Tensor):
            place = tape.place_of(value, self.where)
        elif address := int(getattr(value, "_pointer", getattr(value, "value", value)) or 0):
            allocation = tape.at_address(address) or tape.refuse(f"{self.where} points to memory that is not PyTorch's")
            place = Place(allocation.index, address - allocation.address)
        else:
            place = None
        if place and place.offset_bytes % self.alignment_bytes:
            raise InvalidArgument(f"{self.where} is not aligned to {self.alignment_bytes} bytes")
        values.pointers.append((place, self.alignment_bytes))

    def rebuild(self, traced: Traced) -> Any:
        address = next(traced.addresses)
        return cute.make_ptr(self.dtype, address, cutlass.AddressSpace.gmem, assumed_align=self.alignment_bytes)


@dataclasses.dataclass
class _Tensor:
    pointer: _Pointer
    modes: list[int | _Number]
    """The sizes and then the strides."""
    symbols: list[int | None]

    def take(self, value: Any, values: Values) -> None:
        where, dtype = self.pointer.where, self.pointer.dtype
        if isinstance(value, torch.Tensor):
            shape, strides, bits = list(value.shape), list(value.stride()), 8 * value.element_size()
            if dtype.width == 4 and bits == 8:  # PyTorch counts pairs.
                inner = min(range(len(shape)), key=lambda axis: (strides[axis] != 1, shape[axis] == 1))
                shape[inner], strides = 2 * shape[inner], [x if at == inner else 2 * x for at, x in enumerate(strides)]
            elif max(dtype.width, 8) != bits or (bits > 8 and dtype.is_float != value.is_floating_point()):
                raise InvalidArgument(f"{where} is {value.dtype}, but the kernel was compiled for {dtype}")
            self.pointer.take(value, values)
        else:
            shape, strides = list(value.shape), list(value.stride)
            self.pointer.take(value.data_ptr, values)
        if 2 * len(shape) != len(self.modes):
            raise InvalidArgument(f"{where} has the shape {shape}, but the kernel takes {len(self.modes) // 2} sizes")
        for at, (mode, symbol, given) in enumerate(zip(self.modes, self.symbols, shape + strides, strict=True)):
            is_idle = at >= len(shape) and (shape[at - len(shape)] == 1 or 0 in shape)  # No address depends on it.
            if isinstance(mode, _Number):
                mode.take(0 if is_idle and given % mode.factor else given, values)
            expected = (
                mode if isinstance(mode, int) else given if symbol is None else values.sizes.setdefault(symbol, given)
            )
            if given != expected and not is_idle:
                raise InvalidArgument(
                    f"{where} has the shape {shape} and strides {strides}, with {given} for {expected}"
                )

    def rebuild(self, traced: Traced) -> Any:
        pointer = self.pointer.rebuild(traced)
        modes = tuple(mode if isinstance(mode, int) else mode.rebuild(traced) for mode in self.modes)
        rank = len(modes) // 2
        return cute.make_tensor(pointer, cute.make_layout(modes[:rank], stride=modes[rank:]))


@dataclasses.dataclass
class _Group:
    make: Callable[[list[Any]], Any]
    members: list[Template]

    def take(self, value: Any, values: Values) -> None:
        if dataclasses.is_dataclass(value):
            value = [getattr(value, field.name) for field in dataclasses.fields(value)]
        for member, each in zip(self.members, value, strict=True):
            member.take(each, values)

    def rebuild(self, traced: Traced) -> Any:
        return self.make([member.rebuild(traced) for member in self.members])


class _Ignored(_Fixed):
    """A constexpr field, for which a call may pass anything."""

    def take(self, value: Any, values: Values) -> None:
        pass


class Parameters:
    def __init__(self, launcher: str) -> None:
        self._launcher = launcher
        self.pointer_count = self.number_count = 0

    def template_of(self, name: str, value: Any, annotation: Any = None) -> Template:
        where = f"{name} of {self._launcher}"
        if is_constexpr(annotation):
            return _Ignored(value)
        if value is None or isinstance(value, type | str):
            return _Fixed(value)
        if isinstance(value, cute.runtime.FakeStream | driver.CUstream):
            return _Stream()
        if isinstance(value, torch.Tensor):
            value = cute.runtime.from_dlpack(value.detach()).mark_layout_dynamic()
        if isinstance(value, cute.Tensor):
            return self._tensor(where, value)
        if isinstance(value, cute.Pointer):
            return self._pointer(where, value.dtype, value._assumed_align)
        if isinstance(value, cute.SymInt):
            return self._number(where, cutlass.Int32 if value.width == 32 else cutlass.Int64, value.divisibility)
        if isinstance(value, cutlass.Numeric | int | float):
            given = (
                type(value) if isinstance(value, cutlass.Numeric) else _PYTHON_NUMBERS.get(type(value), cutlass.Int32)
            )
            return self._number(where, annotation if isinstance(annotation, NumericMeta) else given)
        return self._group(name, value, annotation)

    def _group(self, name: str, value: Any, annotation: Any) -> Template:
        cls: Any = type(value)
        if dataclasses.is_dataclass(value) or hasattr(cls, "_fields"):
            fields = getattr(cls, "_fields", None) or [field.name for field in dataclasses.fields(value)]
            hints = typing.get_type_hints(cls)
            members = [self.template_of(f"{name}.{each}", getattr(value, each), hints.get(each)) for each in fields]
            return _Group(lambda items: cls(**dict(zip(fields, items, strict=True))), members)
        if not isinstance(value, tuple | list):
            tape.refuse(f"{name} of {self._launcher} is a {cls.__name__}, which a Plan cannot pass")
        kinds = typing.get_args(annotation) if typing.get_origin(annotation) is tuple else ()
        kinds = kinds if len(kinds) == len(value) else (None,) * len(value)
        return _Group(
            cls, [self.template_of(f"{name}[{at}]", *pair) for at, pair in enumerate(zip(value, kinds, strict=True))]
        )

    def _number(self, where: str, dtype: Any, factor: int = 1) -> _Number:
        self.number_count += 1
        return _Number(where, dtype, factor)

    def _pointer(self, where: str, dtype: Any, alignment_bytes: int | None) -> _Pointer:
        self.pointer_count += 1
        return _Pointer(where, dtype, alignment_bytes or max(dtype.width // 8, 1))

    def _tensor(self, where: str, tensor: Any) -> _Tensor:
        """Only its type says what is known of a dynamic size, as in "(?,64):(?{i64 div=8},1)"."""
        with ir.Context(), ir.Location.unknown():
            layout = str(tensor.mlir_type).split('"')[1]
        modes: list[int | _Number] = []
        for mode in _MODE.findall(layout):
            factor = re.search(r"div=(\d+)", mode)
            dtype = cutlass.Int64 if "i64" in mode else cutlass.Int32
            modes.append(self._number(where, dtype, int(factor[1]) if factor else 1) if "?" in mode else int(mode))
        symbols = [id(size) if isinstance(size, cute.SymInt) else None for size in (*tensor.shape, *tensor.stride)]
        return _Tensor(self._pointer(where, tensor.element_type, tensor._assumed_align), modes, symbols)
