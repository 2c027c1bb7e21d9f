"""Ops on DTensors, with real collectives. One test has all cases, since starting the ranks takes most of the time."""

from tests.support.ranks import failures_of


def test_every_case(device, tmp_path):
    failures = failures_of("tests.adapters.torch.dtensor_cases", device, tmp_path)
    assert failures
    assert not any(failures.values()), "\n".join(f"== {name}\n{why}" for name, why in failures.items() if why)
