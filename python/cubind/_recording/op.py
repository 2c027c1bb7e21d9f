"""`from_torch`."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

from cubind import _core
from cubind._adapters import frameworks
from cubind._base.arrays import framework_of, leading
from cubind._base.by_name import is_function
from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import Array, is_shaped, spec_of, to_core
from cubind._calls import watching
from cubind._calls.attributes import Attributes
from cubind._op.structure import Structure, flatten
from cubind._op.user import Op, check_reference_and_signature
from cubind._op.user_invocation import name_of
from cubind._recording.request import Card, Request
from cubind._tools.target import ARCH_WITHOUT_GPU

_MAX_REMEMBERED = 256


def from_torch(
    function: Callable[..., Any] | str,
    *,
    mutates: Iterable[int | str] = (),
    signature: str | None = None,
    reference: Callable[..., Any] | None = None,
    sm_count: int | None = None,
) -> Op:
    """Makes an op of a PyTorch function that launches Triton or CuTe DSL kernels, with its gradient if it has one.

    The function is recorded once for each set of shapes and attributes, in another process and with no GPU. What it
    allocates and launches becomes a Plan, and what cannot be recorded raises Unsupported.

    Args:
        function: takes tensors, or trees of them, by position and attributes by keyword, and gives tensors. With its
            name, as "module:function", this process does not import it.
        mutates: the inputs that it writes to, by position or name. It gets copies of them, so the op stays pure.
        signature: as for `cubind.op`. With `...`, vmap records the function with one more leading dimension.
        reference: as for `cubind.op`. It is written for the caller's framework.
        sm_count: the number of SMs that the function is told of. By default that of the card, or under CUBIND_ARCH
            of the usual one, such as 132 for sm_90a. If the function asks for it, the Plan needs that many.
    """
    if not is_function(function):
        raise InvalidArgument(f'from_torch: function is {function!r:.80}; pass a function, or "module:function"')
    check_reference_and_signature("from_torch", reference, signature)
    if sm_count is not None and (type(sm_count) is not int or not 0 < sm_count <= 4096):
        raise InvalidArgument(f"from_torch: sm_count is {sm_count!r:.80}; pass an integer from 1 to 4096")
    names = _parameter_names(function)
    listed = [mutates] if isinstance(mutates, str) or not isinstance(mutates, Iterable) else list(mutates)
    if not all(each in names if isinstance(each, str) else type(each) is int and each >= 0 for each in listed):
        raise InvalidArgument(f"from_torch: mutates is {mutates!r:.80}; list positions from 0, or names among {names}")
    positions = frozenset(names.index(each) if isinstance(each, str) else each for each in listed)
    return RecordedOp(function, positions, signature, reference, sm_count)


def _parameter_names(function: Any) -> tuple[str, ...]:
    with contextlib.suppress(TypeError, ValueError):
        return tuple(
            p.name for p in inspect.signature(function).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD
        )
    return ()


def _name_of(function: Any) -> str:
    """A lambda is named after the first global function that it calls."""
    if isinstance(function, str):
        return function.partition(":")[2]
    function = getattr(function, "func", function)
    if name_of(function) == "apply":  # Of an autograd function.
        return name_of(getattr(function, "__self__", function))
    if name_of(function) != "<lambda>":
        return name_of(function)
    scope = function.__globals__
    for name in function.__code__.co_names:
        if callable(scope.get(name)):
            return str(name)
        scope = vars(scope[name]) if inspect.ismodule(scope.get(name)) else scope
    return "lambda"


class RecordedOp(Op):
    """Each call takes the function as it is then, and goes to the ordinary ops that were made for that state."""

    def __init__(
        self, function: Any, mutates: frozenset[int], signature: str | None, reference: Any, sm_count: int | None
    ) -> None:
        def unrecorded(*operands: Any, **attributes: Any) -> None:
            raise NotImplementedError

        unrecorded.__name__ = unrecorded.__qualname__ = _name_of(function)
        unrecorded.__doc__ = None if isinstance(function, str) else function.__doc__
        super().__init__(unrecorded, unrecorded, reference, signature, {}, {})
        self._definition = dataclasses.replace(self._definition, operand_names=_parameter_names(function))
        self._function, self._mutates, self._sm_count = function, mutates, sm_count
        self._passes: dict[Any, Any] = {}

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """No module has it under its name, so it is stored by what it was made of."""
        arguments = self._function, self._mutates, self._signature, self._definition.reference, self._sm_count
        return RecordedOp, arguments, (self._gradient, self._definition.plan_functions[1:])

    def __setstate__(self, state: Any) -> None:
        self._gradient, fallbacks = state
        for function in fallbacks:
            self.fallback(function)

    def _is_repeatable(self, attributes: dict[str, Any]) -> bool:
        return False  # What the function reads may have changed.

    def _compute(self, /, *inputs: Array, **attributes: Any) -> Any:
        arrays, structure = self._flatten(inputs)
        operands = dict(zip(self._definition.array_names(structure), arrays, strict=True))
        adapter, reference = frameworks.adapter_for(self.__name__, operands), self._definition.reference
        if not all(map(is_shaped, arrays)):
            raise InvalidArgument(f"{self.__name__}: pass arrays or Specs by position, and attributes by keyword")
        Attributes(self.__name__, attributes)  # It refuses arrays.
        settings, is_planning = _core.PlanSettings.from_environment(), adapter is frameworks.PLANNER
        card = _card_for(arrays, settings, self._sm_count, has_reference=reference is not None and not is_planning)
        if card is None:
            return reference(*inputs, **attributes)  # type: ignore[misc]
        passes = self._passes_for(structure, adapter.specs_of(arrays), attributes, card)
        try:
            op = passes.op
        except Unsupported as error:
            if reference is None or is_planning:
                raise
            specs = [(name, to_core(spec)) for name, spec in zip(operands, passes.request.specs, strict=True)]
            candidates = [(self.__name__, _raising(error)), ("reference", lambda: None)]
            _core.choose(self.__name__, specs, candidates, settings, False)
            return reference(*inputs, **attributes)
        replaced = watching.by_reference.get()
        if replaced is not None and not self._gradient and not _core.why_no_gpu():
            from cubind._recording import original

            replaced[self.__name__] = True

            def compute(*arrays: Array) -> tuple[Array, ...]:
                with watching.setting(watching.by_reference, None):
                    return tuple(flatten(op._compute(*structure.build(arrays), **attributes), "a result")[0])

            request = dataclasses.replace(passes.request, results=passes.recording().results)
            return passes.recording().results.build(original.differentiable(request, compute, adapter, arrays))
        op._gradient = self._gradient or (passes.forward, passes.backward)
        return op._compute(*inputs, **attributes)

    def _passes_for(self, inputs: Structure, specs: Any, attributes: dict[str, Any], card: Card) -> Any:
        # They are of no use to a program that records nothing.
        try:
            from cubind._recording import snapshot
        except ModuleNotFoundError as error:
            raise Unsupported(f"{self.__name__}: recording needs {error.name}; install cubind[from-torch]") from None
        from cubind._recording.passes import Passes

        function, mutates = self._function, self._mutates
        if max(mutates, default=-1) >= len(inputs.children):
            raise InvalidArgument(f"{self.__name__}: mutates has {max(mutates)}, but there are only {inputs} as inputs")
        request = Request(
            name=self.__name__,
            snapshot=snapshot.take(self.__name__, function, inputs, dict(sorted(attributes.items()))),
            names=tuple(self._definition.array_names(inputs)),
            mutable=tuple(at for position in sorted(mutates) for at in inputs.positions()[position]),
            card=card,
            specs=tuple(map(spec_of, specs)),
        )
        key = request.key(), self._definition
        if (passes := self._passes.pop(key, None)) is None or not passes.is_current():
            passes = Passes(request, inputs, self._definition)
        self._passes[key] = passes
        for oldest in list(self._passes)[:-_MAX_REMEMBERED]:
            self._passes.pop(oldest, None)
        return passes


def _card_for(
    arrays: list[Array], settings: _core.PlanSettings, sm_count: int | None, has_reference: bool
) -> Card | None:
    """None if only the reference can run, so that there is no need to record."""
    model = leading(arrays) if arrays else None
    is_known = framework_of(model) is not None and not type(model).__name__.endswith("Tracer")
    is_on_host = is_known and frameworks.adapter_of(model).gpu_of(model) is None
    is_watched, lacks_target = watching.watcher.get() is not None, not settings.arch and _core.why_no_gpu()
    if settings.emulation is not None and (is_on_host or not is_known):
        return Card.of(settings.for_emulator().target(), sm_count or settings.emulation.sm_count)
    if is_watched and lacks_target:  # `check` then takes the emulator.
        return Card.of(
            settings.with_emulation(_core.Emulation.parse(ARCH_WITHOUT_GPU)).for_emulator().target(), sm_count
        )
    if has_reference and not is_watched and (is_on_host or lacks_target):
        return None
    return Card.of(settings.target(), sm_count)


def _raising(error: Unsupported) -> Callable[[], None]:
    def decline() -> None:
        raise error

    return decline
