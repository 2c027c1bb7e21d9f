"""Blockwise fp8's casts on a mesh, and the linear layers of both formats beside XLA's own product."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from cubind._ops.fp8.casts import transposed
from cubind._ops.fp8.linear import activation_gradient
from tests.ops.cast.fused_checks import normal
from tests.ops.cast.test_sharded import by_batch_and_rows, integers, make_input
from tests.promises.golden_programs import export
from tests.support.meshes import KINDS, check_shards, make_mesh, place, run, traffic

P = jax.P
X = (2, 512, 256)


def quantized(function, quantize=cb.fp8.quantize, **options):
    return function, [quantize(make_input(*X), **options)], [P("data", "model")]


CASES = {
    "fp8.quantize": lambda: by_batch_and_rows(functools.partial(cb.fp8.quantize, direction="both"), make_input(*X)),
    "fp8.quantize_gradient": lambda: by_batch_and_rows(
        functools.partial(cb.fp8.quantize_gradient, activation="relu"), *integers(X, X)
    ),
    "fp8.activation_gradient": lambda: by_batch_and_rows(
        lambda g, x: activation_gradient(g, x, "relu", False, None), *integers(X, X)
    ),
    "fp8.quantize_norm": lambda: by_batch_and_rows(cb.fp8.quantize_norm, *integers(X, X[-1:])),
    "fp8.dequantize": lambda: quantized(cb.fp8.dequantize, block_2d=True),
    "fp8.transpose": lambda: quantized(transposed, block_2d=True),
    "fp8.to_mxfp8": lambda: quantized(cb.fp8.to_mxfp8),
    "fp8.from_mxfp8": lambda: quantized(cb.fp8.from_mxfp8, cb.mxfp8.quantize),
}


@pytest.mark.sharded
@pytest.mark.parametrize("kind", KINDS)
def test_each_shard_is_a_slice_of_the_whole(device, kind):
    """One test for all, since on a GPU each takes a process. In `linear`, both the tokens and w's rows are cut."""
    for case in CASES.values():
        check_shards(kind, *case())
    check_shards(kind, cb.fp8.linear, integers((1024, 256), (1024, 256)), [P("data"), P("model")])


def assert_like_one_device(results, expected):
    for result, whole in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        np.testing.assert_allclose(result, whole, rtol=0, atol=1e-5 * np.abs(whole).max())


def two_layers(linear):
    """Its loss is linear in y, so that the order of a sum changes no cast."""

    def step(x, w1, w2):
        y, pull_back = jax.vjp(lambda x, w1, w2: linear(jax.nn.relu(linear(x, w1)), w2), x, w1, w2)
        return y, *pull_back(x)

    return step


