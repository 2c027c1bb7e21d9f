"""The grouped products and the layer of experts in float64, from docs/guides/experts.md."""

import numpy as np

from tests.ops.cast.fused_reference import activate
from tests.ops.fp8.reference import shared


def rounded(values, dtype):
    return np.asarray(values, np.float32).astype(dtype).astype(np.float64)


def quantized(values, rows=1, shares=False):
    """What blockwise fp8 makes of a matrix, in blocks of `rows` x 128 with powers of two as scales."""
    height, width = values.shape
    padded = np.pad(values, ((0, -height % rows), (0, -width % 128)))
    blocks = padded.reshape(len(padded) // rows, rows, padded.shape[1] // 128, 128)
    maxima = np.abs(blocks).max((1, 3))
    maxima = shared(maxima) if shares and maxima.size else maxima
    scales = 2.0 ** np.ceil(np.log2(np.maximum(maxima / 448, 2.0**-127)))[:, None, :, None]
    return (rounded(blocks / scales, "float8_e4m3fn") * scales).reshape(padded.shape)[:height, :width]


def product(a, b, fp8, b_rows=128):
    """a times the transpose of b."""
    a, b = (np.asarray(each, np.float64) for each in (a, b))
    return quantized(a) @ quantized(b, b_rows, shares=b_rows == 1).T if fp8 else a @ b.T


def groups(sizes, m):
    ends = np.minimum(np.cumsum(np.clip(np.asarray(sizes, np.int64), 0, m)), m)
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def grouped_linear(x, w, sizes, g, fp8):
    """y, dx and dw."""
    y, dx, dw = np.zeros(g.shape), np.zeros(x.shape), np.zeros(w.shape)
    for group, rows in enumerate(groups(sizes, len(x))):
        y[rows] = product(x[rows], w[group], fp8)
        dx[rows] = product(g[rows], w[group].T, fp8)
        dw[group] = product(g[rows].T, x[rows].T, fp8, 1)
    return y, dx, dw


def moe(x, w_in, w_out, experts, weights, g, activation, fp8):
    """y, and the gradients of x, w_in, w_out and weights."""
    y, dx, dw_in, dw_out, dp = (np.zeros(each.shape) for each in (x, x, w_in, w_out, weights))
    for expert in range(len(w_in)):
        tokens, slots = np.nonzero(experts == expert)
        p = weights[tokens, slots, None].astype(np.float64)
        u, w = np.split(rounded(product(x[tokens], w_in[expert], fp8), x.dtype), 2, axis=1)
        value, slope = activate(None if activation == "none" else activation, u)
        a = value * w
        np.add.at(y, tokens, p * rounded(product(rounded(a, x.dtype), w_out[expert], fp8), x.dtype))

        d = rounded(product(g[tokens], w_out[expert].T, fp8), x.dtype)
        dp[tokens, slots] = (d * a).sum(axis=1)
        d_hidden = rounded(np.concatenate([slope * w * p * d, value * p * d], axis=1), x.dtype)
        dw_out[expert] = product(g[tokens].T, rounded(p * a, x.dtype).T, fp8, 1)
        dw_in[expert] = product(d_hidden.T, x[tokens].T, fp8, 1)
        np.add.at(dx, tokens, rounded(product(d_hidden, w_in[expert].T, fp8), x.dtype))
    return y, dx, dw_in, dw_out, dp
