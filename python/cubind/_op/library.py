"""Calls of the ops that are written in C++."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cubind import _core
from cubind._adapters import frameworks
from cubind._adapters.adapter import Adapter
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array, Spec, to_core
from cubind._calls import watching
from cubind._calls.attributes import Attributes
from cubind._calls.invocation import Invocation
from cubind._calls.knobs import ChosenConfig, Config, Knobs
from cubind._op.entry import call_and_remember


@dataclasses.dataclass(frozen=True)
class LibraryOp:
    """The Python handle of an op in the C++ registry."""

    name: str
    why_no_gradient: str = "it has no gradient"
    in_xla: Callable[..., Sequence[Array]] | None = None
    """As in Invocation, for an op that works in place."""

    def __call__(
        self,
        operands: Mapping[str, Array | None],
        attributes: Mapping[str, Any],
        backend: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> list[Array]:
        """Gives the outputs in the op's order. Operands and attributes that are None are left out."""
        arrays = given(operands)
        adapter = frameworks.adapter_for(self.name, arrays)
        return _run(adapter, self.invocation(tuple(arrays), attributes, backend, config), list(arrays.values()))

    def with_gradient(
        self,
        operands: Mapping[str, Array | None],
        attributes: Mapping[str, Any],
        backend: str | None = None,
        config: Mapping[str, Any] | None = None,
        outputs: int = 1,
        learned: tuple[str, ...] = (),
    ) -> Sequence[Array]:
        """Gives the first `outputs` outputs, whose gradients come from the backward op that it declares.

        That op gives those of `learned` only on request, by their bits in its attribute `gradients`.
        """
        arrays = given(operands)
        adapter = frameworks.adapter_for(self.name, arrays)
        call = self.invocation(tuple(arrays), attributes, backend, config)
        return adapter.per_shard(call, _differentiable(adapter, call, outputs, learned), list(arrays.values()))

    def invocation(
        self,
        operand_names: tuple[str, ...],
        attributes: Mapping[str, Any],
        backend: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> Invocation:
        if config is not None and not isinstance(config, Mapping):
            raise InvalidArgument(f"{self.name}: config is {config!r}; pass a dict of knobs and their values")
        plain = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in attributes.items()
            if value is not None
        }
        return _LibraryInvocation(self, operand_names, plain, backend or "auto", dict(config or {}))


def given(operands: Mapping[str, Array | None]) -> dict[str, Array]:
    return {name: array for name, array in operands.items() if array is not None}


def spelling(choice: Any, default: str = "") -> str:
    """An attribute that names a choice, as the ops read it: in lower case, without spaces or quotes."""
    return _core.normalize_choice(choice) if isinstance(choice, str) else default


@functools.lru_cache(maxsize=256)
def _backward_pass(
    adapter: Adapter, call: _LibraryInvocation, output_count: int
) -> tuple[list[int], Callable[..., tuple[Array | None, ...]]]:
    """The places of the residuals among the inputs and outputs, and the rule."""
    names = call.operand_names
    name, taken, results, summed_axes = call.cpu_call([Spec((), "float32")] * len(names)).gradient(output_count)
    backward_call = dataclasses.replace(call, op=dataclasses.replace(call.op, name=name), operand_names=tuple(taken))
    saved = [(*names, *results).index(name) for name in taken if name in (*names, *results)]
    cotangent_count = len(taken) - len(saved)
    sources = [list(summed_axes).index(name) if name in summed_axes else None for name in names]
    may_vary = "deterministic" in call.attributes
    repeats = _core.Repeats()

    def run_backward(deterministic: bool, *operands: Array) -> list[Array]:
        invocation = backward_call
        if deterministic:
            invocation = dataclasses.replace(backward_call, attributes=call.attributes | {"deterministic": True})
        return adapter.call(invocation, operands)

    def backward(residuals: tuple[Array, ...], cotangents: tuple[Array, ...]) -> tuple[Array | None, ...]:
        # The framework's setting may have changed since the forward pass.
        arguments = (may_vary and adapter.wants_determinism(), *residuals, *cotangents[:cotangent_count])
        parts = repeats.run(arguments, {}) or call_and_remember(repeats, run_backward, arguments, {})
        if any(summed_axes.values()):
            pairs = zip(parts, summed_axes.values(), strict=True)
            parts = [adapter.xp.sum(part, axis=tuple(axes)) if axes else part for part, axes in pairs]
        return tuple([None if at is None else parts[at] for at in sources])

    return saved, backward


