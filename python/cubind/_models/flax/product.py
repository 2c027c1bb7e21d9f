"""`fp8.linear` as the `dot_general` of Flax's linear layers, linen and nnx."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cubind._adapters import frameworks
from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import Array
from cubind._ops.fp8.linear import KernelLayer, linear
from cubind._ops.operand_types import WIDE_TYPES

_OP = KernelLayer.name

Axes = Sequence[int]
DimensionNumbers = tuple[tuple[Axes, Axes], tuple[Axes, Axes]]


def dot_general(
    lhs: Array,
    rhs: Array,
    dimension_numbers: DimensionNumbers,
    precision: Any = None,
    preferred_element_type: Any = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Takes the place of `jax.lax.dot_general`, and multiplies as `fp8.linear` does, in the gradients too.

    Args:
        lhs: the activations; bfloat16, float16 or float32. The result has their type.
        rhs: the weights, in any of those types. They are not copied if their summed axes come first or last.
        dimension_numbers: as in JAX. Batch dimensions raise `cubind.Unsupported`.
        precision: is ignored.
        preferred_element_type: another of those types for the result.
        out_sharding: of the result, on explicit mesh axes.
    """
    import jax

    jnp = jax.numpy
    lhs, rhs = jnp.asarray(lhs), jnp.asarray(rhs)
    dtype = lhs.dtype if preferred_element_type is None else jnp.dtype(preferred_element_type)
    for name, own in (("lhs", lhs.dtype), ("rhs", rhs.dtype), ("preferred_element_type", dtype)):
        if own.name not in WIDE_TYPES:
            raise InvalidArgument(f"{_OP}: {name} is {own}; it must be one of {', '.join(WIDE_TYPES)}")
    lhs_summed, rhs_summed = _summed_axes(lhs, rhs, dimension_numbers)
    lhs_free = [axis for axis in range(lhs.ndim) if axis not in lhs_summed]
    rhs_free = [axis for axis in range(rhs.ndim) if axis not in rhs_summed]

    def shape_of(lhs: Array, rhs: Array) -> list[Any]:
        return [*(lhs.shape[axis] for axis in lhs_free), *(rhs.shape[axis] for axis in rhs_free)]

    # Axes are merged only within a shard, so that any of them may be sharded.
    def layer(lhs: Array, rhs: Array) -> Array:
        x = _matrix(lhs, lhs_free, lhs_summed)
        if 0 in rhs_summed:
            y = KernelLayer(None, None).multiply(x, _matrix(rhs, rhs_summed, rhs_free))
        else:
            y = linear(x, _matrix(rhs, rhs_free, rhs_summed))
        return y.reshape(shape_of(lhs, rhs))

    cuts = [
        *((lhs.shape[axis], 1, (axis, None, at)) for at, axis in enumerate(lhs_free)),
        *((rhs.shape[axis], 1, (None, axis, at)) for at, axis in enumerate(rhs_free, len(lhs_free))),
        *((lhs.shape[left], 1, (left, right, None)) for left, right in zip(lhs_summed, rhs_summed, strict=True)),
    ]
    operands = {"lhs": lhs if dtype == lhs.dtype else lhs.astype("float32"), "rhs": rhs}
    y = frameworks.load("jax").on_cuts(_OP, layer, operands, shape_of(lhs, rhs), cuts).astype(dtype)
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


def _summed_axes(lhs: Array, rhs: Array, dimension_numbers: DimensionNumbers) -> tuple[list[int], list[int]]:
    """In the order of rhs, which then needs no transpose among them."""
    summed, batch = dimension_numbers
    if any(map(len, batch)):
        raise Unsupported(
            f"{_OP}: the batch dimensions are {tuple(map(tuple, batch))}, and it takes none; "
            "map the layer with vmap, use cubind.grouped_linear, or leave this layer its own dot_general"
        )
    sizes = [
        [array.shape[axis] for axis in dict.fromkeys(axes) if 0 <= axis < array.ndim]
        for array, axes in zip((lhs, rhs), summed, strict=True)
    ]
    if sizes[0] != sizes[1] or any(len(axes) != len(sizes[0]) for axes in summed):
        raise InvalidArgument(
            f"{_OP}: lhs is {list(lhs.shape)} and rhs is {list(rhs.shape)}, but the summed axes are {summed}; "
            "name distinct axes of equal sizes, counted from 0"
        )
    pairs = sorted(zip(*summed, strict=True), key=lambda pair: pair[1])
    return [int(left) for left, _ in pairs], [int(right) for _, right in pairs]


def _matrix(array: Array, rows: Axes, columns: Axes) -> Array:
    shape = [math.prod(array.shape[axis] for axis in axes) for axes in (rows, columns)]
    return array.transpose([*rows, *columns]).reshape(shape)
