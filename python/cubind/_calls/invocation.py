"""An op together with its static attributes: all that a framework's adapter needs to know of any op."""

from __future__ import annotations

import abc
import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from types import MappingProxyType

from cubind import _core
from cubind._base.spec import Array, Spec
from cubind._calls.knobs import ChosenConfig, Config, Knobs


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a Plan wants its operands, if not row-major on the GPU."""

    orders: Sequence[Sequence[int]]
    """For the inputs and then the outputs: the axes as they lie in memory, outermost first."""
    host_inputs: Sequence[int] = ()


class Invocation(abc.ABC):
    """Equal invocations give equal Plans, so frameworks may cache on them."""

    name: str
    operand_names: tuple[str, ...] = ()
    """Those of its inputs."""
    reference: Callable[..., Sequence[Array]] | None = None
    """Computes the outputs with the framework's own operations."""
    original: Callable[[Sequence[Array]], list[Array]] | None = None
    """Runs on the card what the op was made from, for NumPy inputs and outputs."""
    shared: frozenset[int] = frozenset()
    """The inputs to which `mapped` adds no dimension. If vmap maps one of them, it has to loop."""
    aliased: frozenset[int] = frozenset()
    """The inputs whose memory an output may take. Given memory of its own, that output starts as a copy."""
    in_place: bool = False
    """Where arrays can change, the first output is the first input itself."""
    in_xla: Callable[..., Sequence[Array]] | None = None
    """The same in JAX's own operations, after their namespace. XLA drops the aliases of a custom call that it shares
    out among devices, so there this runs instead."""
    may_be_recorded: bool = True
    """False keeps it out of XLA's graphs."""
    has_side_effect: bool = False
    """True makes JAX keep a call whose results go unused."""

    config: Config = MappingProxyType({})
    """The knobs that the caller has set."""

    def __init__(self, name: str, identity: Hashable) -> None:
        self.name = name
        self._identify(identity, _core.PlanSettings.from_environment())

    def _identify(self, identity: Hashable, settings: _core.PlanSettings) -> None:
        self.settings = settings
        self._identity = (self.name, identity, repr(settings))
        self._hash = hash(self._identity)

    @abc.abstractmethod
    def output_specs(self, inputs: Sequence[Spec]) -> list[Spec]:
        """Validates the inputs."""

    @abc.abstractmethod
    def choose(self, inputs: Sequence[Spec]) -> _core.Choice:
        """Plans for the GPU under the fallback policy. A choice with no Plan means the reference."""

    @abc.abstractmethod
    def decide(self, inputs: Sequence[Spec]) -> tuple[_core.Choice, ChosenConfig | None]:
        """What `choose` would take under any policy, with no warning. The backend is "" if all decline."""

    @abc.abstractmethod
    def plan_with(self, inputs: Sequence[Spec], backend: str, config: Config, gpu: _core.DeviceInfo) -> _core.Plan:
        """With no table and no fallback. Any thread may call it."""

    @abc.abstractmethod
    def problem(self, inputs: Sequence[Spec]) -> str | None:
        """Its name in a tuning table, if every size is known."""

    @abc.abstractmethod
    def backends(self) -> list[str]:
        """Those for a GPU, best first."""

    @property
    @abc.abstractmethod
    def knobs(self) -> Knobs:
        """The values that the tuner may try."""

    @abc.abstractmethod
    def with_config(self, config: Config) -> Invocation:
        """The same, as if the caller had set these knobs and no others."""

    def named_backend(self) -> str | None:
        """The one that the caller or the settings insist on."""
        return None

    @abc.abstractmethod
    def splits(self, inputs: Sequence[Spec]) -> list[_core.Split]:
        """The dimensions along which shards do not depend on each other."""

    def factors(self, inputs: Sequence[Spec]) -> list[_core.Split] | None:
        """All the dimensions that can be cut once the shards are known, sums included. None leaves it to `splits`."""
        return None

    @abc.abstractmethod
    def why_no_gradient(self) -> str:
        """The message for an attempt to differentiate it."""

    def lasting_name(self, exporting: bool) -> str | None:
        """Text that another process has only for the same op and attributes. None if that cannot be shown."""
        return repr(self._identity)

    def cpu_call(self, inputs: Sequence[Spec]) -> _core.Call | None:
        """The call of its CPU backend, if it has one."""
        return None

    @property
    def emulation(self) -> _core.Emulation | None:
        """That in which it runs on CPU arrays, if any."""
        emulation = self.settings.emulation
        return None if emulation is None or self.named_backend() == "cpu" else emulation

    def under(self, emulation: _core.Emulation | None) -> Invocation:
        """The same, as if it had been called under that emulation."""
        return self._with_settings(self.settings.with_emulation(emulation))

    def for_emulator(self) -> Invocation:
        """The same, but planning for the emulated GPU if there is one."""
        return self if self.emulation is None else self._with_settings(self.settings.for_emulator())

    def cpu_work(self, inputs: Sequence[Spec]) -> _core.Call | _core.EmulatedPlan | None:
        """What serves CPU arrays. None means the reference."""
        return self.cpu_call(inputs) if self.emulation is None else _emulated_plan(self, tuple(inputs))

    def _with_settings(self, settings: _core.PlanSettings) -> Invocation:
        changed = copy.copy(self)
        changed._identify(self._identity[1], settings)
        return changed

    def on_cpu(self) -> Invocation:
        """The same op for arrays on the CPU, whichever backend the caller named. It gives the results to expect."""
        return self

    def mapped(self) -> Invocation | None:
        """The same op for operands with one more leading dimension, or None if vmap has to loop."""
        return None

    def placed(self, inputs: Sequence[Spec]) -> tuple[Invocation, Placement] | None:
        """The same op for a framework that can place its operands, which saves the Plan its own copies."""
        return None

    @property
    def broadcasts(self) -> bool:
        """True if a leading dimension of size 1 stands for any size."""
        return False

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Invocation) and self._identity == other._identity

    def __repr__(self) -> str:
        return self.name


@functools.lru_cache(maxsize=256)
def _emulated_plan(op: Invocation, inputs: tuple[Spec, ...]) -> _core.EmulatedPlan | None:
    assert op.emulation is not None
    plan = op.for_emulator().choose(inputs).plan
    return None if plan is None else _core.EmulatedPlan(plan, op.emulation)
