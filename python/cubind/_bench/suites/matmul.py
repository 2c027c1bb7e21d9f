"""MXFP8 products, steps of decoding and the MLA projection, against cuBLAS on bf16. A shape is m x n x k."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import cubind as cb
from cubind._bench.case import Case, Config, Contestant, Options, ours
from cubind._bench.jax_replay import jax_replay, random_array
from cubind._bench.peers import xla_mxfp8
from cubind._tools.timer import Replay, sets_to_rotate

Shape = tuple[int, int, int]

DIRECTIONS = {"matmul": ("rowwise", "rowwise"), "dx": ("rowwise", "colwise"), "dw": ("colwise", "colwise")}
"""Of a and b, in the three products of a linear layer."""

AWKWARD_DATA: dict[str, Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]] = {
    "softmax": lambda a, b: (jax.nn.softmax(20 * a), b),
    "tiny-block": lambda a, b: (a, b.at[:, :32].set(2e-38)),
    "nan": lambda a, b: (a, b * jnp.nan),
    "huge": lambda a, b: (a * 1e-36, b * 1e36),
}
"""Operands that bf16 cannot hold once they are MXFP8, or that are not finite."""


def cases(options: Options) -> Iterator[Case]:
    if options.tiny:
        large, skinny, projection = [(128, 256, 128)], [(16, 256, 128)], (64, 384, 128)
        decoding, beside_round, awkward = skinny, [(16, 256, 136)], skinny
    else:
        large = [(8192, 8192, 8192), (4096, 24576, 1536)]
        skinny = [(m, 24576, 7168) for m in (64, 16, 1)]
        projection = (4096, 24576, 1536)
        decoding = [(m, n, 4096) for n in (4096, 14336) for m in (1, 16, 128)]
        beside_round = [(16, 8192, 4096), (16, 8192, 4104), (512, 14336, 4096), (513, 14336, 4096)]
        awkward = [(16, 4096, 4096), (4096, 4096, 4096)]
    for shape in large + skinny:
        yield _product("matmul", shape, options)
    for shape in beside_round:
        yield _case("matmul", shape, [*_on_data(shape, None, options), _cublas(shape)])
    for shape, data in itertools.product(awkward, AWKWARD_DATA):
        usual = Contestant("normal data", functools.partial(_matmul, shape, None, None), _flops(shape), baseline=True)
        yield _case(f"matmul-{data}", shape, [*_on_data(shape, data, options), usual])
    for shape, format in itertools.product(decoding, ("fp8", "mxfp8")):
        yield _decoding(format, shape, options)
    for name in ("dx", "dw"):
        yield _product(name, large[0], options)
    yield _layer("linear", cb.mxfp8.linear, large[0], options)
    for shape in large[:1] if options.tiny else [large[0], (16384, 14336, 4096)]:
        yield _layer("fp8-linear", cb.fp8.linear, shape, options)
    for weights in ("bf16", "mxfp8", "both-mxfp8"):
        yield _projection(weights, projection, options)


def bf16_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """XLA hands this to cuBLAS, unless its autotuner finds a kernel of its own faster."""
    return jnp.einsum("mk,nk->mn", a, b)


def dequantized_product(a: cb.mxfp8.Mxfp8, b: cb.mxfp8.Mxfp8) -> jax.Array:
    """The barrier keeps XLA from fusing the casts into a product of its own."""
    wide = [
        xla_mxfp8.dequantize(q.data, q.scales.view(jnp.uint8), (1, 32) if q.direction == "rowwise" else (32, 1))
        for q in (a, b)
    ]
    axes = [[1 if q.direction == "rowwise" else 0] for q in (a, b)]
    wide_a, wide_b = jax.lax.optimization_barrier(wide)
    return jnp.tensordot(wide_a, wide_b, axes)


def scaled_matmul(a: cb.mxfp8.Mxfp8, b: cb.mxfp8.Mxfp8) -> jax.Array:
    parts = (a.data[None], b.data[None], a.scales[None], b.scales[None])
    return jax.nn.scaled_matmul(*parts, preferred_element_type=jnp.bfloat16)


@functools.lru_cache(maxsize=1)
def _inputs(shape: Shape) -> list[tuple[jax.Array, jax.Array]]:
    m, n, k = shape
    # A skinny product is short, and a program must last longer than its dispatch.
    count = sets_to_rotate((m + n) * k, 1 << 30 if m <= 128 else 1 << 27)
    return [(random_array(2 * at, (m, k)), random_array(2 * at + 1, (n, k))) for at in range(max(count, 2))]


def _in_cublas(shape: Shape) -> Replay:
    from cubind._bench.torch_replay import to_torch, torch_replay

    return torch_replay(lambda a, b: a @ b.T, [(to_torch(a), to_torch(b)) for a, b in _inputs(shape)])


def _product(name: str, shape: Shape, options: Options) -> Case:
    def on_quantized(function: Callable[..., Any]) -> Replay:
        sets = [
            [
                cb.mxfp8.quantize(x if way == "rowwise" else x.T, way)
                for x, way in zip(pair, DIRECTIONS[name], strict=True)
            ]
            for pair in _inputs(shape)
        ]
        return jax_replay(function, sets)

    def in_cubind(config: Config | None) -> Replay:
        return on_quantized(functools.partial(cb.mxfp8.matmul, config=config))

    def in_inductor() -> Replay:
        from cubind._bench.peers import torch_mxfp8

        return torch_mxfp8.dequantized_product([[cb.mxfp8.quantize(x) for x in pair] for pair in _inputs(shape)])

    flops = _flops(shape)
    peers = [Contestant("dequantize + cuBLAS", functools.partial(on_quantized, dequantized_product), flops, "XLA")]
    if name == "matmul":
        peers.append(Contestant("dequantize + cuBLAS", in_inductor, flops, "torch.compile"))
        peers.append(Contestant("jax.nn.scaled_matmul", functools.partial(on_quantized, scaled_matmul), flops))
    return _case(name, shape, [*ours(options, in_cubind, flops), _cublas(shape), *peers])


def _matmul(shape: Shape, data: str | None, config: Config | None) -> Replay:
    pairs = [AWKWARD_DATA[data](*pair) if data else pair for pair in _inputs(shape)]
    sets = [[cb.mxfp8.quantize(x) for x in pair] for pair in pairs]
    return jax_replay(functools.partial(cb.mxfp8.matmul, config=config), sets)


def _on_data(shape: Shape, data: str | None, options: Options) -> list[Contestant]:
    return ours(options, functools.partial(_matmul, shape, data), _flops(shape))


def _decoding(format: str, shape: Shape, options: Options) -> Case:
    """`linear` on weights that are quantized already, and too many for L2.

    It runs in a CUDA graph of PyTorch's, as cuBLAS does: JAX takes about as long to dispatch so many short calls.
    """
    linear: Callable[..., Any] = cb.fp8.linear if format == "fp8" else cb.mxfp8.linear
    quantize = functools.partial(cb.fp8.quantize, block_2d=True) if format == "fp8" else cb.mxfp8.quantize

    def in_cubind(config: Config | None) -> Replay:
        from cubind._bench.torch_replay import to_torch, torch_replay

        sets = [(to_torch(x), quantize(to_torch(w))) for x, w in _inputs(shape)]
        return torch_replay(functools.partial(linear, config=config), sets)

    return _case(f"decode-{format}", shape, [*ours(options, in_cubind, _flops(shape)), _cublas(shape)])


def _layer(name: str, linear: Callable[..., Any], shape: Shape, options: Options) -> Case:
    """Forward and backward, with all the casts."""

    def step(layer: Callable[[jax.Array, jax.Array], jax.Array]) -> Replay:
        def both_passes(x: jax.Array, w: jax.Array, g: jax.Array) -> Any:
            y, pull_back = jax.vjp(layer, x, w)
            return y, pull_back(g)

        return jax_replay(both_passes, [(*pair, random_array(100, shape[:2])) for pair in _inputs(shape)])

    def in_cubind(config: Config | None) -> Replay:
        return step(functools.partial(linear, config=config))

    flops = 3 * _flops(shape)
    in_bf16 = Contestant("XLA bf16", functools.partial(step, bf16_product), flops, baseline=True)
    return _case(name, shape, [*ours(options, in_cubind, flops), in_bf16])


def _projection(weights: str, shape: Shape, options: Options) -> Case:
    def in_cubind(config: Config | None) -> Replay:
        angles = random_array(100, (shape[0], 64))
        sets = [
            (
                cb.mxfp8.quantize(x) if weights == "both-mxfp8" else x,
                w if weights == "bf16" else cb.mxfp8.quantize(w),
                jnp.cos(angles),
                jnp.sin(angles),
            )
            for x, w in _inputs(shape)
        ]
        return jax_replay(functools.partial(cb.mxfp8.mla_q_projection, config=config), sets)

    return _case(f"mla-{weights}", shape, [*ours(options, in_cubind, _flops(shape)), _cublas(shape)])


def _cublas(shape: Shape) -> Contestant:
    return Contestant("cuBLAS bf16", functools.partial(_in_cublas, shape), _flops(shape), baseline=True)


def _flops(shape: Shape) -> int:
    m, n, k = shape
    return 2 * m * n * k


def _case(name: str, shape: Shape, contestants: list[Contestant]) -> Case:
    return Case(f"{name}-{'x'.join(map(str, shape))}", contestants, "TFLOP/s", rounds=5)
