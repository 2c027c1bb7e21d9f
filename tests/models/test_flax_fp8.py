"""Flax's linear layers in fp8: the product, and the conversion of whole models."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from tests.models.flax_modules import import_nnx
from tests.ops.cast.fused_checks import normal
from tests.support.meshes import assert_no_more_traffic, make_mesh, place, traffic

nn = pytest.importorskip("flax.linen")

P = jax.P
DENSE = (((1,), (0,)), ((), ()))


def with_gradients(function, *inputs):
    y, pull_back = jax.vjp(function, *inputs)
    return y, *pull_back(jnp.asarray(np.random.default_rng(9).integers(-7, 8, y.shape), y.dtype))


def assert_near(results, expected, error=0.06):
    """By default, as near as fp8 is to the exact product."""
    for result, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        result, wanted = (np.asarray(each, np.float32) for each in (result, wanted))
        assert np.linalg.norm(result - wanted) <= error * np.linalg.norm(wanted)


def products_in(function, *inputs):
    return str(jax.make_jaxpr(lambda *each: function(*each))(*inputs)).count("name=cubind.fp8.matmul")


def variables_of(model, x):
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    return jax.tree.map(lambda w: normal(w.shape, "float32", w.size) / 32, shapes)


def test_a_dense_layer_is_fp8_linear_with_no_wide_copy_of_its_kernel(device):
    layer, x, w = nn.Dense(272, False, jnp.bfloat16), normal((640, 144)), normal((144, 272), "float32", 1)
    step = functools.partial(with_gradients, lambda x, w: cb.flax.to_fp8(layer).apply({"params": {"kernel": w}}, x))
    expected = jax.jit(functools.partial(with_gradients, lambda x, w: cb.fp8.linear(x, w.T)))(x, w)
    assert_near(jax.jit(step)(x, w), expected, 1e-3)
    program = jax.jit(step).lower(x, w).as_text()
    assert not any(f"<{copy}>" in program for copy in ("272x144xf32", "272x144xbf16", "144x272xbf16"))


@pytest.mark.parametrize("seed", range(4))
def test_any_axes_may_be_summed(seed):
    rng = np.random.default_rng(seed)
    summed, shapes, axes = rng.integers(3, 7, seed % 3), [], []
    for _ in range(2):
        sizes = np.concatenate([summed, rng.integers(3, 7, rng.integers(1, 3))])
        order = rng.permutation(len(sizes))
        shapes.append(tuple(sizes[order]))
        axes.append(tuple(np.argsort(order)[: len(summed)].tolist()))
    inputs = [rng.integers(-7, 8, shape).astype(np.float32) for shape in shapes]  # fp8 holds these exactly.
    products = (
        functools.partial(f, dimension_numbers=(axes, ((), ()))) for f in (cb.flax.dot_general, jax.lax.dot_general)
    )
    assert_near(*(jax.jit(functools.partial(with_gradients, product))(*inputs) for product in products), 0)


@pytest.mark.parametrize(("dtype", "param_dtype"), [(None, "float32"), (None, "bfloat16"), ("float16", "float32")])
def test_types_are_promoted_as_in_flax(dtype, param_dtype):
    stock = nn.Dense(128, dtype=dtype, param_dtype=param_dtype)
    for x in (jnp.zeros((2, 128), "bfloat16"), jnp.zeros(128, "int32")):
        variables = jax.eval_shape(stock.init, jax.random.key(0), x)
        layers = stock, cb.flax.to_fp8(stock), stock.clone(dot_general=cb.flax.dot_general)
        steps = (functools.partial(with_gradients, functools.partial(layer.apply, inputs=x)) for layer in layers)
        expected, *others = (jax.eval_shape(step, variables) for step in steps)
        assert others == [expected] * 2


def test_a_preferred_type_is_not_rounded_to_that_of_lhs():
    x, w = normal((8, 128)), normal((128, 16), seed=1)
    assert_near(cb.flax.dot_general(x, w, DENSE, None, jnp.float32), cb.fp8.linear(x.astype("float32"), w.T), 1e-6)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x += nn.MultiHeadAttention(2, dtype=jnp.bfloat16, use_bias=False, name="attention")(x)
        return x + nn.Dense(128, dtype=jnp.bfloat16, name="mlp")(x), None


class Model(nn.Module):
    def setup(self):
        self.blocks = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()
        self.narrow = nn.DenseGeneral((4, 8), dtype=jnp.bfloat16)
        self.lm_head = nn.jit(nn.Dense)(128, dtype=jnp.bfloat16)

    def encode(self, x):
        return self.blocks(x, None)[0]

    def __call__(self, x):
        return self.narrow(self.lm_head(self.encode(x)))


def test_a_linen_model_under_scan_and_remat(device):
    stock, x = Model(), normal((2, 64, 128))
    variables, model = variables_of(stock, x), cb.flax.to_fp8(stock)
    assert jax.tree.structure(variables_of(model, x)) == jax.tree.structure(variables)
    results, expected = (jax.jit(functools.partial(with_gradients, m.apply))(variables, x) for m in (model, stock))
    assert_near(results, expected, 0.2)
    assert not np.array_equal(results[0], expected[0])


def test_which_linen_layers_are_converted():
    stock, x = Model(), normal((1, 4, 128))
    variables = variables_of(stock, x)

    def count(model, **options):
        return products_in(functools.partial(model.apply, **options), variables, x)

    assert count(stock) == 0
    assert count(cb.flax.to_fp8(stock, include=["lm_head", "narrow"])) == 7
    assert count(stock) == 0, "nn.jit must keep the two apart"
    assert count(cb.flax.to_fp8(stock), method=Model.encode) == 5
    assert count(cb.flax.to_fp8(stock, exclude="attention.[qk]*")) == 3
    assert products_in(cb.flax.to_fp8(stock).bind(variables).encode, x) == 5
    assert pickle.loads(pickle.dumps(cb.flax.to_fp8(stock))) == cb.flax.to_fp8(stock) != stock


def test_a_converted_layer_inside_another_model():
    class Outer(nn.Module):
        given: nn.Module

        def setup(self):
            self.first = cb.flax.to_fp8(nn.Dense(128))

        @nn.compact
        def __call__(self, x):
            return nn.Dense(128)(cb.flax.to_fp8(nn.Dense(128))(self.first(self.given(x))))

    model, x = Outer(cb.flax.to_fp8(nn.Dense(128))), normal((4, 128))
    variables = variables_of(model, x)
    assert list(variables["params"]) == ["Dense_0", "Dense_1", "first", "given"]
    assert products_in(model.apply, variables, x) == 3


@pytest.mark.may_skip
def test_an_nnx_model(device):
    nnx = import_nnx()
    options = {
        "dtype": jnp.bfloat16,
        "use_bias": False,
        "kernel_init": lambda _, shape, dtype: normal(shape, dtype) / 32,
    }

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.attention = nnx.MultiHeadAttention(2, 128, decode=False, rngs=rngs, **options)
            self.mlp = nnx.Linear(128, 256, rngs=rngs, **options)
            self.router = nnx.Linear(256, 128, rngs=rngs, **options)

        def __call__(self, x):
            return self.router(self.mlp(x + self.attention(x)))

    def function_of(model):
        graph = nnx.graphdef(model)
        return lambda state, x: nnx.merge(graph, state)(x)

    model, x = Net(nnx.Rngs(0)), normal((2, 16, 128))
    state, stock = nnx.state(model), function_of(model)
    with pytest.raises(cb.InvalidArgument, match="exclude has 'head', which matches no layer"):
        cb.flax.to_fp8(model, exclude="head")
    assert cb.flax.to_fp8(model) is model
    assert products_in(function_of(model), state, x) == 5
    assert "bf16[128,256]" not in str(jax.make_jaxpr(function_of(model))(state, x))
    assert_near(*(jax.jit(functools.partial(with_gradients, f))(state, x) for f in (function_of(model), stock)), 0.2)


@pytest.mark.parametrize("kind", ["explicit", pytest.param("auto", marks=pytest.mark.long)])
def test_fsdp_and_tensor_parallel_projections_send_no_more_than_flax_does(kind):
    mesh = make_mesh(kind, data=2, model=2)

    def step(product, x, up, down):
        def layers(x, up, down):
            specs = (P("data", None, None, "model"), P("data")) if kind == "explicit" else (None, None)
            for w, spec, axis in zip((up, down), specs, (-1, (-2, -1)), strict=True):
                shape = w.shape[1:] if axis == -1 else w.shape[2:]
                layer = nn.DenseGeneral(shape, axis, use_bias=False, dtype=jnp.bfloat16)
                x = layer.clone(dot_general=functools.partial(product, out_sharding=spec)).apply(
                    {"params": {"kernel": w}}, x
                )
            return x

        y, pull_back = jax.vjp(layers, x, up, down)
        return y, *pull_back(x)

    # On explicit axes, even an inner one of merged dimensions may be sharded.
    heads = (None, "model") if kind == "explicit" else ("model", None)
    arrays = normal((2, 128, 256)), normal((256, 2, 128), "float32", 1), normal((2, 128, 256), "float32", 2)
    placed = [
        place(mesh, *each)
        for each in zip(arrays, ("data", "data", heads[0]), (None, *heads), (None, heads[1], "data"), strict=True)
    ]
    shardings = tuple(x.sharding for x in (placed[0], *placed))
    with jax.set_mesh(mesh):
        ours, stock = (
            jax.jit(functools.partial(step, product), out_shardings=shardings).lower(*placed).compile()
            for product in (cb.flax.dot_general, jax.lax.dot_general)
        )
    assert_near(ours(*placed), stock(*placed), 0.08)
    own, allowed = traffic(ours), traffic(stock)
    if kind == "auto":  # It gathers 8 bits and their scales for each pass, in the place of 16 bits once.
        assert sum(size for size, _ in own.pop("all-gather")) <= 2.01 * sum(size for size, _ in allowed["all-gather"])
    assert_no_more_traffic(own, allowed)


def test_on_a_mesh_the_kernel_is_rounded_before_it_travels():
    mesh, layer = make_mesh("explicit", data=2), cb.flax.to_fp8(nn.Dense(128, False, jnp.bfloat16))
    x, w = place(mesh, normal((256, 128)), "data"), place(mesh, normal((128, 128), "float32"), "data")
    with jax.set_mesh(mesh):
        program = str(jax.make_jaxpr(layer.apply)({"params": {"kernel": w}}, x))
    assert "bf16[128@data,128]" in program and "f32[128,128]" not in program


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (
            nn.DenseGeneral(8, batch_dims=(0,), dot_general=cb.flax.dot_general),
            r"dot_general: the batch dimensions are",
        ),
        (cb.flax.to_fp8(nn.Sequential([nn.DenseGeneral(8, batch_dims=(0,))])), "'layers_0' has batch dimensions"),
        (cb.flax.to_fp8(nn.Dense(8, dot_general=lambda *_, **__: None)), "has a dot_general of its own"),
    ],
)
def test_what_it_cannot_do_is_refused(layer, message):
    with pytest.raises(cb.Unsupported, match=message):
        jax.eval_shape(layer.init, jax.random.key(0), normal((2, 4, 8)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: cb.flax.dot_general(x, x.astype("int8"), DENSE), "rhs is int8"),
        (lambda x: cb.flax.dot_general(x, x, DENSE, None, "int32"), "preferred_element_type is int32"),
        (lambda x: cb.flax.dot_general(x, x[:3], DENSE), r"lhs is \[4, 4\] and rhs is \[3, 4\]"),
        (lambda x: cb.flax.dot_general(x, x, (((2,), (2,)), ((), ()))), "summed axes"),
        (lambda x: cb.flax.dot_general(x, x, (((0, 0), (0, 0)), ((), ()))), "distinct axes"),
        (lambda x: cb.flax.to_fp8(nn.Dense), "pass a module"),
        (lambda x: cb.flax.to_fp8(nn.Dense(4), exclude=[1]), r"exclude is \[1\]"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(cb.InvalidArgument, match=message):
        call(np.ones((4, 4), np.float32))
