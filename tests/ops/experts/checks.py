"""Random operands for grouped_linear and moe, and comparisons of results and gradients with the reference."""

import functools

import jax
import numpy as np

import cubind as cb
from tests.ops.experts import reference

MOE_RESULTS = ("y", "dx", "dw_in", "dw_out", "dp")


def normal(rng, *shape, dtype="bfloat16", scale=1.0):
    return (rng.standard_normal(shape, np.float32) * scale).astype(dtype)


def uneven(rng, rows, columns, dtype):
    """Rows and blocks differ in size, so that a wrong scale shows."""
    factors = 2.0 ** (rng.integers(-1, 2, (rows, 1)) + np.arange(columns) // 128 % 2)
    return normal(rng, rows, columns, dtype=dtype, scale=factors)


def matrices(rng, count, rows, columns, dtype):
    factors = 2.0 ** (np.arange(count)[:, None, None] % 2 - np.arange(rows)[:, None] // 128 % 2)
    return normal(rng, count, rows, columns, dtype=dtype, scale=factors / np.sqrt(4 * columns + 1))


def assert_close(name, actual, expected, overall=4e-3, worst=2.0**-6):
    """`worst` is a share of the largest value in the element's row, or in its matrix if there are several."""
    actual = np.asarray(actual).astype(np.float64)
    assert actual.shape == expected.shape, name
    largest = np.abs(expected).max(tuple(range(1, expected.ndim)), keepdims=True, initial=0)
    wrong = ~(np.abs(actual - expected) <= worst * largest)
    at = tuple(np.argwhere(wrong)[:1].ravel().tolist())
    assert not wrong.any(), f"{name}{list(at)} is {actual[at]}, not {expected[at]}; {wrong.sum()} are wrong"
    error = np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-300)
    assert error <= overall, f"{name} is off by {error:.2%} overall"


def with_gradients(function, g, *primals):
    y, pull_back = jax.vjp(function, *map(jax.numpy.asarray, primals))
    return y, *pull_back(jax.numpy.asarray(g))


def check_grouped(backend, sizes, m, n, k, format=None, dtype="bfloat16", w_dtype=None, config=None, seed=0):
    """The rows that are left over hold NaN."""
    rng, sizes = np.random.default_rng(seed), np.asarray(sizes, np.int32)
    x, g, w = uneven(rng, m, k, dtype), uneven(rng, m, n, dtype), matrices(rng, len(sizes), n, k, dtype)
    end = reference.groups(sizes, m)[-1].stop
    x[end:] = g[end:] = np.nan
    layer = functools.partial(cb.grouped_linear, group_sizes=sizes, format=format, backend=backend, config=config)
    results = with_gradients(layer, g, x, w.astype(w_dtype or dtype))
    assert [result.dtype for result in results] == [dtype, dtype, w_dtype or dtype]
    expected = reference.grouped_linear(x, w, sizes, g, format is not None)
    for name, *pair in zip(("y", "dx", "dw"), results, expected, strict=True):
        assert_close(name, *pair)


def moe_operands(t, d, h, count, top_k, dtype="bfloat16", p_dtype="float32", seed=0):
    """x, w_in, w_out, experts, weights and a cotangent. Some pairs have no expert, and a weight that is NaN."""
    rng = np.random.default_rng(seed)
    popularity = rng.exponential(size=count + 2) * np.r_[0.2, np.ones(count), 0.2]
    experts = rng.choice(np.arange(-1, count + 1, dtype=np.int32), (t, top_k), p=popularity / popularity.sum())
    weights = np.where((experts >= 0) & (experts < count), rng.uniform(0.2, 1, (t, top_k)), np.nan).astype(p_dtype)
    w_in, w_out = matrices(rng, count, 2 * h, d, dtype), matrices(rng, count, d, h, dtype)
    return uneven(rng, t, d, dtype), w_in, w_out, experts, weights, uneven(rng, t, d, dtype)


def run_moe(operands, **options):
    x, w_in, w_out, experts, weights, g = operands
    return with_gradients(lambda *wide: cb.moe(*wide[:3], experts, wide[3], **options), g, x, w_in, w_out, weights)


def assert_moe(results, operands, activation="silu", format=None):
    """A sum that rounds the other way can move an element of fp8 by a step, which is up to an eighth of it."""
    limits = (0.015, 0.14) if format else (5e-3, 0.03)
    expected = reference.moe(*operands, activation, format is not None)
    for name, result, wanted in zip(MOE_RESULTS, results, expected, strict=False):
        if name == "dp":
            assert not np.asarray(result)[wanted == 0].any()
            result, wanted = np.asarray(result)[None], wanted[None]
        assert_close(name, result, wanted, *limits)


def check_moe(backend, t, d, h, count, top_k, format=None, activation="silu", config=None, **choices):
    operands = moe_operands(t, d, h, count, top_k, **choices)
    results = run_moe(operands, activation=activation, format=format, backend=backend, config=config)
    assert_moe(results, operands, activation, format)
