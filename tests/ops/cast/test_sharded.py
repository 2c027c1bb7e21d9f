"""MXFP8 casts under every sharding, against the bytes of the same call on one device."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from cubind._adapters.jax import partitioning
from tests.support.meshes import KINDS, check_shards, constrained, make_mesh, place, run
from tests.support.transform_ops import assert_same, whole_numbers
from tests.support.user_kernels import lower_for_gpu


def round_trip(x, **options):
    quantized = cb.mxfp8.quantize(x, **options)
    return [
        (q.data, q.scales, cb.mxfp8.dequantize(q)) for q in (quantized if type(quantized) is tuple else [quantized])
    ]


def make_input(*shape):
    """Magnitudes vary so widely that any other grouping into blocks gives other scales."""
    rng = np.random.default_rng(0)
    return (rng.normal(size=shape) * 2.0 ** rng.integers(-20, 20, shape)).astype(jnp.bfloat16)


def assert_same_bytes(actual, expected):
    assert_same(*(jax.tree.map(lambda x: np.asarray(x).view(np.uint8), tree) for tree in (actual, expected)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("rows", "options"),
    [(4, {}), (128, {"direction": "both"}), (512, {"scale_layout": "swizzled"})],
)
def test_batch_and_whole_blocks_of_rows_need_no_communication(kind, rows, options):
    x = make_input(2, rows, 72)
    function = functools.partial(round_trip, **options)
    results, communication = run(function, place(make_mesh(kind, a=2, b=4), x, "a", "b"))
    assert not communication
    assert_same_bytes(results, function(x))


@pytest.mark.parametrize("seed", range(12))
def test_random_shardings_that_need_not_divide(seed, monkeypatch):
    monkeypatch.setenv("CUBIND_ON_FALLBACK", "ignore")
    rng = random.Random(seed)
    shape = (rng.choice([1, 3, 4]), rng.choice([8, 64, 96, 99, 256, 384]), rng.choice([8, 40, 256]))
    function = functools.partial(
        round_trip,
        direction=("rowwise", "colwise", "both")[seed % 3],
        scale_layout=rng.choice(["plain", "padded", "swizzled"]),
        block_2d=rng.random() < 0.3,
    )
    x = make_input(*shape)
    if seed % 2:
        spec = jax.P(*rng.sample(["a", "b", None], 3))
        results = jax.jit(constrained(make_mesh("auto", a=4, b=2), function, spec))(x)
    else:
        spec = [
            name if size % 4 == 0 else None for name, size in zip(rng.sample(["a", "b", None], 3), shape, strict=True)
        ]
        results = jax.jit(function)(place(make_mesh("explicit", a=4, b=2), x, *spec))
    assert_same_bytes(results, function(x))


@pytest.mark.parametrize("options", [{}, {"direction": "both", "scale_layout": "padded"}])
def test_the_form_for_eight_devices_runs_on_one(device, monkeypatch, options):
    x = make_input(3, 256, 200)
    expected = round_trip(x, **options)
    monkeypatch.setattr(partitioning, "device_count", lambda ctx: 8)
    lowered = jax.jit(functools.partial(round_trip, **options)).lower(x)
    assert "num_batch_dims" in lowered.as_text()
    compiled = lowered.compile()
    assert_same_bytes(compiled(x), expected)
    if device == "cuda":
        assert " transpose(" not in compiled.as_text(), "the layouts must make each transpose a bitcast"


def test_lowers_for_hopper_on_a_mesh(monkeypatch):
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    x = place(make_mesh("auto", a=2, b=4), make_input(2, 512, 64), "a", "b")
    assert (
        lower_for_gpu(functools.partial(round_trip, direction="both", scale_layout="padded"), x).count(
            'num_batch_dims = "2"'
        )
        == 3
    )


def by_batch_and_rows(function, *inputs):
    return function, inputs, [jax.P("data", "model") if x.ndim == 3 else jax.P() for x in inputs]


def integers(*shapes):
    """Their sums are exact, so the order in which a kernel adds them changes no byte."""
    return [x.astype(jnp.bfloat16) for x in whole_numbers(*shapes)]


def dequantize(data, scales):
    return cb.mxfp8.dequantize(cb.mxfp8.Mxfp8(data, scales))


X = (2, 512, 256)
CASES = {
    "mxfp8.quantize": lambda: by_batch_and_rows(functools.partial(cb.mxfp8.quantize, direction="both"), make_input(*X)),
    "mxfp8.dequantize": lambda: by_batch_and_rows(dequantize, *jax.tree.leaves(cb.mxfp8.quantize(make_input(*X)))),
    "mxfp8.quantize_gradient": lambda: by_batch_and_rows(
        functools.partial(cb.mxfp8.quantize_gradient, activation="relu", direction="both"), *integers(X, X)
    ),
    "mxfp8.quantize_norm": lambda: by_batch_and_rows(
        functools.partial(cb.mxfp8.quantize_norm, direction="both"), *integers(X, X[-1:])
    ),
}


@pytest.mark.sharded
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CASES)
def test_each_shard_is_a_slice_of_the_whole(device, name, kind):
    check_shards(kind, *CASES[name]())
