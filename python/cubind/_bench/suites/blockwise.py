"""Products of blockwise fp8, against cuBLAS's. A shape is m x n x k."""

import functools
from collections.abc import Iterator

import cubind as cb
from cubind._bench.case import Case, Config, Contestant, Options, ours
from cubind._bench.jax_replay import jax_replay, random_array
from cubind._tools.timer import Replay

Shape = tuple[int, int, int]


def cases(options: Options) -> Iterator[Case]:
    shapes = [(128, 256, 512)] if options.tiny else [(8192, 8192, 8192), (4096, 24576, 1536), (16384, 14336, 4096)]
    for name, block_2d in (("tiles", True), ("rows", False)):
        for m, n, k in shapes:
            flops = 2 * m * n * k
            in_cubind = functools.partial(_in_cubind, (m, n, k), block_2d)
            peer = Contestant("cuBLAS blockwise", functools.partial(_in_cublas, (m, n, k), block_2d), flops)
            yield Case(f"{name}-{m}x{n}x{k}", [*ours(options, in_cubind, flops), peer], "TFLOP/s", rounds=5)


@functools.lru_cache(maxsize=1)
def _inputs(shape: Shape, block_2d: bool) -> list[tuple[cb.fp8.Fp8, cb.fp8.Fp8]]:
    m, n, k = shape
    return [
        (cb.fp8.quantize(random_array(at, (m, k))), cb.fp8.quantize(random_array(at + 1, (n, k)), block_2d=block_2d))
        for at in (0, 2)
    ]


def _in_cubind(shape: Shape, block_2d: bool, config: Config | None) -> Replay:
    return jax_replay(functools.partial(cb.fp8.matmul, config=config), _inputs(shape, block_2d))


def _in_cublas(shape: Shape, block_2d: bool) -> Replay:
    """It wants the scales of neighbouring rows side by side, and gets them so before it is timed."""
    import torch
    from torch.nn.functional import ScalingType, scaled_mm

    from cubind._bench.torch_replay import to_torch, torch_replay

    def operands(q: cb.fp8.Fp8) -> tuple[torch.Tensor, torch.Tensor]:
        scales = to_torch(q.scales)
        data = to_torch(q.data.view("uint8")).view(torch.float8_e4m3fn)
        return data, scales.T if q.block_2d else scales.T.contiguous().T

    def product(a: torch.Tensor, a_scales: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor) -> torch.Tensor:
        b_type = ScalingType.BlockWise128x128 if block_2d else ScalingType.BlockWise1x128
        return scaled_mm(a, b.T, a_scales, ScalingType.BlockWise1x128, b_scales, b_type, output_dtype=torch.bfloat16)

    return torch_replay(product, [(*operands(a), *operands(b)) for a, b in _inputs(shape, block_2d)])
