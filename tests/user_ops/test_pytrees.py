"""Pytrees and None as the inputs and outputs of users' ops, in each framework."""

import collections
import contextlib
import dataclasses
import pickle
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import cubind as cb
from cubind._adapters.torch.private import pytree
from cubind._op.structure import flatten
from tests.support.meshes import KINDS, check_shards
from tests.support.stand_in_driver import take_work
from tests.support.transform_ops import assert_same, launch_over, plans_in, whole_numbers, with_gradients
from tests.support.user_kernels import lower_for_gpu

Pair = collections.namedtuple("Pair", "first second")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    first: object
    second: object


pytree.register_pytree_node(Box, lambda box: ([box.first, box.second], None), lambda parts, _: Box(*parts))


def plain_affine(terms, params, unused=None):
    total = terms[0] + terms[1]
    out = total * params["w"]
    return {"total": total, "out": out if params["shift"] is None else out + params["shift"]}, None


@cb.op(
    outputs=lambda terms, params, unused: ({"total": terms[0], "out": terms[0]}, None),
    reference=plain_affine,
    signature="... n, ... n, ... n, n, -> ... n, ...",
)
def affine(plan, terms, params, unused, outputs, none):
    """Its inputs have an entry each: the terms, the shift, w, and the None."""
    assert unused is none is None
    total, out = outputs["total"], outputs["out"]
    plan.copy(total, terms[0])
    launch_over(plan, "add", out, total, terms[1], out.size)
    launch_over(plan, "weigh", out, params["w"], total, out, out.size, out.shape[-1])
    if params["shift"] is not None:
        launch_over(plan, "add", out, out, params["shift"], out.size)


def affine_forward(terms, params, unused):
    result = affine(terms, params, unused)
    return result, (params, result[0]["total"])


def affine_backward(residuals, cotangent):
    (params, total), (given, none) = residuals, cotangent
    assert none is None
    term = given["total"] + given["out"] * params["w"]
    d_w = (given["out"] * total).reshape(-1, total.shape[-1]).sum(0)
    return (term, term), {"w": d_w, "shift": given["out"]}, None


affine.defvjp(affine_forward, affine_backward)


@cb.op(
    outputs=lambda x, state: [state],
    reference=lambda x, state: [type(state)(state.first + x, state.second + x)],
    signature="... n, ... n -> ... n",
    aliases={1: 0},
)
def advance(plan, x, state, out):
    for each in (out.first, out.second):
        launch_over(plan, "add", x, each, x, x.size)


def arguments(convert, has_shift=True, rows=(4,)):
    a, b, shift, w = map(convert, whole_numbers((*rows, 8), (*rows, 8), (*rows, 8), (8,)))
    return [a, b], {"w": w, "shift": shift if has_shift else None}, None


def to_numpy(tree):
    return jax.tree.map(lambda x: x.detach().cpu().numpy(), tree)


@pytest.mark.parametrize("has_shift", [True, False])
def test_numpy_and_jax(device, has_shift):
    assert_same(affine(*arguments(np.asarray, has_shift)), plain_affine(*arguments(np.asarray, has_shift)))
    inputs = arguments(jnp.asarray, has_shift)
    for transform in (with_gradients, lambda function: jax.jit(with_gradients(function))):
        assert_same(transform(affine)(*inputs), transform(plain_affine)(*inputs))


@pytest.mark.parametrize(("w_axis", "loops"), [(None, False), (0, True)])
def test_vmap(device, for_hopper, w_axis, loops):
    terms, params, _ = arguments(jnp.asarray, rows=(3, 4))
    params["w"] = params["w"] if w_axis is None else terms[0][:, 0]
    axes = [0, None], {"w": w_axis, "shift": 0}, None
    inputs = [terms[0], terms[1][0]], params, None
    assert_same(jax.vmap(affine, axes)(*inputs), jax.vmap(plain_affine, axes)(*inputs))
    assert ("stablehlo.while" in lower_for_gpu(jax.vmap(affine, axes), *inputs)) == loops


@pytest.mark.sharded
@pytest.mark.parametrize("kind", KINDS)
def test_shards_need_no_communication(device, kind):
    terms, params, _ = arguments(np.asarray, rows=(2, 4))
    specs = jax.P("data", "model"), jax.P()
    check_shards(kind, lambda terms, w: affine(terms, {"w": w, "shift": None}, None), (terms, params["w"]), specs)


@pytest.mark.parametrize("has_shift", [True, False])
@pytest.mark.parametrize("way", ["eager", "compile", "vmap"])
def test_pytorch(device, way, has_shift):
    def results(function):
        inputs = arguments(lambda x: torch.tensor(x, device=device, requires_grad=True), has_shift)
        if way == "vmap":
            mapped = torch.vmap(lambda terms, *rest: function(terms, *rest)[0], (0, None, None))
            result = mapped([torch.stack([x, 2 * x]) for x in inputs[0]], *inputs[1:]), None
        else:
            result = function(*inputs)
        loss = (result[0]["out"] ** 2).sum() + (result[0]["total"] ** 2).sum()
        return to_numpy((result, torch.autograd.grad(loss, jax.tree.leaves(inputs))))

    torch.compiler.reset()
    ours = torch.compile(affine, fullgraph=True, backend="aot_eager") if way == "compile" else affine
    assert_same(results(ours), results(plain_affine))


def test_repeats_tell_trees_apart(device):
    for has_shift in (True, False) * 3:
        inputs = arguments(lambda x: torch.tensor(x, device=device), has_shift)
        assert_same(to_numpy(affine(*inputs)), to_numpy(plain_affine(*inputs)))


