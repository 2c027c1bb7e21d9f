"""One line for each group of cases: our speed over the best peer's."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from cubind._bench.report import CaseResult


def lines(groups: Mapping[str, Sequence[CaseResult]]) -> Iterator[str]:
    for group, results in groups.items():
        speeds = {result.case: speed for result in results if (speed := _speed(result)) is not None}
        if len(speeds) < 2:
            continue
        lowest = min(speeds, key=speeds.__getitem__)
        yield (
            f"{group}: over {len(speeds)} of {len(results)} cases, the geometric mean of our speed against the best "
            f"peer is {statistics.geometric_mean(speeds.values()):.2f}, and the lowest {speeds[lowest]:.2f} ({lowest})"
        )


def _speed(result: CaseResult) -> float | None:
    return min((row.our_speed for row in result.rows if row.our_speed and not row.ours), default=None)
