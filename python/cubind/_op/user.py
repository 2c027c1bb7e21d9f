"""Ops made from users' kernels."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cubind import _core
from cubind._adapters import frameworks
from cubind._base.containers import leaves_of
from cubind._base.errors import InvalidArgument
from cubind._base.like_a_function import LikeAFunction
from cubind._base.spec import Array, Spec
from cubind._calls import handles, watching
from cubind._calls.knobs import Knobs, checked_knobs, missing_defaults
from cubind._calls.object_state import is_constant
from cubind._kernels.plan import Plan
from cubind._op import entry
from cubind._op.structure import Structure, flatten
from cubind._op.user_definition import Definition, PlanFunction
from cubind._op.user_gradient import gradient_rule
from cubind._op.user_invocation import UserInvocation, name_of


def op(
    *,
    outputs: Callable[..., Any],
    reference: Callable[..., Any] | None = None,
    signature: str | None = None,
    aliases: Mapping[int, int] | None = None,
    knobs: Mapping[str, Iterable[Any]] | None = None,
) -> Callable[[PlanFunction], Op]:
    """Makes an op of a plan function `f(plan, *inputs, *outputs, **attributes)`.

    The op is called as `f(*inputs, **attributes)`. Keywords are static attributes. Numbers, text, and tuples, lists
    and dicts of them are compared by type and value. Any other needs a hash, and is taken as it is at the call.

    An input or an output may be None, or a pytree up to 32 deep: tuples, lists, dicts, named tuples, and classes that
    are registered with JAX or PyTorch. Each function of the op gets the same tree, of specs, buffers or arrays.

    Args:
        outputs: takes the inputs' specs and the attributes, and gives one output's spec or a tuple of several.
        reference: takes the inputs and the attributes, and computes the same, in the same dtypes, with array
            operations. It serves arrays on the CPU, and is the last fallback on a GPU.
        signature: names each operand's dimensions, as in "... n, n -> ... n". A name is one size throughout, a number
            is itself, and an empty entry is a scalar. The leading dimensions under `...` are independent, so vmap makes
            one launch and sharding along them needs no communication. An input without them is shared, and all
            functions of the op must take any number of them. An output has them too, or else it is added up over
            them, as in "... n -> sum(...) n"; shards then add their sums, and vmap loops. An entry holds for all
            arrays of its operand, unless there is one for each array and None, with dicts in the order of their keys.
        aliases: by an input's position, that of the output which is the same memory, as in {0: 0}. The caller's array
            stays as it was unless it is donated.
        knobs: keywords of the plan function that change speed alone, with the values for `cubind.autotune` to try, as
            in {"block": (128, 256)}. Untuned, a knob has the function's default, or else its first value. A caller
            may set it like an attribute. `outputs`, `reference` and the fallbacks do not get it.
    """
    if not callable(outputs):
        raise InvalidArgument(f"op: outputs is {outputs!r:.80}; pass a function, as in outputs=lambda x: x")
    check_reference_and_signature("op", reference, signature)
    pairs = aliases or {}
    if not isinstance(pairs, Mapping) or not all(type(at) is int and at >= 0 for at in (*pairs, *pairs.values())):
        raise InvalidArgument(
            f"op: aliases is {aliases!r}; map positions of inputs to those of outputs, as in {{0: 0}}"
        )
    if len(set(pairs.values())) < len(pairs):
        raise InvalidArgument(f"op: aliases is {aliases!r}; an output can be the memory of one input only")
    declared = checked_knobs("op", {} if knobs is None else knobs)
    return lambda function: Op(function, outputs, reference, signature, dict(pairs), declared)


def check_reference_and_signature(where: str, reference: Any, signature: Any) -> None:
    if not (reference is None or callable(reference)):
        raise InvalidArgument(f"{where}: reference is {reference!r:.80}; pass a function, or leave it out")
    if not isinstance(signature, str | None):
        raise InvalidArgument(f'{where}: signature is {signature!r}; pass text, as in "... n, n -> ... n"')


class Op(LikeAFunction):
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
        self.__name__ = name_of(function)
        self.__doc__ = function.__doc__
        self._signature = signature
        parameters = inspect.signature(function).parameters.values()
        operand_names = tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)[1:]
        parsed = None if signature is None else _core.OpSignature(self.__name__, signature)
        self._definition = Definition(
            name=self.__name__,
            plan_functions=(function,),
            operand_names=operand_names,
            outputs=outputs,
            reference=reference,
            signature=parsed,
            aliases=aliases,
            knobs=knobs,
            knob_defaults=missing_defaults(self.__name__, function, knobs),
        )
        self._gradient: tuple[Callable[..., Any], Callable[..., Any]] | None = None
        takes_any = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        self._max_inputs = math.inf if takes_any else max(len(operand_names) - 1, 0)
        self._defaults = {
            p.name: p.default
            for p in parameters
            if p.kind == p.KEYWORD_ONLY and p.default is not p.empty and p.name not in knobs
        }
        self._start(function.__module__, getattr(function, "__qualname__", self.__name__))

    def _start(self, module: str, qualname: str) -> None:
        """Makes what belongs to this process."""
        self._take_name(module, qualname)
        self._repeats = _core.Repeats()
        self._call = self._compute  # The handle lasts only as long as this bound method.
        self._handle = handles.register(self._call)

    def fallback(self, function: PlanFunction) -> PlanFunction:
        """Adds a plan function to try when those before it raise Unsupported."""
        plan_functions = (*self._definition.plan_functions, function)
        self._definition = dataclasses.replace(self._definition, plan_functions=plan_functions)
        self._repeats = _core.Repeats()
        return function

    def defvjp(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        """Gives the op a gradient, in the convention of `jax.custom_vjp`.

        Both functions get the attributes, and any knob that the call sets, as keywords.

        Args:
            forward: takes the inputs, and gives the op's result and the residuals. It may call the op.
            backward: takes the residuals and the result's cotangent, and gives a tuple with each input's cotangent.
                None stands for zeros, in any part of a tree.
        """
        if not callable(forward) or not callable(backward):
            raise InvalidArgument(
                f"{self.__name__}: defvjp takes two functions, but forward is {forward!r:.80} and backward is "
                f"{backward!r:.80}"
            )
        self._gradient = forward, backward
        self._repeats = _core.Repeats()

    def plan(self, /, *inputs: Array | Spec, **attributes: Any) -> Plan:
        """The Plan for these inputs, in which a Spec may stand for any array. It compiles, but runs nothing."""
        return entry.plan_of(self._call, *inputs, **attributes)

    def __call__(self, /, *inputs: Array, **attributes: Any) -> Any:
        # As in `entry`, whose frame would be a large part of a repeated call.
        if handles.is_compiling():
            # torch.compile notices a change only in what it has read.
            defaults = {name: value for name, value in self._defaults.items() if type(value) in (list, dict)}
            return handles.call_opaquely(self._handle, inputs, {**defaults, **attributes})
        if self._gradient and watching.by_reference.get() is not None:
            return self._call(*inputs, **attributes)  # A repeat would use the very rule that is being checked.
        result = self._repeats.run(inputs, attributes)
        if result is not None:
            return result
        if not self._is_repeatable(attributes) or self._flatten(inputs)[1].needs_a_framework:
            return self._call(*inputs, **attributes)
        return entry.call_and_remember(self._repeats, self._call, inputs, attributes)

    def _is_repeatable(self, attributes: dict[str, Any]) -> bool:
        """A repeat is recognized by the contents of lists and dicts, by other objects' addresses, and by no default."""
        defaults = [value for name, value in self._defaults.items() if name not in attributes]
        return all(map(is_constant, defaults + leaves_of(attributes)))

    def _flatten(self, inputs: tuple[Any, ...]) -> tuple[list[Array], Structure]:
        return flatten(inputs, f"{self.__name__}: an input")

    def _compute(self, /, *inputs: Array, **attributes: Any) -> Any:
        definition = self._definition
        if len(inputs) > self._max_inputs:
            raise InvalidArgument(
                f"{self.__name__}: got {len(inputs)} inputs, but its inputs and outputs together are "
                f"({', '.join(definition.operand_names)}); pass input arrays by position and attributes by keyword"
            )
        arrays, structure = self._flatten(inputs)
        invocation = UserInvocation(definition, self._defaults | attributes, structure)
        operands = dict(zip(invocation.operand_names, arrays, strict=True))
        adapter = frameworks.adapter_for(self.__name__, operands)

        replaced = watching.by_reference.get()
        reference = None if replaced is None else invocation.reference
        if replaced is not None and self._gradient:
            replaced[self.__name__] = reference is not None

        def run(*arrays: Array) -> tuple[Array, ...]:
            return tuple(adapter.call(invocation, arrays) if reference is None else reference(*arrays))

        def differentiable(*arrays: Array) -> Any:
            if self._gradient is None or reference is not None:
                return run(*arrays)
            shapes = {name: tuple(getattr(array, "shape", ())) for name, array in zip(operands, arrays, strict=True)}
            function = adapter.with_gradient(run, *gradient_rule(invocation, adapter, *self._gradient, shapes))
            results = function(*arrays)
            adapter.note_differentiated(function, arrays, results)
            return results

        results = adapter.per_shard(invocation, differentiable, arrays)
        return invocation.result_structure(adapter.specs_of(arrays)).build(results)

    def _contents(self) -> dict[str, Any]:
        names = ("__name__", "__doc__", "__module__", "__qualname__", "_signature", "_gradient", "_max_inputs")
        definition = dataclasses.replace(self._definition, signature=None)
        return {name: getattr(self, name) for name in names} | {"_defaults": self._defaults, "_definition": definition}

    def _restore(self, contents: dict[str, Any]) -> None:
        vars(self).update(contents)
        if self._signature is not None:
            parsed = _core.OpSignature(self.__name__, self._signature)
            self._definition = dataclasses.replace(self._definition, signature=parsed)
        self._start(self.__module__, self.__qualname__)

    def __repr__(self) -> str:
        return f"<cubind op {self.__name__}>"
