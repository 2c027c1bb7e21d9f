"""Recorded functions give what they give in PyTorch, on the card or in the emulator."""

import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import cubind as cb
from tests.recording import functions
from tests.support.lowering import lower
from tests.support.transform_ops import plans_in

X = np.random.default_rng(0).standard_normal((4, 40), np.float32)
scale = cb.from_torch(functions.scale)


def test_under_jit_and_vmap_and_from_pytorch(device, anywhere):
    assert_array_equal(jax.jit(lambda x: scale(x, factor=3.0))(X), 3 * X)
    assert_array_equal(jax.jit(jax.vmap(lambda x: scale(x, factor=3.0)))(np.stack([X, -X])), [3 * X, -3 * X])
    assert_array_equal(scale(torch.tensor(X, device=device), factor=3.0).cpu(), 3 * X)


def test_a_signature_makes_vmap_one_launch(anywhere):
    mapped = jax.jit(jax.vmap(cb.from_torch(functions.scale, signature="... n -> ... n")))
    assert "while" not in mapped.lower(X).as_text()
    assert_array_equal(mapped(X), 2 * X)


def test_a_sharded_call_is_gathered(for_hopper):
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    op = cb.from_torch(functions.scale, signature="... n -> ... n")
    text = lower(op, jax.device_put(X, jax.NamedSharding(mesh, jax.P("rows"))))
    assert "cubind_plan_v1" in text and "sharding_rule" not in text


def test_pytorchs_own_ops_with_their_gradients(anywhere):
    rows, op = np.array([5, 0, 2], np.int32), cb.from_torch(functions.many_ops)

    def total(results):
        return sum((each * each).sum() for each in jax.tree.leaves(results))

    tensor = torch.tensor(X, requires_grad=True)
    expected = functions.many_ops(tensor, torch.tensor(rows))
    results = jax.jit(op)(X, rows)
    assert jax.tree.structure(results) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert_allclose(got, want.detach(), rtol=1e-5, atol=1e-5)
    total(expected).backward()
    assert_allclose(jax.jit(jax.grad(lambda x: total(op(x, rows))))(X), tensor.grad, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_random_programs(seed, device):
    """In a small tile, Triton's spare threads load what another writes in place, and drop it. That counts as a race."""
    x = np.random.default_rng(seed).integers(-9, 9, (6, 6)).astype(np.float32)
    expected = functions.random_program(torch.tensor(x), seed=seed, launch=lambda x: 2 * x.contiguous())
    with cb.emulate("sm_90a" if device == "cpu" else None, sm_count=132, check_races=False):
        assert_array_equal(cb.from_torch(functions.random_program)(jnp.asarray(x), seed=seed), torch.stack(expected))


def test_a_backward_pass_may_write_over_its_cotangent(anywhere):
    op = cb.from_torch(lambda x: functions.Square.apply(functions.triple(x)))
    cotangent = jnp.asarray(X[::-1])
    y, pull_back = jax.vjp(op, jnp.asarray(X))
    assert_allclose(y, 9 * X * X, rtol=1e-6)
    for _ in range(2):
        assert_allclose(pull_back(cotangent)[0], 18 * X * X[::-1], rtol=1e-6)
    assert_array_equal(cotangent, X[::-1])


def test_a_function_with_no_gradient_says_so_and_may_be_given_one(anywhere):
    op = cb.from_torch(functions.scale)
    gradient = jax.grad(lambda x: op(x).sum())
    with pytest.raises(cb.Unsupported, match=r"no gradient in PyTorch.*defvjp"):
        gradient(X)
    op.defvjp(lambda x: (op(x), None), lambda _, dy: (op(dy),))
    assert_array_equal(gradient(jnp.asarray(X)), 2)


def test_an_op_that_mutates_stays_pure(anywhere):
    x = jnp.asarray(X)
    returned = cb.from_torch(functions.double_in_place, mutates=["x"])
    hidden = cb.from_torch(lambda pair: functions.scale(functions.double_in_place(pair["x"])), mutates=[0])
    assert_array_equal([returned(x), hidden({"x": x, "other": None}), x], [2 * X, 4 * X, X])
    assert "output_operand_alias" in jax.jit(returned).lower(x).as_text() or jax.default_backend() == "cpu"


def test_results_that_are_inputs_or_each_other(anywhere):
    op = cb.from_torch(lambda x: (x, (y := functions.scale(x)), y, y[1:3]))
    for got, want in zip(op(jnp.asarray(X)), (X, 2 * X, 2 * X, 2 * X[1:3]), strict=True):
        assert_array_equal(got, want)


def test_transposed_results_and_their_gradients(anywhere):
    op, x = cb.from_torch(functions.transposed), X.reshape(4, 5, 8)

    def loss(results):
        return (results[0][1] * results[0][2]).sum() + results[1][3].sum()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functions, "scale", lambda x: 2 * x)
        expected = functions.transposed(tensor := torch.tensor(x, requires_grad=True))
    for got, want in zip(jax.jit(op)(x), expected, strict=True):
        assert_allclose(got, want.detach(), rtol=1e-5)
    loss(expected).backward()
    assert_allclose(jax.jit(jax.grad(lambda x: loss(op(x))))(x), tensor.grad, rtol=1e-5)


