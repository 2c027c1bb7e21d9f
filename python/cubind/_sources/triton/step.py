"""One launch of a compiled Triton kernel, as plain data that needs no Triton."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from cubind._base.spec import Dim
from cubind._kernels.arguments import Pointer, Scalar, TensorMap
from cubind._kernels.builder import PlanBuilder
from cubind._kernels.module import Module


@dataclasses.dataclass(frozen=True)
class Address:
    """A tensor that the kernel takes as a pointer, and the alignment that it was compiled for."""

    tensor: Any
    alignment_bytes: int


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    cubin: bytes = dataclasses.field(repr=False)
    ptx: str = dataclasses.field(repr=False)
    grid: tuple[Dim, ...]
    """Three counts of programs, each of which is `cluster` blocks."""
    cluster: int
    threads: int
    smem_bytes: int
    programmatic: bool
    parameters: tuple[Address | Scalar | TensorMap | None, ...]
    """The `base` of a TensorMap is a tensor too."""
    scratch: tuple[tuple[int, int], ...]
    """For each of the hidden parameters that follow, the bytes that a block needs, and their alignment."""

    def add_to(self, plan: PlanBuilder, pointer_of: Callable[[Any], Pointer]) -> None:
        """`pointer_of` says where a tensor is, with its dtype if that is not the buffer's."""
        args: list[Any] = []
        for parameter in self.parameters:
            if isinstance(parameter, Address):
                args.append(pointer := pointer_of(parameter.tensor))
                plan.require_aligned(pointer.buffer, parameter.alignment_bytes)
            elif isinstance(parameter, TensorMap):
                args.append(dataclasses.replace(parameter, base=pointer_of(parameter.base)))
            else:
                args.append(parameter)
        grid = (self.grid[0] * self.cluster, *self.grid[1:])
        for size_bytes, alignment_bytes in self.scratch:
            args.append(plan.scratch((math.prod(grid), size_bytes), "uint8") if size_bytes else None)
            if size_bytes:
                plan.require_aligned(args[-1], alignment_bytes)
        plan.launch(
            (Module.from_ptx(self.ptx) if plan._gpu.is_emulated else Module.from_cubin(self.cubin))[self.name],
            grid=grid,
            block=self.threads,
            cluster=self.cluster,
            smem_bytes=self.smem_bytes,
            programmatic=self.programmatic,
            args=args,
        )