@functools.lru_cache(maxsize=256)
def _differentiable(
    adapter: Adapter, call: _LibraryInvocation, output_count: int, learned: tuple[str, ...]
) -> Callable[..., Any]:
    saved, plain_backward = _backward_pass(adapter, call, output_count)
    places = {bit: call.operand_names.index(name) for bit, name in enumerate(learned) if name in call.operand_names}

    def forward(*operands: Array) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        outputs = _run(adapter, call, operands)
        values = (*operands, *outputs)
        return tuple(outputs[:output_count]), tuple(values[place] for place in saved)

    @functools.cache
    def backward_for(bits: int) -> Callable[..., tuple[Array | None, ...]]:
        asking = dataclasses.replace(call, attributes=call.attributes | {"gradients": bits})
        return _backward_pass(adapter, asking, output_count)[1]

    def backward(residuals: tuple[Array, ...], cotangents: tuple[Array, ...], needed: Sequence[bool] = ()) -> Any:
        if not (wanted := places and {bit: place for bit, place in places.items() if needed[place]}):
            return plain_backward(residuals, cotangents)
        gradients = list(backward_for(sum(1 << bit for bit in wanted))(residuals, cotangents))
        for place in wanted.values():
            gradients[place] = adapter.cast(gradients[place], residuals[saved.index(place)].dtype)
        return tuple(gradients)

    function = adapter.with_gradient(lambda *operands: forward(*operands)[0], forward, backward, bool(places))

    def differentiable(*operands: Array) -> Any:
        outputs = function(*operands)
        if (lesson := watching.lesson.get()) is not None and lesson.launches:
            launch = lesson.launches[-1]
            launch.differentiate = adapter.repeater(launch.launcher, output_count, saved, backward)
            launch.outputs = launch.outputs[:output_count] if adapter.may_differentiate(operands) else launch.outputs
        return outputs

    return differentiable


def _run(adapter: Adapter, call: Invocation, operands: Sequence[Array]) -> list[Array]:
    """A forward pass, whose results a policy of rematerialization can keep by name."""
    return adapter.named(adapter.call(call, operands), f"cubind.{call.name}")


@dataclasses.dataclass(eq=False, repr=False)
class _LibraryInvocation(Invocation):
    op: LibraryOp
    operand_names: tuple[str, ...] = dataclasses.field()
    attributes: dict[str, Any]
    backend: str
    config: Config = dataclasses.field()
    mapped_rank: int = 0

    def __post_init__(self) -> None:
        static = Attributes(self.op.name, {**self.attributes, "backend": self.backend, "config": self.config})
        super().__init__(self.op.name, (self.operand_names, static.key, self.mapped_rank))
        self.in_place = _core.op_is_in_place(self.name)
        self.aliased = frozenset([0] if self.in_place else [])
        self.in_xla = None if self.mapped_rank else self.op.in_xla

    def cpu_call(self, inputs: Sequence[Spec]) -> _core.Call:
        return self._call(inputs, self.config)

    def _call(self, inputs: Sequence[Spec], config: Config) -> _core.Call:
        operands = list(zip(self.operand_names, map(to_core, inputs), strict=True))
        return _core.Call.make(self.name, operands, self.attributes, dict(config), self.backend, self.mapped_rank)

    def output_specs(self, inputs: Sequence[Spec]) -> list[Spec]:
        return [Spec(*output) for output in self.cpu_call(inputs).infer().values()]

    def choose(self, inputs: Sequence[Spec]) -> _core.Choice:
        return self.cpu_call(inputs).plan(self.settings)

    def decide(self, inputs: Sequence[Spec]) -> tuple[_core.Choice, ChosenConfig | None]:
        choice, chosen = self.cpu_call(inputs).explain(self.settings)
        if not (choice.backend and self.knobs):
            return choice, None
        return choice, ChosenConfig(chosen.source, chosen.config, chosen.table, tuple(chosen.passed))

    def plan_with(self, inputs: Sequence[Spec], backend: str, config: Config, gpu: _core.DeviceInfo) -> _core.Plan:
        return self._call(inputs, config).plan_exactly(backend, gpu)

    def problem(self, inputs: Sequence[Spec]) -> str | None:
        return self.cpu_call(inputs).problem_key()

    def backends(self) -> list[str]:
        return _core.op_backends(self.name)

    @property
    def knobs(self) -> Knobs:
        return {name: tuple(values) for name, values in _core.op_knobs(self.name).items()}

    def with_config(self, config: Config) -> Invocation:
        return dataclasses.replace(self, config=dict(config))

    def named_backend(self) -> str | None:
        names = (spelling(self.backend, "auto"), self.settings.backend)
        return next((name for name in names if name != "auto"), None)

    def splits(self, inputs: Sequence[Spec]) -> list[_core.Split]:
        return self.cpu_call(inputs).splits()

    def factors(self, inputs: Sequence[Spec]) -> list[_core.Split] | None:
        return self.cpu_call(inputs).factors()

    def why_no_gradient(self) -> str:
        return f"{self.name}: {self.op.why_no_gradient}"

    def on_cpu(self) -> Invocation:
        return dataclasses.replace(self, backend="cpu", config={})

    def mapped(self) -> Invocation:
        return dataclasses.replace(self, mapped_rank=self.mapped_rank + 1)

    @property
    def broadcasts(self) -> bool:
        return _core.op_broadcasts(self.name)
