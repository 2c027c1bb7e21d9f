"""What the cache key sees of a launcher."""

import importlib
import os
import sys

import pytest

from cubind._cutedsl.identity import Indescribable, describe

LAUNCHER = """
import tiles_for_identity
STAGES = 2
def launch(stream): return STAGES
def make(size): return lambda stream: size
class Kernel:
    def __init__(self, size): self.size = size
    def __call__(self, stream): pass
"""


def write(path, text, modified=1):
    path.write_text(text)
    os.utime(path, (modified, modified))


@pytest.fixture
def module(tmp_path, monkeypatch):
    write(tmp_path / "launcher_for_identity.py", LAUNCHER)
    write(tmp_path / "tiles_for_identity.py", "TILE = 64")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("launcher_for_identity")
    del sys.modules["launcher_for_identity"], sys.modules["tiles_for_identity"]


def test_state_and_constants(module):
    def keys():
        launchers = [module.launch, module.make(1), module.make(2), module.Kernel(1), module.Kernel(2)]
        return [describe(launcher, {"n": n}) for launcher in launchers for n in (1, 1.0, True, (1,))]

    first = keys()
    assert keys() == first
    module.STAGES = 3
    assert len({*first, *keys()}) == 2 * len(first)


def test_an_imported_file(module, tmp_path):
    launchers = module.launch, "launcher_for_identity:launch"
    before = {describe(launcher, {}) for launcher in launchers}
    write(tmp_path / "tiles_for_identity.py", "TILE = 32", modified=2)
    assert not before & {describe(launcher, {}) for launcher in launchers}


def test_what_cannot_be_told_is_not_cached(module, tmp_path):
    with pytest.raises(Indescribable):
        describe(module.launch, {"token": object()})
    fileless = {"__name__": "a_notebook"}
    exec(LAUNCHER, fileless)
    with pytest.raises(Indescribable):
        describe(fileless["launch"], {})
    (tmp_path / "tiles_for_identity.py").write_text("TILE = 32")
    with pytest.raises(Indescribable):
        describe(module.launch, {})
