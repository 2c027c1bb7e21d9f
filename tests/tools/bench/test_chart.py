"""Saved results, and the chart of speed against density."""

import json
from pathlib import Path

import pytest

from cubind._bench import chart, report
from tests.support.command_line import cubind, error_of

# Its figures are made up.
SAVED = Path(__file__).parent / "golden" / "bench_v1.json"


def changed(tmp_path, change):
    document = json.loads(SAVED.read_text())
    change(document)
    path = tmp_path / "changed.json"
    path.write_text(json.dumps(document, indent=1).replace("\n", "\r\n"), encoding="utf-8-sig")
    return path


def test_each_contestant_that_ran_is_a_line():
    device, results = report.load(SAVED)
    forward, backward = chart.draw(results, device).axes
    assert forward.get_title() == "forward, block 128, dim 128"
    assert {line.get_label(): list(line.get_ydata()) for line in forward.lines} == {
        "cubind": [2, 4],
        "cuDNN, dense": [5, 5],
        "FlexAttention": [1, 3],
    }
    assert list(forward.lines[0].get_xdata()) == [0.125, 0.5]
    assert [line.get_label() for line in backward.lines] == ["cubind"]


def test_a_later_file_replaces_a_case(tmp_path):
    later = changed(tmp_path, lambda document: document["cases"][0]["rows"][0].update(rate=77, name=r"$\wrong$"))
    path = tmp_path / "new" / "chart.SVG"
    outcome = cubind("bench", "--from", SAVED, "--from", later, "-k", "forward", "--chart", path)
    assert outcome.status == 0, outcome.err
    assert "77.00 TFLOP/s" in outcome.out
    assert "4.000 TFLOP/s" not in outcome.out
    assert "FlexAttention" in path.read_text()
    assert "backward" not in path.read_text()


def test_a_run_draws_what_it_saves(tmp_path):
    options = ("--tiny", "--no-peers", "-k", "block128-dim64-density0.500-forward", "--json", tmp_path / "run.json")
    ran = cubind("bench", "attention", *options, "--chart", tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    shown = cubind("bench", "--from", tmp_path / "run.json")
    assert shown.out.partition("attention/")[2] == ran.out.partition("attention/")[2] != ""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--from", SAVED, "--chart", "chart.txt"], "ends in .svg"),
        (["--from", SAVED, "--rounds", "3"], "--from runs nothing"),
        (["--from", SAVED, "mxfp8"], "no saved case matches"),
        (["--from", __file__], "is not a file that cubind bench --json wrote"),
        (["--from", "absent.json"], "absent.json"),
        (["cpu", "--chart", "chart.svg"], "none is among these"),
    ],
)
def test_bad_input_is_one_message(arguments, expected):
    assert expected in error_of("bench", *arguments)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda document: document.update(format_version=2), "upgrade cubind"),
        (lambda document: document["machine"].update(gpu="Another"), "mix results"),
        (lambda document: document["cases"][0]["rows"][0].update(rate="fast"), "is not a file that"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, change, expected):
    assert expected in error_of("bench", "--from", SAVED, "--from", changed(tmp_path, change))
