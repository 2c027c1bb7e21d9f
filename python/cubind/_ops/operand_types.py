"""The types of operands. Integers and sinks are brought to those that kernels read, with no change in what they mean.

Whatever has no such conversion is left as it is, for the op to refuse.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from cubind._adapters.adapter import Adapter
from cubind._adapters.frameworks import adapter_of, cast
from cubind._base.arrays import framework_of, is_differentiable
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array, Spec, dtype_name, is_shaped, to_dtype
from cubind._calls import watching

WIDE_TYPES = ("float32", "bfloat16", "float16")
_INT32 = np.iinfo(np.int32)


def check_arrays(op: str, operands: Mapping[str, Any]) -> None:
    for name, array in operands.items():
        if not is_shaped(array):
            raise InvalidArgument(f"{op}: {name} is a {type(array).__name__}; pass a cubind.Spec or an array")


def type_of(array: Array) -> str:
    return dtype_name(to_dtype(array.dtype))


def to_int32(array: Array) -> Array:
    """For indices, counts and sizes. A value that does not fit saturates, and so stays out of every range."""
    dtype = _dtype_of(array)
    if dtype.kind not in "iu" or dtype.name == "int32":
        return array
    if _is_planned():
        return Spec(array.shape, "int32")
    if np.can_cast(dtype, np.int32):
        return cast(array, "int32")
    if dtype.kind == "i":
        return cast(array.clip(_INT32.min, _INT32.max), "int32")
    # PyTorch cannot compare wide unsigned integers. As signed ones, the largest are negative.
    signed = cast(array, dtype.name.removeprefix("u"))
    return to_int32(adapter_of(array).xp.where(signed < 0, _INT32.max, signed))


def to_group_sizes(array: Array) -> Array:
    """The kernels read int64 too, but JAX would wrap that of a NumPy array."""
    is_read = _dtype_of(array).name == "int64" and (_is_planned() or framework_of(array) != "numpy")
    return array if is_read else to_int32(array)


def to_float32(array: Array) -> Array:
    """The framework differentiates the cast, so the gradient has the type of `array`."""
    if _dtype_of(array).name in ("float32", "object") or not is_differentiable(array):
        return array
    return Spec(array.shape, "float32") if _is_planned() else cast(array, "float32")


def to_segment_ids(op: str, adapter: Adapter, model: Array, q_ids: Array, kv_ids: Array) -> tuple[Array, Array]:
    """As int32. Two ids of a batch entry are equal afterwards only if they were before."""
    pair = q_ids, kv_ids
    dtypes = [_dtype_of(ids) for ids in pair]
    if any(dtype.kind not in "biu" for dtype in dtypes) or all(dtype.name == "int32" for dtype in dtypes):
        return pair
    if _is_planned():
        return Spec(q_ids.shape, "int32"), Spec(kv_ids.shape, "int32")
    wide = [ids for ids in pair if not _is_known_to_fit(ids)]
    if not wide or dtypes[0].name == dtypes[1].name == "uint32":
        return cast(q_ids, "int32"), cast(kv_ids, "int32")
    given = f"{op}: segment_ids are {dtypes[0]}{list(q_ids.shape)} and {dtypes[1]}{list(kv_ids.shape)}"
    if dtypes[0] != dtypes[1] and any(_dtype_of(ids).kind == "u" for ids in wide):
        raise InvalidArgument(f"{given}; cast them to one type")
    if q_ids.ndim != 2 or kv_ids.ndim != 2 or q_ids.shape[0] != kv_ids.shape[0]:
        raise InvalidArgument(f"{given}; they must be [batch, q_len] and [batch, kv_len]")
    if all(framework_of(ids) == "numpy" for ids in pair):
        return _ranks(np, q_ids, kv_ids)
    if any(framework_of(ids) == "numpy" for ids in wide):
        raise InvalidArgument(f"{given}, and one is a NumPy array with ids past 32 bits; pass both in one framework")
    return _ranks(adapter.xp, *(adapter.constant_beside(ids, model) for ids in pair))


def _ranks(xp: Any, q_ids: Array, kv_ids: Array) -> tuple[Array, Array]:
    """Each id's place among the distinct ids of its row. That keeps their order, by which kernels skip tiles."""

    def take(values: Array, places: Array) -> Array:
        return values.gather(1, places) if xp.__name__ == "torch" else xp.take_along_axis(values, places, 1)

    ids = xp.concatenate([cast(ids, "int64") for ids in ([q_ids] if q_ids is kv_ids else [q_ids, kv_ids])], axis=1)
    order = xp.argsort(ids, 1)
    ordered = take(ids, order)
    is_new = ~(ordered == xp.concatenate([ordered[:, :1], ordered[:, :-1]], axis=1))  # DTensor has no !=.
    ranks = take(xp.cumsum(is_new, 1, dtype=xp.int32), xp.argsort(order, 1))
    return (ranks, ranks) if q_ids is kv_ids else (ranks[:, : q_ids.shape[1]], ranks[:, q_ids.shape[1] :])


def _is_known_to_fit(ids: Array) -> bool:
    if np.can_cast(_dtype_of(ids), np.int32):
        return True
    return isinstance(ids, np.ndarray) and bool(((ids >= _INT32.min) & (ids <= _INT32.max)).all())


def _dtype_of(array: Array) -> np.dtype[Any]:
    """`object` for what is no array, or has a type that NumPy lacks."""
    try:
        return np.dtype(object) if array is None else to_dtype(array.dtype)
    except (AttributeError, InvalidArgument):
        return np.dtype(object)


def _is_planned() -> bool:
    return watching.planned.get() is not None
