import pytest

from cubind import _core


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    """An empty cache folder, and nothing in memory."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("CUBIND_CACHE_DIR", str(folder))
    _core.clear_memory_cache()
    return folder


@pytest.fixture
def for_hopper(monkeypatch):
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
