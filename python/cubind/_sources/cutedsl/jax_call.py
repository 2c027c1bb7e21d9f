"""What `cutlass_call` does while JAX traces: it turns its pytrees into a flat op of plain dtypes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cubind._adapters import frameworks
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array, Spec, is_shaped
from cubind._calls.invocation import Invocation, Placement
from cubind._kernels.arguments import Buffer
from cubind._kernels.builder import PlanBuilder
from cubind._op.structure import flat
from cubind._op.user_definition import Definition, PlanFunction
from cubind._op.user_invocation import UserInvocation
from cubind._sources.cutedsl import packing
from cubind._sources.cutedsl.jax_trees import resolve_aliases, specs_for
from cubind._sources.cutedsl.step import Launcher
from cubind._sources.cutedsl.tensors import Convention, TensorSpec


@dataclasses.dataclass(frozen=True)
class JaxCall:
    launcher: Launcher
    constants: dict[str, Any]
    input_spec: Any
    output_spec: Any
    aliases: dict[Any, Any]
    has_side_effect: bool
    allow_cuda_graph: bool | None
    vmap_method: str | None

    def giving(self, outputs: Any) -> Callable[..., Any]:
        if not all(map(is_shaped, jax.tree.leaves(outputs))):
            raise InvalidArgument(f"{self.launcher.name}: output_shape_dtype is {outputs}; pass jax.ShapeDtypeStructs")
        outputs = jax.tree.map(lambda output: jax.ShapeDtypeStruct(output.shape, output.dtype), outputs)

        def cutlass_call(*inputs: Any) -> Any:
            results = self._call(inputs, outputs if isinstance(outputs, Sequence) else [outputs])
            return jax.tree.unflatten(jax.tree.structure(outputs), results)

        return jax.jit(cutlass_call)

    def _call(self, input_trees: Sequence[Any], output_trees: Sequence[Any]) -> list[Array]:
        name = self.launcher.name
        given, wanted = list(map(jnp.asarray, jax.tree.leaves(input_trees))), jax.tree.leaves(output_trees)
        specs = specs_for(input_trees, self.input_spec, f"{name}: input_spec")
        specs += specs_for(output_trees, self.output_spec, f"{name}: output_spec")
        aliases, arguments = resolve_aliases(input_trees, output_trees, self.aliases, name)
        pairs = enumerate(zip((*given, *wanted), specs, strict=True))
        packers = [packing.Packer(array, spec, self.launcher.where(at)) for at, (array, spec) in pairs]
        for at, output in aliases.items():
            if packers[at].storage != packers[len(given) + output].storage:
                raise InvalidArgument(
                    f"{name}: input {at} and output {output} are aliased; give them the same shape, dtype and layout"
                )
        of_inputs, of_outputs = packers[: len(given)], packers[len(given) :]
        inputs = [packer.pack(array) for packer, array in zip(of_inputs, given, strict=True)]
        outputs = [jax.eval_shape(packer.pack, each) for packer, each in zip(of_outputs, wanted, strict=True)]
        results = self._run(inputs, outputs, [packer.spec for packer in packers], aliases, Convention(arguments, True))
        return [packer.unpack(result) for packer, result in zip(of_outputs, results, strict=False)]

    def _run(
        self, inputs: list[Array], outputs: list[Any], specs: list[TensorSpec], aliases: dict[int, int], how: Convention
    ) -> list[Array]:
        # The launcher never sees these: empty inputs that have the outputs' symbolic sizes, and an output without
        # which the call would be dropped.
        carriers = [jnp.zeros((0, size), "uint8") for size in _sizes_only_in(outputs, inputs)]
        hidden = [Spec(1, "uint8")] if self.has_side_effect or not outputs else []
        arrays, plain = inputs + carriers, [TensorSpec()]
        count = len(arrays)
        specs = specs[: len(inputs)] + plain * len(carriers) + specs[len(inputs) :] + plain * len(hidden)
        # An aliased output starts as its input, so it takes that place.
        passed = [(count + aliases[at] if at in aliases else at, at) for at in range(len(inputs))]
        passed += [(count + at, count + at) for at in range(len(outputs)) if at not in aliases.values()]
        shapes = _OutputSpecs([array.shape for array in arrays], outputs + hidden)
        step, name = _Step(self, shapes, specs, passed, aliases, how), self.launcher.name
        op = Definition(name, (step.plan_function(False),), (), shapes, aliases=aliases, placed=step.placed)
        invocation = _Invocation(op, {}, flat(count))
        on_host = any(jax.typeof(array).memory_space == jax.memory.Space.Host for array in inputs)
        invocation.may_be_recorded = not on_host if self.allow_cuda_graph is None else bool(self.allow_cuda_graph)
        invocation.has_side_effect, invocation.vmap_method = self.has_side_effect, self.vmap_method
        return frameworks.load("jax").call(invocation, arrays)


def _sizes_only_in(outputs: Sequence[Any], inputs: Sequence[Array]) -> list[Any]:
    known = {size for array in inputs for size in array.shape}
    sizes = dict.fromkeys(size for output in outputs for size in output.shape)
    return [size for size in sizes if jax.export.is_symbolic_dim(size) and size not in known]


@dataclasses.dataclass(frozen=True)
class _OutputSpecs:
    """Gives them for inputs to which vmap may have added dimensions, and whose symbolic sizes are the Plan's."""

    input_shapes: list[tuple[Any, ...]]
    outputs: list[Any]

    def mapped_rank(self, inputs: Sequence[Spec]) -> int:
        return inputs[0].ndim - len(self.input_shapes[0]) if self.input_shapes else 0

    def __call__(self, *inputs: Spec) -> tuple[Spec, ...]:
        rank = self.mapped_rank(inputs)
        columns = [[array.shape[axis] for array in inputs] for axis in range(rank)]
        leading = [next((size for size in each if not isinstance(size, int) or size != 1), 1) for each in columns]
        sizes = {
            symbol: size
            for shape, array in zip(self.input_shapes, inputs, strict=True)
            for symbol, size in zip(shape, array.shape[rank:], strict=True)
        }
        return tuple(Spec([*leading, *(sizes.get(size, size) for size in x.shape)], x.dtype) for x in self.outputs)


