"""Blockwise fp8's casts and conversions, byte for byte."""

import pickle

import jax
import numpy as np
import pytest

import cubind as cb
from tests.ops.cast.checks import LAYOUTS, WIDE_TYPES, as_bytes
from tests.ops.cast.fused_checks import normal
from tests.ops.cast.fused_reference import ACTIVATIONS
from tests.ops.fp8 import checks, reference
from tests.ops.matmul.checks import put

DIRECTIONS = ("rowwise", "transposed", "both")


def pick(rng, values):
    return values[rng.integers(len(values))]


def random_shape(rng):
    sides = (1, 7, 100, 127, 128, 129, 136, 144, 256, 300, 384, 1040)
    return (*pick(rng, [(), (), (2,)]), pick(rng, sides[:-1]), pick(rng, sides))


@pytest.mark.parametrize(
    ("values", "rounding", "scale_bits", "data"),
    [
        ([448, 1, 2**-9, 2**-10, 3 * 2**-10], "rceil", 0x3F800000, "7E 38 01 00 02"),
        ([500, 1, -0.3], "rceil", 0x40000000, "78 30 A2"),
        ([500, 1, -0.3], "none", 0x3F8EDB6E, "7E 36 A9"),
        ([0.0, -0.0], "rceil", 0x00400000, "00 80"),
        ([2.0**-126, 0.0], "none", 0x00800000, "38 00"),
        ([np.nan, 448], "rceil", 0x3F800000, "7F 7E"),
        ([np.inf, 1], "rceil", 0x7F000000, "7E 00"),
        ([np.inf, 1], "none", 0x7F800000, "7F 00"),
    ],
)
def test_known_bytes(backend, device, values, rounding, scale_bits, data):
    x = np.zeros(128, np.float32)
    x[: len(values)] = values
    q = cb.fp8.quantize(put(x, device), rounding=rounding, backend=backend)
    assert np.asarray(q.scales).view(np.uint32).tolist() == [scale_bits]
    assert as_bytes(q.data)[: len(values)].tobytes() == bytes.fromhex(data)


@pytest.mark.parametrize("seed", range(9))
def test_random_casts(backend, device, seed):
    rng = np.random.default_rng(seed)
    shape, dtype, block_2d = random_shape(rng), WIDE_TYPES[seed // 3], pick(rng, (False, False, True))
    options = {"direction": DIRECTIONS[seed % 3], "block_2d": block_2d, "rounding": pick(rng, ("rceil", "none"))}
    checks.check_quantize(backend, shape, dtype, device, **options)
    if seed % 3 == 0:
        checks.check_dequantize(backend, shape, dtype, device, seed % 2 == 1)


@pytest.mark.parametrize("seed", range(6))
def test_random_activations(backend, device, seed):
    rng = np.random.default_rng(seed)
    form = pick(rng, ACTIVATIONS), seed % 3 > 0, seed % 2 == 1
    dtype = pick(rng, ("bfloat16", *WIDE_TYPES))
    checks.check_activation(backend, random_shape(rng), *form, dtype, device, direction=pick(rng, DIRECTIONS))


@pytest.mark.parametrize("half", [5, 136, 256, 2736])
def test_a_block_may_straddle_the_halves_of_a_gated_gradient(backend, device, half):
    checks.check_activation(backend, (144, half), "relu", True, True, device=device, direction="both")
    checks.check_wide_gradient(backend, (33, half), True, device=device)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_transposed_blocks_of_an_input_share_a_scale_where_they_can(backend, device, dtype):
    checks.check_shared_scales(backend, dtype, device)


def test_the_most_shared_memory_that_a_cast_takes(backend, device):
    checks.check_activation(backend, (130, 131), "relu", False, True, "float32", device, direction="both")


@pytest.mark.parametrize(
    ("shape", "kind", "direction"), [((2, 130, 1032), "rms", "both"), ((40, 4096), "layer", "rowwise")]
)
def test_norms(backend, device, shape, kind, direction):
    checks.check_norm(backend, shape, kind, device=device, direction=direction)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config", [{"turns_scales": 1, "thread_rows": 4}, {"staged": 1, "prefetch_mb": 2, "store_hint": 1}]
)
def test_knobs_change_no_byte(device, config):
    checks.check_quantize("tuned", (2, 720, 1040), device=device, config=config, direction="both")


