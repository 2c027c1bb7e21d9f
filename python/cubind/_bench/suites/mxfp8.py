"""Casts of bf16 to MXFP8 and to blockwise fp8, as bytes per second of least traffic, against a device copy."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import cubind as cb
from cubind._bench.case import Case, Config, Contestant, Options, ours
from cubind._bench.copies import copies
from cubind._bench.jax_replay import jax_replay, random_array
from cubind._bench.peers import xla_mxfp8
from cubind._tools.timer import Replay, sets_to_rotate

Shape = tuple[int, int]

BLOCKS = {"rowwise": ((1, 32),), "colwise": ((32, 1),), "both": ((1, 32), (32, 1))}
_LARGE = (131072, 7168)
_FORMS: dict[str, dict[str, Any]] = {
    "rowwise": {"direction": "rowwise"},
    "colwise": {"direction": "colwise"},
    "both": {"direction": "both"},
    "2d": {"direction": "rowwise", "block_2d": True},
    "swizzled": {"direction": "rowwise", "scale_layout": "swizzled"},
    "both-swizzled": {"direction": "both", "scale_layout": "swizzled"},
}


def cases(options: Options) -> Iterator[Case]:
    for shape in [(128, 256), (63, 72)] if options.tiny else [(16384, 7168), _LARGE, (16383, 7176)]:
        for form in _FORMS:
            yield quantize_case(shape, form, options)
        for direction in ("rowwise", "colwise"):
            yield _dequantize(shape, direction, options)
        for direction, block_2d in (("rowwise", False), ("transposed", False), ("both", False), ("both", True)):
            yield _blockwise(shape, direction, block_2d, options)


def least_bytes(shape: Shape, direction: str) -> int:
    """The bf16 array, and the elements and unpadded scales of each direction."""
    m, n = shape
    return 2 * m * n + sum(m * n + math.ceil(m / rows) * math.ceil(n / columns) for rows, columns in BLOCKS[direction])


@functools.lru_cache(maxsize=1)
def _inputs(shape: Shape) -> list[jax.Array]:
    # More sets than L2 calls for: a cast is short, and a program must last longer than its dispatch.
    return [random_array(seed, shape) for seed in range(sets_to_rotate(2 * math.prod(shape), 1 << 30))]


def quantize_case(shape: Shape, form: str, options: Options) -> Case:
    keywords = _FORMS[form]
    moved = least_bytes(shape, keywords["direction"])
    blocks = ((32, 32),) if form == "2d" else BLOCKS[keywords["direction"]]

    def in_cubind(config: Config | None) -> Replay:
        return jax_replay(lambda x: cb.mxfp8.quantize(x, config=config, **keywords), [(x,) for x in _inputs(shape)])

    def in_xla() -> Replay:
        return jax_replay(lambda x: [xla_mxfp8.quantize(x, block) for block in blocks], [(x,) for x in _inputs(shape)])

    def in_inductor() -> Replay:
        from cubind._bench.peers import torch_mxfp8

        return torch_mxfp8.compiled_quantize(_inputs(shape), blocks)

    peers = []
    if _has_whole_blocks(shape) and "scale_layout" not in keywords:
        peers.append(Contestant("XLA", in_xla, moved))
        if shape != _LARGE:  # It would take seconds to compile the same kernels again.
            peers.append(Contestant("torch.compile", in_inductor, moved))
    return _case(f"quantize-{form}", shape, ours(options, in_cubind, moved), peers)


def _blockwise(shape: Shape, direction: str, block_2d: bool, options: Options) -> Case:
    size = math.prod(shape)
    moved = 2 * size + (size + (0 if block_2d else size // 32)) * (2 if direction == "both" else 1)

    def in_cubind(config: Config | None) -> Replay:
        cast = functools.partial(cb.fp8.quantize, direction=direction, block_2d=block_2d, config=config)
        return jax_replay(cast, [(x,) for x in _inputs(shape)])

    return _case(f"fp8-{direction}{'-2d' * block_2d}", shape, ours(options, in_cubind, moved), [])


def _dequantize(shape: Shape, direction: str, options: Options) -> Case:
    moved = least_bytes(shape, direction)

    def quantized() -> list[Any]:
        return [cb.mxfp8.quantize(x, direction=direction) for x in _inputs(shape)]

    def in_cubind(config: Config | None) -> Replay:
        return jax_replay(
            lambda q: cb.mxfp8.dequantize(q, dtype=jnp.bfloat16, config=config), [(q,) for q in quantized()]
        )

    def in_xla() -> Replay:
        dequantize = functools.partial(xla_mxfp8.dequantize, block=BLOCKS[direction][0])
        return jax_replay(dequantize, [(q.data, q.scales.view(jnp.uint8)) for q in quantized()])

    peers = [Contestant("XLA", in_xla, moved)] if _has_whole_blocks(shape) else []
    return _case(f"dequantize-{direction}", shape, ours(options, in_cubind, moved), peers)


def _case(name: str, shape: Shape, our_own: list[Contestant], peers: list[Contestant]) -> Case:
    ceiling = copies(functools.partial(_inputs, shape), 2 * math.prod(shape))
    return Case(f"{name}-{shape[0]}x{shape[1]}", [*our_own, *ceiling, *peers], "TB/s", rounds=5)


def _has_whole_blocks(shape: Shape) -> bool:
    return shape[0] % 32 == 0 and shape[1] % 32 == 0
