"""Makes one step of a Plan of a Triton kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from cubind import _core
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Dim, is_shaped
from cubind._kernels.arguments import Buffer, Pointer, TensorMap, to_argument
from cubind._kernels.builder import PlanBuilder
from cubind._sources.triton.tensors import Tensor, dense_strides


def launch(
    plan: PlanBuilder,
    kernel: Any,
    *,
    grid: Dim | Sequence[Dim] | Callable[[dict[str, Any]], Sequence[Dim]],
    args: Sequence[Any] = (),
    constants: Mapping[str, Any] | None = None,
    config: str | None = None,
) -> None:
    """In a plan function, adds the launch `kernel[grid](*args, **constants)`, with the cubin that Triton would run.

    Args:
        plan: the plan function's first argument.
        kernel: a `@triton.jit` function, which may have `@triton.heuristics` and `@triton.autotune`.
        grid: up to three sizes, or a function that takes the arguments by name and gives them.
        args: buffers, pointers, numbers, None, and tuples of these. A `TensorMap` stands for a `TensorDescriptor`,
            whose block shape is its `box`; Triton chooses the swizzle. A size that is not known until launch is an
            int32, unless the parameter is annotated.
        constants: more arguments, by name, and Triton's options, such as `num_warps`.
        config: one of `configs(kernel)`. By default, the first that is not pruned and that fits the GPU.
    """
    compiler = _compiler()
    name = compiler.layers_of(kernel)[-1].__name__
    if not isinstance(args, tuple | list):
        raise InvalidArgument(f"{name}: args is {args!r:.80}; pass a tuple, as in args=(x,)")
    if not isinstance(constants, Mapping | None):
        raise InvalidArgument(f"{name}: constants is {constants!r:.80}; pass a dict by the parameters' names")
    zeroed: list[Buffer] = []

    def convert(value: Any, where: str, depth: int = 0) -> Any:
        if isinstance(value, tuple):
            if depth >= _core.max_struct_depth:
                raise InvalidArgument(f"{where}: tuples may nest {_core.max_struct_depth} deep")
            return getattr(value, "_make", tuple)(convert(each, where, depth + 1) for each in value)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Buffer | Pointer | TensorMap) or is_shaped(value):
            to_argument(plan._plan, value, where)  # It refuses arrays, and other plans' buffers.
        if not isinstance(value, TensorMap):
            return Tensor(value, zeroed.append) if isinstance(value, Buffer | Pointer) else value
        base = Tensor(value.base, zeroed.append)
        shape = list(base.shape if value.shape is None else value.shape)
        strides = list(dense_strides(shape) if value.strides is None else (*value.strides, 1))
        return compiler.Descriptor(base, shape, strides, list(value.box), "nan" if value.fill_nan else "zero")

    step = compiler.prepare(
        kernel,
        grid,
        [convert(value, f"{name}: argument {at}") for at, value in enumerate(args)],
        {key: convert(value, f"{name}: {key}") for key, value in (constants or {}).items()},
        arch=plan.arch,
        max_smem_bytes=plan.max_smem_bytes,
        config=compiler.DEFAULT_CONFIG if config is None else config,
        on_retry=zeroed.clear,
    )
    for buffer in zeroed:
        plan.fill(buffer, 0)
    step.add_to(plan, lambda tensor: tensor.pointer)


def configs(kernel: Any) -> tuple[str, ...]:
    """The values of a knob for `launch`'s `config`: "default", and a name for each config of `@triton.autotune`."""
    return tuple(_compiler().config_names(kernel))


def _compiler() -> ModuleType:
    """Imported late, since it imports Triton. Whoever has a kernel to pass has done so."""
    from cubind._sources.triton import compiler

    return compiler
