"""MXFP8's arithmetic for finite input, as a JAX user would write it. Sizes are multiples of the block."""

import jax
import jax.numpy as jnp
from jax import lax

Block = tuple[int, int]


def quantize(x: jax.Array, block: Block) -> tuple[jax.Array, jax.Array]:
    """E4M3 elements, and one scale code for each block."""
    tiles = _tiles(x, block).astype(jnp.float32)
    largest = jnp.abs(tiles).max(axis=(1, 3), keepdims=True)
    codes = (lax.bitcast_convert_type(largest * jnp.float32(1 / 448), jnp.int32) + 0x7FFFFF) >> 23
    data = (tiles * _power_of_two(254 - codes)).astype(jnp.float8_e4m3fn)
    return data.reshape(x.shape), codes[:, 0, :, 0].astype(jnp.uint8)


def dequantize(data: jax.Array, codes: jax.Array, block: Block) -> jax.Array:
    scales = _power_of_two(codes.astype(jnp.int32))[:, None, :, None]
    return (_tiles(data, block).astype(jnp.float32) * scales).astype(jnp.bfloat16).reshape(data.shape)


def _tiles(x: jax.Array, block: Block) -> jax.Array:
    return x.reshape(x.shape[0] // block[0], block[0], x.shape[1] // block[1], block[1])


def _power_of_two(codes: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(codes << 23, jnp.float32)