@pytest.mark.parametrize(
    ("shape", "scale_layout"), list(zip([(2, 144, 264), (131, 301), (256, 128)], LAYOUTS, strict=True))
)
def test_conversions(backend, device, shape, scale_layout):
    checks.check_conversions(backend, shape, scale_layout, device, block_2d=scale_layout != "padded")


@pytest.mark.parametrize(("shift", "data"), [(1, "76 31 06 04 04"), (8, "3E 02 00 00 00")])
def test_known_shifts(shift, data):
    elements, codes = np.zeros(128, np.uint8), np.array([120, 120 + shift, 0, 0], np.uint8)
    elements[:5] = list(bytes.fromhex("7E 39 0B 09 08"))
    q = cb.fp8.from_mxfp8(cb.mxfp8.Mxfp8(elements.view(reference.E4M3), codes.view("float8_e8m0fnu")))
    assert as_bytes(q.data)[:5].tobytes() == bytes.fromhex(data) and q.scales.tolist() == [2.0 ** (shift - 7)]


def test_mxfp8_shares_the_data_and_shows_a_scale_that_it_cannot_hold():
    x = normal((5, 200))
    q = cb.fp8.quantize(x)
    mx = cb.fp8.to_mxfp8(q)
    assert mx.data is q.data
    np.testing.assert_array_equal(cb.mxfp8.dequantize(mx), cb.fp8.dequantize(q))
    checks.assert_same_fp8(cb.fp8.from_mxfp8(mx), q)
    assert np.isnan(cb.mxfp8.dequantize(cb.fp8.to_mxfp8(cb.fp8.quantize(x, rounding="none")))).mean() > 0.8


@pytest.mark.parametrize("shape", [(0, 130), (130, 0), (0, 3, 5)])
def test_empty_arrays(shape):
    checks.check_quantize("cpu", shape, direction="both")


def test_it_is_a_pytree_under_vmap_and_pickles_by_its_public_name():
    x = normal((3, 130, 140))
    q = jax.jit(jax.vmap(lambda x: cb.fp8.quantize(x, "transposed", block_2d=True)))(x)
    checks.assert_cast_of(q, x, direction="transposed", block_2d=True)
    assert b"cubind._" not in pickle.dumps(jax.device_get(q))


def test_errors_name_the_operand_and_the_way_out():
    x = normal((130, 256))
    q, mx = cb.fp8.quantize(x), cb.mxfp8.quantize(x)
    for call, message in [
        (lambda: cb.fp8.quantize(x, "colwise"), 'direction is "colwise"'),
        (lambda: cb.fp8.quantize(x, rounding="floor"), 'rounding is "floor"'),
        (lambda: cb.fp8.quantize(x[0], "both"), "x is bfloat16"),
        (lambda: cb.fp8.dequantize(cb.fp8.Fp8(q.data, q.scales, True)), r"needs float32\[2, 2\]; check the block_2d"),
        (lambda: cb.fp8.dequantize(cb.fp8.Fp8(q.data, q.scales.astype("bfloat16"))), "scales is bfloat16"),
        (lambda: cb.fp8.dequantize(mx), "q is a Mxfp8; pass one Fp8"),
        (lambda: cb.fp8.to_mxfp8(mx), "q is a Mxfp8; pass one Fp8"),
        (lambda: cb.fp8.from_mxfp8(cb.mxfp8.quantize(x, "colwise")), "quantize it rowwise"),
        (lambda: cb.fp8.from_mxfp8(cb.mxfp8.quantize(x, format="e5m2")), "data is float8_e5m2"),
        (lambda: cb.fp8.from_mxfp8(cb.mxfp8.Mxfp8(mx.data, mx.scales, "rowwise", "padded")), "check the scale_layout"),
    ]:
        with pytest.raises(cb.InvalidArgument, match=f"^fp8.*{message}"):
            call()
