import os

import pytest


@pytest.fixture(autouse=True)
def tritons_cache_beside_ours(monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", os.path.join(os.environ["CUBIND_CACHE_DIR"], "triton"))