def test_xla_takes_a_transposed_result_as_it_is(for_hopper):
    op, x = cb.from_torch(functions.transposed), X.reshape(4, 5, 8)
    text = lower(op, x)
    assert (
        "result_layouts = [dense<[1, 0, 2]> : tensor<3xindex>, dense<[2, 0, 1]> : tensor<3xindex>, dense<[2, 1," in text
    )
    assert str(plans_in(text)[0]).count(" launch ") == str(op.plan(x)).count(" launch ") - 2


def test_tensor_descriptors(anywhere):
    tile = jnp.arange(16 * 32.0).reshape(16, 32)
    assert_array_equal(cb.from_torch(functions.copy_tile, mutates=["target"])(tile, 0 * tile), tile)


def test_a_table_that_is_kept_and_only_read_is_made_in_each_call(anywhere):
    assert_array_equal(cb.from_torch(functions.with_kept_table)(jnp.zeros(1)), [2, 4, 6, 8])


def test_an_autotuner_is_a_knob(anywhere):
    op, x = cb.from_torch(functions.tuned), jnp.asarray(X)
    (invocation, specs), *_ = cb._adapters.frameworks.PLANNER.calls_of(op, (x,), {})[0]
    default, first, second = invocation.knobs["scale_kernel"]
    gpu = invocation.for_emulator().settings.target()
    plans = [str(invocation.plan_with(specs, "", {"scale_kernel": name}, gpu)) for name in (default, first, second)]
    assert ["grid=5 " in plan for plan in plans] == [True, True, False] and "grid=1 " in plans[2]
    assert cb.check(op, x, reference=lambda x: 2 * x, configs={"tuned": {"scale_kernel": second}}, gradients=False)


@pytest.mark.gpu
def test_autotune_tries_its_configs(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBIND_TUNING_DIR", str(tmp_path))
    op, x = cb.from_torch(functions.tuned), jnp.ones(1 << 24)
    assert_array_equal(cb.autotune(jax.jit(op), x)(x), 2 * x)
    assert "BLOCK=256" in cb.explain(op, x).ops[0].config["scale_kernel"]


@pytest.mark.gpu
def test_check_compares_with_the_function_itself():
    report = cb.check(cb.from_torch(lambda x: functions.Square.apply(x)), jnp.asarray(X))
    assert report and "the function itself" in str(report) and "gradients are not checked" not in str(report), report
    differs = cb.from_torch(lambda x: functions.scale(x, factor=2.0 if torch.cuda.memory_allocated() else 3.0))
    assert [fault.kind for fault in cb.check(differs, jnp.asarray(X), gradients=False).faults] == ["mismatch"]


def test_the_sm_count_is_guarded_if_it_is_asked_for(for_hopper):
    assert "SMs" not in str(scale.plan(X))
    plan = cb.from_torch(functions.spread_over_sms).plan(X)
    assert plan.outputs["out"].shape == (132,) and "recorded for 132 SMs" in str(plan)


def test_scratch_is_used_again(for_hopper):
    def chain(x):
        for _ in range(9):
            x = functions.scale(x)
        return x

    assert str(cb.from_torch(chain).plan(X)).count("  scratch ") == 2


def test_an_op_can_be_pickled_and_exported(for_hopper):
    assert str(cloudpickle.loads(cloudpickle.dumps(scale)).plan(X)) == str(scale.plan(X))
    assert str(pickle.loads(pickle.dumps(scale)).plan(X)) == str(scale.plan(X))
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in cb.XLA_TARGETS]
    export = jax.export.export(jax.jit(scale), platforms=["cuda"], disabled_checks=checks)
    assert export(X).out_avals[0].shape == X.shape
    with pytest.raises(cb.Unsupported, match="fixed shapes"):
        export(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32"))


def test_the_reference_serves_the_cpu_with_no_recording(monkeypatch):
    op = cb.from_torch("not_installed:scale", reference=lambda x: 2 * x)
    assert_array_equal(op(X), 2 * X)
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    with pytest.raises(cb.FallbackError, match="No module named 'not_installed'"):
        lower(op, X)
    monkeypatch.setenv("CUBIND_ON_FALLBACK", "warn")
    with pytest.warns(cb.FallbackWarning):
        assert_array_equal(jax.jit(jax.grad(lambda x: op(x).sum()))(X), 2)
