"""`cubind bench`: options in, tables out."""

import itertools
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from cubind import Error, InvalidArgument
from cubind._bench import chart, report, runner, suites, summary
from cubind._bench.case import OURS, Options
from cubind._cli.output import console, table


def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SUITE]...", help=f"{', '.join(suites.NAMES)}. Default: all that can run here."),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option("--only", "-k", help="Keep cases that match: 'block128*backward'.")
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Write the results here, anew after each case.")] = None,
    peers: Annotated[bool, typer.Option(help="Without peers, only cheap baselines run beside cubind.")] = True,
    config: Annotated[
        list[str] | None, typer.Option(help="KNOB=VALUE for cubind's op, or KNOB=A,B to compare values.")
    ] = None,
    rounds: Annotated[int | None, typer.Option(min=1, max=1000, help="Samples of each contestant.")] = None,
    tiny: Annotated[bool, typer.Option("--tiny", help="Tiny shapes, to try the suites with or without a GPU.")] = False,
    list_cases: Annotated[bool, typer.Option("--list", help="Print the names of the cases, and stop.")] = False,
    chart_path: Annotated[
        Path | None, typer.Option("--chart", help="Draw attention's speed against density: .svg, .png or .pdf.")
    ] = None,
    saved: Annotated[
        list[Path] | None, typer.Option("--from", help="Run nothing, and take the results from this JSON file.")
    ] = None,
) -> None:
    """Time cubind beside its peers."""
    if saved:
        if json or config or rounds or tiny or list_cases or not peers:
            raise InvalidArgument("--from runs nothing, so it goes only with suites' names, --only and --chart")
        _show_saved(saved, names or [], only or [], chart_path)
        return
    options = Options(tiny=tiny, peers=peers, rounds=rounds, configs=_parse_configs(config or []))
    cases = suites.select(names or [], only or [], options)
    takes_config = any(each.takes_config for _, case in cases for each in case.contestants)
    if config and not (takes_config and len(names or []) == 1):
        raise InvalidArgument("--config sets the knobs of one op; name its suite alone, as in: cubind bench attention")
    out = console()
    if list_cases:
        out.print("\n".join(f"{suite}/{case.name}" for suite, case in cases))
        return

    runner.share_gpu_memory()
    if not tiny and (reason := runner.why_no_gpu()):
        needy = dict.fromkeys(suite for suite, _ in cases if suite not in suites.NEED_NO_GPU)
        cases = [(suite, case) for suite, case in cases if suite not in needy]
        if needy and (names or not cases):
            raise Error(f"{', '.join(needy)}: needs a GPU, but {reason}; --tiny tries any suite on the CPU")
        if needy:
            out.print(f"Leaving out {', '.join(needy)}: {reason}.")

    if chart_path:
        chart.check(chart_path, (f"{suite}/{case.name}" for suite, case in cases))
    results = report.Report(json, options)
    out.print(results.headline())
    groups: dict[str, list[report.CaseResult]] = {}
    for result, (suite, case) in zip(runner.run(cases, options), cases, strict=True):
        results.add(result)
        _show(result)
        if case.group:
            groups.setdefault(f"{suite}/{case.group}", []).append(result)
    results.finish()
    for line in summary.lines(groups):
        out.print(f"\n{line}")
    if chart_path:
        chart.save(results.cases, results.device(), chart_path)
    if failed := [result.name for result in results.cases if result.ours_failed()]:
        raise Error(f"{OURS} could not run {', '.join(failed)}; the rows above give the reasons")


def _show(result: report.CaseResult) -> None:
    out = console()
    out.print(f"\n{result.name}", style="bold")
    out.print(results_table(result.rows))


def _show_saved(paths: list[Path], names: list[str], patterns: list[str], chart_path: Path | None) -> None:
    device, saved = report.load_all(paths)
    results = {
        name: result
        for name, result in saved.items()
        if result.suite in (names or [result.suite]) and suites.matches(name, patterns)
    }
    if not results:
        raise InvalidArgument("no saved case matches; --from alone prints them all")
    if chart_path:
        chart.check(chart_path, results)
        chart.save(results.values(), device, chart_path)
    console().print(device)
    for result in results.values():
        _show(result)


def results_table(rows: list[report.Row]) -> Table:
    numbers = ("time", "spread", "rate", "our speed", "our time")
    result = table("", *numbers, "", numeric=numbers)
    for row in rows:
        if row.seconds is None:
            result.add_row(row.name, *["-"] * len(numbers), row.error)
            continue
        result.add_row(
            row.name,
            _duration(row.seconds),
            f"{row.spread:.1%}",
            f"{row.rate:#.4g} {row.unit}" if row.rate else "",
            f"{row.our_speed:.3f}x" if row.our_speed else "",
            f"{1 / row.our_speed:.3f}x" if row.our_speed and not row.rate else "",
            row.note,
        )
    return result


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:#.4g} {unit}"


def _parse_configs(settings: list[str]) -> tuple[dict[str, int], ...]:
    """Every combination of the values."""
    knobs: dict[str, list[int]] = {}
    for setting in settings:
        knob, _, values = (part.strip() for part in setting.partition("="))
        if knob in knobs:
            raise InvalidArgument(f"--config sets {knob} twice; to compare values, write {knob}=A,B")
        try:
            knobs[knob] = list(dict.fromkeys(int(value) for value in values.split(",")))
        except ValueError:
            raise InvalidArgument(f"--config is {setting!r}; pass a knob and an integer, as in stages=2") from None
    return tuple(dict(zip(knobs, values, strict=True)) for values in itertools.product(*knobs.values()))
