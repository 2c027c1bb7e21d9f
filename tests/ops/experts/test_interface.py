"""The layers under each framework's transformations, what they keep, and what they refuse."""

import functools
import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from cubind._adapters.frameworks import like, to_host
from tests import ROOT
from tests.ops.experts.checks import assert_moe, moe_operands, run_moe, with_gradients

FORMATS = pytest.mark.parametrize("format", [None, "e4m3"])
SHAPE = (210, 272, 256, 5, 3)


def in_torch(operands, device):
    torch = pytest.importorskip("torch")
    return torch, [like(each, torch.empty(0, device=device)) for each in operands]


@pytest.mark.parametrize(("format", "compiled"), [(None, False), ("e4m3", True)])
def test_pytorch(device, format, compiled):
    operands = moe_operands(*SHAPE)
    torch, (x, w_in, w_out, experts, weights, g) = in_torch(operands, device)
    leaves = [each.requires_grad_() for each in (x, w_in, w_out, weights)]
    layer = functools.partial(cb.moe, format=format)
    layer = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    for _ in range(2):
        y = layer(x, w_in, w_out, experts.long(), weights)
        assert_moe([to_host(each) for each in (y, *torch.autograd.grad(y, leaves, g))], operands, format=format)
    with torch.no_grad():
        assert torch.equal(layer(x, w_in, w_out, experts, weights), y)


@FORMATS
def test_pytorch_computes_only_the_gradients_that_it_needs(device, format):
    torch, (*wide, experts, weights, g) = in_torch(moe_operands(*SHAPE), device)
    sizes = torch.tensor([100, 0, 3, 50, 7], device=device)

    def gradient(trained, wanted):
        x, w_in, w_out = leaves = [each.detach().requires_grad_(at in wanted) for at, each in enumerate(wide)]
        y = cb.moe(x, w_in, w_out, experts, weights, format=format) + cb.grouped_linear(x, w_in, sizes, format)[:, :272]
        return torch.autograd.grad(y, leaves[trained], g)[0]

    for trained in range(3):
        assert torch.equal(gradient(trained, {trained}), gradient(trained, {0, 1, 2}))


@pytest.mark.parametrize("learned", [(), (1,), (2,)])
def test_jax_computes_only_the_gradients_that_are_asked_for(learned):
    *operands, _ = moe_operands(20, 16, 8, 4, 2)

    def gradients(places):
        return jax.jit(jax.grad(lambda *each: jax.checkpoint(cb.moe)(*each).sum(), (0, *places)))

    call = re.search(
        r"custom_call @cubind_cpu_v1.*moe\.backward.*-> (.*)", gradients(learned).lower(*operands).as_text()
    )
    assert call[1].count("tensor<") == 2 + len(learned)
    every = gradients((1, 2))(*operands)
    for place, result in zip((0, *learned), gradients(learned)(*operands), strict=True):
        np.testing.assert_array_equal(result, every[place])


def test_int64_does_not_wrap(device):
    torch, (x, w_in, w_out, experts, weights, _) = in_torch(moe_operands(*SHAPE), device)
    assert not cb.moe(x, w_in, w_out, experts.long() + 2**32, weights).any()
    whole, huge = (torch.tensor([0, size, size, 0, 0], device=device) for size in (210, 2**62))
    assert torch.equal(cb.grouped_linear(x, w_in, huge), cb.grouped_linear(x, w_in, whole))


@FORMATS
def test_the_backward_pass_keeps_only_hidden_besides_the_inputs(format):
    x, w_in, w_out, experts, weights, _ = map(jnp.asarray, moe_operands(*SHAPE))
    _, pull_back = jax.vjp(lambda *wide: cb.moe(*wide[:3], experts, wide[3], format=format), x, w_in, w_out, weights)
    kept = sorted((leaf.shape, leaf.dtype.name) for leaf in jax.tree.leaves(pull_back))
    inputs = [(each.shape, each.dtype.name) for each in (x, w_in, w_out, experts, weights)]
    assert kept == sorted([*inputs, ((210, 3, 512), "bfloat16")])


