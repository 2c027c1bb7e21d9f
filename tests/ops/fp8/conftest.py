from tests.ops.cast.conftest import backend, pytest_generate_tests

__all__ = ["backend", "pytest_generate_tests"]
