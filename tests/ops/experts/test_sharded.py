"""The layers on a mesh: by tokens under plain jit, and by experts on explicit axes or under shard_map."""

import functools
import itertools

import jax
import numpy as np
import pytest

import cubind as cb
from tests.ops.experts.checks import assert_close, assert_moe, moe_operands, with_gradients
from tests.support.meshes import KINDS, check_shards, make_mesh, place, run, traffic


@pytest.mark.parametrize("format", [None, "e4m3"])
def test_expert_parallelism(format):
    mesh = make_mesh("explicit", e=4)

    @jax.shard_map(mesh=mesh, in_specs=jax.P("e"), out_specs=jax.P("e"))
    def layer(x, w_in, w_out, weights, experts):
        x, experts, weights = (jax.lax.all_gather(each, "e", tiled=True) for each in (x, experts, weights))
        own = experts - jax.lax.axis_index("e") * len(w_in)
        return jax.lax.psum_scatter(cb.moe(x, w_in, w_out, own, weights, format=format), "e", tiled=True)

    def step(x, w_in, w_out, experts, weights, g):
        return with_gradients(lambda *wide: layer(*wide, experts), g, x, w_in, w_out, weights)

    operands = moe_operands(200, 136, 128, 8, 3)
    assert_moe(jax.jit(step)(*(place(mesh, each, "e") for each in operands)), operands, format=format)


@pytest.mark.parametrize(
    ("tokens", "owners", "frozen"),
    [(None, "e", False), ("e", "e", True), (("e", "x"), "e", False), ("x", ("e", "x"), False)],
)
def test_on_explicit_axes_the_experts_stay_and_the_tokens_travel(tokens, owners, frozen):
    mesh, operands = make_mesh("explicit", x=2, e=4), moe_operands(200, 136, 128, 8, 3)
    x, w_in, w_out, experts, weights, g = operands
    experts[0] = np.iinfo(np.int32).min, -1, np.iinfo(np.int32).max
    matrices = [cb.fp8.quantize(w, block_2d=True) if frozen else w for w in (w_in, w_out)]

    def step(x, experts, weights, g, *matrices):
        if frozen:
            return with_gradients(lambda x, p: cb.moe(x, *matrices, experts, p), g, x, weights)
        return with_gradients(lambda *wide: cb.moe(*wide[:3], experts, wide[3]), g, x, *matrices, weights)

    placed = (*place(mesh, (x, experts, weights, g), tokens), *place(mesh, matrices, owners))
    compiled = jax.jit(step).lower(*placed).compile()
    results = compiled(*placed)
    assert results[0].sharding.is_equivalent_to(placed[0].sharding, 2)
    assert max(size for size, _ in traffic(compiled).get("all-gather", [(0, 0)])) <= x.size
    for result, expected in zip(results, jax.jit(step)(x, experts, weights, g, *matrices), strict=True):
        assert_close("a result", result, np.asarray(expected, np.float64), 0.01, 0.03)


@pytest.mark.parametrize("kind", [*KINDS, "shard_map"])
def test_data_parallelism_reduces_only_the_weights_gradients(kind):
    mesh = make_mesh(kind if kind in KINDS else "auto", x=4)
    tokens, whole = jax.P("x"), jax.P()
    specs, layer = (tokens, whole, whole, tokens, tokens, tokens), cb.moe
    if kind == "shard_map":
        layer = jax.shard_map(lambda *each: cb.moe(*each), mesh=mesh, in_specs=specs[:5], out_specs=tokens)

    def step(x, w_in, w_out, experts, weights, g):
        return with_gradients(lambda *wide: layer(*wide[:3], experts, wide[3]), g, x, w_in, w_out, weights)

    operands = moe_operands(200, 136, 128, 8, 3)
    results, communication = run(step, *(place(mesh, each, *spec) for each, spec in zip(operands, specs, strict=True)))
    assert communication == {"all-reduce"}
    assert_moe(results, operands)


@pytest.mark.parametrize("kind", KINDS)
def test_grouped_linear_is_tensor_parallel(kind):
    mesh, (x, w_in, w_out, _, _, g) = make_mesh(kind, x=4), moe_operands(200, 136, 128, 3, 1)
    sizes = np.array([60, 0, 129], np.int32)

    def layers(x, w_in, w_out):
        return cb.grouped_linear(cb.grouped_linear(x, w_in, sizes), w_out, sizes)

    step = functools.partial(with_gradients, layers)
    placed = place(mesh, x), place(mesh, w_in[:, :128], None, "x"), place(mesh, w_out, None, None, "x")
    results, communication = run(step, place(mesh, g), *placed)
    assert communication == {"all-reduce"}
    for result, expected in zip(results, step(g, x, w_in[:, :128], w_out), strict=True):
        assert_close("a result", result, np.asarray(expected, np.float64), 0.01, 0.03)


def by_tokens(frozen):
    x, w_in, w_out, experts, weights, g = moe_operands(1024, 128, 128, 4, 2)
    tokens = jax.P(("data", "model"))
    if not frozen:
        return cb.moe, [x, w_in, w_out, experts, weights], [tokens, jax.P(), jax.P(), tokens, tokens]
    matrices = [cb.fp8.quantize(w, block_2d=True) for w in (w_in, w_out)]

    def step(x, w_in, w_out, experts, weights, g):
        return with_gradients(lambda x, p: cb.moe(x, w_in, w_out, experts, p), g, x, weights)

    return step, [x, *matrices, experts, weights, g], [tokens, jax.P(), jax.P(), tokens, tokens, tokens]


def by_groups(gradient):
    """Each device has two groups, and rows for them."""
    x, w, _, _, _, g = moe_operands(1024, 128, 64, 16, 1)
    spec = jax.P(("data", "model"))

    def local(x, w, sizes, g):
        return with_gradients(lambda x, w: cb.grouped_linear(x, w, sizes), g, x, w)[2 if gradient else 0]

    def function(*operands):
        mesh = jax.typeof(operands[0]).sharding.mesh
        if not mesh.empty:
            return jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec)(*operands)
        whole = jax.vmap(local)(*(each.reshape(8, -1, *each.shape[1:]) for each in operands))
        return whole.reshape(-1, *whole.shape[2:])

    return function, [x, w, np.arange(50, 66, dtype=np.int32), g], [spec] * 4


CASES = {
    "grouped.matmul": lambda: by_groups(False),
    "grouped.outer": lambda: by_groups(True),
    "moe": lambda: by_tokens(False),
    "moe.backward": lambda: by_tokens(True),
}


@pytest.mark.sharded
def test_each_shard_is_a_slice_of_the_whole(device):
    for kind, case in itertools.product(KINDS, CASES.values()):
        check_shards(kind, *case(), tolerance=2.0**-7)
