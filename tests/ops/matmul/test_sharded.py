"""The MXFP8 products on a mesh: the results of one device, with nothing gathered."""

import jax
import numpy as np
import pytest

import cubind as cb
from tests.ops.matmul.checks import Factor, assert_product, assert_projection, project
from tests.support.meshes import KINDS, check_shards, make_mesh, place, run
from tests.support.transform_ops import whole_numbers


def place_tree(mesh, tree, *spec):
    return jax.tree.map(lambda array: place(mesh, array, *spec), tree)


@pytest.mark.parametrize(
    ("kind", "a_shape", "a_layout", "a_spec", "b_shape", "b_spec"),
    [
        ("auto", (4, 8, 64), (), ("x",), (4, 24, 64), ("x",)),
        ("explicit", (4, 8, 64), (), (None, "x"), (24, 64), ()),
        ("auto", (512, 64), ("rowwise", "swizzled"), ("x",), (24, 64), ()),
        ("explicit", (16, 64), ("colwise",), (None, "x"), (24, 64), ()),
        ("auto", (2, 64), (), (), (256, 64), ("x",)),
    ],
    ids=["batch", "rows", "swizzled rows", "colwise", "skinny"],
)
def test_matmul(kind, a_shape, a_layout, a_spec, b_shape, b_spec):
    mesh, rng = make_mesh(kind, x=4), np.random.default_rng(0)
    a, b = Factor.random(rng, a_shape), Factor.random(rng, b_shape)
    operands = place_tree(mesh, a.on_host(*a_layout), *a_spec), place_tree(mesh, b.on_host(), *b_spec)
    c, communication = run(lambda a, b: cb.mxfp8.matmul(a, b, "float32"), *operands)
    assert not communication and not c.is_fully_replicated
    assert_product(c, a.values(), b.values())


def test_projection_by_tokens():
    mesh, rng = make_mesh("auto", x=4), np.random.default_rng(0)
    x, w, cos, sin = (rng.integers(-4, 5, (rows, 64)).astype("bfloat16") for rows in (128, 192, 128, 128))
    operands = place(mesh, x, "x"), place(mesh, w), place(mesh, cos, "x"), place(mesh, sin, "x")
    results, communication = run(cb.mxfp8.mla_q_projection, *operands)
    assert not communication
    assert_projection(results, project(x, w, cos, sin))


@pytest.mark.parametrize("kind", [*KINDS, "shard_map"])
def test_linear_reduces_only_the_weight_gradient(kind):
    mesh, rng = make_mesh(kind if kind in KINDS else "auto", x=4), np.random.default_rng(0)
    x, w, g = (rng.standard_normal(shape, np.float32) for shape in ((4, 64, 48), (24, 48), (4, 64, 24)))
    layer = cb.mxfp8.linear
    if kind == "shard_map":
        layer = jax.shard_map(layer, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    operands = place(mesh, x, "x"), place(mesh, w), place(mesh, g, "x")
    (dx, dw), communication = run(lambda x, w, g: jax.vjp(layer, x, w)[1](g), *operands)
    assert communication == {"all-reduce"}
    x, g = x.reshape(256, 48), g.reshape(256, 24)
    assert_product(np.asarray(dx).reshape(x.shape), Factor.of(g).values(), Factor.of(w.T).values())
    assert_product(dw, Factor.of(g.T).values(), Factor.of(x.T).values())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("batch", "spec"), [(1, (None, "x")), (4, (None, "x")), (4, ("y", "x")), (4, (None, "y", "x"))]
)
def test_linear_takes_any_sharding_of_x(kind, batch, spec):
    mesh, rng = make_mesh(kind, x=2, y=2), np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((batch, 128, 64), (24, 64)))
    step = jax.jit(jax.value_and_grad(lambda x, w: jax.numpy.sin(cb.mxfp8.linear(x, w) / 8).mean(), (0, 1)))
    with jax.set_mesh(mesh):
        results = step(place(mesh, x, *spec), place(mesh, w))
    for result, expected in zip(*map(jax.tree.leaves, (results, step(x, w))), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-6)


def test_linear_takes_weights_whose_gradient_stays_unreduced():
    mesh, rng = make_mesh("explicit", x=4), np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((128, 64), (24, 64)))
    gradient = jax.jit(jax.grad(lambda w, x: cb.mxfp8.linear(x, w).sum()))
    with jax.set_mesh(mesh):
        shares = gradient(jax.device_put(w, jax.P(reduced={"x"})), place(mesh, x, "x"))
        total = jax.sharding.reshard(shares, jax.P())
    np.testing.assert_allclose(total, gradient(w, x), rtol=1e-5, atol=1e-5)


def integers(*shapes):
    """Their sums are exact, so the order in which a kernel adds them changes no bit."""
    return [x.astype("bfloat16") for x in whole_numbers(*shapes)]


def product(a_shape, a_spec, b_shape, b_spec):
    operands = [cb.mxfp8.quantize(x) for x in integers(a_shape, b_shape)]
    return lambda a, b: cb.mxfp8.matmul(a, b, "float32"), operands, [a_spec, b_spec]


def projection():
    tokens = jax.P(("data", "model"))
    inputs = integers((1024, 128), (384, 128), (1024, 64), (1024, 64))
    return cb.mxfp8.mla_q_projection, inputs, [tokens, jax.P(), tokens, tokens]


def blockwise(a_shape, a_spec, b_shape, b_spec):
    a, b = integers(a_shape, b_shape)
    operands = [cb.fp8.quantize(a), cb.fp8.quantize(b, block_2d=True)]
    return lambda a, b: cb.fp8.matmul(a, b, "float32"), operands, [a_spec, b_spec]


CASES = {
    "fp8.matmul": lambda: blockwise((2, 1024, 256), jax.P("data", "model"), (256, 256), jax.P()),
    "fp8.matmul-skinny": lambda: blockwise((8, 256), jax.P(), (1024, 256), jax.P("model")),
    "mxfp8.matmul": lambda: product((2, 1024, 256), jax.P("data", "model"), (256, 256), jax.P()),
    "mxfp8.matmul-skinny": lambda: product((8, 256), jax.P(), (1024, 256), jax.P("model")),
    "mxfp8.mla_q_projection": projection,
}


@pytest.mark.sharded
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CASES)
def test_each_shard_is_a_slice_of_the_whole(device, name, kind):
    check_shards(kind, *CASES[name]())
