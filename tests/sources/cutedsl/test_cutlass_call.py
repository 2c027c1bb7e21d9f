"""`cutlass_call`, and what it shares with `op`. The tests marked `saves` compile all that the GPU's tests run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import DictKey, SequenceKey

import cubind as cb
from cubind._sources.cutedsl.packing import Packer
from cubind.cutedsl import TensorSpec, cutlass_call
from tests.sources.cutedsl.programs import needs_dsl, relayout
from tests.support.lowering import lower
from tests.support.saved import needs_dsl_or_saved
from tests.support.transform_ops import assert_same, plans_in, whole_numbers

pytestmark = needs_dsl_or_saved

ALONE = pytest.mark.own_process  # A bad tensor map would spoil the context for the other tests.
F4 = jnp.float4_e2m1fn
X = jax.ShapeDtypeStruct((40,), "float32")


def call(name, outputs, **options):
    return cutlass_call(f"tests.sources.cutedsl.more_launchers:{name}", output_shape_dtype=outputs, **options)


def trees(a, b, c):
    outputs = {"all": a, "none": None, "some": a}
    return call("add_trees", outputs, input_spec=([None, (0,)], {"a": None, "z": None}, None))(
        [a, b], {"z": c, "a": a}, None
    )


trees_op = cb.cutedsl.op(
    "tests.sources.cutedsl.more_launchers:add_trees",
    outputs=lambda pair, named, absent: {"all": pair[0], "none": None, "some": pair[0]},
    input_spec=[[None, TensorSpec(static=True)], TensorSpec(divisibility=8), None],
)


def by_position(x, total):
    return call("add_to_state", [{"total": total}], input_output_aliases={1: 0})(x, {"total": total}), total


def by_path(x, total):
    aliases = {(SequenceKey(1), DictKey("total")): (SequenceKey(0), DictKey("total"))}
    return call("add_to_state", {"copy": x, "total": total}, input_output_aliases=aliases)(x, {"total": total})


def column_major(x):
    return call("copy_bytes", x, input_spec=TensorSpec(layout=(0, 1)), types=("Float32", "Float32"))(x)


def four_bits(x):
    """Its input is packed down the columns, and its output along the rows."""
    outputs, types = jax.ShapeDtypeStruct(x.shape[::-1], F4), ("Float4E2M1FN",) * 2
    return call("copy_bytes", outputs, input_spec=TensorSpec(layout=(0, 1)), types=types)(x.astype(F4)).astype(x.dtype)


def as_bytes(x):
    outputs = jax.ShapeDtypeStruct((x.size // 2,), "uint8")
    return call("copy_bytes", outputs, types=("Float4E2M1FN", "Int8"))(x.astype(F4))


def packed_by_hand(x):
    codes = x.astype(F4).view(np.uint8)
    return codes[0::2] | codes[1::2] << 4


def truths(x):
    return call("copy_bytes", jax.ShapeDtypeStruct(x.shape, "uint8"), types=("Boolean", "Int8"))(x > 0)


def mapped(method, name="add"):
    def function(x, y):
        return call(name, x, vmap_method=method, use_static_tensors=True, input_spec=[(0,), None])(x, y)

    return jax.vmap(function, (0, None))


def scattered(x):
    return call("scatter_tiles", x)(x, jnp.array([16, 0, 8], jnp.int32))


def no_kernel(x):
    return call("do_nothing", x, input_output_aliases={0: 0})(x + 1)


def scalars(x, y):
    return call("add", x, offset=3.0, allow_cuda_graph=False)(x, y)


def sums(a, b, c):
    return {"all": a + b + c, "none": None, "some": a + b}


# Each function, what it must give, and the shapes of its inputs.
CASES = {
    "trees": (trees, sums, [(40,)] * 3),
    "trees of an op": (lambda a, b, c: trees_op([a, b], {"z": c, "a": a}, None), sums, [(40,)] * 3),
    "alias by position": (by_position, lambda x, total: ([{"total": x + total}], total), [(40,)] * 2),
    "alias by path": (by_path, lambda x, total: {"copy": x, "total": x + total}, [(40,)] * 2),
    "pointer": (call("copy_from_pointer", X, input_spec=TensorSpec(cast="pointer")), lambda x: x, [(40,)]),
    "layout": (column_major, lambda x: x.T.reshape(x.shape), [(6, 10)]),
    "four bits": (four_bits, lambda x: x.T, [(6, 10)]),
    "order of four bits": (as_bytes, packed_by_hand, [(40,)]),
    "bool": (truths, lambda x: (x > 0).astype(np.uint8), [(40,)]),
    "vmap that loops": (mapped(None), np.add, [(3, 40), (40,)]),
    "broadcast_all": (mapped("broadcast_all"), np.add, [(3, 40), (40,)]),
    "expand_dims": (mapped("expand_dims", "add_with_size_one"), np.add, [(3, 40), (40,)]),
    "workspace": (scattered, lambda x: np.roll(x, -8, 0), [(24, 32)]),
    "experimental": (call("negate_experimentally", X), np.negative, [(40,)]),
    "no kernel": (no_kernel, lambda x: x + 1, [(40,)]),
    "no graph": (scalars, lambda x, y: x + y + 3, [()] * 2),
}


@functools.cache
def lowered(name):
    function, _, shapes = CASES[name]
    return lower(function, *whole_numbers(*shapes))


@pytest.mark.saves
@pytest.mark.parametrize("name", CASES)
def test_lowers_to_one_plan(name, for_hopper):
    (plan,) = plans_in(lowered(name))
    assert plan.step_count() == 1, "no layout costs a copy"
    assert plan.scratch_bytes() == ([32768] if name == "workspace" else [])
    assert len(plan.aliases()) == (name.startswith("alias") or name == "no kernel")
    assert ("stablehlo.while" in lowered(name)) == (name == "vmap that loops")
    assert ("@cubind_unrecorded_plan_v1" in lowered(name)) == (name == "no graph")


@pytest.mark.gpu
@pytest.mark.parametrize("name", [pytest.param(name, marks=ALONE if name == "workspace" else ()) for name in CASES])
def test_results_and_replays(name):
    function, reference, shapes = CASES[name]
    function = jax.jit(function)
    for seed in range(3):
        inputs = [np.asarray(x) for x in whole_numbers(*shapes, seed=seed)]
        assert_same(function(*inputs), reference(*inputs))


@needs_dsl
def test_xla_is_told_the_layouts(for_hopper):
    assert "operand_layouts = [dense<[0, 1]>" in lowered("layout")
    text = lower(relayout, np.ones((3, 5, 7), np.float32))
    assert "operand_layouts = [dense<[0, 2, 1]>" in text and "result_layouts = [dense<[1, 0, 2]>" in text
    steps = [str(relayout.plan(cb.Spec(shape, "float32"))).count("gather<") for shape in [(3, 5, 7), (1, 1, 7)]]
    assert [plan.step_count() for plan in plans_in(text)] == [1] and steps[0] > steps[1] == 0


@pytest.mark.parametrize("dtype", [F4, jnp.int4])
def test_four_bits_are_packed_along_the_innermost_axis_with_the_first_lowest(device, dtype):
    x = whole_numbers((6, 10))[0].astype(dtype)
    packer = Packer(x, TensorSpec(layout=(0, 1)), "x")
    packed, codes = jax.jit(packer.pack)(x), x.view(np.uint8) & 15
    assert_same(packed, codes[0::2] | codes[1::2] << 4)
    assert_same(jax.jit(packer.unpack)(packed).astype("float32"), x.astype("float32"))


def exported_repeat():
    def repeat(x):
        return call("repeat_twice", jax.ShapeDtypeStruct((2 * x.size,), x.dtype))(x)

    checks = cb.cutedsl.get_export_disabled_safety_checks()
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
    return jax.export.export(jax.jit(repeat), platforms=["cuda"], disabled_checks=checks)(x).serialize()


@pytest.mark.saves
def test_an_output_may_have_a_symbolic_size_of_its_own(for_hopper):
    assert str(jax.export.deserialize(exported_repeat()).out_avals[0].shape) == "(2*n,)"


@pytest.mark.gpu
def test_an_exported_call_runs_on_any_size():
    program = jax.export.deserialize(exported_repeat())
    for x in whole_numbers((5,), (300,)):
        assert_same(program.call(x), np.tile(x, 2))


def add_scalar(x, offset):
    return call("add_scalar", x, input_spec=[None, TensorSpec(cast="scalar")])(x, offset)


def on_host(value):
    scalar = jnp.float32(value)
    return jax.device_put(scalar, scalar.sharding.with_memory_kind("pinned_host"))


@pytest.mark.saves
def test_a_scalar_is_read_only_from_the_host_and_never_in_a_graph(for_hopper):
    assert "@cubind_unrecorded_plan_v1" in lower(add_scalar, X, on_host(1))
    with pytest.raises(cb.InvalidArgument, match="input 1 is read on the host, but it is on the device"):
        lower(add_scalar, X, np.float32(1))


@pytest.mark.gpu
@pytest.mark.own_process
def test_each_call_reads_its_scalar():
    (x,), function = whole_numbers((40,)), jax.jit(add_scalar)
    for value in range(4):
        assert_same(function(x, jax.block_until_ready(on_host(value))), x + value)


@needs_dsl
def test_casts_take_the_dsls_own_classes(for_hopper):
    import cutlass
    import cutlass.jax
    from cutlass import cute

    def traced(cast):
        return lower(call("add_scalar", X, input_spec=[None, cutlass.jax.TensorSpec(cast=cast)]), X, on_host(1))

    assert traced(cutlass.Float32) == traced(cute.Numeric) != traced(lambda value: value + 1)
    with pytest.raises(cb.InvalidArgument, match="float32 scalar is cast to Int32"):
        traced(cutlass.Int32)
    assert plans_in(lower(call("copy_from_pointer", X, input_spec=TensorSpec(cast=cute.Pointer)), X))
    assert cb.cutedsl.jax_to_cutlass_dtype(F4) is cutlass.Float4E2M1FN
    assert cb.cutedsl.cutlass_to_jax_dtype(cutlass.BFloat16) == jnp.bfloat16


@needs_dsl
@pytest.mark.parametrize("has_side_effect", [True, False])
def test_a_side_effect_keeps_an_unused_call(for_hopper, has_side_effect):
    def function(x):
        call("do_nothing", (), has_side_effect=has_side_effect)(x)
        return x

    assert (
        ("has_side_effect = true" in lower(function, X)) == ("cubind_plan_v1" in lower(function, X)) == has_side_effect
    )


@needs_dsl
def test_only_the_drop_in_takes_a_launcher_with_no_kernel(for_hopper):
    with pytest.raises(cb.InvalidArgument, match="launches no kernel"):
        cb.cutedsl.op("tests.sources.cutedsl.more_launchers:do_nothing", outputs=lambda x: x).plan(X)


def test_a_gradient_is_refused():
    with pytest.raises(cb.Unsupported, match=r"wrap the call in jax\.custom_vjp"):
        jax.eval_shape(jax.grad(lambda x: call("add", x)(x).sum()), X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": None}, "output_shape_dtype is missing"),
        ({"outputs": (3, 4)}, "pass jax.ShapeDtypeStructs"),
        ({"outputs": jax.ShapeDtypeStruct((3,), F4)}, "make its innermost size even"),
        ({"vmap_method": "legacy"}, "vmap_method is 'legacy'"),
        ({"ffi_call_target": "mine"}, "Plans have their own"),
        ({"compile_options": 2}, "compile_options is 2"),
        ({"input_spec": [None] * 3}, "has 3 entries for 1 tensors"),
        ({"input_spec": [None, TensorSpec()]}, "None for an absent one"),
        ({"input_spec": "row"}, "pass a TensorSpec"),
        ({"input_spec": [(0,)], "input_mode": [(0,)]}, "older name"),
        ({"input_spec": TensorSpec(layout=(0, 1))}, r"list each of \[0\] once"),
        ({"input_spec": TensorSpec(cast=3)}, "has the cast 3"),
        ({"input_spec": TensorSpec(cast="scalar")}, "pass a scalar"),
        ({"input_spec": TensorSpec(element_type="int4")}, "pass uint8"),
        ({"outputs": jax.ShapeDtypeStruct((), "int32"), "output_spec": TensorSpec(cast="scalar")}, "is written"),
        ({"input_output_aliases": [0]}, "pass a dict"),
        ({"input_output_aliases": {0: 1}}, "there is no 1"),
        ({"input_output_aliases": {1: 0}}, "pair up equal trees"),
        ({"input_output_aliases": {0: 0, (SequenceKey(0),): (SequenceKey(0),)}}, "name each array once"),
        ({"outputs": jax.ShapeDtypeStruct((40,), "int32"), "input_output_aliases": {0: 0}}, "same shape, dtype"),
    ],
)
def test_bad_input(for_hopper, options, message):
    with pytest.raises(cb.InvalidArgument, match=message):
        lower(call("add", **{"outputs": X} | options), X, None)
