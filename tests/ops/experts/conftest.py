import pytest


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize(
            "backend", ["tuned", "portable"] if metafunc.config.getoption("gpu") else ["cpu"], indirect=True
        )


@pytest.fixture
def backend(request, device):
    """Each backend of the device."""
    return request.param
