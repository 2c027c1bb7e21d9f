"""Ops on DTensors, with real collectives. One test has many cases, since starting the ranks takes seconds."""

from tests.support.ranks import run_cases


def test_cases(device, tmp_path):
    run_cases("tests.adapters.torch.dtensor_cases", device, tmp_path)
