"""Products with few rows, products that cast their first operand, and MXFP8 operands that bf16 cannot hold."""

import numpy as np

import cubind as cb
from cubind._ops.fp8 import products as fp8_products
from cubind._ops.mxfp8 import products as mxfp8_products
from tests.ops.cast.checks import as_bytes
from tests.ops.matmul import blockwise
from tests.ops.matmul.checks import Factor, assert_product, put


def wide_rows(rng, shape, dtype):
    """Runs of 16 differ in size, so that a scale from a wrong part of a row shows."""
    sizes = np.repeat(2.0 ** rng.integers(-5, 3, (*shape[:-1], -(-shape[-1] // 16))), 16, -1)[..., : shape[-1]]
    return (rng.standard_normal(shape) * sizes).astype(dtype)


def check_cast_to_fp8(backend, m, n, k, dtype="bfloat16", tiled=True, batch=(), device="cpu", config=None):
    """A line of b picks one term, so the result shows each element of the cast exactly."""
    rng = np.random.default_rng(m + n + k)
    a, b = wide_rows(rng, (*batch, m, k), dtype), blockwise.random_fp8(rng, (n, k), tiled)
    picked = min(n // 2, k)
    b.data[:picked] = np.eye(k, dtype=np.float32)[rng.permutation(k)[:picked]]
    c = fp8_products.cast_and_matmul(*put((a, b), device), "float32", backend=backend, config=config)
    q = cb.fp8.quantize(a, backend="cpu")
    blockwise.assert_blockwise(c, q, b)
    np.testing.assert_allclose(np.asarray(c)[..., :picked], blockwise.values(q) @ blockwise.values(b)[:picked].T, 1e-6)


def check_cast_to_mxfp8(backend, m, n, k, dtype="bfloat16", layout="plain", batch=(), device="cpu", config=None):
    rng = np.random.default_rng(m + n + k)
    a, b = wide_rows(rng, (*batch, m, k), dtype), Factor.random(rng, (n, k), codes=(112, 124))
    operands = put(a, device), b.on(device, "rowwise", layout)
    c = mxfp8_products.cast_and_matmul(*operands, dtype, backend=backend, config=config)
    assert_product(c, Factor.of(a).values(), b.values(), dtype)


def extreme_operands(rng, m, n, k, format="e4m3"):
    """Each kind of line that is shifted meets each other kind. k is at least 160."""
    a, b = (Factor.random(rng, (lines, k), format, codes=(118, 128)) for lines in (m, n))
    for factor in (a, b):
        factor.codes[1, 2] = 0  # One tiny block.
        factor.codes[2] = rng.integers(0, 4, factor.codes.shape[1])
        factor.codes[3] = rng.integers(150, 160, factor.codes.shape[1])
        factor.codes[4, -1] = 170  # A line of the skinny kernel makes room for it late.
        factor.elements[5], factor.codes[5] = 0, 0
        factor.codes[6, 1] = 255
        as_bytes(factor.elements)[7, 40] = 0x7F if format == "e4m3" else 0x7C
    # Each of these loses a block that meets the largest of the other.
    a.codes[8], b.codes[8] = 100, 100
    a.codes[8, 3:5], b.codes[8, 3:5] = (240, 4), (4, 240)
    for factor, other in ((a, slice(128, 160)), (b, slice(96, 128))):
        factor.elements[3:5, other] = 0  # Their products with those would overflow.
    return a, b


def check_extremes(backend, m, n, k, format="e4m3", direction="rowwise", device="cpu", config=None):
    a, b = extreme_operands(np.random.default_rng(0), m, n, k, format)
    c = cb.mxfp8.matmul(a.on(device, direction), b.on(device, direction), "float32", backend=backend, config=config)
    assert_product(c, a.values(), b.values())
