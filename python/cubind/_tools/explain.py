"""Which backend and config a call gets, and why no other."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cubind._adapters import frameworks
from cubind._base.arrays import framework_of
from cubind._base.containers import leaves_of
from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import Spec
from cubind._calls import knobs
from cubind._calls.invocation import Invocation
from cubind._tools.wrong_arguments import naming_wrong_arguments

_ON_CPU = "the arrays are on the CPU"
_SOURCES = {"explicit": "the call's own", "heuristic": "the heuristic's"}


@dataclasses.dataclass(frozen=True)
class OpExplanation:
    op: str
    inputs: tuple[Spec, ...]
    backend: str | None
    """None if every backend declines."""
    other_backends: Mapping[str, str]
    """Why each was not chosen."""
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The knobs that are set. The heuristic chooses the rest."""
    config_source: str | None = None
    """"explicit", "user table", "shipped table" or "heuristic"; None if there is no knob to set."""
    table: str | None = None
    other_configs: tuple[str, ...] = ()
    """Why each source before that one was passed over."""
    problem: str | None = None
    """Its name in a tuning table."""
    is_forbidden: bool = False
    """The backend is a fallback, and CUBIND_ON_FALLBACK=error makes the call raise."""

    def __str__(self) -> str:
        note = ", a fallback that CUBIND_ON_FALLBACK=error forbids" if self.is_forbidden else ""
        lines = [f"{self.op}({', '.join(map(str, self.inputs))})", f"  backend: {self.backend or 'none'}{note}"]
        lines += [f"    not {name}: {reason}" for name, reason in self.other_backends.items()]
        if self.config_source is not None:
            source = _SOURCES.get(self.config_source) or f"from {self.table}"
            values = knobs.describe(self.config) or ("the heuristic's, as nothing beat it" if self.table else "")
            lines.append(f"  config: {', '.join(filter(None, (values, source)))}")
            lines += [f"    {reason}" for reason in self.other_configs]
            lines += [f"  problem: {self.problem}"] if self.problem else []
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `cubind.explain` found. Printing it shows all."""

    ops: tuple[OpExplanation, ...]

    @property
    def backend(self) -> str | None:
        return self._only().backend

    @property
    def config(self) -> Mapping[str, Any]:
        return self._only().config

    def _only(self) -> OpExplanation:
        if len(self.ops) != 1:
            raise InvalidArgument(f"explain: the function has {len(self.ops)} ops; look at each of .ops")
        return self.ops[0]

    def __repr__(self) -> str:
        return "\n".join(map(str, self.ops))


def explain(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The backend and config that `op(*args, **kwargs)` would take, and why each other one would not be taken.

    It compiles, but runs nothing, and neither warns of a fallback nor raises for one.

    Args:
        op: an op, or a JAX function that calls any number of them.
        args: as for the op. A Spec stands for an array on the GPU.

    Returns:
        A printable result with the `backend` (None if all decline) and `config` of a single op. Its `ops` has those for
        each op, with `op`, `inputs`, `problem`, `other_backends`, `config_source`, `table`, `other_configs`, and
        `is_forbidden`, which marks a fallback that CUBIND_ON_FALLBACK=error forbids.
    """
    if not callable(op):
        raise InvalidArgument(f"explain: op is {op!r:.80}; pass the op itself, then its arguments")
    leaves = leaves_of((args, kwargs))
    jax_types = (sys.modules["jax"].Array, sys.modules["jax"].ShapeDtypeStruct) if "jax" in frameworks.loaded else ()
    is_jax = any(isinstance(leaf, jax_types) for leaf in leaves)
    may_be_jax = jax_types and not hasattr(op, "plan") and "torch" not in map(framework_of, leaves)
    adapter = frameworks.load("jax") if is_jax or may_be_jax else frameworks.PLANNER
    with naming_wrong_arguments("explain", op, args, kwargs):
        calls, on_cpu = adapter.calls_of(op, args, kwargs)
    if not calls:
        raise InvalidArgument(f"explain: {op!r:.80} calls no cubind op with these arguments")
    describe = _on_cpu if on_cpu else _on_gpu
    distinct = {(invocation, str(specs)): (invocation, specs) for invocation, specs in calls}
    return Explanation(tuple(describe(*call) for call in distinct.values()))


def _on_cpu(invocation: Invocation, inputs: Sequence[Spec]) -> OpExplanation:
    if invocation.emulation is not None:
        return _on_gpu(invocation.for_emulator(), inputs, f"{invocation.emulation.arch} is emulated")
    others = dict.fromkeys(invocation.backends(), _ON_CPU)
    call = invocation.cpu_call(inputs)
    backend = "cpu" if call else "reference"
    others.pop(backend, None)
    try:
        if call:
            call.for_cpu()
        elif invocation.reference is None:
            raise Unsupported("the op has none")
    except Unsupported as reason:
        return OpExplanation(invocation.name, tuple(inputs), None, {**others, backend: str(reason)})
    return OpExplanation(invocation.name, tuple(inputs), backend, others)


def _on_gpu(
    invocation: Invocation, inputs: Sequence[Spec], why_not_cpu: str = "the arrays are on a GPU"
) -> OpExplanation:
    choice, chosen = invocation.decide(inputs)
    named = invocation.named_backend()
    declined = {name: reason for name, _, reason in (text.partition(": ") for text in choice.declined)}
    unasked = f"{named} is named" if named else f"{choice.backend} comes first"
    others = {name: declined.get(name, unasked) for name in invocation.backends() if name != choice.backend}
    if invocation.cpu_call(inputs):
        others["cpu"] = why_not_cpu
    is_forbidden = bool(choice.backend and declined) and invocation.settings.forbids_fallback
    found = OpExplanation(invocation.name, tuple(inputs), choice.backend or None, others, is_forbidden=is_forbidden)
    if chosen is None:
        return found
    return dataclasses.replace(
        found,
        config=dict(chosen.config),
        config_source=chosen.source,
        table=chosen.table or None,
        other_configs=chosen.passed,
        problem=invocation.problem(inputs),
    )