@dataclasses.dataclass(frozen=True)
class _Step:
    call: JaxCall
    shapes: _OutputSpecs
    specs: list[TensorSpec]
    """Of all the op's operands."""
    passed: list[tuple[int, int]]
    """For each tensor that the launcher gets: its operand, and the one whose spec it has."""
    aliases: dict[int, int]
    convention: Convention

    def plan_function(self, is_placed: bool) -> PlanFunction:
        def add_launcher(plan: PlanBuilder, *buffers: Buffer) -> None:
            specs = self._mapped_specs(self.shapes.mapped_rank(buffers))
            chosen = [buffers[at] for at, _ in self.passed], [specs[at] for _, at in self.passed]
            self.call.launcher.add_to(plan, *chosen, self.convention, self.call.constants, is_placed)

        add_launcher.__name__ = self.call.launcher.name
        return add_launcher

    def placed(self, inputs: list[Spec], outputs: list[Spec]) -> tuple[PlanFunction, Placement]:
        specs = self._mapped_specs(self.shapes.mapped_rank(inputs))
        placement = self.call.launcher.placement([*inputs, *outputs], specs, len(inputs), self.aliases)
        return self.plan_function(True), placement

    def _mapped_specs(self, rank: int) -> list[TensorSpec]:
        """vmap's dimensions come first, both in memory and for the launcher."""

        def mapped(spec: TensorSpec) -> TensorSpec:
            layout, mode, hints = spec.layout, spec.mode, spec.divisibility
            return dataclasses.replace(
                spec,
                layout=None if layout is None else (*range(len(layout), len(layout) + rank)[::-1], *layout),
                mode=None if mode is None else (*range(rank), *(axis + rank for axis in mode)),
                divisibility=(*[None] * rank, *hints) if isinstance(hints, Sequence) else hints,
            )

        return list(map(mapped, self.specs)) if rank else self.specs


class _Invocation(UserInvocation):
    vmap_method: str | None = None

    def mapped(self) -> Invocation | None:
        return self if self.vmap_method in ("expand_dims", "broadcast_all") else None

    @property
    def broadcasts(self) -> bool:
        return self.vmap_method == "expand_dims"

    def why_no_gradient(self) -> str:
        return f"cutlass_call gives {self.name} no gradient; wrap the call in jax.custom_vjp"
