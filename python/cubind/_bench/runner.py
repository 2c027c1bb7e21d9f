"""Builds each case's contestants, times them together, and works out the rows."""

import contextlib
import gc
import os
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence

from cubind import _core
from cubind._base.errors import Error, describe
from cubind._bench.case import Case, Contestant, Options
from cubind._bench.jobs import Job
from cubind._bench.report import CaseResult, Row
from cubind._tools import timer
from cubind._tools.tune import gpu_lock
from cubind._tools.worker import Worker

Outcome = tuple[list[float] | Exception, str]


def share_gpu_memory() -> None:
    """Left alone, JAX takes three quarters of the card when it starts, and PyTorch's peers starve."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.45")


def why_no_gpu() -> str | None:
    import jax

    if jax.default_backend() != "cpu":
        return None
    return _core.why_no_gpu() or "JAX does not use the card (it needs 'jax[cuda13]', and JAX_PLATFORMS must allow it)"


def run(cases: Sequence[tuple[str, Case]], options: Options) -> Iterator[CaseResult]:
    with gpu_lock.shared_with_workers(), contextlib.ExitStack() as stack:
        workers: dict[Job, Worker] = {}
        for job in dict.fromkeys(each.job for _, case in cases for each in _entered(case, options) if each.job):
            workers[job] = job.start()
            stack.callback(workers[job].close)
        for suite, case in cases:
            yield CaseResult(suite, case.name, run_case(case, options, workers))


def run_case(case: Case, options: Options, workers: Mapping[Job, Worker]) -> list[Row]:
    contestants = _entered(case, options)
    if case.on_host:
        for worker in workers.values():
            with contextlib.suppress(Error):  # The contestant that needs it reports it.
                worker.wait()
    rows = [
        _row(case, contestant, *outcome)
        for contestant, outcome in zip(contestants, _outcomes(contestants, case, options, workers), strict=True)
    ]
    _release_memory()
    rows = [_best([row for row in rows if row.name == name]) for name in dict.fromkeys(row.name for row in rows)]
    first = next((row for row in rows if row.ours and row.seconds), None)
    for row in rows:
        if first and row is not first:
            row.our_speed = first.speed_over(row)
    return rows


def _entered(case: Case, options: Options) -> list[Contestant]:
    return [each for each in case.contestants if options.peers or each.ours or each.baseline]


def _outcomes(
    contestants: Sequence[Contestant], case: Case, options: Options, workers: Mapping[Job, Worker]
) -> list[Outcome]:
    outcomes: dict[int, Outcome] = {}
    replays: dict[int, timer.Replay] = {}
    with contextlib.ExitStack() as stack:
        for at, contestant in enumerate(contestants):
            try:
                if contestant.job:
                    workers[contestant.job].wait()
                replays[at] = contestant.build()
                stack.callback(replays[at].close)
            except Exception as error:
                outcomes[at] = Error(describe(error)), ""  # A traceback would keep its arrays alive.
        with gpu_lock.held():
            results = timer.measure(list(replays.values()), options.rounds_or(case.rounds))
    outcomes.update({at: (result, replays[at].note) for at, result in zip(replays, results, strict=True)})
    return [outcomes[at] for at in range(len(contestants))]


def _row(case: Case, contestant: Contestant, samples: list[float] | Exception, note: str) -> Row:
    note = "; ".join(filter(None, (contestant.setting, note)))
    if isinstance(samples, Exception):
        return Row(contestant.name, contestant.ours, note=note, error=describe(samples))
    seconds = statistics.median(samples)
    rate = contestant.work / seconds / 1e12 if contestant.work else None
    spread = (max(samples) - min(samples)) / seconds
    return Row(contestant.name, contestant.ours, seconds, spread, rate, case.unit, samples=samples, note=note)


def _best(settings: list[Row]) -> Row:
    """The fastest setting of one contestant. Its note tells how the others did."""
    best = min(settings, key=lambda row: row.seconds or float("inf"))
    if best.seconds is not None and len(settings) > 1:
        others = [
            f"{row.note} {best.seconds / row.seconds:.3f}x" if row.seconds else f"{row.note} failed: {row.error}"
            for row in settings
            if row is not best
        ]
        best.note += f" ({', '.join(others)})"
    return best


def _release_memory() -> None:
    gc.collect()
    if torch := sys.modules.get("torch"):
        with contextlib.suppress(RuntimeError):  # After a fault on the card, the next rows report it.
            torch.cuda.empty_cache()
