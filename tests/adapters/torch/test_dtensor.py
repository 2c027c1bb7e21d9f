"""Ops on DTensors, with real collectives. One test has many cases, since starting the ranks takes seconds."""

import pytest

from tests.support.ranks import run_cases

MODULE = "tests.adapters.torch.dtensor_cases"


def test_cases(device, tmp_path):
    run_cases(MODULE, device, tmp_path, "CASES" if device == "cpu" else "ON_A_CARD")


@pytest.mark.long
def test_compiled(tmp_path):
    run_cases(MODULE, "cpu", tmp_path, "COMPILED")
