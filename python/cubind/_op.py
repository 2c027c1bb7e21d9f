"""Ops made from users' kernels."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from cubind import _core, _frameworks
from cubind._builder import PlanBuilder
from cubind._errors import InvalidArgument
from cubind._invocation import Invocation, freeze
from cubind._spec import Array, Spec, spec_of, to_core

PlanFunction: TypeAlias = Callable[..., None]


def op(*, outputs: Callable[..., Any], reference: Callable[..., Any] | None = None) -> Callable[[PlanFunction], Op]:
    """Makes an op of a plan function `f(plan, *inputs, *outputs, **attributes)`.

    The op is called as `f(*inputs, **attributes)`. Keywords are static attributes.

    Args:
        outputs: takes the inputs' specs and the attributes, and gives a spec or a tuple of them.
        reference: takes the inputs and the attributes, and computes the same with array operations. It serves arrays
            on the CPU, and is the last fallback on a GPU.
    """
    if not callable(outputs) or not (reference is None or callable(reference)):
        raise InvalidArgument("op: outputs and reference must be functions, as in outputs=lambda x: x")
    return lambda function: Op(function, outputs, reference)


class Op:
    """A user's kernel as an operation on arrays. `cubind.op` makes one."""

    __name__: str

    def __init__(self, function: PlanFunction, outputs: Callable[..., Any], reference: Callable[..., Any] | None):
        self.__name__ = _name_of(function)
        self.__doc__ = function.__doc__
        self._plan_functions: tuple[PlanFunction, ...] = (function,)
        self._outputs = outputs
        self._reference = reference
        parameters = inspect.signature(function).parameters.values()
        self._operand_names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][1:]
        self._defaults = {
            p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY and p.default is not p.empty
        }

    def fallback(self, function: PlanFunction) -> PlanFunction:
        """Adds a plan function to try when those before it raise Unsupported."""
        self._plan_functions += (function,)
        return function

    def __call__(self, *inputs: Array, **attributes: Any) -> Any:
        invocation = _UserInvocation(self, self._defaults | attributes)
        adapter = _frameworks.adapter_for(self.__name__, dict(zip(self._names(len(inputs)), inputs, strict=True)))
        results = adapter.call(invocation, inputs)
        return results[0] if len(results) == 1 and invocation.is_single(adapter.specs_of(inputs)) else tuple(results)

    def __repr__(self) -> str:
        return f"<cubind op {self.__name__}>"

    def _names(self, count: int) -> list[str]:
        return [*self._operand_names, *(f"operand{at}" for at in range(len(self._operand_names), count))][:count]


class _UserInvocation(Invocation):
    def __init__(self, op: Op, attributes: dict[str, Any]) -> None:
        super().__init__(op.__name__, (op, op._plan_functions, freeze(op.__name__, attributes)))
        self._op = op
        self._attributes = attributes
        if op._reference is not None:
            self.reference = lambda *inputs: _as_list(self._apply(op._reference, "reference", *inputs))

    def is_single(self, inputs: Sequence[Spec]) -> bool:
        return not isinstance(self._apply(self._op._outputs, "outputs", *inputs), tuple | list)

    def output_specs(self, inputs: Sequence[Spec]) -> list[Spec]:
        outputs = _as_list(self._apply(self._op._outputs, "outputs", *inputs))
        if not outputs or not all(hasattr(output, "shape") and hasattr(output, "dtype") for output in outputs):
            raise InvalidArgument(f"{self.name}: outputs gave {outputs}; give a cubind.Spec, or a tuple of them")
        return [spec_of(output) for output in outputs]

    def choose(self, inputs: Sequence[Spec]) -> _core.Choice:
        candidates: list[tuple[str, Callable[[], _core.Plan | None]]] = [
            (_name_of(function), functools.partial(self._plan, function, inputs))
            for function in self._op._plan_functions
        ]
        if self.reference is not None:
            candidates.append(("reference", lambda: None))
        operands = list(zip(self._op._names(len(inputs)), map(to_core, inputs), strict=True))
        return _core.choose(self.name, operands, candidates, self.settings)

    def why_no_gradient(self) -> str:
        return f"{self.name} has no gradient; wrap it in jax.custom_vjp, or stop the gradient of its inputs"

    def _plan(self, function: PlanFunction, inputs: Sequence[Spec]) -> _core.Plan:
        outputs = self.output_specs(inputs)
        names = iter(self._op._names(len(inputs) + len(outputs)))
        builder = PlanBuilder(_core.Plan(self.name), self.settings.target())
        buffers = [builder._add_input(next(names), spec) for spec in inputs]
        buffers += [builder._add_output(next(names), spec) for spec in outputs]
        self._apply(function, "the plan function", builder, *buffers)
        if builder._plan.step_count() == 0:
            raise InvalidArgument(f"{self.name}: {_name_of(function)} added no step; to decline, raise Unsupported")
        return builder._plan

    def _apply(self, function: Any, role: str, *operands: Any) -> Any:
        try:
            return function(*operands, **self._attributes)
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise  # It came from inside the function, not from calling it.
            raise InvalidArgument(
                f"{self.name}: {role} does not take these operands and attributes: {error}; "
                "pass arrays by position and attributes by keyword"
            ) from None


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]
