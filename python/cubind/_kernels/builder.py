"""What a plan function works with."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cubind import _core
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Dim, Spec, to_core
from cubind._kernels.arguments import Buffer, Pointer, to_argument
from cubind._kernels.module import Kernel


class PlanBuilder:
    """The first argument of a plan function. It records steps, which run in order on each call of the op."""

    def __init__(self, plan: _core.Plan, gpu: _core.DeviceInfo, input_count: int = 0) -> None:
        self._input_count = input_count
        self._plan = plan
        self._gpu = gpu

    @property
    def arch(self) -> str:
        """The architecture that is planned for, such as "sm_90a"."""
        return self._gpu.arch

    @property
    def sm_count(self) -> Dim:
        """The number of SMs of the card that will run the plan."""
        return _core.Size._sm_count()

    @property
    def max_smem_bytes(self) -> int:
        """The shared memory that one block can have on that architecture, static and dynamic together."""
        return self._gpu.smem_bytes

    def require(self, condition: bool | _core.Condition, message: str) -> None:
        """Raises InvalidArgument with the message if the condition fails: now, or else before a launch."""
        self._plan.require(condition, str(message))

    def require_aligned(self, buffer: Buffer, alignment_bytes: int) -> None:
        """Checks the buffer's address before a launch. A parameter such as `float4*` is checked without this."""
        self._plan.require_aligned(self._index_of(buffer, "require_aligned"), alignment_bytes)

    def scratch(self, shape: Iterable[Dim] | Dim, dtype: Any) -> Buffer:
        """Adds a buffer for the steps of one call to share. It holds garbage when the call starts."""
        spec = Spec(shape, dtype)
        name = f"scratch{len(self._plan.scratch_bytes())}"
        return Buffer(spec, self._plan, self._plan.add_scratch(name, to_core(spec)))

    def fill(self, buffer: Buffer, value: float) -> None:
        """Adds a step that fills an output or scratch. An 8-byte value must have equal halves, like 0 and -1."""
        self._plan.fill(self._index_of(buffer, "fill"), value.item() if isinstance(value, np.generic) else value)

    def copy(self, to: Buffer, source: Buffer) -> None:
        """Adds a step that copies a buffer to an output or to scratch, of the same dtype and size."""
        self._plan.copy(self._index_of(to, "copy"), self._index_of(source, "copy"))

    def launch(
        self,
        kernel: Kernel,
        *,
        grid: Dim | Sequence[Dim],
        block: Dim | Sequence[Dim],
        args: Sequence[Any] = (),
        smem_bytes: Dim = 0,
        cluster: Dim | Sequence[Dim] = 1,
        programmatic: bool = False,
    ) -> None:
        """Adds a launch, and checks `args` against the kernel's declaration.

        Args:
            kernel: `module["name"]`.
            grid: the number of blocks, or up to three. An empty grid launches nothing.
            block: the number of threads in a block, or up to three.
            args: buffers, pointers, None for a null pointer, numbers, tensor maps, and tuples for structs. Numbers
                convert to the declared type. In a struct for PTX or a cubin they need one, from NumPy or `Scalar`.
            smem_bytes: dynamic shared memory, up to `max_smem_bytes`. More than 48 KiB needs no further step.
            cluster: the number of blocks in a cluster, or up to three. It must divide the grid, and needs sm_90.
            programmatic: lets the kernel start before the previous one ends. It must then run `griddepcontrol.wait`
                before it touches any buffer. It needs sm_90.
        """
        packed = self._arguments("launch", kernel, args)
        binary = kernel.module._core.compile_for(kernel.name, self._gpu)
        self._plan.launch(binary, grid, block, cluster, smem_bytes, bool(programmatic), packed)

    def call(self, launcher: Kernel, *, args: Sequence[Any] = ()) -> None:
        """Adds a call of a host function that queues work on the GPU. Compiling it needs nvcc.

        It fails if a launch does, if the function throws, asserts or exits, or if it returns false or a status that is
        not zero. If it gets outputs or scratch and all are empty, it is not called.

        Args:
            launcher: `module["name"]`.
            args: as for `launch`, with nothing for a `cudaStream_t`. That gets the caller's stream, where the launches,
                memsets and copies of the default stream go too.
        """
        packed = self._arguments("call", launcher, args)
        _core.add_launcher_call(self._plan, launcher.module._core, launcher.name, self._gpu, packed)

    def _arguments(self, method: str, kernel: Kernel, args: Sequence[Any]) -> list[_core.Argument]:
        name = self._plan.name
        if not isinstance(kernel, Kernel):
            raise InvalidArgument(
                f'{name}: {method} takes a kernel, as in module["name"], not {kernel!r}; for those of Triton or CuTe '
                "DSL, call cubind.triton.launch or cubind.cutedsl.launch"
            )
        if not isinstance(args, tuple | list):
            raise InvalidArgument(f"{name}: args is {args!r}; pass a tuple, as in args=(x,)")
        return [to_argument(self._plan, arg, f"{name}: argument {at} of {kernel.name}") for at, arg in enumerate(args)]

    def _index_of(self, buffer: Buffer, method: str) -> int:
        if isinstance(buffer, Pointer):
            raise InvalidArgument(f"{self._plan.name}: {method} takes a whole buffer, not a Pointer into one")
        if not isinstance(buffer, Buffer) or buffer._plan is not self._plan:
            raise InvalidArgument(f"{self._plan.name}: {method} takes this plan's own buffers, not {buffer!r}")
        return buffer._index