@pytest.mark.stand_in
def test_a_repeat_runs_no_python_and_gives_the_tree():
    from tests.adapters.torch.pretend_cuda import Pretence

    Pretence()
    inputs = arguments(torch.tensor)
    first, work = affine(*inputs), take_work()
    again = affine._repeats.run(inputs, {})
    assert jax.tree.structure(again) == jax.tree.structure(first)
    assert [each["kind"] for each in take_work()] == [each["kind"] for each in work] == ["copy", *["launch"] * 3]


@pytest.mark.parametrize("cls", [Pair, Box])
@pytest.mark.parametrize("way", ["numpy", "jit", "torch", "compile"])
def test_an_aliased_tree_of_a_class(device, cls, way):
    convert = {"numpy": np.array, "jit": jnp.asarray}.get(way, lambda x: torch.tensor(x, device=device))
    x, first, second = whole_numbers((4, 8), (4, 8), (4, 8))
    state, op = cls(convert(first), convert(second)), advance
    if way in ("jit", "compile"):
        torch.compiler.reset()
        op = jax.jit(op) if way == "jit" else torch.compile(op, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        (result,) = op(convert(x), state)
        assert type(result) is cls
        assert [each.tolist() for each in (result.first, result.second, state.first)] == [
            each.tolist() for each in (first + x, second + x, first)
        ]


@pytest.mark.parametrize("cls", [Pair, Box])
def test_none_inside_a_class_under_torch_compile(cls):
    op = cb.op(outputs=lambda x: x, reference=lambda x: cls(2 * x.first, None))(lambda plan, *operands: None)
    torch.compiler.reset()
    result = torch.compile(op, fullgraph=True, backend="aot_eager")(cls(torch.ones(2), None))
    assert (type(result), result.first.tolist(), result.second) == (cls, [2, 2], None)


def test_a_plan_names_each_array_by_its_path(for_hopper):
    plan = pickle.loads(pickle.dumps(affine)).plan(*arguments(lambda x: cb.Spec(x.shape, x.dtype), has_shift=False))
    assert [*plan.inputs, *plan.outputs] == ["terms.0", "terms.1", "params.w", "outputs.out", "outputs.total"]
    x = jax.ShapeDtypeStruct((4, 8), "float32")
    (lowered,) = plans_in(lower_for_gpu(advance, x, Pair(x, x)))
    assert lowered.aliases() == {1: 0, 2: 1}


def test_check_runs_the_kernels_on_trees(device):
    with cb.emulate() if device == "cpu" else contextlib.nullcontext():
        report = cb.check(affine, *arguments(jnp.asarray), gradients=True)
    assert report, report


def test_trees_flatten_as_in_jax_and_come_back():
    def tree(rng, depth):
        if depth == 0 or rng.random() < 0.3:
            return rng.choice([None, np.float32(rng.random())])
        parts = [tree(rng, depth - 1) for _ in range(rng.randrange(4))]
        two = tree(rng, depth - 1), tree(rng, depth - 1)
        return rng.choice([parts, tuple(parts), dict(zip("zam", parts, strict=False)), Pair(*two), Box(*two)])

    for seed in range(200):
        original = tree(random.Random(seed), 3)
        leaves, structure = flatten(original, "tree")
        assert leaves == jax.tree.leaves(original) == structure.leaves_of(original, "tree")
        assert structure.build(leaves) == original
        assert len(set(structure.names("x"))) == structure.count == sum(structure.slots()) == len(leaves)


X = np.ones(3, np.float32)
ENDLESS = []
ENDLESS.append(ENDLESS)


@pytest.mark.parametrize(
    ("x", "settings", "message"),
    [
        ({"a": X, "b": 2.0}, {}, "x.b is a float; pass a JAX, PyTorch or NumPy array"),
        ({"a": X, 1: X}, {}, "use keys that can be sorted"),
        (ENDLESS, {}, "nested more than 32 deep"),
        ([X, X], {"outputs": lambda x: None}, "give a cubind.Spec"),
        ([X, X], {"reference": lambda x: {"other": x[0]}}, r"has \{'other': \*\} where it needs \{'y': \*\}"),
        ([X, X], {"signature": "n, n, n -> n"}, r"has 3 inputs, but they are \(\(\*, \*\)\)"),
        ([X, X[1:]], {"signature": "n -> n"}, "x.0 has n=3 but x.1 has n=2"),
        ([X, X], {"aliases": {0: 0}}, "output 0, which aliases input 0, has"),
        (X, {"aliases": {0: 0}}, "output 0, which aliases input 0, has"),
    ],
)
def test_bad_trees(x, settings, message):
    settings = {"outputs": lambda x: {"y": cb.Spec(3, "float32")}, "reference": lambda x: {"y": x[0]}} | settings
    with pytest.raises(cb.InvalidArgument, match=message):
        cb.op(**settings)(lambda plan, x, out: None)(x)


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (lambda x: (x[0], None), lambda _, g: (None,), "forward's result has"),
        (lambda x: ({"y": x[0]}, None), lambda _, g: ([g["y"]],), r"backward's result has \(\*\) where it needs"),
        (lambda x: ({"y": x[0]}, None), lambda _, g: ([None, g["y"][1:]],), r"gave x.1 a cotangent of shape \[2\]"),
    ],
)
def test_bad_gradient_rules(forward, backward, message):
    op = cb.op(outputs=lambda x: {"y": x[0]}, reference=lambda x: {"y": x[0]})(lambda plan, x, out: None)
    op.defvjp(forward, backward)
    with pytest.raises(cb.InvalidArgument, match=message):
        jax.grad(lambda x: op(x)["y"].sum())([jnp.ones(3), jnp.ones(3)])
