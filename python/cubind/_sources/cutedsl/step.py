"""A launcher as a step of a Plan."""

from __future__ import annotations

import contextvars
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from cubind import _core
from cubind._base.by_name import is_function
from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import Dim, Spec
from cubind._calls.invocation import Placement
from cubind._kernels.arguments import Buffer
from cubind._kernels.builder import PlanBuilder
from cubind._op.user_invocation import name_of
from cubind._sources.cutedsl import cache
from cubind._sources.cutedsl.tensors import Convention, TensorSpec, form_of, order_of, shape_of, view_of
from cubind._sources.cutedsl.transposing import is_row_major, transpose

Function: TypeAlias = Callable[..., None] | str

launched: contextvars.ContextVar[list[cache.Artifacts] | None] = contextvars.ContextVar("launched", default=None)


@dataclasses.dataclass(frozen=True)
class Launcher:
    function: Function
    use_static_tensors: bool
    options: str

    def __post_init__(self) -> None:
        if not is_function(self.function):
            raise InvalidArgument(
                f'cutedsl: the launcher is {self.function!r}; pass a @cute.jit function or "module:function"'
            )
        if not isinstance(self.options, str):
            raise InvalidArgument(f'{self.name}: compile_options is {self.options!r}; pass text, as in "--opt-level 2"')

    @property
    def name(self) -> str:
        return self.function.partition(":")[2] if isinstance(self.function, str) else name_of(self.function)

    def where(self, at: int) -> str:
        return f"{self.name}: tensor {at}"

    def placement(
        self, arrays: Sequence[Spec], specs: Sequence[TensorSpec], input_count: int, aliases: Mapping[int, int]
    ) -> Placement:
        """`arrays` are the inputs, then the outputs. An aliased output lies as its input does."""
        orders = [order_of(*pair, self.where(at)) for at, pair in enumerate(zip(specs, arrays, strict=True))]
        for at, output in aliases.items():
            orders[input_count + output] = orders[at]
        return Placement(orders, [at for at in range(input_count) if form_of(specs[at], self.where(at)) == "scalar"])

    def add_to(
        self,
        plan: PlanBuilder,
        buffers: Sequence[Buffer],
        specs: Sequence[TensorSpec],
        convention: Convention,
        constants: Mapping[str, Any],
        is_placed: bool = False,
    ) -> None:
        """`is_placed` says that the buffers already are where `placement` wants them."""
        indices = [plan._index_of(buffer, "launch") for buffer in buffers]
        views, sizes = [], list[Dim]()
        for at, (buffer, spec) in enumerate(zip(buffers, specs, strict=True)):
            where = self.where(at)
            views.append(view := view_of(plan, buffer, spec, self.use_static_tensors, where))
            if view.form == "scalar" and not _core.is_input(plan._plan, indices[at]):
                raise InvalidArgument(f"{where} is written, but its cast reads one value; cast it to cute.Pointer")
            if view.form == "scalar" and not is_placed:
                raise Unsupported(f"{where} is read on the host, which only a JAX call that is not sharded can do")
            shape = shape_of(buffer, spec.element_type, view.order) if view.form == "tensor" else []
            for size in shape if convention.like_cutlass_jax else [math.prod(shape)]:
                plan.require(size < 2**31, f"{where} is {buffer}, but a launcher counts to less than 2**31")
            sizes += [] if view.static else shape
        arguments = views, dict(constants), plan.arch, self.options, convention
        library, made = cache.compiled(self.name, self.function, *arguments)
        copies = {}
        for at, (buffer, view) in enumerate(zip(buffers, views, strict=True)):
            if not is_placed and not is_row_major(buffer, view.order):
                copies[at] = plan.scratch([buffer.shape[axis] for axis in view.order], buffer.dtype)
                plan.require_aligned(copies[at], view.alignment_bytes)
                transpose(plan, copies[at], buffer, view.order)
                indices[at] = copies[at]._index
        workspaces = [plan.scratch(size_bytes, "uint8") for size_bytes in made._workspace_bytes]
        for workspace in workspaces:
            plan.require_aligned(workspace, 256)
        _core.add_host_call(plan._plan, self.name, plan.arch, library, indices, sizes, [x._index for x in workspaces])
        for at, copy in copies.items():
            if not _core.is_input(plan._plan, buffers[at]._index):
                transpose(plan, buffers[at], copy, [views[at].order.index(axis) for axis in range(copy.ndim)])
        if (seen := launched.get()) is not None:
            seen.append(made)
