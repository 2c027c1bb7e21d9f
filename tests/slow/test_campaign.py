"""Random cases of every library op on every backend, with guards and poison, against the NumPy references."""

import contextlib
import os

import pytest

from cubind import _core
from cubind._tools.check.remote import RemoteHarness
from tests.slow.campaign import failures_of
from tests.slow.kinds import KINDS, kind_of
from tests.support.stand_in_driver import run_python


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        first = int(os.environ.get("CUBIND_TEST_CAMPAIGN_SEED", 0))
        usual = len(KINDS) * (6 if metafunc.config.getoption("gpu") else 1)
        seeds = range(first, first + int(os.environ.get("CUBIND_TEST_CAMPAIGN_CASES", usual)))
        metafunc.parametrize("seed", seeds, ids=lambda seed: f"{seed}-{kind_of(seed).draw.__name__}")


@pytest.fixture(scope="module")
def remote():
    with contextlib.closing(RemoteHarness(timeout=60)) as harness:
        yield harness


def test_a_random_case(device, remote, seed):
    if reports := failures_of(seed, remote if device == "cuda" else None):
        pytest.fail("\n".join(reports), pytrace=False)


def test_every_library_op_is_in_the_campaign():
    assert {op for kind in KINDS for op in kind.ops} == set(_core.op_names())


def test_a_backend_that_declines_fails_and_so_does_one_that_writes_nothing():
    """The stand-in runs no kernel, and the tuned product needs another card than sm_80."""
    program = """
        import contextlib
        from tests.slow.campaign import failures_of
        from tests.slow.kinds import KINDS, products
        from cubind._tools.check.remote import RemoteHarness

        with contextlib.closing(RemoteHarness(timeout=60)) as remote:
            print(*failures_of(KINDS.index(products.matmul), remote), sep="@")
    """
    tuned, portable = run_python(program, stand_in=True, CUBIND_ARCH="sm_80").split("@")
    assert "fails on tuned: matmul" in tuned and "no backend can run" in tuned
    assert "fails on portable: matmul" in portable and "unwritten: nothing wrote" in portable