TOKENS, WIDTH, HIDDEN = 256, 256, 512
WEIGHTS = WIDTH * HIDDEN
# The specs of x, w1 and w2, then the elements that XLA's own products reduce and gather.
LAYOUTS = {
    "data": ((P("data"), P(), P()), 2 * WEIGHTS, 0),
    "tensor": ((P(), P("model"), P(None, "model")), 2 * TOKENS * WIDTH, 0),
    "fully sharded": ((P("data"), P("model", "data"), P("data", "model")), WEIGHTS // 2 + TOKENS * WIDTH, WEIGHTS // 2),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("module", [cb.fp8, cb.mxfp8], ids=["fp8", "mxfp8"])
def test_linear_moves_no_more_than_xla(module, layout, kind):
    mesh, (specs, reduced, gathered) = make_mesh(kind, data=2, model=4), LAYOUTS[layout]
    shapes = (2, TOKENS // 2, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)
    arrays = [normal(shape, "float32", seed) for seed, shape in enumerate(shapes)]
    placed = [place(mesh, array, *spec) for array, spec in zip(arrays, specs, strict=True)]
    step = two_layers(module.linear)
    compiled = jax.jit(step, out_shardings=tuple(x.sharding for x in (placed[0], *placed))).lower(*placed).compile()
    totals = {kind: sum(size for size, _ in arrays) for kind, arrays in traffic(compiled).items()}
    assert totals.pop("all-reduce") == reduced
    # On automatic axes it gathers 8 bits and their scales for each pass, in the place of 16 bits once.
    assert totals.pop("all-gather", 0) <= gathered * (2 * 33 / 32 if kind == "auto" else 1)
    assert not totals
    assert_like_one_device(compiled(*placed), jax.jit(step)(*arrays))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spec", [P("model"), P(None, "model")], ids=["n", "k"])
def test_a_checkpoint_is_cut_in_whole_blocks(kind, spec):
    mesh = make_mesh(kind, model=4)
    x, w = normal((8, 512), "float32"), cb.fp8.quantize(normal((512, 512)), block_2d=True, rounding="none")

    def step(x, w):
        y, pull_back = jax.vjp(lambda x: cb.fp8.linear(x, w), x)
        return y, pull_back(jnp.ones_like(y))

    placed = place(mesh, x, None, *spec[1:]), jax.tree.map(lambda array: place(mesh, array, *spec), w)
    results, communication = run(step, *placed)
    assert communication == {"all-reduce"}
    assert_like_one_device(results, jax.jit(step)(x, w))


@pytest.mark.parametrize("kind", KINDS)
def test_swizzled_weights_are_cut_by_rows(kind):
    mesh = make_mesh(kind, data=2, model=4)
    x, w = normal((1024, 64), "float32"), cb.mxfp8.quantize(normal((512, 64)), scale_layout="swizzled")
    y, communication = run(cb.mxfp8.linear, place(mesh, x, "data"), jax.tree.map(lambda a: place(mesh, a, "model"), w))
    assert not communication
    assert_like_one_device(y, cb.mxfp8.linear(x, w))


def test_on_explicit_axes_blocks_start_anew_in_each_shard_also_without_jit():
    mesh = make_mesh("explicit", model=4)
    x, w = normal((6, 200), "float32"), normal((40, 200), "float32", 1)
    y = cb.fp8.linear(place(mesh, x, None, "model"), place(mesh, w, None, "model"))
    assert y.is_fully_replicated
    assert_like_one_device(y, sum(map(cb.fp8.linear, np.split(x, 4, 1), np.split(w, 4, 1))))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", ["blocks", "norm"])
def test_what_is_gathered_is_reported(kind, case, monkeypatch):
    mesh = make_mesh(kind, model=4)
    x, w = normal((8, 256), "float32"), normal((128, 256), "float32", 1)
    if case == "blocks":
        q = cb.fp8.quantize(w)
        layer = lambda x, data: cb.fp8.linear(x, cb.fp8.Fp8(data, q.scales))  # noqa: E731
        w = q.data
    else:
        layer = functools.partial(cb.fp8.linear, norm="rms", gamma=x[0])
    placed = place(mesh, x, None, "model"), place(mesh, w, None, "model")
    with pytest.raises(Exception, match=r"(?s)would fall back to gathering.*axis 1 of \w+ is in 4 shards"):
        run(lambda x, w: layer(x, w), *placed)
    monkeypatch.setenv("CUBIND_ON_FALLBACK", "warn")
    with pytest.warns(cb.FallbackWarning, match="falls back to gathering"):
        result, _ = run(lambda x, w: layer(x, w), *placed)
    assert_like_one_device(result, layer(x, w))


@pytest.mark.parametrize(("kind", "spec"), [("auto", P()), ("explicit", P(None, "data"))])
def test_an_exported_step_keeps_its_tokens_apart(kind, spec):
    mesh = make_mesh(kind, data=4)
    x, w = normal((512, 128), "float32"), normal((128, 128), "float32", 1)
    gradient = jax.grad(lambda x, w: jnp.square(cb.fp8.linear(x, w)).sum(), (0, 1))
    placed = place(mesh, x, "data"), place(mesh, w, *spec)
    results, communication = run(export(gradient, *placed).call, *placed)
    assert communication == {"all-reduce", *["all-gather"] * len(spec)}
    assert_like_one_device(results, jax.jit(gradient)(x, w))


@pytest.mark.parametrize("module", [cb.fp8, cb.mxfp8], ids=["fp8", "mxfp8"])
def test_a_sum_over_any_shard_of_tokens_exports_for_a_gpu(module, monkeypatch):
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    mesh = make_mesh("auto", data=4).abstract_mesh
    placed = [
        jax.ShapeDtypeStruct((rows, 256), jnp.bfloat16, sharding=jax.NamedSharding(mesh, spec))
        for rows, spec in ((1024, P("data")), (256, P()))
    ]
    exported = export(jax.grad(lambda x, w: module.linear(x, w).sum(), 1), *placed, platforms=["cuda"])
    assert 'num_batch_dims = "1"' in exported.mlir_module()


def test_explicit_weights_beside_automatic_tokens():
    mesh = jax.make_mesh((2, 4), ("data", "model"), axis_types=(KINDS["auto"], KINDS["explicit"]))
    x, w = normal((256, 128), "float32"), normal((512, 128), "float32", 1)
    gradient = jax.grad(lambda x, w: jnp.square(cb.fp8.linear(x, w)).sum(), (0, 1))
    results, communication = run(gradient, place(mesh, x, "data"), place(mesh, w, "model"))
    assert communication == {"all-reduce"}
    assert_like_one_device(results, jax.jit(gradient)(x, w))


@pytest.mark.parametrize("kind", KINDS)
def test_vmap_over_a_sharded_axis(kind):
    mesh = make_mesh(kind, data=2, model=4)
    x, w = normal((2, 16, 512), "float32"), normal((128, 512), "float32", 1)
    layer = jax.vmap(cb.fp8.linear, (0, None))
    y, communication = run(layer, place(mesh, x, "data", None, "model"), place(mesh, w, None, "model"))
    # An older JAX gathers an explicit axis that vmap takes around a shard_map.
    assert communication - ({"all-gather"} if kind == "explicit" else set()) == {"all-reduce"}
    assert_like_one_device(y, layer(x, w))
