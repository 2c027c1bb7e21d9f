"""The reference of merge_attention and its gradients in NumPy, written from its docstring."""

import ml_dtypes
import numpy as np
from numpy.testing import assert_allclose

import cubind as cb
from cubind._op.library import LibraryOp


def random_parts(shape=(3, 2, 5, 3, 24), dtype=ml_dtypes.bfloat16, seed=0):
    """outs and lses. Some parts are empty and hold NaN, and the first row has no other."""
    rng = np.random.default_rng(seed)
    lses = (4 * rng.standard_normal(shape[:-1]) + 300).astype(np.float32)
    lses[rng.random(lses.shape) < 0.2] = lses[:, ..., 0, 0] = -np.inf
    outs = np.where(np.isfinite(lses)[..., None], rng.standard_normal(shape), np.nan).astype(dtype)
    return outs, lses.swapaxes(-1, -2).copy()


def reference(outs, lses, d_out, d_lse):
    """out and lse, and the gradients of outs and lses."""
    lses = lses.astype(float).swapaxes(-1, -2)
    outs = np.where(np.isfinite(lses)[..., None], outs.astype(float), 0)
    lse = np.logaddexp.reduce(lses)
    weights = np.exp(lses - np.where(np.isfinite(lse), lse, 0))
    out = (weights[..., None] * outs).sum(0)
    d_lses = weights * (d_lse.swapaxes(-1, -2) + (d_out.astype(float) * (outs - out)).sum(-1))
    return out, lse.swapaxes(-1, -2), weights[..., None] * d_out.astype(float), d_lses.swapaxes(-1, -2)


def cotangents(outs, lses):
    rng = np.random.default_rng(1)
    return tuple(rng.standard_normal(x.shape[1:]).astype(x.dtype) for x in (outs, lses))


def assert_close(results, expected):
    for got, want in zip(results, expected, strict=True):
        assert_allclose(np.asarray(got).astype(float), want, rtol=float(ml_dtypes.finfo(got.dtype).eps), atol=2e-5)


def check_parts(backend, **choices):
    outs, lses = random_parts(**choices)
    d_out, d_lse = cotangents(outs, lses)
    operands = {"outs": outs, "lses": lses, "d_out": d_out, "d_lse": d_lse}
    gradients = LibraryOp("merge_attention_backward")(operands, {}, backend)
    assert_close((*cb.merge_attention(outs, lses, backend=backend), *gradients), reference(*operands.values()))


def check_merge(backend):
    for dim in (72, 5):
        check_parts(backend, shape=(3, 2, 5, 3, dim))
