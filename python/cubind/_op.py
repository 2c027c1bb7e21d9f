"""Ops made from users' kernels."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from cubind import _core, _entry, _frameworks, _interception, _knobs, _planning
from cubind._arguments import Buffer
from cubind._builder import PlanBuilder
from cubind._errors import Error, InvalidArgument
from cubind._invocation import Invocation, freeze
from cubind._knobs import ChosenConfig, Config, Knobs
from cubind._plan import Plan
from cubind._spec import Array, Spec, spec_of, to_core

PlanFunction: TypeAlias = Callable[..., None]


def op(
    *,
    outputs: Callable[..., Any],
    reference: Callable[..., Any] | None = None,
    signature: str | None = None,
    aliases: Mapping[int, int] | None = None,
    knobs: Mapping[str, Iterable[Any]] | None = None,
) -> Callable[[PlanFunction], Op]:
    """Makes an op of a plan function `f(plan, *inputs, *outputs, **attributes)`.

    The op is called as `f(*inputs, **attributes)`. Keywords are static attributes.

    Args:
        outputs: takes the inputs' specs and the attributes, and gives a spec or a tuple of them.
        reference: takes the inputs and the attributes, and computes the same with array operations. It serves arrays
            on the CPU, and is the last fallback on a GPU.
        signature: names each operand's dimensions, as in "... n, n -> ... n". The leading ones under `...` are
            independent, so vmap folds into one launch and sharding along them needs no communication. An input
            without `...` is shared. All functions of the op must then take any number of leading dimensions.
        aliases: by an input's position, that of the output which is the same memory, as in {0: 0}. The caller's array
            stays as it was unless it is donated.
        knobs: keywords of the plan function that change speed alone, with the values for `cubind.autotune` to try, as
            in {"block": (128, 256)}. Untuned, a knob has the function's default, or else its first value. A caller
            may set it like an attribute. `outputs`, `reference` and the fallbacks do not get it.
    """
    if not callable(outputs) or not (reference is None or callable(reference)):
        raise InvalidArgument("op: outputs and reference must be functions, as in outputs=lambda x: x")
    if not isinstance(signature, str | None):
        raise InvalidArgument(f'op: signature is {signature!r}; pass text, as in "... n, n -> ... n"')
    pairs = aliases or {}
    if not isinstance(pairs, Mapping) or not all(type(at) is int and at >= 0 for at in (*pairs, *pairs.values())):
        raise InvalidArgument(
            f"op: aliases is {aliases!r}; map positions of inputs to those of outputs, as in {{0: 0}}"
        )
    if len(set(pairs.values())) < len(pairs):
        raise InvalidArgument(f"op: aliases is {aliases!r}; an output can be the memory of one input only")
    declared = _knobs.checked_knobs("op", {} if knobs is None else knobs)
    return lambda function: Op(function, outputs, reference, signature, dict(pairs), declared)


class Op:
    """A user's kernel as an operation on arrays. `cubind.op` makes one."""

    __name__: str

    def __init__(
        self,
        function: PlanFunction,
        outputs: Callable[..., Any],
        reference: Callable[..., Any] | None,
        signature: str | None,
        aliases: dict[int, int],
        knobs: Knobs,
    ) -> None:
        self.__name__ = _name_of(function)
        self.__doc__ = function.__doc__
        self.__module__ = function.__module__
        self.__qualname__ = getattr(function, "__qualname__", self.__name__)
        self._plan_functions: tuple[PlanFunction, ...] = (function,)
        self._outputs = outputs
        self._reference = reference
        self._signature = None if signature is None else _core.OpSignature(self.__name__, signature)
        self._shared = frozenset(self._signature.shared_inputs if self._signature else ())
        self._aliases = aliases
        if self._signature and self._signature.is_batched and self._shared & set(aliases):
            raise InvalidArgument(
                f'{self.__name__}: aliases is {aliases}, but "{signature}" shares that input among all entries; '
                "give it ... too"
            )
        self._gradient: tuple[Callable[..., Any], Callable[..., Any]] | None = None
        self._repeats = _core.Repeats()
        self._call = self._compute  # The handle lasts only as long as this bound method.
        self._handle = _entry.register(self._call)
        parameters = inspect.signature(function).parameters.values()
        self._operand_names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][1:]
        takes_any = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        self._max_inputs = math.inf if takes_any else max(len(self._operand_names) - 1, 0)
        self._defaults = {
            p.name: p.default
            for p in parameters
            if p.kind == p.KEYWORD_ONLY and p.default is not p.empty and p.name not in knobs
        }
        self._knobs = knobs
        self._knob_defaults = _knobs.missing_defaults(self.__name__, function, knobs)

    def fallback(self, function: PlanFunction) -> PlanFunction:
        """Adds a plan function to try when those before it raise Unsupported."""
        self._plan_functions += (function,)
        self._repeats = _core.Repeats()
        return function

    def defvjp(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        """Gives the op a gradient, in the convention of `jax.custom_vjp`.

        Both functions get the attributes, and any knob that the call sets, as keywords.

        Args:
            forward: takes the inputs, and gives the op's result and the residuals. It may call the op.
            backward: takes the residuals and the result's cotangent, and gives a tuple with each input's cotangent, or
                None for a zero one.
        """
        if not callable(forward) or not callable(backward):
            raise InvalidArgument(f"{self.__name__}: defvjp takes two functions, forward and backward")
        self._gradient = forward, backward

    def plan(self, /, *inputs: Array | Spec, **attributes: Any) -> Plan:
        """The Plan for these inputs, in which a Spec may stand for any array. It compiles, but runs nothing."""
        return _planning.plan_of(self._call, *inputs, **attributes)

    def __call__(self, /, *inputs: Array, **attributes: Any) -> Any:
        # As in _entry.entry, whose frame would be a large part of a repeated call.
        if _entry.is_compiling():
            return _entry.call_opaquely(self._handle, inputs, attributes)
        result = self._repeats.run(inputs, attributes)
        return _entry.call_and_remember(self._repeats, self._call, inputs, attributes) if result is None else result

    def _compute(self, /, *inputs: Array, **attributes: Any) -> Any:
        if len(inputs) > self._max_inputs:
            raise InvalidArgument(
                f"{self.__name__}: got {len(inputs)} inputs, but its inputs and outputs together are "
                f"({', '.join(self._operand_names)}); pass input arrays by position and attributes by keyword"
            )
        invocation = _UserInvocation(self, self._defaults | attributes)
        adapter = _frameworks.adapter_for(self.__name__, dict(zip(self._names(len(inputs)), inputs, strict=True)))

        replaced = _interception.by_reference.get()
        reference = None if replaced is None else invocation.reference
        if replaced is not None and self._gradient:
            replaced[self.__name__] = reference is not None

        def run(*arrays: Array) -> Any:
            results = adapter.call(invocation, arrays) if reference is None else reference(*arrays)
            is_single = len(results) == 1 and invocation.is_single(adapter.specs_of(arrays))
            return results[0] if is_single else tuple(results)

        if self._gradient is None or reference is not None:
            return run(*inputs)
        return adapter.with_gradient(run, *invocation.gradient(*self._gradient, len(inputs)))(*inputs)

    def __reduce__(self) -> str:
        """Like a function, an op is pickled by its name, and copies of a model share it."""
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<cubind op {self.__name__}>"

    def _names(self, count: int) -> list[str]:
        return [*self._operand_names, *(f"operand{at}" for at in range(len(self._operand_names), count))][:count]


class _UserInvocation(Invocation):
    def __init__(self, op: Op, attributes: dict[str, Any]) -> None:
        super().__init__(op.__name__, (op, op._plan_functions, freeze(op.__name__, attributes)))
        self._op = op
        self._attributes = {name: value for name, value in attributes.items() if name not in op._knobs}
        self.config = {name: value for name, value in attributes.items() if name in op._knobs and value is not None}
        self.shared = op._shared
        self.aliases = op._aliases
        if op._reference is not None:
            self.reference = lambda *inputs: _as_list(self._apply(op._reference, "reference", *inputs))

    def is_single(self, inputs: Sequence[Spec]) -> bool:
        return not isinstance(self._apply(self._op._outputs, "outputs", *inputs), tuple | list)

    def gradient(
        self, forward: Callable[..., Any], backward: Callable[..., Any], input_count: int
    ) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """The functions of `defvjp`, with the attributes bound and their results checked."""

        def checked_forward(*inputs: Array) -> tuple[Any, ...]:
            pair = self._apply(forward, "forward", *inputs, config=self.config)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise InvalidArgument(f"{self.name}: forward must give a pair of the op's result and the residuals")
            return tuple(pair)

        def checked_backward(residuals: Any, cotangent: Any) -> tuple[Any, ...]:
            cotangents = self._apply(backward, "backward", residuals, cotangent, config=self.config)
            if not isinstance(cotangents, tuple | list) or len(cotangents) != input_count:
                raise InvalidArgument(
                    f"{self.name}: backward must give a tuple with a cotangent, or None, for each of the "
                    f"{input_count} inputs; write one of them as (dx,)"
                )
            return tuple(cotangents)

        return checked_forward, checked_backward

    def output_specs(self, inputs: Sequence[Spec]) -> list[Spec]:
        if self._op._signature is None and not self.aliases:
            return self._declared_outputs(inputs)
        return [spec_of(buffer) for buffer in self._buffers(_core.Plan(self.name), inputs)[len(inputs) :]]

    def splits(self, inputs: Sequence[Spec]) -> list[_core.Split]:
        signature = self._op._signature
        return signature.splits(self._operands(self._declared_outputs(inputs))) if signature else []

    def mapped(self) -> Invocation | None:
        return self if self._op._signature and self._op._signature.is_batched else None

    def choose(self, inputs: Sequence[Spec]) -> _core.Choice:
        return self._choose(inputs, quietly=False)[0]

    def decide(self, inputs: Sequence[Spec]) -> tuple[_core.Choice, ChosenConfig | None]:
        return self._choose(inputs, quietly=True)

    def _choose(self, inputs: Sequence[Spec], quietly: bool) -> tuple[_core.Choice, ChosenConfig | None]:
        first, *fallbacks = self._op._plan_functions
        gpu, chosen = self.settings.target(), None

        def plan_first() -> _core.Plan:
            nonlocal chosen
            plan, chosen = self._plan_with_best_config(inputs, gpu, quietly)
            return plan

        candidates: list[tuple[str, Callable[[], _core.Plan | None]]] = [(_name_of(first), plan_first)]
        candidates += [(_name_of(each), functools.partial(self._plan, each, inputs, {}, gpu)) for each in fallbacks]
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
                tuned.append(self.plan_with(inputs, backend, _knobs.from_stored(stored, self.knobs), gpu))
            except Error as error:
                return str(error)
            return None

        found = _core.choose_config(self.problem(inputs), backend, why_not, self.settings, quietly)
        config = _knobs.from_stored(found.config, self.knobs)
        plan = tuned[0] if tuned else self.plan_with(inputs, backend, {}, gpu)
        return plan, ChosenConfig(found.source, config, found.table, tuple(found.passed))

    def plan_with(self, inputs: Sequence[Spec], backend: str, config: Config, gpu: _core.DeviceInfo) -> _core.Plan:
        plan = self._plan(self._op._plan_functions[0], inputs, {**self._op._knob_defaults, **config}, gpu)
        _core.check_fits(plan, gpu)
        return plan

    def problem(self, inputs: Sequence[Spec]) -> str | None:
        return _core.problem_key(self.name, self._operands(inputs), _knobs.attribute_key(self._attributes))

    def backends(self) -> list[str]:
        return [*map(_name_of, self._op._plan_functions), *(["reference"] if self.reference else [])]

    @property
    def knobs(self) -> Knobs:
        return self._op._knobs

    def with_config(self, config: Config) -> Invocation:
        return _UserInvocation(self._op, {**self._attributes, **config})

    def why_no_gradient(self) -> str:
        return f"{self.name} has no gradient; give it one with {self.name}.defvjp, or stop the gradient of its inputs"

    def _operands(self, specs: Sequence[Spec]) -> list[tuple[str, Any]]:
        return list(zip(self._op._names(len(specs)), map(to_core, specs), strict=True))

    def _declared_outputs(self, inputs: Sequence[Spec]) -> list[Spec]:
        outputs = _as_list(self._apply(self._op._outputs, "outputs", *inputs))
        if not outputs or not all(hasattr(output, "shape") and hasattr(output, "dtype") for output in outputs):
            raise InvalidArgument(f"{self.name}: outputs gave {outputs}; give a cubind.Spec, or a tuple of them")
        return [spec_of(output) for output in outputs]

    def _buffers(self, plan: _core.Plan, inputs: Sequence[Spec]) -> list[Buffer]:
        """Adds the inputs and outputs to an empty Plan, and with them the checks of the signature and the aliases."""
        signature, count = self._op._signature, len(inputs)
        if signature:
            signature.check(self._operands(inputs), [], plan)  # So that `outputs` can rely on the ranks.
        specs = [*inputs, *self._declared_outputs(inputs)]
        operands = self._operands(specs)
        if signature:
            signature.check(operands[:count], operands[count:], plan)
        if any(at >= count or count + output >= len(specs) for at, output in self.aliases.items()):
            raise InvalidArgument(
                f"{self.name}: aliases is {self.aliases}, but there are {count} inputs and {len(specs) - count} "
                "outputs; count each from 0"
            )
        sources = {output: at for at, output in self.aliases.items()}
        indices = [plan.add_input(*operand) for operand in operands[:count]]
        indices += [plan.add_output(*operand, sources.get(at)) for at, operand in enumerate(operands[count:])]
        return [Buffer(spec, plan, index) for spec, index in zip(specs, indices, strict=True)]

    def _plan(
        self, function: PlanFunction, inputs: Sequence[Spec], config: Config, gpu: _core.DeviceInfo
    ) -> _core.Plan:
        plan = _core.Plan(self.name)
        buffers = self._buffers(plan, inputs)
        self._apply(function, "the plan function", PlanBuilder(plan, gpu), *buffers, config=config)
        if plan.step_count() == 0:
            raise InvalidArgument(f"{self.name}: {_name_of(function)} added no step; to decline, raise Unsupported")
        return plan

    def _apply(self, function: Any, role: str, *operands: Any, config: Config | None = None) -> Any:
        try:
            return function(*operands, **self._attributes, **(config or {}))
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise  # It came from inside the function, not from calling it.
            advice = "pass arrays by position and attributes by keyword"
            if any(f"unexpected keyword argument {knob!r}" in str(error) for knob in config or ()):
                advice = "it gets the knobs that are set, so add **knobs to its parameters"
            raise InvalidArgument(
                f"{self.name}: {role} does not take these operands and attributes: {error}; {advice}"
            ) from None


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]
