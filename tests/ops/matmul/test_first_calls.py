"""The products on newly written inputs, in each state of the card."""

import jax.numpy as jnp
import pytest

import cubind as cb
from tests.ops.first_calls import BACKENDS, check_first_call, normal

pytestmark = pytest.mark.gpu


def matmul(m, n, k):
    a, b = (cb.mxfp8.quantize(normal(lines, k, seed=lines)) for lines in (m, n))
    return lambda **options: cb.mxfp8.matmul(a, b, **options), [], False


def projection():
    """The sums of integers are exact. Otherwise their order would decide a rounding that RoPE can magnify."""
    x, w, cos, sin = (normal(rows, 64, seed=seed) for seed, rows in enumerate((8192, 1536, 8192, 8192)))
    return cb.mxfp8.mla_q_projection, [jnp.round(x), jnp.round(w), cos, sin], False


def blockwise(block_2d):
    a, b = (
        cb.fp8.quantize(jnp.round(normal(4096, 256))),
        cb.fp8.quantize(jnp.round(normal(4096, 256, seed=1)), block_2d=block_2d),
    )
    return lambda **options: cb.fp8.matmul(a, b, **options), [], False


CASES = {
    "fp8.matmul": lambda: blockwise(True),
    "fp8.matmul-rows": lambda: blockwise(False),
    "mxfp8.matmul": lambda: matmul(4096, 4096, 64),
    "mxfp8.matmul-skinny": lambda: matmul(16, 16384, 2048),
    "mxfp8.mla_q_projection": projection,
}


@pytest.mark.parametrize("gpu_backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_every_state_of_the_card_gives_the_right_result(name, gpu_backend):
    check_first_call(CASES, name, gpu_backend)
