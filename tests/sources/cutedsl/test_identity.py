"""The cache serves a launcher only if it traces to the same code."""

import importlib.util
import shutil

import pytest

import cubind as cb
from tests.sources.cutedsl.programs import WITHOUT_TORCH, needs_dsl
from tests.support.stand_in_driver import run_python

pytestmark = needs_dsl

LAUNCHERS = """
import argparse, os, pathlib
import numpy as np
import settings
from tests.sources.cutedsl import launchers as cutedsl_launchers

ARGS = argparse.Namespace(factor=float(os.environ["FACTOR"]), out=pathlib.Path("o"))
TABLE = np.array([ARGS.factor])

def of(factor):
    return lambda stream, x, out: cutedsl_launchers.scale(stream, x, out, factor=factor())

namespace = of(lambda: ARGS.factor)
other_module = of(lambda: settings.FACTOR + 10)
array = of(lambda: float(TABLE[0]) + 20)
environment = of(lambda: float(os.environ["FACTOR"]) + 30)
file = of(lambda: float(pathlib.Path(__file__).with_name("factor.txt").read_text()) + 40)
"""
PROGRAM = """
    import os, re, struct, sys, cubind as cb
    sys.path.append(os.environ["FOLDER"])
    import launchers
    given = launchers.namespace, "launchers:other_module", launchers.array, launchers.environment, "launchers:file"
    for launcher in given:
        (made,) = cb.cutedsl.artifacts(cb.cutedsl.op(launcher, outputs=lambda x: x), cb.Spec(8, "float32"))
        print(*struct.unpack(">f", bytes.fromhex(re.search(r"mul\\S* .*0f(\\w{8})", made.ptx)[1])))
    print(cb._core.cache_stats()["disk_hits"])
"""


def test_whatever_a_launcher_reads_reaches_its_kernel(tmp_path):
    (tmp_path / "launchers.py").write_text(LAUNCHERS)
    (tmp_path / "settings.py").write_text("import os\nFACTOR = float(os.environ['FACTOR'])")
    variables = {"FOLDER": tmp_path, "CUBIND_CACHE_DIR": tmp_path / "cache", "CUBIND_ARCH": "sm_90a"}
    for factor, hits in ((3, 0), (5, 0), (3, 5)):
        (tmp_path / "factor.txt").write_text(str(factor))
        printed = run_python(WITHOUT_TORCH + PROGRAM, FACTOR=factor, **variables).split()
        assert list(map(float, printed)) == [*range(factor, factor + 50, 10), hits]


@pytest.mark.parametrize(("options", "compilations"), [("", 1), ("--generate-line-info", 2)])
def test_the_sources_path_counts_only_with_line_info(monkeypatch, tmp_path, options, compilations):
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    monkeypatch.setenv("CUBIND_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    names = [f"{name}_{compilations}" for name in ("here", "there")]
    for name in names:
        shutil.copy(importlib.util.find_spec("tests.sources.cutedsl.launchers").origin, tmp_path / f"{name}.py")
    before = cb._core.cache_stats()["compilations"]
    for name in names:
        op = cb.cutedsl.op(f"{name}:scale", outputs=lambda x, factor: x, compile_options=options)
        op.plan(cb.Spec(8, "float32"), factor=7.25)
    assert cb._core.cache_stats()["compilations"] - before == compilations
