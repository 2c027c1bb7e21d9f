"""Rewrites the figures of docs/performance.md and README.md from what `cubind bench --json` saved.

A figure stands in a block that starts with `<!-- generated: NAME -->` and ends at a blank line. The status is 1 if a
case is missing or a contestant failed; the page then says so too.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from performance_tables import HEADINGS, OWN_HEADINGS, TABLES, YARDSTICKS, Line, Mean, case_names

from cubind import Error, InvalidArgument
from cubind._bench import chart, report
from cubind._bench.case import OURS
from cubind._bench.report import CaseResult, Row

Results = Mapping[str, CaseResult]

_ROOT = Path(__file__).resolve().parents[1]
_BLOCK = re.compile(r"^(<!-- generated: ([\w-]+) -->\n)(?:.+\n)*", re.MULTILINE)
_PACKAGES = {"cubind": "cubind", "nvrtc": "NVRTC", "jax": "JAX", "torch": "PyTorch", "nvidia-cudnn-cu13": "cuDNN"}
_NONE = "–"


def _row(result: CaseResult | None, name: str) -> Row | str:
    """Text stands for one that has no figure."""
    rows = [row if row.seconds else "failed" for row in (result.rows if result else ()) if row.name == name]
    return rows[0] if rows else "not measured"


def _peers(result: CaseResult | None, but: str) -> list[Row]:
    """A baseline that runs our own kernels is none, whether or not the line shows it as its yardstick."""
    return [row for row in (result.rows if result else ()) if not row.name.startswith(OURS) and row.name != but]


def _strongest(rows: Sequence[Row]) -> Row | str:
    return min((row for row in rows if row.seconds), key=lambda row: row.seconds or 0, default=_NONE)


def _speed(ours: Row | str, theirs: Row | str) -> float | None:
    return None if isinstance(ours, str) or isinstance(theirs, str) else ours.speed_over(theirs)


def _number(value: float) -> str:
    """To three digits, but with all those before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _figures(rows: Sequence[Row | str], shows_rate: bool, named: bool = False) -> str:
    """Side by side, in one unit."""
    timed = [row for row in rows if isinstance(row, Row)]
    if not timed:
        return " / ".join(dict.fromkeys(map(str, rows)))
    least = min(row.seconds or 0 for row in timed)
    scale, unit = (1, "s") if least >= 1 else (1e3, "ms") if least >= 1e-3 else (1e6, "µs")
    cells, last_name = [], None
    for row in rows:
        if isinstance(row, str):
            cells.append(row)
            continue
        number = _number((row.rate or 0) if shows_rate else (row.seconds or 0) * scale)
        cells.append(f"{row.name} {number}" if named and row.name != last_name else number)
        last_name = row.name
    return f"{' / '.join(cells)} {timed[0].unit if shows_rate else unit}"


def _speeds(speeds: Sequence[float | None], marks_losses: bool = True) -> str:
    texts = [f"{speed:.2f}" if speed else _NONE for speed in speeds]
    marked = [f"**{text}**" if marks_losses and text.startswith("0.") else text for text in texts]
    return " / ".join(marked) if any(speeds) else _NONE


def _line_cells(line: Line, results: Results) -> list[str]:
    found = [results.get(name) for name in line.cases]
    ours = [[_row(result, name) for name in line.contestants] for result in found]
    peers = [_peers(result, line.yardstick) for result in found]
    strongest = list(map(_strongest, peers))
    speeds = [_speed(row, peer) for rows, peer in zip(ours, strongest, strict=True) for row in rows]

    theirs = _figures(strongest, line.shows_rate, named=True)
    if failed := dict.fromkeys(row.name for rows in peers for row in rows if not row.seconds):
        theirs = f"{theirs}; {' and '.join(failed)} did not run".removeprefix(f"{_NONE}; ")
    against = _NONE
    if line.yardstick and any(found):
        ratios = [_speed(_row(result, OURS), _row(result, line.yardstick)) for result in found]
        against = f"{_speeds(ratios, marks_losses=False)} of {YARDSTICKS[line.yardstick]}"
    figures = _figures([row for rows in ours for row in rows], line.shows_rate)
    return [line.label, figures, theirs, _speeds(speeds), against]


