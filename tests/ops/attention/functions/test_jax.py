"""Functions under JAX's transformations, on meshes and around rings."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from tests.support.meshes import KINDS, make_mesh, place, run

P = jax.P
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def inputs(batch=4, length=24, bias=(1, 4, 24, 24), dtype="float32", dim=8):
    """q, k, v, a table and a bias."""
    rng = np.random.default_rng(0)
    qkv = [rng.normal(size=(batch, length, 4, dim)).astype(dtype) for _ in range(3)]
    return [*qkv, *(rng.standard_normal(shape, np.float32) for shape in ((4, 2 * length), bias))]


def attend(q, k, v, table, bias, op=cb.attention, **options):
    options |= {"bias": bias, "dropout": 0.2, "seed": jax.random.key(1), "return_max_logit": True}
    return op(
        q,
        k,
        v,
        score_mod=lambda s, b, h, i, j: s + table[h, i - j] * (b + 1) + j / 9,
        mask_mod=lambda b, h, i, j: (i + 2 * j + b) % 5 != 1,
        **options,
    )


def with_gradients(function):
    def both(*arrays):
        results, pull_back = jax.vjp(function, *arrays)
        return results, pull_back(results)

    return both


def assert_close(results, expected, tolerance=1e-5):
    for result, wanted in zip(*map(jax.tree.leaves, jax.device_get((results, expected))), strict=True):
        assert result.dtype == wanted.dtype
        result, wanted = result.astype("float32"), wanted.astype("float32")
        np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def test_only_the_gradients_that_are_asked_for_are_computed():
    arrays = inputs()

    def fp32_results(*argnums):
        gradient = jax.grad(jax.jit(lambda *arrays: attend(*arrays)[0].sum()), argnums)
        call = [line for line in jax.jit(gradient).lower(*arrays).as_text().splitlines() if "custom_call" in line][-1]
        return call.rpartition("->")[2].count("xf32>")

    assert [fp32_results(0), fp32_results(0, 3), fp32_results(3, 4)] == [3, 4, 5]


def test_a_closure_is_never_stale():
    q, held = jnp.ones((1, 3, 1, 8)), {}

    def score_mod(s, b, h, i, j):
        return held["table"][j] + held["shift"]

    for shift in (0.0, 1.0):
        held |= {"table": jnp.full(3, shift), "shift": shift}
        np.testing.assert_allclose(cb.attention(q, q, q, score_mod=score_mod, return_max_logit=True)[1], 2 * shift)


def test_vmap_with_mapped_and_shared_arrays(device):
    q, k, v, table, bias = inputs(2, bias=(24,), **({"dtype": "bfloat16", "dim": 64} if device == "cuda" else {}))
    tables, function = np.stack([table, -table]), with_gradients(attend)
    mapped = jax.jit(jax.vmap(function, (None, None, None, 0, None)))(q, k, v, tables, bias)
    one = jax.jit(function)
    for at, own in enumerate(tables):
        assert_close(
            jax.tree.map(lambda x, at=at: x[at], mapped), one(q, k, v, own, bias), 1e-5 if device == "cpu" else 2**-6
        )


def test_an_exported_program_with_symbolic_sizes():
    function, (batch, length) = jax.jit(with_gradients(attend)), jax.export.symbolic_shape("batch, length")
    shapes = [*[(batch, length, 4, 8)] * 3, (4, 48), (1, 4, length, length)]
    checks = map(jax.export.DisabledSafetyCheck.custom_call, cb.XLA_TARGETS)
    exported = jax.export.export(function, disabled_checks=list(checks))(
        *(jax.ShapeDtypeStruct(x, "float32") for x in shapes)
    )
    assert_close(jax.export.deserialize(exported.serialize()).call(*inputs()), function(*inputs()))


@pytest.mark.parametrize(("kind", "bias"), [*zip(KINDS, [(1, 4, 24, 24), (4, 1, 1, 24)], strict=True)], ids=str)
def test_b_and_h_stay_global_and_only_gradients_are_communicated(kind, bias):
    mesh, arrays = make_mesh(kind, data=2, model=4), inputs(bias=bias)
    spec = [name if size > 1 else None for name, size in zip(("data", "model"), bias, strict=False)]
    placed = [*(place(mesh, x, "data", None, "model") for x in arrays[:3]), arrays[3], place(mesh, arrays[4], *spec)]
    results, communication = run(with_gradients(attend), *placed)
    assert communication == {"all-reduce"}
    assert_close(results, quick_jit(with_gradients(attend))(*arrays))


@pytest.mark.parametrize(
    ("options", "bias"),
    [
        pytest.param({}, (1, 4, 21, 21), marks=pytest.mark.long),
        ({"causal": True}, (1, 1, 21, 21)),
        ({"window": (4, 2)}, (1, 4, 21, 21)),
        pytest.param({"causal": True}, (1, 1, 1, 21), marks=pytest.mark.long),
    ],
    ids=["full", "causal", "window", "bias of keys"],
)
def test_positions_stay_global_around_a_ring(options, bias):
    arrays, tokens = inputs(1, 21, bias), P(None, "ring")
    on_ring = jax.shard_map(
        functools.partial(attend, op=cb.ring_attention, axis_name="ring", **options),
        mesh=make_mesh("auto", ring=3),
        in_specs=(tokens, tokens, tokens, P(), P(None, None, "ring") if bias[2] > 1 else P()),
        out_specs=(tokens, P()),
    )
    expected = quick_jit(with_gradients(functools.partial(attend, **options)))(*arrays)
    assert_close(quick_jit(with_gradients(on_ring))(*arrays), expected)


def test_an_eager_shard_map_sums_the_gradient_of_a_shared_bias():
    def function(q, bias):
        return cb.attention(q, q, q, bias=bias)

    q, *_, bias = inputs()
    mapped = jax.shard_map(function, mesh=make_mesh("auto", x=2), in_specs=(P("x"), P()), out_specs=P("x"))
    assert_close(mapped(q, bias), function(q, bias))
    assert_close(with_gradients(mapped)(q, bias), with_gradients(function)(q, bias))


def test_a_mask_brings_its_function_to_a_ring():
    q, prefix, tokens = inputs(1, 128)[0], jnp.array([70]), P(None, "ring")
    mask = cb.BlockMask.from_function(lambda b, h, i, j: (i >= j) | (j < prefix[b]), 128, 128, block_size=64, like=q)
    specs = dataclasses.replace(
        jax.tree.map(lambda _: P(), mask), indices=P(None, None, "ring"), counts=P(None, None, "ring")
    )
    on_ring = jax.shard_map(
        lambda q, mask: cb.ring_attention(q, q, q, mask, axis_name="ring"),
        mesh=make_mesh("auto", ring=2),
        in_specs=(tokens, specs),
        out_specs=tokens,
    )
    assert_close(quick_jit(on_ring)(q, mask), cb.attention(q, q, q, mask))
