"""Calls of the ops that users make: their specs, their choice of a plan function, and their Plans."""

from __future__ import annotations

import dataclasses
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from cubind import _core
from cubind._adapters import frameworks
from cubind._base.arrays import leading
from cubind._base.errors import Error, InvalidArgument
from cubind._base.spec import Array, Spec, is_shaped, spec_of, to_core
from cubind._calls.attributes import Attributes
from cubind._calls.invocation import Invocation, Placement
from cubind._calls.knobs import ChosenConfig, Config, Knobs, attribute_key, from_stored
from cubind._calls.object_state import State
from cubind._kernels.arguments import Buffer
from cubind._kernels.builder import PlanBuilder
from cubind._op.structure import Structure, flatten
from cubind._op.user_definition import Definition, PlanFunction, flat_aliases

_SAME_FRAMEWORK = (
    "reference gets the caller's kind of arrays; to serve several frameworks, use only the operators and methods that "
    "they share"
)


class UserInvocation(Invocation):
    """`inputs` is the structure of the tuple of arguments. Everywhere else, inputs are their arrays."""

    def __init__(self, op: Definition, attributes: dict[str, Any], inputs: Structure) -> None:
        self._op = op
        self.inputs = inputs
        self.operand_names = tuple(op.array_names(inputs))
        self._attributes = Attributes(op.name, {name: x for name, x in attributes.items() if name not in op.knobs})
        knobs = Attributes(op.name, {name: x for name, x in attributes.items() if name in op.knobs and x is not None})
        super().__init__(op.name, (op, self._attributes.key, knobs.key, inputs))
        self.config = knobs.values()
        self.original = op.original
        if signature := op.signature_for(inputs):
            self.shared = frozenset(signature.shared_inputs)
        if op.aliases:
            self.aliased = frozenset(at for i, each in enumerate(inputs.positions()) if i in op.aliases for at in each)
        if op.reference is not None:
            self.reference = self._run_reference

    def result_structure(self, inputs: Sequence[Spec]) -> Structure:
        return self._declared_outputs(inputs)[1]

    def output_specs(self, inputs: Sequence[Spec]) -> list[Spec]:
        if self._op.signature is None and not self._op.aliases:
            return self._declared_outputs(inputs)[0]
        return [spec_of(buffer) for buffer in self._buffers(_core.Plan(self.name), inputs)[0][len(inputs) :]]

    def splits(self, inputs: Sequence[Spec]) -> list[_core.Split]:
        signature = self._op.signature and self._op.signature_for(self.inputs, self.result_structure(inputs))
        return signature.splits(self._operands(inputs)) if signature and self._op.takes_shards else []

    def mapped(self) -> Invocation | None:
        signature = self._op.signature
        return self if signature and signature.is_batched and not signature.has_sums else None

    def placed(self, inputs: Sequence[Spec]) -> tuple[Invocation, Placement] | None:
        if self._op.placed is None or len(self._op.plan_functions) > 1:  # A fallback takes row-major buffers.
            return None
        outputs, result = self._declared_outputs(inputs)
        if (found := self._op.placed(self.inputs.build_operands(inputs), result.build_operands(outputs))) is None:
            return None
        function, placement = found
        placed = self._like(dataclasses.replace(self._op, plan_functions=(function,)), self.config)
        return placed._with_settings(self.settings), placement  # Those of the call, which may have changed since.

    def choose(self, inputs: Sequence[Spec]) -> _core.Choice:
        return self._choose(inputs, quietly=False)[0]

    def decide(self, inputs: Sequence[Spec]) -> tuple[_core.Choice, ChosenConfig | None]:
        return self._choose(inputs, quietly=True)

    def _choose(self, inputs: Sequence[Spec], quietly: bool) -> tuple[_core.Choice, ChosenConfig | None]:
        first, *fallbacks = self._op.plan_functions
        gpu, chosen = self.settings.target(), None

        def plan_first() -> _core.Plan:
            nonlocal chosen
            plan, chosen = self._plan_with_best_config(inputs, gpu, quietly)
            return plan

        candidates: list[tuple[str, Callable[[], _core.Plan | None]]] = [(name_of(first), plan_first)]
        candidates += [(name_of(each), functools.partial(self._plan, each, inputs, {}, gpu)) for each in fallbacks]
        candidates += [("reference", lambda: None)] if self.reference is not None else []
        candidates += [("", lambda: None)] if quietly else []
        choice = _core.choose(self.name, self._operands(inputs), candidates, self.settings, quietly)
        return choice, None if choice.declined else chosen

    def _plan_with_best_config(
        self, inputs: Sequence[Spec], gpu: _core.DeviceInfo, quietly: bool
    ) -> tuple[_core.Plan, ChosenConfig | None]:
        backend = self.backends()[0]
        if self.config or not self.knobs:
            chosen = ChosenConfig("explicit", self.config) if self.config else None
            return self.plan_with(inputs, backend, self.config, gpu), chosen
        tuned: list[_core.Plan] = []

        def why_not(stored: dict[str, int | str]) -> str | None:
            try:
                tuned.append(self.plan_with(inputs, backend, from_stored(stored, self.knobs), gpu))
            except Error as error:
                return str(error)
            return None

        found = _core.choose_config(self.problem(inputs), backend, why_not, self.settings, quietly)
        config = from_stored(found.config, self.knobs)
        plan = tuned[0] if tuned else self.plan_with(inputs, backend, {}, gpu)
        return plan, ChosenConfig(found.source, config, found.table, tuple(found.passed))

    def plan_with(self, inputs: Sequence[Spec], backend: str, config: Config, gpu: _core.DeviceInfo) -> _core.Plan:
        plan = self._plan(self._op.plan_functions[0], inputs, {**self._op.knob_defaults, **config}, gpu)
        _core.check_fits(plan, gpu)
        return plan

    def problem(self, inputs: Sequence[Spec]) -> str | None:
        return _core.problem_key(self.name, self._operands(inputs), attribute_key(self._attributes.values()))

    def backends(self) -> list[str]:
        return [*map(name_of, self._op.plan_functions), *(["reference"] if self.reference else [])]

    @property
    def knobs(self) -> Knobs:
        return self._op.knobs

    def with_config(self, config: Config) -> Invocation:
        return self._like(self._op, config)

    def lasting_name(self, exporting: bool) -> str | None:
        if exporting:  # Its functions may read a file or the environment, and the loading process traces nothing.
            return None
        op = self._op
        parts = op.plan_functions, op.outputs, op.reference, op.aliases, op.knob_defaults
        try:
            digest = State((parts, self._attributes.values(), self.config, self.inputs)).digest()
        except (pickle.PicklingError, RecursionError):
            return None
        return digest and f"{digest} {self.settings!r}"

    def why_no_gradient(self) -> str:
        return f"{self.name} has no gradient; give it one with {self.name}.defvjp, or stop the gradient of its inputs"

    def _like(self, op: Definition, config: Config) -> UserInvocation:
        return type(self)(op, {**self._attributes.values(), **config}, self.inputs)

    def _operands(self, specs: Sequence[Spec], *result: Structure) -> list[tuple[str, Any]]:
        return list(zip(self._op.array_names(self.inputs, *result), map(to_core, specs), strict=True))

    def _run_reference(self, *arrays: Array) -> list[Array]:
        given = self.apply(self._op.reference, "reference", *self.inputs.build(arrays))
        result = self.result_structure(frameworks.adapter_of(leading(arrays)).specs_of(arrays) if arrays else [])
        if result.is_flat:
            return list(given) if isinstance(given, tuple | list) else [given]
        return result.leaves_of(given, f"{self.name}: the reference's result")

    def _declared_outputs(self, inputs: Sequence[Spec]) -> tuple[list[Spec], Structure]:
        given = self.apply(self._op.outputs, "outputs", *self.inputs.build(inputs))
        outputs, result = flatten(tuple(given) if isinstance(given, list) else given, f"{self.name}: outputs")
        if not outputs or not all(map(is_shaped, outputs)):
            raise InvalidArgument(f"{self.name}: outputs gave {given}; give a cubind.Spec, or a tuple of them")
        return [spec_of(output) for output in outputs], result

    def _buffers(self, plan: _core.Plan, inputs: Sequence[Spec]) -> tuple[list[Buffer], Structure]:
        """Adds the inputs and outputs to an empty Plan, and with them the checks of the signature and the aliases."""
        count = len(inputs)
        if signature := self._op.signature_for(self.inputs):
            signature.check(self._operands(inputs), [], plan)  # So that `outputs` can rely on the ranks.
        outputs, result = self._declared_outputs(inputs)
        specs = [*inputs, *outputs]
        operands = self._operands(specs, result)
        if signature := self._op.signature_for(self.inputs, result):
            signature.check(operands[:count], operands[count:], plan)
        sources = {output: at for at, output in flat_aliases(self.name, self._op.aliases, self.inputs, result).items()}
        if not self.shared.isdisjoint(self.aliased) and signature and signature.is_batched:
            raise InvalidArgument(
                f"{self.name}: aliases is {self._op.aliases}, but the signature shares that input among all entries; "
                "give it ... too"
            )
        indices = [plan.add_input(*operand) for operand in operands[:count]]
        indices += [plan.add_output(*operand, sources.get(at)) for at, operand in enumerate(operands[count:])]
        return [Buffer(spec, plan, index) for spec, index in zip(specs, indices, strict=True)], result

    def _plan(
        self, function: PlanFunction, inputs: Sequence[Spec], config: Config, gpu: _core.DeviceInfo
    ) -> _core.Plan:
        plan = _core.Plan(self.name)
        buffers, result = self._buffers(plan, inputs)
        operands = *self.inputs.build(buffers), *result.build_operands(buffers[len(inputs) :])
        self.apply(
            function, "the plan function", PlanBuilder(plan, gpu, len(self.inputs.children)), *operands, config=config
        )
        if plan.step_count() == 0:
            raise InvalidArgument(f"{self.name}: {name_of(function)} added no step; to decline, raise Unsupported")
        return plan

    def apply(self, function: Any, role: str, *operands: Any, config: Config | None = None) -> Any:
        attributes = self._attributes.values()
        try:
            return function(*operands, **attributes, **(config or {}))
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                if role == "reference":
                    error.add_note(f"{self.name}: {_SAME_FRAMEWORK}")
                raise  # It came from inside the function, not from calling it.
            advice = "pass arrays by position and attributes by keyword"
            if role == "reference":
                advice += f". Also, {_SAME_FRAMEWORK}"
            if any(f"unexpected keyword argument {knob!r}" in str(error) for knob in config or ()):
                advice = "it gets the knobs that are set, so add **knobs to its parameters"
            raise InvalidArgument(
                f"{self.name}: {role} does not take these operands and attributes: {error}; {advice}"
            ) from None


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)
