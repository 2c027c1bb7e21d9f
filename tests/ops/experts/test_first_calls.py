"""The grouped ops on newly written inputs, in each state of the card."""

import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from tests.ops.experts.checks import moe_operands
from tests.ops.first_calls import BACKENDS, check_first_call, normal

pytestmark = pytest.mark.gpu


def grouped(format, gradients):
    sizes = jnp.asarray(np.random.default_rng(0).integers(0, 200, 300), "int32")
    arrays = [normal(32768, 64), normal(300, 128, 64, seed=1)]
    return lambda x, w, **options: cb.grouped_linear(x, w, sizes, format, **options), arrays, gradients


def layer(format, gradients):
    x, w_in, w_out, experts, p, _ = map(jnp.asarray, moe_operands(8192, 64, 128, 100, 4))

    def function(x, w_in, w_out, p, **options):
        return cb.moe(x, w_in, w_out, experts, p, format=format, config={"fuse": 1}, **options)

    return function, [x, w_in, w_out, jnp.nan_to_num(p)], gradients


CASES = {
    "grouped.matmul": lambda: grouped("e4m3", False),
    "grouped.outer": lambda: grouped(None, True),
    "moe": lambda: layer(None, False),
    "moe.backward": lambda: layer(None, True),
    "moe.backward-fp8": lambda: layer("e4m3", True),
}


@pytest.mark.parametrize("gpu_backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_every_state_of_the_card_gives_the_right_result(name, gpu_backend):
    check_first_call(CASES, name, gpu_backend)