@FORMATS
def test_vmap(backend, format):
    def both(x, w_in, w_out, experts, weights, g, sizes):
        def grouped(x, w):
            return cb.grouped_linear(x, w, sizes, format, backend=backend)

        layer = run_moe((x, w_in, w_out, experts, weights, g), format=format, backend=backend)
        return *layer, *with_gradients(grouped, jnp.tile(g, 2)[:, :512], x, w_in)

    sizes = np.array([[100, 0, 3, 50, 7], [0, 129, 1, 0, 200]], np.int32)
    entries = [(*moe_operands(*SHAPE, seed=seed), sizes[seed]) for seed in range(2)]
    mapped = jax.vmap(both)(*map(np.stack, zip(*entries, strict=True)))
    for at, entry in enumerate(entries):
        for result, expected in zip(mapped, both(*entry), strict=True):
            expected = np.asarray(expected, np.float32)
            np.testing.assert_allclose(np.asarray(result[at], np.float32), expected, atol=1e-4 * abs(expected).max())


def test_an_exported_layer_takes_any_number_of_tokens(device):
    x, w_in, w_out, experts, weights, _ = operands = moe_operands(*SHAPE)
    (t,) = jax.export.symbolic_shape("t")
    specs = [
        jax.ShapeDtypeStruct((t, *each.shape[1:]) if each.ndim == 2 else each.shape, each.dtype) for each in operands
    ]
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in cb.XLA_TARGETS]
    exported = jax.export.export(jax.jit(cb.moe), disabled_checks=checks)(*specs[:5])
    assert_moe([exported.call(x, w_in, w_out, experts, weights)], operands)


def zeros(*shape, dtype="bfloat16"):
    return np.zeros(shape, dtype)


FROZEN = cb.fp8.Fp8(zeros(3, 32, 24, dtype="float8_e4m3fn"), zeros(3, 2, 1, dtype="float32"), block_2d=True)
ROUTING = {"experts": zeros(4, 2, dtype="int32"), "weights": zeros(4, 2)}
SOUND = {
    "moe": {"x": zeros(4, 24), "w_in": zeros(3, 32, 24), "w_out": zeros(3, 24, 16), **ROUTING},
    "grouped_linear": {"x": zeros(4, 24), "w": zeros(3, 32, 24), "group_sizes": zeros(3, dtype="int32")},
}


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("moe", {"x": zeros(4, 24, dtype="float32")}, "x is float32; cast it to bfloat16 or float16"),
        ("moe", {"x": zeros(2, 2, 24)}, "x is [2, 2, 24]; reshape it"),
        ("moe", {"w_in": zeros(3, 16, 24)}, "w_in must have twice the h of w_out"),
        ("moe", {"w_out": zeros(3, 16, 24)}, "x has d=24 but w_out has d=16; w_in is [e, 2h, d]"),
        ("moe", {"w_out": zeros(24, 16), "format": "e4m3"}, "w_out is [24, 16]; pass a matrix for each expert"),
        ("moe", {"w_in": FROZEN}, "w_in.scales is float32[3, 2, 1], but"),
        ("moe", {"experts": zeros(4, 2)}, "experts is bfloat16[4, 2]; cast it to int32 or int64"),
        ("moe", {"weights": zeros(4, 3)}, "experts has top_k=2 but weights has top_k=3"),
        ("moe", {"activation": "swish"}, 'activation is "swish"; pass one of "silu"'),
        ("moe", {"format": "e5m2"}, "format is 'e5m2'; pass \"e4m3\""),
        ("grouped_linear", {"w": zeros(3, 24, 32)}, "x has k=24 but w has k=32; w is [e, n, k]"),
        ("grouped_linear", {"w": FROZEN.data}, "w is float8_e4m3fn; cast it"),
        ("grouped_linear", {"w": cb.fp8.Fp8(FROZEN.data, FROZEN.scales)}, "quantize the weights with block_2d=True"),
        ("grouped_linear", {"group_sizes": [1, 2, 1]}, "group_sizes is a list"),
        ("grouped_linear", {"group_sizes": zeros(2, dtype="int32")}, "w has e=3 but group_sizes has e=2"),
        ("grouped_linear", {"w": zeros(0, 8, 24), "group_sizes": zeros(0, dtype="int32")}, "there are no groups"),
        ("grouped_linear", {"w": zeros(65537, 0, 24), "group_sizes": zeros(65537, dtype="int32")}, "65536 groups"),
    ],
)
def test_errors(op, changes, message):
    with pytest.raises(cb.InvalidArgument, match=f"^{op}: .*{re.escape(message)}"):
        getattr(cb, op)(**SOUND[op] | changes)


@pytest.mark.long
def test_the_training_script_runs():
    bf16, fp8 = runpy.run_path(str(ROOT / "benchmarks" / "fp8_training.py"))["main"](
        ["--steps=10", "--batch=2", "--layers=1", "--seeds=1"]
    )
    assert bf16 != fp8 and bf16 < np.log(256)
