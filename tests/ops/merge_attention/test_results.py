"""merge_attention against its reference, and against attention over all the keys."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cubind as cb
from tests.ops.merge_attention.checks import assert_close, cotangents, random_parts, reference


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3, 2, 50, 3, 128), ml_dtypes.bfloat16), ((40, 7, 2, 5), np.float16), ((1, 2, 9, 1, 520), np.float32)],
)
def test_results_and_gradients_in_jax(device, shape, dtype):
    parts = random_parts(shape, dtype)
    results, pull_back = jax.vjp(cb.merge_attention, *map(jnp.asarray, parts))
    assert_close((*results, *pull_back(cotangents(*parts))), reference(*parts, *cotangents(*parts)))


def test_results_and_gradients_in_pytorch_with_heads_first(device):
    torch = pytest.importorskip("torch")
    parts = random_parts(dtype=np.float16)
    outs, lses, d_out, d_lse = (torch.from_numpy(x).to(device) for x in (*parts, *cotangents(*parts)))
    out, lse = cb.merge_attention(outs.requires_grad_().transpose(2, 3), lses.requires_grad_(), layout="bhsd")
    results = out.transpose(1, 2), lse
    results += torch.autograd.grad(results, (outs, lses), (d_out, d_lse))
    assert_close([x.detach().cpu().numpy() for x in results], reference(*parts, *cotangents(*parts)))


def test_vmap(device):
    entries = [random_parts(seed=seed) for seed in range(2)]
    results = jax.vmap(cb.merge_attention)(*map(jnp.stack, zip(*entries, strict=True)))
    for parts, *own in zip(entries, *results, strict=True):
        assert_close(own, reference(*parts, *cotangents(*parts))[:2])


def test_parts_of_the_keys_give_attention_over_them_all():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 30, 3, 8), np.float32)
    parts = [cb.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in np.split(np.arange(30), [4, 4, 21])]
    merged = cb.merge_attention(*map(np.stack, zip(*parts, strict=True)))
    for got, want in zip(merged, cb.attention(q, k, v, return_lse=True), strict=True):
        assert_allclose(got, want, atol=1e-5)


def test_an_infinite_lse_takes_all_the_weight_and_nan_spreads(device):
    lses = jnp.array([[[np.inf, np.nan]], [[3, -np.inf]]])
    out, lse = cb.merge_attention(jnp.arange(1.0, 5).reshape(2, 2, 1, 1), lses)
    assert_array_equal(out.ravel(), [1, np.nan])
    assert_array_equal(lse.ravel(), [np.inf, np.nan])


def test_no_parts_give_an_empty_result(device):
    out, lse = cb.merge_attention(jnp.zeros((0, 2, 3, 8)), jnp.zeros((0, 3, 2)))
    assert not out.any() and (lse == -np.inf).all()


@pytest.mark.parametrize(
    ("lses", "message"),
    [((3, 2, 5, 3), "outs has heads=3 but lses has heads=5"), ((3, 3, 5), r"must be \[parts, batch, heads, q_len\]")],
)
def test_bad_input_is_named(lses, message):
    with pytest.raises(cb.InvalidArgument, match=f"^merge_attention.*{message}"):
        cb.merge_attention(random_parts()[0], np.zeros(lses, np.float32))
