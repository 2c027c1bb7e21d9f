"""The performance page shows what a run measured, and shows what it did not."""

import dataclasses
import importlib
import json
import re

import pytest

import cubind as cb
from cubind._bench import suites
from cubind._bench.case import Options
from cubind._bench.report import CaseResult, Report, Row
from tests import ROOT

PAGES = ("README.md", "docs/performance.md")


@pytest.fixture
def page(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("performance_page")


@pytest.fixture
def copy_of_pages(tmp_path):
    (tmp_path / "docs").mkdir()
    for name in PAGES:
        (tmp_path / name).write_text((ROOT / name).read_text())
    return tmp_path


def row(name, microseconds, work=None):
    if microseconds is None:
        return Row(name, name.startswith("cubind"), error="it broke")
    return Row(name, name.startswith("cubind"), microseconds / 1e6, 0.0, work and work / microseconds, "TFLOP/s")


def results(**cases):
    return {f"s/{name}": CaseResult("s", name, [row(*each) for each in rows]) for name, rows in cases.items()}


def saved(path, cases, **options):
    report = Report(path, Options(**options))
    report.cases = cases
    report.finish()
    return path


def test_a_line_has_the_strongest_peer_of_each_case(page):
    found = results(
        a=[("cubind", 100), ("slow", 400), ("fast", 150), ("copy", 50)],
        b=[("cubind", 2000), ("slow", 1600), ("fast", 1800), ("copy", 500)],
    )
    lines = [page.Line("Both", "s/{a,b}", "copy")]
    assert page.table([*lines, page.Mean("Mean", lines, "copy")], found).splitlines() == [
        "|  | cubind | Strongest peer | Speed | Against a yardstick |",
        "|---|---|---|---|---|",
        "| Both | 100 / 2,000 µs | fast 150 / slow 1,600 µs | 1.50 / **0.80** | 0.50 / 0.25 of a copy |",
        "| Mean | – | – | 1.10 | – |",
    ]


def test_rates_and_several_of_ours(page):
    found = results(a=[("cubind", 2, 100), ("cubind, bf16", 4, 100), ("peer", 5, 100), ("cubind, plain", 1, 100)])
    found["s/a"].rows[-1].ours = False  # A baseline, but no peer.
    line = page.Line("A", "s/a", shows_rate=True, contestants=("cubind", "cubind, bf16"))
    assert page.table([line], found).endswith("| A | 50.0 / 25.0 TFLOP/s | peer 20.0 TFLOP/s | 2.50 / 1.25 |")


def test_what_is_missing_or_failed_shows(page):
    found = results(a=[("cubind", 1), ("weak", 3), ("strong", None)], b=[("cubind", None), ("weak", 3)])
    lines = [page.Line(name, f"s/{name}") for name in "abc"]
    assert page.table([*lines, page.Mean("Mean", lines)], found).splitlines()[2:] == [
        "| a | 1.00 µs | weak 3.00 µs; strong did not run | 3.00 |",
        "| b | failed | weak 3.00 µs | – |",
        "| c | not measured | – | – |",
        "| Mean, over 1 of 3 cases | – | – | 3.00 |",
    ]


def test_a_run_of_the_suites_fills_every_block(page, copy_of_pages):
    def made_up(suite, case):
        rows = [dataclasses.replace(row(each.name, 10, each.work), ours=each.ours) for each in case.contestants]
        return CaseResult(suite, case.name, rows)

    cases = [made_up(*each) for each in suites.select([], page.case_names(), Options())]
    whole, part = saved(copy_of_pages / "whole.json", cases), saved(copy_of_pages / "part.json", cases[1:])
    assert page.rewrite([part], copy_of_pages) == [f"{cases[0].name}: not measured"]
    assert page.rewrite([whole, part], copy_of_pages) == []

    texts = [(copy_of_pages / name).read_text() for name in PAGES]
    assert not re.search(r"not measured|failed|– of|\b0\.00\b|-->\n\n", texts[1], re.IGNORECASE)
    assert set(re.findall(r"generated: (\S+)", texts[1])) >= page.TABLES.keys() - {"headlines"}
    assert (copy_of_pages / "docs/density.svg").exists()
    prose = [
        [page._BLOCK.sub("", each) for each in pages] for pages in (texts, [(ROOT / x).read_text() for x in PAGES])
    ]
    assert prose[0] == prose[1]


def test_runs_that_would_mislead_are_refused(page, tmp_path):
    with pytest.raises(cb.InvalidArgument, match="--no-peers or --config"):
        page.rewrite([saved(tmp_path / "alone.json", [], peers=False)], tmp_path)
    new, old = saved(tmp_path / "new.json", []), tmp_path / "old.json"
    old.write_text(json.dumps(json.loads(new.read_text()) | {"versions": {"cubind": "0.0.1"}}))
    with pytest.raises(cb.InvalidArgument, match="pass those of one"):
        page.rewrite([old, new], tmp_path)