def _mean_cells(mean: Mean, results: Results) -> list[str]:
    found = [results.get(name) for line in mean.lines for name in line.cases]
    every = [_speed(_row(result, OURS), _strongest(_peers(result, mean.without))) for result in found]
    speeds = [speed for speed in every if speed]
    label = mean.label if len(speeds) in (0, len(found)) else f"{mean.label}, over {len(speeds)} of {len(found)} cases"
    speed = _speeds([statistics.geometric_mean(speeds) if speeds else None])
    return [label, _NONE, mean.peers or _NONE, speed, _NONE]


def table(lines: Sequence[Line | Mean], results: Results, headings: Sequence[str] = HEADINGS) -> str:
    rows = [_line_cells(each, results) if isinstance(each, Line) else _mean_cells(each, results) for each in lines]
    columns = [at for at in range(len(headings)) if any(row[at] != _NONE for row in rows)]
    heading, *body = (f"| {' | '.join(row[at] for at in columns)} |" for row in (headings, *rows))
    return "\n".join([heading, "|---" * len(columns) + "|", *body])


def _machine(path: Path) -> str:
    run = json.loads(path.read_bytes())
    if not run["options"]["peers"] or run["options"]["configs"] != [{}]:
        raise InvalidArgument(f"{path} was made with --no-peers or --config; the page needs a run with neither")
    machine, versions = run["machine"], run["versions"]
    packages = ", ".join(f"{name} {versions[key]}" for key, name in _PACKAGES.items() if versions.get(key))
    return f"{report.load(path)[0]}; {machine['cpu_cores']} cores of {machine['cpu']}; {packages}."


def _tuning(path: Path) -> str:
    tunings = json.loads(path.read_bytes())
    entries = tunings["entries"]
    changed = [entry["heuristic_seconds"] / entry["seconds"] - 1 for entry in entries if entry["config"]]
    outcome = f"a faster one for {len(changed)}, by at most {max(changed):.0%}" if changed else "no faster one"
    return f"For {len(entries)} passes of sparse attention on an {tunings['card']}, the tuner found {outcome}."


def _gaps(results: Results) -> Iterator[str]:
    for name in case_names():
        if name not in results:
            yield f"{name}: not measured"
        else:
            yield from (f"{name}: {row.name}: {row.error}" for row in results[name].rows if not row.seconds)


def rewrite(paths: Sequence[Path], root: Path) -> list[str]:
    """Gives what is missing or has failed. A case in a later file replaces the same case in an earlier one."""
    device, results = report.load_all(paths)
    machines = set(map(_machine, paths))
    if len(machines) > 1:
        raise InvalidArgument(f"the runs are from {' and '.join(map(repr, sorted(machines)))}; pass those of one")
    blocks = {name: table(lines, results, OWN_HEADINGS.get(name, HEADINGS)) for name, lines in TABLES.items()}
    blocks |= {"machine": machines.pop(), "tuning": _tuning(_ROOT / "src/cubind/dispatch/shipped/sm_90a.json")}
    charted = [results[name] for name in case_names() if name in results and name.startswith("attention/")]
    try:
        chart.save(charted, device, root / "docs/density.svg")
        blocks["chart"] = f"![Useful TFLOP/s against density, for {OURS} and its peers](density.svg)"
    except Error:
        blocks["chart"] = "The chart of speed against density was not measured."
    for page in (root / "docs/performance.md", root / "README.md"):
        page.write_text(_BLOCK.sub(lambda match: f"{match[1]}{blocks[match[2]]}\n", page.read_text()))
    return list(_gaps(results))


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="a later file's case replaces an earlier one's")
    parser.add_argument("--measure", action="store_true", help="first time the page's cases, into the last file")
    arguments = parser.parse_args()
    if arguments.measure:
        only = [f"--only={name}" for name in case_names()]
        subprocess.run([sys.executable, "-m", "cubind", "bench", "--json", arguments.results[-1], *only], check=False)
    try:
        return "\n".join(rewrite(arguments.results, _ROOT)) or None
    except (Error, OSError) as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
