"""The one timer. It reads the host's clock around a full queue, so that no framework's own clock is trusted."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence

WARM_UP_SECONDS = 0.05
SAMPLE_SECONDS = 0.025
"""Long enough that starting the first launch and waking from the last are lost in it."""


def _nothing() -> None:
    pass


@dataclasses.dataclass(frozen=True)
class Replay:
    """Work that is ready to be timed."""

    start: Callable[[], object]
    """Begins `calls` calls, and need not wait for them."""
    wait: Callable[[], object] = _nothing
    """Returns when all that was started is done."""
    calls: int = 1
    single_shot: bool = False
    """Each start uses something up, such as a cold cache. There is one to warm up, and one for each sample."""
    close: Callable[[], object] = _nothing
    note: str = ""


def measure(
    replays: Sequence[Replay], rounds: int, clock: Callable[[], float] = time.perf_counter
) -> list[list[float] | Exception]:
    """Gives each replay's samples, in seconds per call, or what it raised.

    The replays take turns, in an order that moves on with each round, so that a drifting clock rate hits all alike.
    """
    results: list[list[float] | Exception] = [[] for _ in replays]
    repeats: dict[int, int] = {}
    for turn in range(rounds + 1):
        for at in ((first + turn) % len(replays) for first in range(len(replays))):
            samples, replay = results[at], replays[at]
            if isinstance(samples, Exception):
                continue
            try:
                if turn == 0:
                    repeats[at] = _warm_up(replay, clock)
                    continue
                if repeats[at] > 1:
                    _time(replay, 1, clock)  # The caches still hold the previous contestant.
                samples.append(_time(replay, repeats[at], clock) / (repeats[at] * replay.calls))
            except Exception as error:
                results[at] = error
    return results


def _time(replay: Replay, repeats: int, clock: Callable[[], float]) -> float:
    began = clock()
    for _ in range(repeats):
        replay.start()
    replay.wait()
    return clock() - began


def _warm_up(replay: Replay, clock: Callable[[], float]) -> int:
    """Gives the number of starts that fill a sample."""
    _time(replay, 1, clock)
    if replay.single_shot:
        return 1
    repeats, spent = 1, 0.0
    while spent < WARM_UP_SECONDS:
        seconds = max(_time(replay, repeats, clock), 1e-9)
        spent += seconds
        repeats = min(math.ceil(repeats * SAMPLE_SECONDS / seconds), repeats * 16)
    return repeats
