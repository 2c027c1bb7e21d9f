"""What a suite is made of."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from cubind._bench.jobs import Job
from cubind._tools.timer import Replay

OURS = "cubind"

Config = dict[str, int]


@dataclasses.dataclass(frozen=True)
class Options:
    tiny: bool = False
    peers: bool = True
    rounds: int | None = None
    configs: tuple[Config, ...] = ({},)

    def rounds_or(self, usual: int) -> int:
        return self.rounds or (1 if self.tiny else usual)


@dataclasses.dataclass(frozen=True)
class Contestant:
    """Contestants that share a name are settings of one thing, and the fastest stands for it."""

    name: str
    build: Callable[[], Replay]
    """Makes the data and compiles. Nothing of the kind happens before."""
    work: float | None = None
    """Bytes or FLOPs in one call."""
    setting: str = ""
    ours: bool = False
    baseline: bool = False
    """A cheap yardstick, which stays in a run without peers."""
    job: Job | None = None
    """Fills a disk cache for `build`, in another process, from the start of the run."""
    takes_config: bool = False


@dataclasses.dataclass(frozen=True)
class Case:
    """Ratios are those of its first contestant, which is ours, to each of the others."""

    name: str
    contestants: Sequence[Contestant]
    unit: str = ""
    """Of work / seconds / 1e12: "TB/s" or "TFLOP/s"."""
    rounds: int = 7
    on_host: bool = False
    """It times the CPU, so it waits until every job is done."""
    group: str = ""
    """The cases of a suite that share one are summed up at the end of a run."""


def ours(
    options: Options, build: Callable[[Config | None], Replay], work: float | None, job: Job | None = None
) -> list[Contestant]:
    """One contestant for each config that was asked for."""
    return [
        Contestant(
            " ".join([OURS, *(f"{knob}={value}" for knob, value in config.items())]),
            functools.partial(build, config or None),
            work,
            ours=True,
            job=job,
            takes_config=True,
        )
        for config in options.configs
    ]
