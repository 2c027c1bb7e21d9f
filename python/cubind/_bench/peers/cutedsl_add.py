"""The tiny kernel of the launch suite, in CuTe DSL."""

from typing import Any

from cutlass import cute


@cute.kernel
def _add_one(x: cute.Tensor, out: cute.Tensor) -> None:
    at = cute.arch.block_idx()[0] * 256 + cute.arch.thread_idx()[0]
    if at < cute.size(x):
        out[at] = x[at] + 1


@cute.jit
def add_one(stream: Any, x: cute.Tensor, out: cute.Tensor) -> None:
    _add_one(x, out).launch(grid=(cute.ceil_div(cute.size(x), 256), 1, 1), block=(256, 1, 1), stream=stream)
