"""JAX's arrays of the types that a Plan knows only as bytes."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array
from cubind._sources.cutedsl.tensors import PER_BYTE, TensorSpec, order_of


class Packer:
    """It leaves an array of any other type alone."""

    def __init__(self, array: Any, spec: TensorSpec, where: str) -> None:
        order = order_of(spec, array, where)
        self.storage = array.shape, array.dtype, order
        self._dtype, self._per_byte = array.dtype, PER_BYTE.get(array.dtype.name)
        self.spec = dataclasses.replace(spec, element_type=array.dtype.name) if self._per_byte else spec
        self._axis = order[-1] if order else 0
        if self._per_byte == 2 and (not order or array.shape[self._axis] % 2 != 0):
            raise InvalidArgument(f"{where} is {array.dtype}{list(array.shape)}; make its innermost size even")

    def pack(self, array: Array) -> Array:
        if self._per_byte != 2:
            return array.view(jnp.uint8) if self._per_byte else array
        rows = jnp.moveaxis(array, self._axis, -1)
        pairs = rows.reshape(*rows.shape[:-1], rows.shape[-1] // 2, 2)
        return jnp.moveaxis(jax.lax.bitcast_convert_type(pairs, jnp.uint8), -1, self._axis)

    def unpack(self, array: Array) -> Array:
        if self._per_byte != 2:
            return array.view(self._dtype) if self._per_byte else array
        rows = jnp.moveaxis(array, self._axis, -1)
        pairs = jax.lax.bitcast_convert_type(rows, self._dtype)
        return jnp.moveaxis(pairs.reshape(*rows.shape[:-1], 2 * rows.shape[-1]), -1, self._axis)
