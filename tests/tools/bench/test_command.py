import json

import pytest

import cubind as cb
from cubind._bench.case import Case, Contestant
from cubind._bench.suites import cpu
from cubind._cli.bench import _parse_configs
from cubind._tools import timer
from tests.support.command_line import cubind, error_of


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(timer, "SAMPLE_SECONDS", 1e-4)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("mxfp8/quantize-both-63x72", ["cubind", "copy"]),
        pytest.param("mxfp8/dequantize-colwise-128x256", ["cubind", "copy"], marks=pytest.mark.long),
        ("matmul/dw", ["cubind", "cuBLAS bf16"]),
        pytest.param("matmul/mla-mxfp8", ["cubind", "cuBLAS bf16"], marks=pytest.mark.long),
        ("blockwise/rows", ["cubind"]),
        ("fused/dswiglu-both", ["cubind", "copy"]),
        pytest.param(
            "attention/block128-dim64-density0.500-forward", ["cubind", "cuDNN, dense"], marks=pytest.mark.long
        ),
        ("attention/block128-dim64-density0.500-backward", ["cubind", "cuDNN, dense"]),
        ("portable/full-dim128-backward", ["cubind"]),
        ("workloads/video-training", ["cubind", "cuDNN, dense"]),
        ("scaling/tokens256-listed1-forward", ["cubind"]),
        ("everyday/models-documents-of-200-training", ["cubind", "cubind, by offsets"]),
        ("everyday/wide-dim192-128-causal-backward", ["cubind"]),
        pytest.param("everyday/window128", ["cubind", "copy"], marks=pytest.mark.long),
        ("functions/alibi-training", ["cubind", "cubind, plain"]),
        ("models/torch-wan", ["cubind", "cubind, bf16"]),
        ("models/torch-llama-8b-decoding", ["cubind", "cubind, bf16"]),
        ("models/transformers-llama-2x512", ["cubind", "cubind, bf16"]),
        ("eager/attention-at-a-new-length", ["cubind"]),
        ("vmap/large", ["cubind", "unbatched", "vmap without a signature"]),
        ("masks/from-function-documents", ["cubind"]),
        ("launch/one-jitted-call", ["cubind", "XLA"]),
        ("launch/each-of-200-chained", ["cubind", "XLA"]),
        ("compile/quantize-cached-first", ["cubind"]),
        ("cpu/quantize-both", ["cubind", "XLA"]),
        pytest.param("cpu/attention-forward-float32", ["cubind", "XLA"], marks=pytest.mark.long),
        ("emulator/scale", ["cubind", "cubind check_races=False"]),
    ],
)
def test_each_suite_runs(device, tmp_path, pattern, names):
    outcome = cubind("bench", "--tiny", "--no-peers", "-k", pattern, "--json", tmp_path / "results.json")
    assert outcome.status == 0, outcome.out
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["format_version"], results["complete"]) == (1, True)
    assert (results["machine"]["gpu"] is not None) == (device == "cuda")
    assert results["versions"]["cubind"] == cb.__version__
    (case,) = results["cases"]
    assert [row["name"] for row in case["rows"]] == names
    for row in case["rows"]:
        assert row["name"] in outcome.out
        assert row["seconds"] or (device == "cpu" and row["name"] == "cuDNN, dense"), row["error"]


def test_a_run_that_is_cut_off_keeps_its_results(monkeypatch, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    cases = [
        Case("done", [Contestant("[/bold]", lambda: timer.Replay(lambda: None), ours=True)]),
        Case("cut", [Contestant("cubind", interrupt, ours=True)]),
    ]
    monkeypatch.setattr(cpu, "cases", lambda options: cases)
    outcome = cubind("bench", "cpu", "--json", tmp_path / "new" / "results.json")
    results = json.loads((tmp_path / "new" / "results.json").read_text())
    assert outcome.status != 0
    assert "[/bold]" in outcome.out
    assert not results["complete"]
    assert [case["case"] for case in results["cases"]] == ["done"]


def test_lists_the_cases_that_match():
    outcome = cubind("bench", "attention", "--list", "-k", "block64*0.125", "-k", "FULL-dim64-forward")
    assert outcome.out.split() == [
        "attention/full-dim64-forward",
        "attention/block64-dim128-density0.125-deterministic",
        "attention/block64-dim128-density0.125-forward",
        "attention/block64-dim128-density0.125-backward",
    ]


def test_configs_are_every_combination():
    assert _parse_configs([]) == ({},)
    assert _parse_configs(["a=1,2", "b = 3"]) == ({"a": 1, "b": 3}, {"a": 2, "b": 3})


def test_a_config_reaches_the_op_and_our_failure_fails_the_run():
    outcome = cubind("bench", "mxfp8", "--tiny", "--no-peers", "-k", "/quantize-2d-63", "--config", "absent=1")
    assert outcome.status == 1
    assert outcome.out.count("absent") >= 2
    assert "could not run mxfp8/quantize-2d-63x72" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["[red]"], "no suite '[red]'; the choices are mxfp8"),
        (["cpu", "-k", "absent"], "no case matches 'absent'"),
        (["attention", "--config", "stages"], "a knob and an integer"),
        (["attention", "--config", "a=1", "--config", "a=2"], "twice"),
        (["--config", "stages=2"], "name its suite alone"),
        (["launch", "--config", "stages=2"], "name its suite alone"),
        (["attention"], "needs a GPU"),
        (["cpu", "--json", "."], "not a regular file"),
    ],
)
def test_bad_input_is_one_message(arguments, expected):
    assert expected in error_of("bench", *arguments)
