"""Results and gradients of grouped_linear and moe, against the reference."""

import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from tests.ops.experts import reference
from tests.ops.experts.checks import (
    assert_close,
    assert_moe,
    check_grouped,
    check_moe,
    matrices,
    moe_operands,
    run_moe,
    uneven,
    with_gradients,
)

FORMATS = pytest.mark.parametrize("format", [None, "e4m3"])
SIZES = {
    "beside a block": [1, 127, 129, 0, 128],
    "one has every row": [0, 0, 400, 0, 0],
    "all empty": [0, 0, 0, 0, 0],
    "negative and too large": [-5, 130, -(2**31), 2**31 - 1, 2**31 - 1],
}


@FORMATS
def test_groups_of_any_size(backend, format):
    for sizes in SIZES.values():
        check_grouped(backend, sizes, 400, 144, 272, format)


@FORMATS
def test_transposed_weights_give_the_same(backend, format):
    (x, w, _, _, _, _), sizes = moe_operands(400, 272, 72, 5, 1), np.array(SIZES["beside a block"])
    g = uneven(np.random.default_rng(0), 400, 144, "bfloat16")
    options = {"format": format, "backend": backend}
    expected = with_gradients(lambda x, w: cb.grouped_linear(x, w, sizes, **options), g, x, w)
    results = with_gradients(lambda x, w: cb.grouped_linear(x, w.mT, sizes, transposed=True, **options), g, x, w)
    for name, result, wanted in zip(("y", "dx", "dw"), results, expected, strict=True):
        assert_close(name, result, np.asarray(wanted, np.float64))
    with pytest.raises(cb.InvalidArgument, match="transposed is True, but w is an Fp8"):
        cb.grouped_linear(x, cb.fp8.quantize(w, block_2d=True), sizes, transposed=True)


@pytest.mark.parametrize(("seed", "format"), [(0, None), (1, "e4m3")])
def test_random_grouped_products(backend, format, seed):
    rng = np.random.default_rng(seed)
    (m, n, k), count = rng.integers(1, 300, 3), rng.integers(1, 70)
    sizes = rng.multinomial(m, rng.dirichlet(np.full(count + 1, 0.1)))[:-1]
    check_grouped(backend, sizes, m, n, k, format, ("bfloat16", "float16")[seed], (None, "float32")[seed], seed=seed)


@FORMATS
def test_nan_stays_in_its_group(backend, format):
    rng, sizes = np.random.default_rng(0), np.array([70, 3, 127], np.int32)
    x, g, w = (
        uneven(rng, 200, 272, "bfloat16"),
        uneven(rng, 200, 144, "bfloat16"),
        matrices(rng, 3, 144, 272, "bfloat16"),
    )
    y, dx, dw = reference.grouped_linear(x, w, sizes, g, format is not None)
    x[70:73] = g[70:73] = np.nan
    results = with_gradients(lambda x, w: cb.grouped_linear(x, w, sizes, format, backend=backend), g, x, w)
    for result, expected, spoilt in zip(results, (y, dx, dw), (np.s_[70:73], np.s_[70:73], 1), strict=True):
        assert np.isnan(np.asarray(result[spoilt], np.float32)).all()
        assert_close("the others", np.delete(result, spoilt, 0), np.delete(expected, spoilt, 0))


@pytest.mark.parametrize(
    ("d", "h", "format"), [(1040, 128, None), (1040, 128, "e4m3"), (264, 72, None), (131, 77, "e4m3")]
)
def test_the_layer(backend, format, d, h):
    check_moe(backend, 210, d, h, 5, 3, format)


def test_other_activations_and_types(backend):
    check_moe(backend, 130, 64, 16, 300, 9, None, "gelu", dtype="float16", p_dtype="bfloat16", seed=1)


@FORMATS
def test_one_expert_or_none_takes_every_pair(backend, format):
    x, w_in, w_out, experts, weights, g = moe_operands(210, 1040, 128, 5, 3)
    for expert in (2, -1):
        operands = x, w_in, w_out, np.full_like(experts, expert), np.nan_to_num(weights), g
        assert_moe(run_moe(operands, format=format, backend=backend), operands, format=format)


@FORMATS
def test_a_token_without_experts_reaches_nothing(backend, format):
    """Padding may hold anything."""
    x, w_in, w_out, experts, weights, g = moe_operands(210, 1040, 128, 5, 3)
    experts[::7] = -1
    spoilt_x, spoilt_g = x.copy(), g.copy()
    spoilt_x[::7] = spoilt_g[::7] = np.nan
    results = run_moe((spoilt_x, w_in, w_out, experts, weights, spoilt_g), format=format, backend=backend)
    assert_moe(results, (x, w_in, w_out, experts, weights, g), format=format)


def test_infinity_shows_in_fp8(backend):
    *operands, experts, weights, _ = moe_operands(210, 1040, 128, 5, 3)
    for spoilt in range(3):
        wide = [each / 1024 for each in operands]
        wide[spoilt][..., 0, 0] = np.inf
        y = cb.moe(*map(jnp.asarray, wide), 0 * experts, np.ones_like(weights), format="e4m3", backend=backend)
        assert not np.isfinite(np.asarray(y[0], np.float32)).all()


def test_frozen_weights_give_what_their_cast_gives(backend):
    x, w_in, w_out, experts, weights, g = operands = moe_operands(210, 1040, 128, 5, 3)
    frozen = [cb.fp8.quantize(jnp.asarray(w), block_2d=True) for w in (w_in, w_out)]
    results = with_gradients(lambda x, p: cb.moe(x, *frozen, experts, p, backend=backend), g, x, weights)
    y, dx, _, _, dp = run_moe(operands, format="e4m3", backend=backend)
    for result, expected in zip(results, (y, dx, dp), strict=True):
        np.testing.assert_array_equal(result, expected)


def test_a_checkpoints_scales_need_not_be_powers_of_two(backend):
    rng, sizes = np.random.default_rng(0), np.array([70, 3, 127], np.int32)
    x, g = uneven(rng, 200, 272, "bfloat16"), uneven(rng, 200, 144, "bfloat16")
    data, scales = rng.standard_normal((3, 144, 272)).astype("float8_e4m3fn"), rng.uniform(0.1, 1, (3, 2, 3))
    w = cb.fp8.Fp8(jnp.asarray(data), jnp.asarray(scales, "float32"), block_2d=True)
    y, dx = with_gradients(lambda x: cb.grouped_linear(x, w, sizes, backend=backend), g, x)
    values = data.astype(float) * scales.repeat(128, 1).repeat(128, 2)[:, :144, :272]
    cast_x, cast_g = (reference.quantized(each.astype(float)) for each in (x, g))
    expected_y, expected_dx, _ = reference.grouped_linear(cast_x, values, sizes, cast_g, False)
    assert_close("y", y, expected_y)
    assert_close("dx", dx, expected_dx)


@FORMATS
def test_empty_operands(backend, format):
    for m, n, k in ((0, 16, 16), (5, 0, 16), (5, 16, 0)):
        check_grouped(backend, [2, 2], m, n, k, format)
    for t, top_k in ((0, 2), (4, 0)):
        check_moe(backend, t, 16, 16, 3, top_k, format)
