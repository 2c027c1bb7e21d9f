"""What a compiled kernel takes for each argument: none for a constant, and several for a tuple or a descriptor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from cubind._base.errors import Unsupported
from cubind._kernels.arguments import Scalar, TensorMap
from cubind._sources.triton.step import Address
from cubind._sources.triton.tensors import ALIGNMENT_BYTES

_DTYPES = {
    **{f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "i1": "uint8",
    "u1": "uint8",
}
_SWIZZLE_BYTES = (0, 32, 64, 128)


def parameters_of(compiled: Any, arguments: Sequence[Any]) -> Iterator[Address | Scalar | TensorMap | None]:
    tensor_maps = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
    for path, kind, value in _leaves((), tuple(compiled.src.signature.values()), arguments):
        if kind.startswith("tensordesc"):
            yield from _descriptor(compiled.name, value, next(tensor_maps, None))
        elif kind.startswith("*") and hasattr(value, "data_ptr"):
            yield Address(value, dict(compiled.src.attrs.get(path, ())).get("tt.divisibility", 1))
        elif kind.startswith("*") and value in (None, 0):
            yield None
        elif kind in _DTYPES:
            yield Scalar(value, _DTYPES[kind])
        elif kind != "constexpr":
            raise Unsupported(f"{compiled.name}: a Plan cannot pass {value!r} as {kind}")


def _leaves(path: tuple[int, ...], kind: Any, value: Any) -> Iterator[tuple[tuple[int, ...], str, Any]]:
    if isinstance(kind, str):
        yield path, kind, value
        return
    for at, pair in enumerate(zip(kind, value, strict=True)):
        yield from _leaves((*path, at), *pair)


def _descriptor(name: str, descriptor: Any, tensor_map: Any) -> Iterator[Address | Scalar | TensorMap]:
    shape, strides, fill_nan = tuple(descriptor.shape), tuple(descriptor.strides), descriptor.padding == "nan"
    if tensor_map is None:  # Without TMA, the kernel works the addresses out.
        yield Address(descriptor.base, ALIGNMENT_BYTES)
        yield from (Scalar(size, "int64") for size in (*shape, *strides))
        yield Scalar(fill_nan, "uint8")
    elif tensor_map["fp4_padded"]:
        raise Unsupported(f"{name}: a Plan has no tensor map that pads 4-bit elements")
    else:
        box, swizzle_bytes = tuple(tensor_map["block_size"]), _SWIZZLE_BYTES[tensor_map["swizzle"]]
        yield TensorMap(
            descriptor.base, box=box, shape=shape, strides=strides[:-1], swizzle_bytes=swizzle_bytes, fill_nan=fill_nan
        )
    yield from (Scalar(size, "int32") for size in shape)
    yield from (Scalar(stride, "int64") for stride in strides)
