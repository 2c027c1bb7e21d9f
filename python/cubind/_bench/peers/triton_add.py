"""An addition in Triton, launched as cheaply as its usual call allows."""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x, y, out, size):  # type: ignore[no-untyped-def]
    at = 256 * tl.program_id(0) + tl.arange(0, 256)
    tl.store(out + at, tl.load(x + at, mask=at < size) + tl.load(y + at, mask=at < size), mask=at < size)


def add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out, size = torch.empty_like(x), x.numel()
    kernel[((size + 255) // 256,)](x, y, out, size)
    return out
