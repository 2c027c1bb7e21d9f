"""Launchers on the card, against their references. The tests marked `saves` compile all that the others run."""

import gc
import pickle

import jax
import numpy as np
import pytest

import cubind as cb
from tests.sources.cutedsl.programs import SMALL, scale, stacked, sum_rows
from tests.support.lowering import lower
from tests.support.saved import needs_dsl_or_saved

pytestmark = needs_dsl_or_saved


def assert_matches(results, expected):
    for result, want in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(result, want)


@pytest.mark.saves
@pytest.mark.parametrize("name", SMALL)
def test_lowers_under_jit_and_vmap(name, for_hopper):
    function, _, inputs = SMALL[name]
    assert "cubind_plan_v1" in lower(function, *inputs(0))
    text = lower(jax.vmap(function), *stacked(inputs))
    assert ("stablehlo.while" in text) == (name not in ("scale", "gradient"))


@pytest.mark.saves
def test_an_attribute_is_compiled_in(for_hopper):
    x = cb.Spec(1000, "float32")
    assert pickle.dumps(scale.plan(x, factor=2.0)) != pickle.dumps(scale.plan(x, factor=5.0))


@pytest.mark.gpu
@pytest.mark.parametrize("name", SMALL)
def test_jit_and_replays_with_collections_in_between(name):
    function, reference, inputs = SMALL[name]
    function, reference = jax.jit(function), jax.jit(reference)
    for seed in range(3):
        assert_matches(function(*inputs(seed)), reference(*inputs(seed)))
        gc.collect()


@pytest.mark.gpu
@pytest.mark.parametrize("name", SMALL)
def test_vmap(name):
    function, reference, inputs = SMALL[name]
    assert_matches(jax.jit(jax.vmap(function))(*stacked(inputs)), jax.jit(jax.vmap(reference))(*stacked(inputs)))


@pytest.mark.gpu
def test_an_accumulated_output_is_zeroed_in_every_call():
    _, reference, inputs = SMALL["prologue"]
    (x,) = inputs(0)
    many = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda at, total: total + sum_rows(x + at), 0 * x[0]))
    for _ in range(20):
        assert_matches(many(x), sum(reference(x + at) for at in range(50)))


@pytest.mark.gpu
def test_a_saved_plan_runs_with_no_framework(tmp_path):
    (x,) = SMALL["scale"][2](0)
    scale.plan(x, factor=2.0).save(tmp_path / "scale.plan")
    assert_matches(cb.Plan.load(tmp_path / "scale.plan").run(cb.DeviceArray.from_numpy(x)).numpy(), x * 2)


@pytest.mark.gpu
def test_a_first_call_inside_a_pytorch_capture(capture):
    torch = pytest.importorskip("torch")
    x, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    with capture(graph):
        y = scale(x, factor=5.0)
        gc.collect()
        y = scale(y, factor=5.0)
    for value in (2, 3):
        x.fill_(value)
        gc.collect()
        graph.replay()
        assert y.tolist() == [25 * value] * 1000


@pytest.mark.gpu
@pytest.mark.own_process
@pytest.mark.parametrize("first", ["green", "primary"])
def test_work_is_ordered_with_pytorchs_in_a_green_context(first):
    import torch

    x = torch.ones(1000, device="cuda")
    plan = scale.plan(x, factor=2.0)
    calls = [lambda: scale(x, factor=5.0) / 5] * 3 + [lambda: torch.from_dlpack(plan.run(x)) / 2] * 2

    def check(calls):
        for call in calls:
            x.fill_(1)
            torch.cuda.synchronize()
            torch.cuda._sleep(50_000_000)
            x.fill_(3)
            assert call().round().tolist() == [3] * 1000

    if first == "primary":
        check(calls)
    green = torch.cuda.green_contexts.GreenContext.create(32, 0)
    green.set_context()
    check(calls)
    green.pop_context()
    with torch.cuda.stream(green.Stream()):
        check(calls[:3])
    check(calls)
