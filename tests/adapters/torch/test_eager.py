"""Eager calls. Each is made twice or more, since a repeat takes a path of its own."""

import concurrent.futures
import copy
import enum

import numpy as np
import pytest
import torch

import cubind as cb
from tests.adapters.torch.ops import OPS, added, assert_same, flipped, normal, plain_flipped, tensors
from tests.ops.cast import reference as mxfp8_reference
from tests.support.stand_in_driver import run_python
from tests.support.transform_ops import launch_over, weighted
from tests.support.user_kernels import scaled


@pytest.mark.parametrize("name", OPS)
def test_equals_the_plain_function(device, name):
    op, plain, shapes = OPS[name]
    for seed in range(3):
        inputs = tensors(device, *shapes, seed=seed)
        assert_same(op(*inputs), plain(*tensors(device, *shapes, seed=seed)))
        assert_same(inputs, tensors(device, *shapes, seed=seed))


def test_repeats_follow_shapes_and_attributes(device):
    random = np.random.default_rng(0)
    for seed in range(60):
        (x,) = tensors(device, [(3,), (3, 1), (1, 3), (), (0, 64), (128, 0)][random.integers(6)], seed=seed)
        factor = [1, 1.0, 2.0, -2.0, np.float32(3)][random.integers(5)]
        assert_same(scaled(x, factor=factor), x * float(factor))


def test_an_attribute_that_changes_in_place_is_seen(device):
    class Sign(enum.Enum):
        PLUS, MINUS = 1.0, -1.0

    def factor(terms, sign):
        return sign.value * sum(terms)

    @cb.op(outputs=lambda x, **_: x, reference=lambda x, **attributes: x * factor(**attributes))
    def times(plan, x, out, *, terms, sign):
        scaled._definition.plan_functions[0](plan, x, out, factor=factor(terms, sign))

    (x,), terms = tensors(device, (5,)), []
    for sign in (Sign.PLUS, Sign.PLUS, Sign.MINUS):
        terms.append(1)
        assert_same(times(x, terms=terms, sign=sign), x * factor(terms, sign))
        assert_same(times(x, terms=terms, sign=Sign.PLUS), x * len(terms))


