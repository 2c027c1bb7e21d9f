"""What a plan function works with."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubind import _core
from cubind._errors import InvalidArgument
from cubind._module import Kernel
from cubind._spec import Dim, Spec, dtype_name, to_core


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Buffer(Spec):
    """An input, output or scratch array of a plan. As a kernel's argument it is a pointer to its first element."""

    _plan: _core.Plan
    _index: int

    def __init__(self, spec: Spec, plan: _core.Plan, index: int) -> None:
        super().__init__(spec.shape, spec.dtype)
        object.__setattr__(self, "_plan", plan)
        object.__setattr__(self, "_index", index)


class PlanBuilder:
    """The first argument of a plan function. It records steps, which run in order on each call of the op."""

    def __init__(self, plan: _core.Plan, gpu: _core.DeviceInfo) -> None:
        self._plan = plan
        self._gpu = gpu

    @property
    def arch(self) -> str:
        """The architecture that is planned for, such as "sm_90a"."""
        return self._gpu.arch

    @property
    def sm_count(self) -> Dim:
        """The number of SMs of the card that will run the plan."""
        return _core.Size.sm_count()

    def require(self, condition: bool | _core.Condition, message: str) -> None:
        """Raises InvalidArgument with the message if the condition fails: now, or else before a launch."""
        self._plan.require(condition, str(message))

    def launch(
        self,
        kernel: Kernel,
        *,
        grid: Dim | Sequence[Dim],
        block: Dim | Sequence[Dim],
        args: Sequence[Any] = (),
        smem_bytes: Dim = 0,
    ) -> None:
        """Adds a launch, and checks `args` against the kernel's declaration.

        Args:
            kernel: `module["name"]`.
            grid: the number of blocks, or up to three. An empty grid launches nothing.
            block: the number of threads in a block, or up to three.
            args: buffers, numbers, and None for a null pointer. Numbers convert to the declared type.
            smem_bytes: dynamic shared memory.
        """
        if not isinstance(kernel, Kernel):
            raise InvalidArgument(f'{self._plan.name}: launch takes a kernel, as in module["name"], not {kernel!r}')
        if not isinstance(args, tuple | list):
            raise InvalidArgument(f"{self._plan.name}: args is {args!r}; pass a tuple, as in args=(x,)")
        packed = [self._argument(arg, f"argument {at} of {kernel.name}") for at, arg in enumerate(args)]
        self._plan.launch(kernel.compile(self.arch), grid, block, 1, smem_bytes, False, packed)

    def _add_input(self, name: str, spec: Spec) -> Buffer:
        return Buffer(spec, self._plan, self._plan.add_input(name, to_core(spec)))

    def _add_output(self, name: str, spec: Spec) -> Buffer:
        return Buffer(spec, self._plan, self._plan.add_output(name, to_core(spec), None))

    def _argument(self, value: Any, where: str) -> _core.Argument:
        if value is None:
            return _core.Argument.null()
        if isinstance(value, Buffer) and value._plan is self._plan:
            return _core.Argument.pointer(value._index, 0, dtype_name(value.dtype))
        if isinstance(value, np.generic):
            return _core.Argument.scalar(dtype_name(value.dtype), value.item())
        if isinstance(value, int | float | _core.Size):
            return _core.Argument.number(value)
        raise InvalidArgument(
            f"{self._plan.name}: {where} is {type(value).__name__}; pass a number, None or one of this plan's own "
            "buffers, and make any other array an input of the op"
        )
