"""Making, printing, saving and loading Plans, which needs no GPU."""

import pickle

import numpy as np
import pytest

import cubind as cb
from tests.support.transform_ops import shifted
from tests.support.user_kernels import scaled

X = cb.Spec((4, 8), "float32")


pytestmark = pytest.mark.usefixtures("for_hopper")


def test_shows_its_buffers_and_steps():
    plan = shifted.plan(X)
    assert (plan.name, plan.inputs, plan.outputs) == ("shifted", {"x": X}, {"out": X, "sums": cb.Spec(4, "float32")})
    assert repr(plan) == "<cubind Plan shifted(x: float32[4, 8]) -> out: float32[4, 8], sums: float32[4]>"
    words = [line.split()[0] for line in str(plan).splitlines() if "grid=" not in line]
    assert words == ["Plan", "input", "output", "output", "scratch", "fill", "launch", "launch", "copy"]


def test_an_array_stands_for_its_spec():
    assert str(scaled.plan(np.zeros((4, 8), np.float32), factor=2.0)) == str(scaled.plan(X, factor=2.0))


def test_the_casts_have_plans():
    plan = cb.mxfp8.quantize.plan(cb.Spec((64, 64), "bfloat16"), "both", backend="portable")
    assert [spec.shape for spec in plan.outputs.values()] == [(64, 64), (64, 2), (64, 64), (2, 64)]
    q = cb.mxfp8.Mxfp8(*list(plan.outputs.values())[:2])
    assert list(cb.mxfp8.dequantize.plan(q).inputs) == ["data", "scales"]


def test_attention_has_a_plan():
    tokens = cb.Spec((1, 128, 2, 64), "bfloat16")
    mask = cb.BlockMask(cb.Spec((1, 1, 1, 1), "int32"), cb.Spec((1, 1, 1), "int32"))
    plan = cb.attention.plan(tokens, tokens, tokens, mask)
    assert [*plan.inputs, *plan.outputs] == ["q", "k", "v", "indices", "counts", "out", "lse"]


def test_survives_a_file_and_pickle(tmp_path):
    plan = shifted.plan(X)
    plan.save(tmp_path / "shifted.plan")
    assert str(cb.Plan.load(str(tmp_path / "shifted.plan"))) == str(pickle.loads(pickle.dumps(plan))) == str(plan)


def test_a_damaged_or_missing_file_is_refused(tmp_path):
    path = tmp_path / "shifted.plan"
    with pytest.raises(cb.InvalidArgument, match=r"shifted\.plan"):
        cb.Plan.load(path)
    shifted.plan(X).save(path)
    whole = path.read_bytes()
    for at in np.random.default_rng(0).integers(len(whole), size=20):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(cb.Error):
                cb.Plan.load(path)


def test_a_reference_is_no_plan(monkeypatch):
    @cb.op(outputs=lambda x: x, reference=lambda x: x)
    def declining(plan, x, out):
        raise cb.Unsupported("never")

    with pytest.raises(cb.FallbackError, match="never"):
        declining.plan(X)
    monkeypatch.setenv("CUBIND_ON_FALLBACK", "ignore")
    with pytest.raises(cb.Unsupported, match=r"(?s)only its reference.*never"):
        declining.plan(X)


def test_what_is_no_array_is_refused():
    with pytest.raises(cb.InvalidArgument, match=r"scaled: an input is a str; pass a cubind\.Spec"):
        scaled.plan("float32[4, 8]", factor=2.0)
    with pytest.raises(cb.InvalidArgument, match="x is a ndarray that is not on a GPU"):
        shifted.plan(X).run(np.zeros((4, 8), np.float32))
    with pytest.raises(cb.InvalidArgument, match=r"got 0 inputs; pass these: x: float32\[4, 8\]"):
        shifted.plan(X).run()
