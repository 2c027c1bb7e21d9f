"""The PyTorch example, and the contestants of the eager benchmark."""

import functools
import runpy

import torch

from cubind._bench.case import Options
from cubind._bench.suites import eager
from tests import ROOT
from tests.adapters.torch.ops import assert_same, tensors


def test_the_example_runs(device, monkeypatch):
    # Inductor has a test of its own, and would compile C++ for this on the CPU.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    variables = runpy.run_path(str(ROOT / "examples" / "torch_op.py"))
    assert variables["x"].grad.tolist() == [0, 2, 4, 6, 8]


def test_the_contestants_agree_and_replay(device):
    x, y = tensors(device, (1000,), (1000,))
    for who in ["cubind", "torch.add", "Triton"][: 3 if device == "cuda" else 2]:
        assert_same(eager.adder_of(who)(x, y), x + y)
    for case in eager.cases(Options(tiny=True)):
        replay = case.contestants[0].build()
        replay.start()
        replay.wait()
