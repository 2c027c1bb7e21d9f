"""mxfp8.linear and its gradient, in JAX and PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import cubind as cb
from tests.ops.matmul.checks import Factor, assert_layer, assert_product


def inputs(tokens=(2, 48), n=80, k=112):
    """Scales vary along both axes, so that a block in the wrong direction shows."""
    rng = np.random.default_rng(0)

    def draw(*shape):
        scales = 2.0 ** rng.integers(-8, 8, shape[-1]) * 2.0 ** rng.integers(-8, 8, (*shape[:-1], 1))
        return (rng.standard_normal(shape) * scales).astype(np.float32)

    return draw(*tokens, k).astype("bfloat16"), draw(n, k), draw(*tokens, n).astype("bfloat16")


def to_torch(array, device):
    return torch.tensor(array.astype(np.float32), dtype=getattr(torch, array.dtype.name), device=device)


def to_numpy(tensor):
    return tensor.detach().float().cpu().numpy().astype(str(tensor.dtype).removeprefix("torch."))


def test_each_product_quantizes_along_its_own_contraction(backend):
    x, w, g = inputs()

    @jax.jit
    def step(x, w, g):
        y, pull_back = jax.vjp(lambda x, w: cb.mxfp8.linear(x, w, backend=backend), x, w)
        return y, *pull_back(g)

    y, dx, dw = step(x, w, g)
    assert (y.shape, dx.shape, dw.shape) == (g.shape, x.shape, w.shape)
    assert_layer(x, w, g, y, dx, dw)


def test_only_mxfp8_is_kept_for_the_backward_pass():
    x, w, _ = inputs()
    kept = jax.eval_shape(lambda x, w: jax.tree.leaves(jax.vjp(cb.mxfp8.linear, x, w)[1]), x, w)
    assert sorted((array.shape, array.dtype.name) for array in kept) == [
        ((3, 112), "float8_e8m0fnu"),
        ((3, 112), "float8_e8m0fnu"),
        ((80, 112), "float8_e4m3fn"),
        ((96, 112), "float8_e4m3fn"),
    ]


@pytest.mark.parametrize("scale_layout", ["plain", "swizzled"])
def test_quantized_weights_are_frozen_and_give_dx(device, scale_layout):
    x, w, g = inputs()
    q = cb.mxfp8.quantize(jnp.asarray(w), scale_layout=scale_layout)
    assert_layer(x, w, g, y=jax.jit(cb.mxfp8.linear)(x, q))
    (dx,) = jax.jit(lambda x, q: jax.vjp(lambda x: cb.mxfp8.linear(x, q), x)[1](g))(x, q)
    tensor = to_torch(x, device).requires_grad_()
    cb.mxfp8.linear(tensor, cb.mxfp8.quantize(to_torch(w, device))).backward(to_torch(g, device))
    for result in (dx, to_numpy(tensor.grad)):
        assert_product(result, g.astype(np.float64), Factor.of(w).values().T, "bfloat16")


def test_numpy_vectors_and_empty_batches():
    x, w, g = inputs(tokens=())
    y = cb.mxfp8.linear(x, w)
    assert isinstance(y, np.ndarray) and y.shape == (80,)
    assert_layer(x, w, g, y)
    x, w, g = inputs(tokens=(2, 0))
    dx, dw = jax.jit(jax.grad(lambda x, w: cb.mxfp8.linear(x, w).sum(), (0, 1)))(x, w)
    assert dx.shape == x.shape and dw.shape == w.shape and not dw.any()


def test_gradients_for_each_example_under_checkpoint():
    x, w, g = inputs()
    loss = jax.checkpoint(lambda w, x, g: (cb.mxfp8.linear(x, w) * g).astype(np.float32).sum())
    dws = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))(w, x, g)
    for entry in range(2):
        assert_layer(x[entry], w, g[entry], dw=dws[entry])


@pytest.mark.parametrize("trained", ["x", "w", "xw"])
def test_pytorch_keeps_only_what_the_gradients_need(device, trained):
    x, w, g = inputs()
    tensors = [to_torch(array, device).requires_grad_(name in trained) for name, array in (("x", x), ("w", w))]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = cb.mxfp8.linear(*tensors)
    assert [tensor.dtype for tensor in saved] == [torch.float8_e4m3fn, torch.float8_e8m0fnu] * len(trained)
    y.backward(to_torch(g, device))
    assert [tensor.grad is not None for tensor in tensors] == [name in trained for name in "xw"]
    assert_layer(x, w, g, to_numpy(y), *(None if t.grad is None else to_numpy(t.grad) for t in tensors))


def test_pytorch_inference_repeats(device):
    x, w, g = inputs()
    q = cb.mxfp8.quantize(to_torch(w, device))
    for values in (x, -x, x):
        assert_layer(values, w, g, y=to_numpy(cb.mxfp8.linear(to_torch(values, device), q)))


def test_torch_compile_and_torch_func():
    x, w, g = inputs()
    tensors = [to_torch(array, "cpu").requires_grad_() for array in (x, w)]
    y = torch.compile(lambda x, w: cb.mxfp8.linear(x, w), fullgraph=True, backend="aot_eager")(*tensors)
    assert_layer(x, w, g, *map(to_numpy, (y, *torch.autograd.grad(y, tensors, to_torch(g, "cpu")))))
    gradient = torch.func.grad(lambda w, x, g: (cb.mxfp8.linear(x, w) * g).float().sum())
    dws = torch.vmap(gradient, (None, 0, 0))(*(to_torch(array, "cpu") for array in (w, x, g)))
    assert_layer(x[1], w, g[1], dw=to_numpy(dws[1]))


def test_errors_name_the_operand_and_the_way_out():
    x, w, _ = inputs()
    for arguments, message in [
        ((x, w.T), r"x is \[2, 48, 112\] and w is \[112, 80\]; pass x \[..., k\] and w \[n, k\]"),
        ((x, w[None]), "pass x"),
        ((x, w.astype(np.int32)), "w is int32; convert it to one of"),
        ((cb.mxfp8.quantize(x), w), "x is a Mxfp8"),
        ((x, cb.mxfp8.quantize(w, "colwise")), "w is colwise; quantize it rowwise"),
    ]:
        with pytest.raises(cb.InvalidArgument, match=f"mxfp8.linear: .*{message}"):
            cb.mxfp8.linear(*arguments)
    q = cb.mxfp8.quantize(w)
    for weights, options, message in [
        (w, {"backend": "fast"}, 'backend is "fast"'),
        (w, {"backend": "tuned"}, 'backend="tuned" takes arrays on a GPU'),
        (w, {"config": {"stages": 1}}, "config sets stages to 1"),
        (cb.mxfp8.Mxfp8(q.data, q.scales[:2]), {}, r"w\.scales is .*, but w\.data"),
        (cb.mxfp8.Mxfp8(q.data, q.scales, "rowwise", "odd"), {}, r'w\.scale_layout is "odd"'),
    ]:
        with pytest.raises(cb.Error, match=f"^mxfp8.linear: {message}"):
            cb.mxfp8.linear(x, weights, **options)
    with pytest.raises(cb.Unsupported, match=r"use mxfp8\.linear"):
        jax.grad(lambda w: cb.mxfp8.dequantize(cb.mxfp8.quantize(w)).sum())(w)


@pytest.mark.parametrize("shape", [(64,), (8, 64), (2, 8, 64)])
def test_it_has_no_single_plan(shape):
    with pytest.raises(cb.Unsupported, match="linear is 2 ops"):
        cb.mxfp8.linear.plan(cb.Spec(shape, "bfloat16"), cb.Spec((32, 64), "bfloat16"))
