"""Ring attention on the eight virtual CPU devices, held to the accuracy rule of attention itself."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from tests.ops.attention.cases import assert_accurate, normal_case, random_mask
from tests.ops.attention.ring_cases import on_ring
from tests.support.meshes import collectives, make_mesh, place

TOKENS = jax.P(None, "ring")
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def check(case, mesh, **keywords):
    function, inputs = on_ring(case, mesh, **keywords)
    assert_accurate(case, jax.device_get(quick_jit(function)(inputs)))


def ring_of(size, **options):
    attend = functools.partial(cb.ring_attention, axis_name="ring", **options)
    return jax.shard_map(attend, mesh=make_mesh("auto", ring=size), in_specs=TOKENS, out_specs=TOKENS)


def with_gradients(attend):
    return lambda q, k, v: jax.vjp(attend, q, k, v)[1](q)


@pytest.mark.parametrize(("size", "shard"), [(8, 7), (1, 9)])
def test_causal(size, shard):
    tokens = size * shard
    check(normal_case("causal", (2, tokens, 4, 32), (2, tokens, 2, 32), causal=True), make_mesh("auto", ring=size))


def test_other_keys_than_queries_with_heads_first_and_unchecked_types():
    options = {"layout": "bhsd", "scale": 0.3, "softcap": 4.0, "sinks": np.array([-1, 2], np.float32)}
    case = normal_case("cross", (1, 2, 6, 16), (1, 1, 50, 16), dtype="float32", v_dim=8, **options)
    check(case, make_mesh("auto", ring=2), check_vma=False)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": "bottom_right", "window": (None, 2)},
        {"causal": "bottom_right", "window": (4, None)},
        {"window": (16, 2**40), "sinks": np.array([-1, 2], np.float32), "layout": "bhsd"},
    ],
    ids=["no window after all", "within a shard", "beyond shards"],
)
def test_windows(options):
    shape = (1, 2, 28, 16) if "layout" in options else (1, 28, 2, 16)
    check(normal_case("window", shape, shape, **options), make_mesh("auto", ring=4))


def test_a_window_sends_only_the_keys_within_reach():
    q = jax.ShapeDtypeStruct((1, 8 * 32, 2, 16), jnp.bfloat16)
    assert costs(jax.make_jaxpr(ring_of(8, window=(40, 3)))(q, q, q).jaxpr)["bytes"] == (40 + 3) * 4 * 2 * 16


@pytest.mark.parametrize(
    ("causal", "size", "blocks", "window"), [(False, 8, 1, None), (True, 3, 3, None), (False, 4, 2, (150, 20))]
)
def test_a_wild_mask_and_every_rule(causal, size, blocks, window):
    rng, tokens = np.random.default_rng(size), size * blocks * 64
    sizes = rng.integers(0, 90, size * blocks, np.int32)
    mask = random_mask(rng, (1, 2, size * blocks), size * blocks, 64, wild=True, kv_block_sizes=sizes)
    lengths = np.array([tokens - 100, 2**31 - 1], np.int32)
    rules = {"kv_lengths": lengths, "segment_ids": rng.integers(0, 2, (2, tokens), np.int32), "causal": causal}
    if causal:
        rules["sinks"] = np.array([-np.inf, 1], np.float32)
    case = normal_case("wild", (2, tokens, 2, 16), (2, tokens, 1, 16), mask, "float32", window=window, **rules)
    case.d_lse = rng.standard_normal((2, 2, tokens), np.float32)
    slots = np.arange(tokens)
    case.unseen = ((slots % 64 >= sizes[slots // 64]) | (slots >= lengths[:, None]))[..., None, None]
    check(case, make_mesh("auto", ring=size, data=1 if size == 8 else 2), batch_axis="data")


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, (300, 0)])
def test_a_ring_of_three_on_one_card_through_vmap(window):
    mask = random_mask(np.random.default_rng(0), (1, 1, 6), 6, 128)
    case = normal_case("mapped", (1, 768, 2, 128), (1, 768, 1, 128), mask, causal=True, window=window)

    def results(q, k, v, d_out, indices, counts):
        attend = functools.partial(
            cb.ring_attention, mask=cb.BlockMask(indices, counts), axis_name="ring", **case.options
        )
        out, pull_back = jax.vjp(attend, q, k, v)
        return dict(zip(("out", "dq", "dk", "dv"), (out, *pull_back(d_out)), strict=True))

    shards = [np.stack(np.split(x, 3, 1)) for x in (case.q, case.k, case.v, case.d_out)]
    shards += [np.stack(np.split(x, 3, 2)) for x in (mask.indices, mask.counts)]
    mapped = jax.device_get(jax.jit(jax.vmap(results, axis_name="ring"))(*shards))
    assert_accurate(case, {name: np.concatenate(x, 1) for name, x in mapped.items()})


def test_explicit_axes_with_the_batch_left_to_jax():
    mesh = make_mesh("explicit", data=2, ring=2)
    q = np.random.default_rng(0).standard_normal((2, 12, 2, 8), np.float32)
    attend = functools.partial(cb.ring_attention, axis_name="ring")
    with jax.set_mesh(mesh):
        ring = jax.checkpoint(jax.shard_map(attend, in_specs=TOKENS, out_specs=TOKENS, axis_names={"ring"}))
        results = quick_jit(with_gradients(ring))(*[place(mesh, q, "data", "ring")] * 3)
    expected = quick_jit(with_gradients(cb.attention))(q, q, q)
    np.testing.assert_allclose(np.array(results), np.array(expected), atol=1e-5)


def test_memory_does_not_grow_with_the_ring():
    def scratch_bytes(size):
        q = jax.ShapeDtypeStruct((1, size * 512, 2, 64), jnp.bfloat16)
        compiled = quick_jit(with_gradients(ring_of(size))).lower(q, q, q).compile()
        assert collectives(compiled) == {"collective-permute"}
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch_bytes(8) < 1.02 * scratch_bytes(4)


def costs(jaxpr, times=1):
    """For each device: the bytes that it sends, and the pairs of tokens in its calls. A causal call has half."""
    total = collections.Counter()
    for step in jaxpr.eqns:
        inputs = [variable.aval for variable in step.invars]
        if step.primitive.name == "ppermute":
            total["bytes"] += times * sum(x.size * x.dtype.itemsize for x in inputs)
        elif step.primitive.name == "cubind" and step.params["op"].name.startswith("attention"):
            op = step.params["op"]
            shapes = {name: x.shape for name, x in zip(op.operand_names, inputs, strict=True)}
            total[op.name] += times * shapes["q"][1] * shapes["k"][1] / (2 if op.attributes["causal"] else 1)
        for inner in jax.extend.core.jaxprs_in_params(step.params):
            total += costs(inner, times * step.params.get("length", 1))
    return total


@pytest.mark.parametrize("causal", [False, True])
def test_work_is_even_and_traffic_is_as_documented(causal):
    size, shard, heads, kv_heads, dim = 8, 32, 4, 2, 16
    q, k = (jax.ShapeDtypeStruct((1, size * shard, count, dim), jnp.bfloat16) for count in (heads, kv_heads))
    ring = ring_of(size, causal=causal)
    forward, both = (costs(jax.make_jaxpr(function)(q, k, k).jaxpr) for function in (ring, with_gradients(ring)))
    fair_share = (size * shard) ** 2 / size / (2 if causal else 1)
    assert both["attention"] == both["attention.backward"] == fair_share
    keys, trade = 4 * shard * kv_heads * dim, causal * 2 * shard * (heads + kv_heads) * dim
    assert forward["bytes"] == (size - 1) * keys + trade
    assert both["bytes"] - forward["bytes"] == (3 * size - 2) * keys + trade


def test_it_lowers_for_hopper(monkeypatch):
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    q = jax.ShapeDtypeStruct((1, 1024, 2, 64), jnp.bfloat16)
    text = jax.jit(ring_of(4)).trace(q, q, q).lower(lowering_platforms=("cuda",)).as_text()
    assert cb.XLA_TARGETS[0] in text
    assert cb.XLA_TARGETS[1] not in text


def lists(rows, **more):
    return cb.BlockMask(np.zeros((1, 1, rows, 1), np.int32), np.ones((1, 1, rows), np.int32), 64, **more)


@pytest.mark.parametrize(
    ("q_len", "options", "message"),
    [
        (128, {"axis_name": {"ring"}}, "name the one axis"),
        (128, {"axis_name": "rung"}, "axis_name is 'rung', but no such axis"),
        (128, {"axis_name": ("ring",)}, "name the one axis"),
        (128, {"causal": "bottom_right", "kv_lengths": np.ones(1, np.int32)}, "would move the diagonal"),
        (64, {"causal": "bottom_right"}, "both need equal lengths"),
        (64, {"window": (3, 3)}, "both need equal lengths"),
        (128, {"window": (None, 3)}, "bound both sides"),
        (128, {"window": (3, None)}, "bound both sides"),
        (128, {"window": (-3, 0)}, "on each device's shard, .*window"),
        (128, {"mask": cb.BlockMask.sliding_window(64, (9, 9), 64)}, "built for 1 KV blocks of 64, but kv_len is 128"),
        (128, {"causal": "upwards"}, "on each device's shard, causal is"),
        (64, {"causal": True}, "q_len=32 and kv_len=64"),
        (64, {"mask": lists(1)}, "would straddle devices; pad the sequence to a multiple of 128"),
        (128, {"mask": lists(2)}, "on each device's shard, indices must have one list for each"),
        (128, {"mask": lists(1, kv_block_sizes=np.ones(1, np.int32))}, "the whole sequence has 2 KV blocks"),
        (128, {"mask": np.ones((2, 2), bool)}, "pass a cubind.BlockMask"),
        (128, {"kv_lengths": np.ones(1, np.float32)}, "kv_lengths is float32"),
    ],
)
def test_bad_input(q_len, options, message):
    q, k = (jax.ShapeDtypeStruct((1, length, 1, 8), jnp.float32) for length in (q_len, 128))
    attend = functools.partial(cb.ring_attention, **{"axis_name": "ring", **options})
    ring = jax.shard_map(attend, mesh=make_mesh("auto", ring=2), in_specs=TOKENS, out_specs=TOKENS)
    with pytest.raises(cb.InvalidArgument, match=f"ring_attention: .*{message}"):
        jax.eval_shape(ring, q, k, k)


def test_an_infinite_sink_takes_all_the_weight():
    q = np.ones((1, 8, 1, 8), np.float32)
    assert not quick_jit(ring_of(2, sinks=np.float32([np.inf])))(q, q, q).any()


def test_it_needs_jax():
    with pytest.raises(cb.InvalidArgument, match="call it on JAX arrays"):
        cb.ring_attention(*np.ones((3, 1, 4, 1, 8), np.float32), axis_name="ring")


def test_a_device_with_no_visible_key_makes_no_nan_on_the_way():
    q = np.ones((1, 8, 1, 8), np.float32)
    with jax.debug_nans(True):
        np.testing.assert_allclose(ring_of(2, kv_lengths=np.array([1], np.int32))(q, q, q), q)


@pytest.mark.parametrize(
    ("window", "global_blocks", "causal"), [((70, 0), 1, True), ((70, None), 0, False), ((None, 0), 0, True)]
)
def test_a_mask_brings_its_rule(window, global_blocks, causal):
    mask = cb.BlockMask.sliding_window(256, window, 64, global_blocks=global_blocks, causal=causal)
    case = normal_case("rule", (1, 256, 2, 16), (1, 256, 1, 16), mask, "float32", sinks=np.float32([0, 2]))
    check(case, make_mesh("auto", ring=2))
