"""Attention and its gradient under every sharding, against the same call on one device."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import cubind as cb
from cubind._adapters.jax import partitioning
from tests.support.meshes import KINDS, check_shards, constrained, make_mesh, place, run
from tests.support.transform_ops import assert_same, plans_in
from tests.support.user_kernels import lower_for_gpu

P = jax.P


def make_inputs(batch=4, heads=8, kv_heads=4, mask_batch=None, mask_heads=None, length=128, layout="bshd", dim=8):
    rng = np.random.default_rng(0)

    def tokens(heads):
        return rng.normal(size=(batch, length, heads, dim) if layout == "bshd" else (batch, heads, length, dim))

    blocks = -(-length // 64)
    lists = (mask_batch or batch, mask_heads or heads, blocks)
    floats = [tokens(heads), tokens(kv_heads), tokens(kv_heads), rng.normal(size=heads)]
    integers = [
        rng.integers(0, blocks, (*lists, 2)),
        rng.integers(1, 3, lists),
        rng.integers(40, 65, (batch, blocks) if mask_batch is None else blocks),
        rng.integers(length // 2, length, batch),
        np.sort(rng.integers(0, 3, (batch, length))),
    ]
    return [x.astype(np.float32) for x in floats] + [x.astype(np.int32) for x in integers]


def attend(q, k, v, sinks, indices, counts, sizes, lengths, segments, layout="bshd"):
    mask = cb.BlockMask(indices, counts, block_size=64, kv_block_sizes=sizes)
    options = {"kv_lengths": lengths, "segment_ids": segments, "sinks": sinks, "layout": layout}
    return cb.attention(q, k, v, mask, causal=True, return_lse=True, **options)


def with_gradients(function):
    def both(*inputs):
        results, pull_back = jax.vjp(lambda *floats: function(*floats, *inputs[4:]), *inputs[:4])
        return results, pull_back(results)

    return both


on_one_device = jax.jit(with_gradients(attend))


def assert_close(actual, expected):
    """Only the gradient of the sinks is a sum over shards. All else has the same bits."""
    (results, (*gradients, d_sinks)), (wanted, (*wanted_gradients, wanted_d_sinks)) = jax.device_get((actual, expected))
    for left, right in zip((*results, *gradients), (*wanted, *wanted_gradients), strict=True):
        np.testing.assert_array_equal(left, right, strict=True)
    assert_allclose(d_sinks, wanted_d_sinks, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_the_heads_of_sequences_by_offsets_need_no_communication(kind):
    def attend_by_offsets(q, k, v, sinks):
        return cb.attention(q, k, v, q_offsets=np.array([0, 50, 120]), causal=True, sinks=sinks, return_lse=True)

    mesh, (*tokens, sinks) = make_mesh(kind, model=4), make_inputs()[:4]
    placed = [*(place(mesh, x[0], None, "model") for x in tokens), place(mesh, sinks, "model")]
    results, communication = run(with_gradients(attend_by_offsets), *placed)
    assert not communication
    assert_close(results, with_gradients(attend_by_offsets)(*(x[0] for x in tokens), sinks))


@pytest.mark.parametrize(
    ("kind", "layout", "mask_batch", "mask_heads"),
    [("auto", "bshd", None, 8), ("auto", "bhsd", 1, 1), ("explicit", "bhsd", 1, 4), ("explicit", "bshd", None, 1)],
)
def test_batch_and_heads_need_no_communication(kind, layout, mask_batch, mask_heads):
    mesh = make_mesh(kind, data=2, model=4)
    inputs = make_inputs(mask_batch=mask_batch, mask_heads=mask_heads, layout=layout)
    spec = ("data", None, "model") if layout == "bshd" else ("data", "model")
    placed = [*(place(mesh, x, *spec) for x in inputs[:3]), place(mesh, inputs[3], "model"), *inputs[4:]]
    function = functools.partial(attend, layout=layout)

    (out, lse), communication = run(function, *placed)
    assert not communication
    assert out.sharding.is_equivalent_to(placed[0].sharding, 4)
    assert lse.sharding.is_equivalent_to(jax.NamedSharding(mesh, P("data", "model")), 3)

    results, communication = run(with_gradients(function), *placed)
    assert communication == {"all-reduce"}
    assert_close(results, jax.jit(with_gradients(function))(*inputs))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("axis", range(4))
def test_each_axis_over_all_devices(kind, axis):
    """There are more devices than KV heads, so sharding the heads cuts their groups."""
    mesh = make_mesh(kind, x=8)
    inputs = make_inputs(batch=8, kv_heads=2)
    placed = [place(mesh, x, *[None] * axis, "x") if x.shape[axis] % 8 == 0 else x for x in inputs[:3]]
    assert_close(run(with_gradients(attend), *placed, *inputs[3:])[0], on_one_device(*inputs))


@pytest.mark.parametrize("seed", range(5))
def test_random_shardings_that_need_not_divide_or_agree(seed):
    rng = random.Random(seed)
    kv_heads = rng.choice([1, 2, 3, 5])
    heads = kv_heads * rng.choice([1, 2, 3])
    layout = rng.choice(["bshd", "bhsd"])
    mask = {"mask_batch": rng.choice([None, 1]), "mask_heads": rng.choice([1, kv_heads, heads])}
    inputs = make_inputs(rng.choice([1, 3, 4, 9]), heads, kv_heads, length=70, layout=layout, **mask)
    function = functools.partial(attend, layout=layout)
    if seed % 3 == 0:
        axes = [0 if at == seed % 2 or rng.random() < 0.4 else None for at in range(len(inputs))]
        inputs = [x if axis is None else np.stack([x, x[::-1], x * 0]) for x, axis in zip(inputs, axes, strict=True)]
        function = jax.vmap(function, tuple(axes))

    def random_spec(array):
        return P(*rng.sample(["a", "b", "c", *[None] * array.ndim], array.ndim))

    mesh = make_mesh("auto", a=2, b=2, c=2)
    sharded = constrained(mesh, function, *map(random_spec, inputs))
    assert_close(jax.jit(with_gradients(sharded))(*inputs), jax.jit(with_gradients(function))(*inputs))


def test_a_batch_that_the_devices_do_not_divide():
    mesh = make_mesh("auto", x=4)
    inputs = make_inputs(batch=5, mask_batch=1, length=70)
    sharded = constrained(mesh, attend, *[P("x")] * 3, *[P()] * 6)
    assert_close(jax.jit(with_gradients(sharded))(*inputs), on_one_device(*inputs))


@pytest.mark.parametrize("kind", KINDS)
def test_a_mapped_axis_with_kv_that_is_not_mapped(kind):
    mesh = make_mesh(kind, x=4, y=2)
    q, *rest = make_inputs(batch=2)
    queries = np.stack([q * step for step in range(12)])
    function = jax.vmap(attend, (0, *[None] * 8))
    placed = place(mesh, queries, "x", None, None, "y")
    results, communication = run(function, placed, *rest)
    assert not communication
    jax.tree.map(np.testing.assert_array_equal, results, jax.jit(function)(queries, *rest))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("manual", [{"data", "model"}, {"data"}])
def test_under_shard_map_with_inputs_that_do_not_vary(kind, manual):
    mesh = make_mesh(kind, data=2, model=4)
    inputs = make_inputs(mask_batch=1, mask_heads=1)

    def specs(model):
        return (*[P("data", None, model)] * 3, P(model), P(), P(), P(), P("data"), P("data"))

    placed = [place(mesh, x, *spec) for x, spec in zip(inputs, specs("model"), strict=True)]
    model = "model" if "model" in manual else None
    out_specs = (P("data", None, model), P("data", model))
    function = jax.shard_map(attend, mesh=mesh, in_specs=specs(model), out_specs=out_specs, axis_names=manual)
    results, communication = run(with_gradients(function), *placed)
    # JAX 0.10 itself gathers an explicit axis that a shard_map leaves alone.
    assert communication == {"all-reduce"} or (kind == "explicit" and model is None)
    assert_close(results, on_one_device(*inputs))


def test_eagerly_on_sharded_arrays():
    inputs = make_inputs()
    placed = [place(make_mesh("auto", x=4), x, "x") for x in inputs[:3]]
    out, _ = attend(*placed, *inputs[3:])
    assert out.sharding.is_equivalent_to(placed[0].sharding, 4)
    np.testing.assert_array_equal(out, attend(*inputs)[0])


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_the_form_for_eight_devices_runs_on_one(device, monkeypatch, layout):
    """One card can then check the layouts, the scratch and a Plan whose sizes depend on the shard."""
    inputs = make_inputs(batch=3, heads=4, kv_heads=2, mask_batch=1, mask_heads=2, layout=layout, dim=64)
    inputs[:3] = [x.astype(jnp.bfloat16) for x in inputs[:3]]

    def compile_and_run():
        compiled = jax.jit(with_gradients(functools.partial(attend, layout=layout))).lower(*inputs).compile()
        return [np.asarray(x, np.float32) for x in jax.tree.leaves(compiled(*inputs))]

    expected = compile_and_run()
    monkeypatch.setattr(partitioning, "device_count", lambda ctx: 8)
    for actual, wanted in zip(compile_and_run(), expected, strict=True):
        # The two Plans may differ in their tiles, and so in their rounding.
        assert_allclose(actual, wanted, atol=2**-6 * np.abs(wanted).max())


def test_through_scan_and_checkpoint_on_a_mesh_with_both_kinds_of_axes():
    mesh = jax.make_mesh((2, 4), ("data", "model"), axis_types=(KINDS["explicit"], KINDS["auto"]))
    inputs = make_inputs(length=20)[:3]

    @jax.grad
    def gradient(qkv):
        layer = jax.checkpoint(lambda q, _: (cb.attention(q, *qkv[1:]), None))
        return (jax.lax.scan(layer, qkv[0], length=2)[0] ** 2).sum()

    results, communication = run(gradient, [place(mesh, x, "data", None, "model") for x in inputs])
    assert not communication
    jax.tree.map(np.testing.assert_array_equal, results, jax.jit(gradient)(inputs))


def test_lowers_for_hopper_on_a_mesh(monkeypatch):
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    inputs = make_inputs(mask_batch=1, dim=64)
    inputs[:3] = [place(make_mesh("auto", a=2, b=4), x.astype(jnp.bfloat16), "a", None, "b") for x in inputs[:3]]
    text = lower_for_gpu(with_gradients(attend), *inputs)
    assert text.count('num_batch_dims = "2"') == 2
    for plan in plans_in(text):
        assert "k: bfloat16[input0.shape[0], 128, (input0.shape[2] // 2), 64]" in str(plan)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spec", [("x",), (None, "x"), (None, None, "x")])
def test_the_builders_take_sharded_maps(kind, spec):
    def build(scores):
        return cb.BlockMask.from_scores(scores, 2), cb.BlockMask.from_dense(scores > 0)

    scores = np.random.default_rng(0).standard_normal((4, 4, 8, 8), np.float32)
    sharded = place(make_mesh(kind, x=4), scores, *spec)
    for masks in build(sharded), jax.jit(build)(sharded):
        assert_same(masks, build(scores))


def by_batch_and_heads(function):
    inputs = make_inputs(dim=64)
    inputs[:3] = [x.astype(jnp.bfloat16) for x in inputs[:3]]
    # The mask and the lengths are replicated, so each device slices out its own.
    return function, inputs, [*[P("data", None, "model")] * 3, P("model"), *[P()] * 5]


def gradients_of_qkv(*inputs):
    """That of the sinks would need an all-reduce."""
    return with_gradients(attend)(*inputs)[1][:3]


def attend_by_function(q, k, v, sinks, *_):
    """Each device makes the lists of all, and ids keep b and h global."""
    functions = {"score_mod": lambda s, b, h, i, j: s + (j - i) / (h + 9), "mask_mod": lambda b, h, i, j: i + b >= j}
    return cb.attention(q, k, v, sinks=sinks, **functions)


CASES = {
    "attention.lists": lambda: by_batch_and_heads(attend_by_function),
    "attention": lambda: by_batch_and_heads(attend),
    "attention.backward": lambda: by_batch_and_heads(gradients_of_qkv),
}


@pytest.mark.sharded
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CASES)
def test_each_shard_is_a_slice_of_the_whole(device, name, kind):
    # On the card, the Plans of a shard and of the whole may differ in their tiles, and so in their rounding.
    check_shards(kind, *CASES[name](), tolerance=2**-6 if device == "cuda" else 0)
