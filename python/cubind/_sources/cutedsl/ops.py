"""Makes an op, or one step of a Plan, of a launcher."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array, Spec
from cubind._calls.invocation import Placement
from cubind._calls.watching import setting
from cubind._kernels.builder import PlanBuilder
from cubind._op import user
from cubind._op.structure import flatten
from cubind._op.user_definition import PlanFunction, flat_aliases
from cubind._sources.cutedsl.cache import Artifacts
from cubind._sources.cutedsl.step import Function, Launcher, launched
from cubind._sources.cutedsl.tensors import Convention, TensorSpec, is_spec, to_spec


def op(
    launcher: Function,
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
        input_spec: a TensorSpec or None for each input, or one for all. One for a pytree may be a tree too.
        output_spec: the same for the outputs.
        use_static_tensors: the default of `TensorSpec.static`.
        compile_options: more options for `cute.compile`, such as "--opt-level 2".
    """
    step = Launcher(launcher, use_static_tensors, compile_options)
    name, pairs = step.name, aliases or {}

    def specs_of(inputs: Sequence[Any], outputs: Sequence[Any]) -> list[list[TensorSpec]]:
        return _each(f"{name}: input_spec", input_spec, inputs) + _each(f"{name}: output_spec", output_spec, outputs)

    def plan_function(is_placed: bool) -> PlanFunction:
        def add_launcher(plan: PlanBuilder, /, *operands: Any, **attributes: Any) -> None:
            count = plan._input_count
            specs = specs_of(operands[:count], operands[count:])
            # An aliased output starts as its input, so it takes that place.
            places = {at: count + output for at, output in pairs.items()}
            passed = [at for at in range(len(operands)) if at not in places.values()]
            buffers, structure = flatten(tuple(operands[places.get(at, at)] for at in passed), name)
            chosen = [spec for at in passed for spec in specs[at]]
            step.add_to(plan, buffers, chosen, Convention(structure.build), attributes, is_placed)

        add_launcher.__name__ = name
        return add_launcher

    def placed(inputs: list[Any], outputs: list[Any]) -> tuple[PlanFunction, Placement]:
        (first, taken), (second, given) = flatten(tuple(inputs), name), flatten(tuple(outputs), name)
        specs = [spec for each in specs_of(inputs, outputs) for spec in each]
        return plan_function(True), step.placement(
            first + second, specs, len(first), flat_aliases(name, pairs, taken, given)
        )

    declare = user.op(outputs=outputs, reference=reference, signature=signature, aliases=aliases, knobs=knobs)
    made = declare(plan_function(False))
    made._definition = dataclasses.replace(made._definition, placed=placed)
    return made


def launch(
    plan: PlanBuilder,
    launcher: Function,
    *,
    args: Sequence[Any],
    constants: Mapping[str, Any] | None = None,
    specs: Any = None,
    use_static_tensors: bool = False,
    compile_options: str = "",
) -> None:
    """In a plan function, adds a step that calls `launcher(stream, *args, **constants)`.

    `args` are buffers, None, or pytrees of them. `specs` is like the `input_spec` of `op`, and so is the rest.
    """
    step = Launcher(launcher, use_static_tensors, compile_options)
    if not isinstance(args, tuple | list):
        raise InvalidArgument(f"{step.name}: args is {args!r}; pass a tuple of buffers")
    buffers, structure = flatten(tuple(args), f"{step.name}: args")
    chosen = [spec for each in _each(f"{step.name}: specs", specs, args) for spec in each]
    step.add_to(plan, buffers, chosen, Convention(structure.build), constants or {})


def artifacts(op: user.Op, /, *inputs: Array | Spec, **attributes: Any) -> list[Artifacts]:
    """The `.ptx`, `.cubin` and `.ir` of each launcher in `op.plan(*inputs, **attributes)`."""
    with setting(launched, []) as seen:
        op.plan(*inputs, **attributes)
    return seen


def _each(where: str, specs: Any, operands: Sequence[Any]) -> list[list[TensorSpec]]:
    """For each operand, those of its arrays."""
    if not isinstance(specs, tuple | list):
        specs = [specs] * len(operands)
    if len(specs) != len(operands):
        raise InvalidArgument(f"{where} has {len(specs)} entries for {len(operands)} tensors; give each one, or None")
    return [
        [to_spec(each, where) for each in flatten(operand, where)[1].leaves_of(spec, where, covers=is_spec)]
        for operand, spec in zip(operands, specs, strict=True)
    ]
