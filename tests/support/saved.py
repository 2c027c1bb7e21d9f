"""Lets GPU tests run on a machine that has CuTe DSL's runtime but not its compiler, from what another machine saved.

CUBIND_TEST_SAVED_DIR names the folder. With the compiler, what the tests compile is saved there; without it, it is read
from there. `make save-for-gpu` fills it by running the tests that are marked `saves`.
"""

import hashlib
import os
import pickle
import re
from pathlib import Path

import pytest

from cubind._sources.cutedsl import cache

FOLDER = os.environ.get("CUBIND_TEST_SAVED_DIR") and Path(os.environ["CUBIND_TEST_SAVED_DIR"]).absolute()

needs_dsl_or_saved = pytest.mark.skipif(
    not (cache.is_installed() or FOLDER), reason="needs the cutedsl extra, or what `make save-for-gpu` saved"
)


def saved(key, make):
    """`make()`, which must pickle, or what it gave on the machine with the compiler. The repr of `key` names it."""
    if not FOLDER:
        return make()
    name = re.sub(r" at 0x[0-9a-f]+", "", repr(key))
    path = FOLDER / hashlib.sha256(name.encode()).hexdigest()[:32]
    if not cache.is_installed():
        assert path.exists(), f"{FOLDER} lacks {name}; a test that is marked `saves` must make it too"
        return pickle.loads(path.read_bytes())
    value = make()
    FOLDER.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(value))
    return value


def serve_launchers():
    """Only the compiled launchers are saved. Plans are made where they run, so they are for that card's SMs."""
    compile_, libraries = cache.compiled, {}

    def compiled(name, launcher, *settings):
        library, *rest = saved((name, *settings), lambda: compile_(name, launcher, *settings))
        same = libraries.setdefault(repr((name, *settings)), library) == library
        assert same, f"two launchers called {name} have the same arguments, and only one can be saved; rename one"
        return library, *rest

    cache.compiled = compiled
