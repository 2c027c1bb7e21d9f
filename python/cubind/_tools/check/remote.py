"""A harness in a worker, which is started when it is first needed and again after each failure."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubind import _core
from cubind._base.errors import Error
from cubind._base.spec import Array
from cubind._kernels.plan import Plan
from cubind._tools.check import emulated
from cubind._tools.check.harness import ZERO, Harness, Poison, Trial, gpu_harness
from cubind._tools.worker import SETUP_SECONDS, Failure, Worker


class RemoteHarness:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._worker = Worker()
        self.poison = Poison(ZERO)
        """That of the latest run."""

    def load(self, plan: Plan, device: int, inputs: Sequence[Array]) -> None:
        self._load(gpu_harness, plan, device, inputs)

    def emulate(self, plan: Plan, emulation: _core.Emulation, inputs: Sequence[Array]) -> None:
        self._load(emulated.make_harness, plan, str(emulation), self._timeout, inputs)

    def _load(self, make: Callable[..., Harness], plan: Plan, *args: object) -> None:
        self._worker.hold(make, plan, *args)
        try:
            self._worker.wait(SETUP_SECONDS)
        except Failure as failure:
            raise failure.refusal or Error(f"check cannot load {plan.name} in a second process: {failure}") from None

    def run(self, poison: Poison, state: _core.CardState) -> Trial:
        """Raises Failure if the run does not come back."""
        self.poison = poison
        try:
            return self._worker.ask(self._timeout, Harness.run, poison, state)
        except Failure as failure:
            raise failure.refusal or failure from None

    def close(self) -> None:
        self._worker.close()