VIEWS = {
    "transposed": lambda base: base[:4096].view(64, 64).T,
    "gaps": lambda base: base[:8192:2].view(64, 64),
    "expanded": lambda base: base[:64].expand(64, 64),
    "misaligned": lambda base: base[1:4097].view(64, 64),
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_view_works_before_and_after_a_dense_tensor(device, view):
    (base,) = tensors(device, (8192,))
    for _ in range(2):
        for x in (VIEWS[view](base), base[:4096].view(64, 64)):
            assert_same(flipped(x), plain_flipped(x))
        narrow = VIEWS[view](base.bfloat16())
        assert_same(cb.mxfp8.quantize(narrow), cb.mxfp8.quantize(narrow.clone(memory_format=torch.contiguous_format)))


def test_a_lazy_negation_and_a_tensor_of_zeros_are_made_real(device):
    z = torch.tensor([1 + 2j], device=device)
    for _ in range(2):
        assert cb.mxfp8.dequantize(cb.mxfp8.quantize(z.imag)).item() == 2
        assert cb.mxfp8.dequantize(cb.mxfp8.quantize(z.conj().imag)).item() == -2
        assert not cb.mxfp8.dequantize(cb.mxfp8.quantize(torch._efficientzerotensor(32, device=device))).any()


@pytest.mark.parametrize("direction", ["rowwise", "colwise", "both"])
def test_mxfp8_gives_the_reference_bytes(device, direction):
    for seed in range(3):
        (x,) = normal(device, (2, 70, 96), dtype=torch.float32, seed=seed)
        results = cb.mxfp8.quantize(x, direction)
        for q in results if direction == "both" else [results]:
            data, scales = mxfp8_reference.quantize(x.cpu().numpy(), q.direction)[:2]
            assert (q.data.dtype, q.scales.dtype) == (torch.float8_e4m3fn, torch.float8_e8m0fnu)
            np.testing.assert_array_equal(q.data.view(torch.uint8).cpu(), data.view(np.uint8))
            np.testing.assert_array_equal(q.scales.view(torch.uint8).cpu(), scales.view(np.uint8))
            torch.testing.assert_close(cb.mxfp8.dequantize(q, torch.float32), x, rtol=2**-4, atol=1e-3)


def test_a_tensor_passed_twice_is_not_confused_with_two(device):
    q, k, v = normal(device, *[(1, 64, 2, 64)] * 3)
    for operands in [(q, q, q), (q, k, k), (q, k, q), (q, k, v)] * 2:
        expected = torch.nn.functional.scaled_dot_product_attention(*(x.float().transpose(1, 2) for x in operands))
        torch.testing.assert_close(cb.attention(*operands).float(), expected.transpose(1, 2), rtol=0.02, atol=0.02)


def test_a_new_mask_of_the_same_shape_is_used(device):
    q = torch.zeros(1, 128, 1, 64, dtype=torch.bfloat16, device=device)
    k = torch.zeros(1, 256, 1, 64, dtype=torch.bfloat16, device=device)
    v = torch.cat([torch.ones_like(q), 3 * torch.ones_like(q)], 1)
    for blocks, mean in [([True, False], 1), ([False, True], 3), ([True, True], 2)]:
        for mask in (torch.tensor([blocks], device=device), np.array([blocks])):
            assert (cb.attention(q, k, v, cb.BlockMask.from_dense(mask)) == mean).all()


def test_parameters_inference_mode_and_threads(device):
    w, x = tensors(device, (8,), (4, 8))
    for mode in (torch.no_grad, torch.inference_mode) * 2:
        with mode():
            result = weighted(torch.nn.Parameter(w), x)
        assert type(result) is torch.Tensor and not result.requires_grad
        assert_same(result, w * x)
    inputs = [normal(device, (1 + seed % 3, 64), seed=seed)[0] for seed in range(64)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(cb.mxfp8.quantize, inputs))
    assert_same(results, [cb.mxfp8.quantize(x) for x in inputs])


def test_a_repeat_sees_a_change_of_the_settings(device, monkeypatch):
    (x,) = normal(device, (4, 32))
    cb.mxfp8.quantize(x)
    monkeypatch.setenv("CUBIND_BACKEND", "fastest")
    with pytest.raises(cb.InvalidArgument, match="CUBIND_BACKEND=fastest"):
        cb.mxfp8.quantize(x)


def test_a_repeat_runs_no_python_of_the_op(device, monkeypatch):
    (x,) = normal(device, (4, 32))
    first = cb.mxfp8.quantize(x, "both")
    monkeypatch.setattr("cubind._ops.mxfp8.casts._QUANTIZE", None)
    assert_same(cb.mxfp8.quantize(x.clone(), "both"), first)


def test_a_model_that_holds_an_op_can_be_copied():
    model = torch.nn.Module()
    model.op = weighted
    assert copy.deepcopy(model).op is weighted


def test_meta_tensors_give_shapes():
    q = cb.mxfp8.quantize(torch.empty(4, 64, device="meta"))
    assert (q.scales.shape, q.scales.device.type) == ((4, 2), "meta")


def test_bad_inputs_are_named(device):
    import jax.numpy as jnp

    @cb.op(outputs=lambda x: x)
    def only_gpu(plan, x, out):
        launch_over(plan, "flip", x, x, out, x.size)

    (x,) = tensors(device, (4, 8))
    with pytest.raises(cb.InvalidArgument, match="x is a JAX array but total is a PyTorch tensor"):
        added(jnp.ones((4, 8)), x)
    with pytest.raises(cb.InvalidArgument, match=r"inputs are on \S+ and meta"):
        added(x, x.to("meta"))
    with pytest.raises(cb.InvalidArgument, match="factor is a Tensor, but it is a static attribute"):
        scaled(x, factor=x[0, 0])
    with pytest.raises(cb.InvalidArgument, match="sparse or nested"):
        flipped(x.cpu().to_sparse())
    with pytest.raises(cb.Unsupported, match="only a GPU kernel"):
        only_gpu(x.cpu())
    for reference in (jnp.exp, lambda x: jnp.exp(x)):  # The first raises from C++, with no frame of its own.
        for_jax = cb.op(outputs=lambda x: x, reference=reference)(lambda plan, x, out: plan.copy(x, out))
        with pytest.raises((cb.InvalidArgument, TypeError), match="reference gets the caller's kind of arrays"):
            for_jax(x.cpu())


def test_an_eager_call_loads_neither_the_compiler_nor_jax():
    program = """
        import sys, cubind
        assert "torch" not in sys.modules
        import torch
        cubind.mxfp8.quantize(torch.ones(32))
        assert "torch._dynamo" not in sys.modules and "jax" not in sys.modules
        assert "libtorch" not in open(cubind._core.__file__, errors="ignore").read()
    """
    run_python(program)
