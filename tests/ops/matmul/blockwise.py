"""Operands of fp8.matmul, and its results in fp64, written from its contract."""

import ml_dtypes
import numpy as np

import cubind as cb
from tests.ops.matmul.checks import put


def random_fp8(rng, shape, block_2d=False, exact=False):
    """If `exact`, small integers with scales of 1/2, 1 and 2, whose sums do not depend on their order."""
    *batch, lines, k = shape
    scale_shape = (*batch, -(-lines // 128) if block_2d else lines, -(-k // 128))
    if exact:
        data, scales = rng.integers(-4, 5, shape), 2.0 ** rng.integers(-1, 2, scale_shape)
    else:
        data, scales = 32 * rng.standard_normal(shape), rng.uniform(-1, 1, scale_shape) / 32
    return cb.fp8.Fp8(data.astype(ml_dtypes.float8_e4m3fn), scales.astype(np.float32), block_2d)


def values(q):
    lines, k = q.data.shape[-2:]
    scales = np.repeat(np.repeat(q.scales, 128 if q.block_2d else 1, -2), 128, -1)[..., :lines, :k]
    return q.data.astype(np.float64) * scales


def assert_blockwise(c, a, b, exact=False):
    """Hopper's tensor cores keep 13 bits of a block's sums."""
    c, a, b = np.asarray(c), values(a), values(b).swapaxes(-1, -2)
    expected = a @ b
    assert c.shape == expected.shape
    if exact:
        np.testing.assert_array_equal(c.astype(np.float32), expected.astype(c.dtype).astype(np.float32))
        return
    bound = 2.0**-9 * (np.abs(a) @ np.abs(b)) + float(ml_dtypes.finfo(c.dtype).eps) * np.abs(expected) + 2.0**-24
    np.testing.assert_array_less(np.abs(c.astype(np.float64) - expected), bound)


def check_blockwise(backend, m, n, k, dtype="bfloat16", tiles=(False, True), batches=((), ()), device="cpu", **options):
    """Exact operands unless `exact=False`. `tiles` and `batches` are a's and b's."""
    rng, exact = np.random.default_rng(m + n + k), options.pop("exact", True)
    a, b = (
        random_fp8(rng, (*batch, x, k), tiled, exact) for x, tiled, batch in zip((m, n), tiles, batches, strict=True)
    )
    if options.pop("shared", False):
        # The rows of b's tiles have one scale, in every third block but for one row.
        b.scales[:] = np.repeat(b.scales[..., ::128, :], 128, -2)[..., :n, :]
        for block in range(0, b.scales.shape[-1], 3):
            b.scales[..., rng.integers(n), block] *= 2
    c = cb.fp8.matmul(*put((a, b), device), dtype, backend=backend, **options)
    assert c.dtype == np.dtype(dtype)
    assert_blockwise(c, a, b, exact)
