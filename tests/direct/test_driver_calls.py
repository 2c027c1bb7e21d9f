"""What the direct path asks of the driver, as the stand-in records it."""

from stand_in_driver import run_python


def test_the_direct_path():
    run_python("import direct_checks; direct_checks.run_all()", stand_in=True)
