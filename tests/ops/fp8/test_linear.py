"""fp8.linear and its gradient, in JAX and PyTorch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import cubind as cb
from tests.ops.cast.fused_checks import normal
from tests.ops.fp8 import reference
from tests.ops.fp8.checks import assert_layer
from tests.ops.matmul import test_linear as of_mxfp8
from tests.ops.matmul.blockwise import assert_blockwise
from tests.ops.matmul.test_linear import to_numpy, to_torch

inputs = functools.partial(of_mxfp8.inputs, tokens=(2, 150), n=144, k=272)


def both_passes(layer, g, *operands):
    @jax.jit
    def step(g, *operands):
        y, pull_back = jax.vjp(layer, *operands)
        return y, *pull_back(g)

    return jax.device_get(step(g, *operands))


def assert_close(actual, expected, share=0.06):
    """Two casts leave an error of 4%."""
    actual, expected = (np.asarray(array, np.float32) for array in (actual, expected))
    assert actual.shape == expected.shape and np.linalg.norm(actual - expected) < share * np.linalg.norm(expected)


@pytest.mark.parametrize("sizes", [{}, {"tokens": (131,), "n": 77, "k": 130}], ids=["aligned", "odd"])
def test_each_product_quantizes_along_its_own_contraction(backend, sizes):
    x, w, g = inputs(**sizes)
    assert_layer(x, w, g, *both_passes(functools.partial(cb.fp8.linear, backend=backend), g, x, w))


def test_only_fp8_is_kept_for_the_backward_pass():
    x, w, _ = inputs()
    kept = jax.eval_shape(lambda x, w: jax.tree.leaves(jax.vjp(cb.fp8.linear, x, w)[1]), x, w)
    assert sorted((array.shape, array.dtype.name) for array in kept) == [
        ((3, 2), "float32"),
        ((272, 3), "float32"),
        ((272, 144), "float8_e4m3fn"),
        ((272, 304), "float8_e4m3fn"),
    ]


@pytest.mark.parametrize("block_2d", [True, False])
def test_a_checkpoints_weights_give_dx(device, block_2d):
    x, w, g = inputs()
    q = reference.quantize(w, block_2d, "none")
    frozen = jax.device_put(q)
    y, dx = both_passes(lambda x: cb.fp8.linear(x, frozen), g, x)
    turned = reference.quantize(w.T, True, "none") if block_2d else reference.quantize(reference.dequantize(q).T, True)
    x, g = x.reshape(300, -1), g.reshape(300, -1)
    assert_blockwise(y.reshape(g.shape), reference.quantize(x), q)
    assert_blockwise(dx.reshape(x.shape), reference.quantize(g), turned)


@pytest.mark.parametrize("special", [np.inf, np.nan])
def test_a_diverged_operand_shows_in_every_result_that_sums_it(device, special):
    for spoilt in range(3):
        x, w, g = operands = [1e-4 * normal((256, 256), "float32", seed) for seed in range(3)]
        operands[spoilt][3, 200] = special
        y, dx, dw = both_passes(cb.fp8.linear, g, x, w)
        for line in [(y[3], dw[:, 200]), (y[:, 3], dx[:, 200]), (dx[3], dw[200])][spoilt]:
            assert np.isnan(line).all()


def swiglu(x, w):
    u, v = jnp.split(x, 2, -1)
    return (jax.nn.silu(u) * v) @ w.T


def normalized(kind, x, w, gamma, beta=0):
    x = x - x.mean(-1, keepdims=True) if kind == "layer" else x
    return (x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gamma + beta) @ w.T


def with_norm(kind, x, w, gamma, beta=None):
    return cb.fp8.linear(x, w, norm=kind, gamma=gamma, beta=beta)


FUSED = {
    "swiglu": (functools.partial(cb.fp8.linear, activation="silu", gated=True), swiglu, 2, 0),
    "gelu": (functools.partial(cb.fp8.linear, activation="gelu"), lambda x, w: jax.nn.gelu(x) @ w.T, 1, 0),
    "rms": (functools.partial(with_norm, "rms"), functools.partial(normalized, "rms"), 1, 1),
    "layer": (functools.partial(with_norm, "layer"), functools.partial(normalized, "layer"), 1, 2),
}


@pytest.mark.parametrize("name", FUSED)
def test_what_is_fused_has_gradients_in_both_frameworks(device, name):
    ours, plain, halves, parameters = FUSED[name]
    shapes = (2, 72, 144), (2, 72, 256 * halves), (144, 256), *[(256,)] * parameters
    g, *operands = (normal(shape, "float32", seed) + (seed == 1) for seed, shape in enumerate(shapes))
    results = both_passes(ours, g, *operands)
    for result, expected in zip(results, both_passes(plain, g, *operands), strict=True):
        assert_close(result, expected)
    tensors = [to_torch(array, device).requires_grad_() for array in operands]
    y = ours(*tensors)
    for tensor, result in zip((y, *torch.autograd.grad(y, tensors, to_torch(g, device))), results, strict=True):
        assert_close(to_numpy(tensor), result, 1e-4)


@pytest.mark.parametrize("trained", ["x", "w", "xw"])
def test_pytorch_keeps_only_what_the_gradients_need(device, trained):
    x, w, g = inputs()
    tensors = [to_torch(array, device).requires_grad_(name in trained) for name, array in (("x", x), ("w", w))]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = cb.fp8.linear(*tensors)
    assert [tensor.dtype for tensor in saved] == [torch.float8_e4m3fn, torch.float32] * len(trained)
    y.backward(to_torch(g, device))
    assert_layer(x, w, g, to_numpy(y), *(None if t.grad is None else to_numpy(t.grad) for t in tensors))


def test_torch_compile_with_trained_and_frozen_weights():
    x, w, g = inputs()
    tensors = [to_torch(array, "cpu").requires_grad_() for array in (x, w)]
    layer = torch.compile(lambda x, w: cb.fp8.linear(x, w), fullgraph=True, backend="aot_eager")
    y = layer(*tensors)
    assert_layer(x, w, g, *map(to_numpy, (y, *torch.autograd.grad(y, tensors, to_torch(g, "cpu")))))
    y = layer(tensors[0], cb.fp8.quantize(tensors[1].detach(), block_2d=True))
    assert_layer(x, w, g, *map(to_numpy, (y, *torch.autograd.grad(y, tensors[0], to_torch(g, "cpu")))))


def test_vectors_empty_batches_and_gradients_for_each_example():
    x, w, g = inputs(tokens=())
    assert_layer(x, w, g, cb.fp8.linear(x, w))
    x, w, g = inputs(tokens=(2, 0))
    _, dx, dw = both_passes(cb.fp8.linear, g, x, w)
    assert dx.shape == x.shape and dw.shape == w.shape and not dw.any()
    x, w, g = inputs()
    loss = jax.checkpoint(lambda w, x, g: (cb.fp8.linear(x, w) * g).astype(np.float32).sum())
    assert_layer(x[1], w, g[1], dw=jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))(w, x, g)[1])


def test_errors_name_the_operand_and_the_way_out():
    x, w, _ = inputs()
    q = cb.fp8.quantize(w)
    for arguments, options, message in [
        ((x, w.T), {}, r"pass x \[..., k\] and w \[n, k\]"),
        ((x, w), {"activation": "silu", "gated": True}, r"pass x \[..., 2 \* k\]"),
        ((x, w), {"activation": "tanh"}, 'activation is "tanh"'),
        ((q, w), {}, "x is an Fp8; pass the wide array"),
        ((x, cb.fp8.Fp8(q.data, q.scales, True)), {}, r"w\.scales is .*, but w\.data"),
        ((x, w), {"norm": "rms"}, "gamma is missing"),
        ((x, w), {"gamma": w[0]}, "but no norm"),
        ((x, w), {"norm": "rms", "gamma": w[:, 0]}, "gamma"),
        ((x, w), {"norm": "rms", "gamma": w[0], "activation": "relu"}, "fuse one of them"),
    ]:
        with pytest.raises(cb.InvalidArgument, match=f"^fp8.linear: .*{message}"):
            cb.fp8.linear(*arguments, **options)
    with pytest.raises(cb.Unsupported, match=r"use fp8\.linear"):
        jax.grad(lambda w: cb.fp8.dequantize(cb.fp8.quantize(w)).sum())(w)
