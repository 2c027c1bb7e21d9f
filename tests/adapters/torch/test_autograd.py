"""Gradients, torch.vmap and the rest of torch.func."""

import functools
import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import cubind as cb
from cubind._adapters.torch import eager
from tests.adapters.torch.ops import OPS, assert_same, flipped, normal, tensors, with_gradients
from tests.support.transform_ops import launch_over, plain_weighted, weighted
from tests.support.user_kernels import scaled


@pytest.mark.parametrize("name", OPS)
def test_gradients_after_calls_without_them(device, name):
    op, plain, shapes = OPS[name]
    inputs = tensors(device, *shapes)
    op(*inputs)
    for function in (op, op, lambda *xs: checkpoint(op, *xs, use_reentrant=False)):
        assert_same(with_gradients(function, inputs), with_gradients(plain, inputs))


def test_an_unused_output_has_a_zero_cotangent(device):
    op, plain, shapes = OPS["shifted"]
    inputs = tensors(device, *shapes)
    assert_same(with_gradients(lambda x: op(x)[1], inputs), with_gradients(lambda x: plain(x)[1], inputs))


def test_second_derivatives(device):
    def second(function):
        w, x = tensors(device, (8,), (4, 8), requires_grad=True)
        (dx,) = torch.autograd.grad(function(w, x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.sum(), (w, x))

    assert_same(second(weighted), second(plain_weighted))


def test_residuals_of_any_kind(device):
    @cb.op(outputs=lambda x: x, reference=lambda x: x * x)
    def squared(plan, x, out):
        launch_over(plan, "weigh", x, x, x, out, x.size, x.size)

    def forward(x):
        out = squared(x)
        return out, {"out": out, "slope": 2 * x, "sign": 1, "nothing": None}

    squared.defvjp(forward, lambda saved, g: (g * saved["slope"] * saved["sign"],))
    (x,) = tensors(device, (6,), requires_grad=True)
    (dx,) = torch.autograd.grad(squared(x).sum(), x, create_graph=True)
    assert_same(dx, 2 * x)
    with pytest.raises(cb.Unsupported, match="second derivative"):
        dx.sum().backward()

    gc.disable()
    try:
        result = weakref.ref(squared(x))
        assert result() is None, "a saved output must not form a cycle"
    finally:
        gc.enable()


def test_an_input_that_changes_before_backward_is_caught(device):
    w, x = tensors(device, (8,), (4, 8))
    result = weighted(w.requires_grad_(), x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_what_has_no_gradient_says_so_only_when_asked_for_one(device):
    (x,) = tensors(device, (4, 32), requires_grad=True)
    result = scaled(x, factor=2.0)
    with pytest.raises(cb.Unsupported, match="scaled has no gradient"):
        result.sum().backward()
    with pytest.raises(cb.Unsupported, match="has no gradient"):
        torch.func.grad(lambda x: cb.mxfp8.dequantize(cb.mxfp8.quantize(x)).sum())(x)
    plain = x.detach()
    flipped(plain)
    with forward_ad.dual_level(), pytest.raises(cb.Unsupported, match="reverse mode only"):
        flipped(forward_ad.make_dual(plain, plain))


@pytest.mark.parametrize("name", OPS)
def test_vmap_over_any_inputs_and_axes(device, name):
    op, plain, shapes = OPS[name]
    for axes in [(0, 0), (1, 2), (None, 1), (0, None)] if len(shapes) == 2 else [(0,), (2,)]:
        sized = [s if at is None else (*s[:at], 3, *s[at:]) for s, at in zip(shapes, axes, strict=True)]
        inputs = tensors(device, *sized)
        assert_same(*(with_gradients(torch.vmap(function, axes), inputs) for function in (op, plain)))
    nested = tensors(device, *[(2, 3, *shape) for shape in shapes])
    assert_same(torch.vmap(torch.vmap(op))(*nested), torch.vmap(torch.vmap(plain))(*nested))


def test_gradients_for_each_sample_and_jacobians(device):
    w, x = tensors(device, (8,), (3, 4, 8))

    def derivatives(function):
        loss = torch.func.grad(lambda w, x: function(w, x).square().sum(), (0, 1))
        return torch.vmap(loss, (None, 0))(w, x), torch.func.jacrev(function)(w, x[0])

    assert_same(derivatives(weighted), derivatives(plain_weighted))


def test_vmap_of_the_library_ops(device):
    x, q, k, v = normal(device, (3, 40, 64), (3, 1, 64, 2, 64), (1, 64, 2, 64), (1, 64, 2, 64))
    assert_same(torch.vmap(lambda x: cb.mxfp8.quantize(x, "both"))(x), cb.mxfp8.quantize(x, "both"))
    looped = torch.stack([cb.attention(one, k, v) for one in q])
    torch.testing.assert_close(torch.vmap(lambda q: cb.attention(q, k, v))(q), looped)


def test_gradients_of_attention(device):
    inputs = normal(device, *[(2, 2, 96, 64)] * 3)

    def plain(*operands):
        return torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=True)

    actual = with_gradients(lambda q, k, v: cb.attention(q, k, v, causal=True, layout="bhsd"), inputs)
    expected = with_gradients(plain, [x.double() for x in inputs])
    rough = with_gradients(plain, inputs)
    for ours, exact, theirs in zip(
        *([*results, *gradients] for results, gradients in (actual, expected, rough)), strict=True
    ):
        assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max() + 1e-2


def test_the_backward_pass_sees_a_numpy_input_as_it_was():
    q, lengths = torch.randn(1, 8, 2, 8, requires_grad=True), np.array([8], np.int32)
    out = cb.attention(q, q, q, kv_lengths=lengths).sum()
    before = torch.autograd.grad(out, q, retain_graph=True)
    lengths[:] = 2
    assert_same(torch.autograd.grad(out, q), before)


def test_a_cotangent_of_the_wrong_shape_is_not_summed():
    op = cb.op(outputs=lambda x: x, reference=torch.clone)(lambda plan, x, out: None)
    op.defvjp(lambda x: (op(x), None), lambda _, g: (g.expand(3, 4),))
    with pytest.raises(cb.InvalidArgument, match=r"gave x a cotangent of shape \[3, 4\]; give it \[4\]"):
        op(torch.ones(4, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("shape", [(8, 64), (2, 4, 64)])
def test_the_result_of_linear_can_be_changed_in_place(shape):
    x, w = torch.randn(shape), torch.randn(32, 64, requires_grad=True)
    in_place, copied = cb.mxfp8.linear(x, w).relu_(), cb.mxfp8.linear(x, w).relu()
    assert_same(*(torch.autograd.grad(y.sum(), w) for y in (in_place, copied)))


def test_a_repeated_call_runs_the_rule_again_and_lets_the_op_go(device):
    def make():
        @cb.op(outputs=lambda x: x, reference=lambda x: x * x)
        def squared(plan, x, out):
            launch_over(plan, "weigh", x, x, x, out, x.size, x.size)

        squared.defvjp(lambda x: (squared(x), next(slopes)), lambda slope, g: (slope * g,))
        return squared

    op, slopes = make(), iter(range(1, 4))
    (x,) = tensors(device, (6,), requires_grad=True)
    assert [torch.autograd.grad(op(x).sum(), x)[0][0].item() for _ in range(3)] == [1, 2, 3]
    op.defvjp(lambda x: (x * x, None), lambda _, g: (-g,))
    assert [torch.autograd.grad(op(x).sum(), x)[0][0].item() for _ in range(2)] == [-1, -1]

    op, slopes = make(), iter(range(1, 4))
    op(x)
    op = weakref.ref(op)
    gc.collect()
    assert op() is None


def test_repeated_attention_has_the_gradients_of_its_first_call(device):
    def step(q, k, v, sinks):
        out, lse = cb.attention(q, k, v, sinks=sinks, return_lse=True, deterministic=True)
        return *torch.autograd.grad(out.sum() + lse.sum(), (q, k, v, sinks), retain_graph=True), lse, out

    inputs = [*normal(device, *[(2, 37, 2, 64)] * 3), *normal(device, (2,), dtype=torch.float32)]
    inputs = [x.requires_grad_() for x in inputs]
    first, again = step(*inputs), step(*inputs)
    assert type(again[-1].grad_fn) is not type(first[-1].grad_fn)
    assert_same(again, first)
    (dq,) = torch.autograd.grad(again[-1].square().sum(), inputs[0], create_graph=True)
    with pytest.raises(cb.Unsupported, match="first derivatives"):
        dq.sum().backward()
    out = step(*inputs)[-1]
    inputs[1].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_the_checker_finds_a_wrong_rule_after_calls_that_used_it(device):
    @cb.op(outputs=lambda x: x, reference=lambda x: x * x)
    def squared(plan, x, out):
        launch_over(plan, "weigh", x, x, x, out, x.size, x.size)

    squared.defvjp(lambda x: (squared(x), x), lambda x, g: (3 * x * g,))
    (x,) = tensors(device, (6,), requires_grad=True)
    squared(x)
    assert [fault.kind for fault in cb.check(squared, x, gradients=True).faults] == ["gradient"]


def test_a_selective_checkpoint_can_keep_a_library_op(device):
    def policy(context, operator, *arguments, **keywords):
        is_attention = operator is torch.ops.cubind.call.default and arguments[1].startswith("attention:")
        return CheckpointPolicy.MUST_SAVE if is_attention else CheckpointPolicy.PREFER_RECOMPUTE

    def layer(x):
        return cb.attention(x.sin(), x, x, deterministic=True).sin()

    def calls_in_backward(**options):
        out = checkpoint(layer, x, use_reentrant=False, **options)
        with mock.patch.object(eager, "run", wraps=eager.run) as run:
            (dx,) = torch.autograd.grad(out.sum(), x)
        assert_same(dx, torch.autograd.grad(layer(x).sum(), x)[0])
        return [call.args[0].name for call in run.call_args_list if call.args[0].name == "attention"]

    x = normal(device, (2, 37, 2, 64))[0].requires_grad_()
    for kept, expected in ((policy, []), ([], ["attention"])):
        assert calls_in_backward(context_fn=functools.partial(create_selective_checkpoint_contexts, kept)) == expected
