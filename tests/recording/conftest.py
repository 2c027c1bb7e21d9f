import contextlib

import pytest

import cubind as cb

pytest.importorskip("torch")
pytest.importorskip("triton")


@pytest.fixture
def anywhere(device):
    """Kernels run on the card, or else in the emulator. One recording process serves it and `for_hopper` alike."""
    with cb.emulate("sm_90a", sm_count=132) if device == "cpu" else contextlib.nullcontext():
        yield
