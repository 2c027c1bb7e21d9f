"""Blockwise fp8's casts on newly written inputs, in each state of the card."""

import functools

import pytest

import cubind as cb
from cubind._ops.fp8.casts import transposed
from cubind._ops.fp8.linear import activation_gradient
from tests.ops.cast.test_first_calls import cast
from tests.ops.first_calls import check_first_call, normal

pytestmark = pytest.mark.gpu

X = (4096, 640)


def of_tiles(function):
    return functools.partial(function, cb.fp8.quantize(normal(*X), block_2d=True)), [], False


CASES = {
    "fp8.quantize": lambda: cast(cb.fp8.quantize, X, direction="both"),
    "fp8.quantize_gradient": lambda: cast(cb.fp8.quantize_gradient, X, X, activation="relu", direction="both"),
    "fp8.activation_gradient": lambda: cast(activation_gradient, X, X, activation="relu", gated=False),
    "fp8.quantize_norm": lambda: cast(cb.fp8.quantize_norm, X, X[1:], direction="both"),
    "fp8.dequantize": lambda: of_tiles(cb.fp8.dequantize),
    "fp8.transpose": lambda: of_tiles(transposed),
    "fp8.to_mxfp8": lambda: of_tiles(cb.fp8.to_mxfp8),
    "fp8.from_mxfp8": lambda: (functools.partial(cb.fp8.from_mxfp8, cb.mxfp8.quantize(normal(*X))), [], False),
}


@pytest.mark.parametrize(("name", "gpu_backend"), [*((name, "tuned") for name in CASES), ("fp8.quantize", "portable")])
def test_every_state_of_the_card_gives_the_right_result(name, gpu_backend):
    check_first_call(CASES, name, gpu_backend)
