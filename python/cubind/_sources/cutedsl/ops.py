"""Makes an op, or one step of a Plan, of a launcher."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from cubind import _core
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array, Spec
from cubind._calls.watching import setting
from cubind._kernels.arguments import Buffer
from cubind._kernels.builder import PlanBuilder
from cubind._op import user
from cubind._op.user_invocation import name_of
from cubind._sources.cutedsl import cache
from cubind._sources.cutedsl.cache import Artifacts
from cubind._sources.cutedsl.tensors import view_of
from cubind._sources.cutedsl.transposing import transpose

_Launcher: TypeAlias = Callable[..., None] | str

_launched: contextvars.ContextVar[list[Artifacts] | None] = contextvars.ContextVar("launched", default=None)


def op(
    launcher: _Launcher,
    *,
    outputs: Callable[..., Any],
    reference: Callable[..., Any] | None = None,
    signature: str | None = None,
    aliases: Mapping[int, int] | None = None,
    knobs: Mapping[str, Iterable[Any]] | None = None,
    input_spec: Any = None,
    output_spec: Any = None,
    use_static_tensors: bool = False,
    compile_options: str = "",
) -> user.Op:
    """Makes an op of a `@cute.jit` function `launcher(stream, *inputs, *outputs, **attributes)`.

    Args:
        launcher: the function, or its name as "module:function". A name is imported only to plan, so the op can
            be defined, and can fall back, where the DSL is missing.
        outputs: as for `cubind.op`, like reference and signature.
        aliases: as for `cubind.op`. The launcher writes to the input, and does not get that output.
        knobs: as for `cubind.op`. The launcher gets them as keywords. Untuned, each has its first value.
        input_spec: a TensorSpec or None for each input, or one for all.
        output_spec: the same for the outputs.
        use_static_tensors: the default of `TensorSpec.static`.
        compile_options: more options for `cute.compile`, such as "--opt-level 2".
    """
    name = _name_of(launcher)

    def plan_function(plan: PlanBuilder, *buffers: Buffer, **attributes: Any) -> None:
        count = sum(_core.is_input(plan._plan, buffer._index) for buffer in buffers)
        specs = _each(name, "input_spec", input_spec, count)
        specs += _each(name, "output_spec", output_spec, len(buffers) - count)
        # An aliased output starts as its input, so it takes that place.
        places = {at: count + output for at, output in (aliases or {}).items()}
        passed = [at for at in range(len(buffers)) if at not in places.values()]
        launch(
            plan,
            launcher,
            args=[buffers[places.get(at, at)] for at in passed],
            constants=attributes,
            specs=[specs[at] for at in passed],
            use_static_tensors=use_static_tensors,
            compile_options=compile_options,
        )

    plan_function.__name__ = name
    return user.op(outputs=outputs, reference=reference, signature=signature, aliases=aliases, knobs=knobs)(
        plan_function
    )


def launch(
    plan: PlanBuilder,
    launcher: _Launcher,
    *,
    args: Sequence[Buffer],
    constants: Mapping[str, Any] | None = None,
    specs: Any = None,
    use_static_tensors: bool = False,
    compile_options: str = "",
) -> None:
    """In a plan function, adds a step that calls `launcher(stream, *args, **constants)`.

    `specs` has a TensorSpec or None for each buffer, or one for all. The rest is as for `op`.
    """
    name = _name_of(launcher)
    if not isinstance(args, tuple | list) or not isinstance(compile_options, str):
        raise InvalidArgument(f"{name}: args must be a tuple of buffers, and compile_options text")
    indices = [plan._index_of(buffer, "launch") for buffer in args]
    views = [
        view_of(plan, buffer, spec, use_static_tensors, f"{name}: tensor {at}")
        for at, (buffer, spec) in enumerate(zip(args, _each(name, "specs", specs, len(args)), strict=True))
    ]
    library, made = cache.compiled(name, launcher, views, dict(constants or {}), plan.arch, compile_options)
    copies = {}
    for at, (buffer, view) in enumerate(zip(args, views, strict=True)):
        if not view.is_row_major:
            copies[at] = plan.scratch([buffer.shape[axis] for axis in view.order], buffer.dtype)
            plan.require_aligned(copies[at], view.alignment_bytes)
            transpose(plan, copies[at], buffer, view.order)
            indices[at] = copies[at]._index
    sizes = [size for buffer, view in zip(args, views, strict=True) if not view.static for size in buffer.shape]
    _core.add_host_call(plan._plan, name, plan.arch, library, indices, sizes)
    for at, copy in copies.items():
        if not _core.is_input(plan._plan, args[at]._index):
            transpose(plan, args[at], copy, [views[at].order.index(axis) for axis in range(copy.ndim)])
    if (launched := _launched.get()) is not None:
        launched.append(made)


def artifacts(op: user.Op, /, *inputs: Array | Spec, **attributes: Any) -> list[Artifacts]:
    """The `.ptx`, `.cubin` and `.ir` of each launcher in `op.plan(*inputs, **attributes)`."""
    with setting(_launched, []) as launched:
        op.plan(*inputs, **attributes)
    return launched


def _name_of(launcher: _Launcher) -> str:
    if callable(launcher):
        return name_of(launcher)
    parts = launcher.split(":") if isinstance(launcher, str) else []
    if len(parts) != 2 or not all(word.isidentifier() for part in parts for word in part.split(".")):
        raise InvalidArgument(f'cutedsl: the launcher is {launcher!r}; pass a @cute.jit function or "module:function"')
    return parts[1]


def _each(name: str, what: str, specs: Any, count: int) -> list[Any]:
    if not isinstance(specs, tuple | list):
        return [specs] * count
    if len(specs) != count:
        raise InvalidArgument(f"{name}: {what} has {len(specs)} entries for {count} tensors; give each one, or None")
    return list(specs)
