"""The ordinary ops that one state of a function becomes: itself, and the two passes of its gradient."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from cubind._base.errors import Error, Unsupported
from cubind._base.spec import Array, Spec, spec_of
from cubind._calls.knobs import Config
from cubind._kernels.builder import PlanBuilder
from cubind._op.structure import Structure, flatten
from cubind._op.user import Op
from cubind._op.user_definition import Definition
from cubind._recording import cache
from cubind._recording.footprint import Footprint
from cubind._recording.program import Gradient, Program, Recording
from cubind._recording.request import Request


class Passes:
    """`request` has the specs of the call. Under vmap, the function itself is recorded for others too."""

    def __init__(self, request: Request, inputs: Structure, declared: Definition) -> None:
        self.request, self._inputs, self._declared = request, inputs, declared
        self._recordings: dict[Request, Recording | Error] = {}
        self._footprints: list[Footprint] = []

    def is_current(self) -> bool:
        """Files are not read again, just as a module is imported once."""
        return all(footprint.has_same_variables() for footprint in self._footprints)

    def recording(
        self, specs: Sequence[Spec] | None = None, config: Config | None = None, with_gradient: bool = False
    ) -> Recording:
        specs = self.request.specs if specs is None else tuple(map(spec_of, specs))
        if not all(isinstance(size, int) for spec in specs for size in spec.shape):
            raise Unsupported(f"{self.request.name} is recorded for fixed shapes, and these are symbolic: {specs}")
        knobs = tuple(sorted(item for item in (config or {}).items() if item[1] != "default"))
        request = dataclasses.replace(self.request, specs=specs, config=knobs)
        if with_gradient:
            request = dataclasses.replace(request, with_gradient=True, results=self.recording().results)
        if request not in self._recordings:
            try:
                self._recordings[request], footprint = cache.recorded(request)
                self._footprints.append(footprint)
            except Unsupported as error:  # Each call that falls back would record again.
                self._recordings[request] = error
        if isinstance(found := self._recordings[request], Error):
            raise found.with_traceback(None)
        return found

    @functools.cached_property
    def op(self) -> Op:
        def recording(trees: Any, config: Config | None = None) -> Recording:
            return self.recording(flatten(trees[: len(self._inputs.children)], "an input")[0], config)

        def outputs(*trees: Any, **attributes: Any) -> Any:
            return recording(trees).results.build(recording(trees).forward.output_specs)

        first = self.recording()
        is_flat = self._inputs.is_flat and first.results.is_flat
        op = _op(self.request.name, first.forward, lambda trees, config: recording(trees, config).forward, is_flat)
        op._definition = dataclasses.replace(
            op._definition,
            plan_functions=(*op._definition.plan_functions, *self._declared.plan_functions[1:]),
            operand_names=tuple(self._declared.names(len(self._inputs.children)))
            + tuple(_output_names(len(first.results.operands))),
            outputs=outputs,
            reference=self._declared.reference,
            signature=self._declared.signature,
            original=self._original,
        )
        return op

    def forward(self, *trees: Any, **attributes: Any) -> tuple[Any, Any]:
        arrays, recording = flatten(trees, "an input")[0], self.recording(with_gradient=True)
        outputs = self._forward_op._compute(*arrays, **attributes)
        saved = [(*arrays, *outputs)[at] for at in self._gradient().saved]
        return recording.results.build(outputs), saved

    def backward(self, saved: Sequence[Array], cotangent: Any, **attributes: Any) -> Any:
        gradient, cotangents = self._gradient(), flatten(cotangent, "a cotangent")[0]
        operands = *saved, *(cotangents[at] for at in gradient.cotangents)
        found = self._backward_op._compute(*operands, **attributes) if gradient.inputs else ()
        return self._inputs.build(map(dict(zip(gradient.inputs, found, strict=True)).get, range(self._inputs.count)))

    def _gradient(self, config: Config | None = None) -> Gradient:
        gradient = self.recording(config=config, with_gradient=True).gradient
        assert gradient is not None
        return gradient

    @functools.cached_property
    def _forward_op(self) -> Op:
        def program(trees: Any, config: Config | None) -> Program:
            if (specs := tuple(map(spec_of, trees[: len(self.request.specs)]))) not in ((), self.request.specs):
                raise Unsupported(f"it was called with {self.request.specs}, which became {specs}; convert them first")
            return self.recording(config=config, with_gradient=True).forward

        op = _op(f"{self.request.name}_forward", program((), None), program)
        names = *self.request.names, *_output_names(self.recording(with_gradient=True).results.count)
        return _named(op, *names, *(f"saved{at}" for at in range(len(program((), None).outputs))))

    @functools.cached_property
    def _backward_op(self) -> Op:
        gradient, saved_specs = self._gradient(), self.recording(with_gradient=True).forward.output_specs

        def program(trees: Any, config: Config | None) -> Program:
            tuned, forward = self._gradient(config), self.recording(config=config, with_gradient=True).forward
            if (tuned.saved, forward.output_specs) != (gradient.saved, saved_specs):
                raise Unsupported("with this config it needs other tensors of the forward pass")
            return tuned.backward

        names = [f"saved{at}" for at in range(len(gradient.saved))] + [f"d_out{at}" for at in gradient.cotangents]
        op = _op(f"{self.request.name}_backward", gradient.backward, program)
        return _named(op, *names, *(f"d_{self.request.names[at]}" for at in gradient.inputs))

    def _original(self, arrays: Sequence[Array]) -> list[Array]:
        from cubind._recording import original

        return original.run(self.request, arrays)


def _op(name: str, first: Program, program: Callable[[Any, Config | None], Program], in_place: bool = True) -> Op:
    def recorded(plan: PlanBuilder, *trees: Any, **attributes: Any) -> None:
        buffers = flatten(trees, "a buffer")[0]
        chosen = program(trees, {knob: attributes[knob] for knob in first.knobs})
        if chosen.output_specs != tuple(map(spec_of, buffers[len(chosen.inputs) :])):
            raise Unsupported(f"with this config its outputs are {chosen.output_specs}")
        chosen.add_to(plan, buffers)

    recorded.__name__ = name
    op = Op(recorded, lambda *_, **__: first.output_specs, None, None, first.aliases if in_place else {}, first.knobs)
    op._definition = dataclasses.replace(op._definition, takes_shards=False)
    return op


def _named(op: Op, *names: str) -> Op:
    op._definition = dataclasses.replace(op._definition, operand_names=names)
    return op


def _output_names(count: int) -> list[str]:
    return ["out"] if count == 1 else [f"out{at}" for at in range(count)]
