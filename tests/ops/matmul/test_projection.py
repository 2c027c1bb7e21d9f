"""The MLA query projection against its steps in NumPy."""

import jax
import numpy as np
import pytest

import cubind as cb
from tests.ops.matmul.checks import Factor, assert_projection, exact_inputs, project, put


@pytest.mark.parametrize(
    ("t", "heads", "k", "table_dtype", "scale_layout"),
    [
        (256, 2, 256, "bfloat16", None),
        (256, 2, 256, "bfloat16", "plain"),
        (1, 1, 64, "float32", "swizzled"),
        (203, 3, 75, "float32", None),
        (45, 1, 100, "float16", "padded"),
        (33, 1, 0, "float32", None),
    ],
)
def test_exact_arithmetic_gives_the_bytes_of_the_steps(backend, device, t, heads, k, table_dtype, scale_layout):
    x, w, cos, sin = exact_inputs(np.random.default_rng(0), t, heads, k, table_dtype)
    weights = w.on_host("rowwise", scale_layout) if scale_layout else w.values().astype("bfloat16")
    results = cb.mxfp8.mla_q_projection(*put((x, weights, cos, sin), device), backend=backend)
    assert_projection(results, project(x, w.values(), cos, sin))


@pytest.mark.parametrize(
    ("k", "x_layout", "w_layout"), [(256, "swizzled", "swizzled"), (75, "plain", "plain"), (136, "padded", None)]
)
def test_an_mxfp8_x(backend, device, k, x_layout, w_layout):
    x, w, cos, sin = exact_inputs(np.random.default_rng(0), 203, 2, k)
    weights = w.on_host("rowwise", w_layout) if w_layout else w.values().astype("bfloat16")
    operands = Factor.of(x).on_host("rowwise", x_layout), weights, cos, sin
    results = cb.mxfp8.mla_q_projection(*put(operands, device), backend=backend)
    assert_projection(results, project(x, w.values(), cos, sin))


def test_random_values_are_within_one_code(backend, device):
    t, heads = (1056, 24) if device == "cuda" else (96, 2)
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal((rows, 1536), np.float32).astype("bfloat16") for rows in (t, heads * 192))
    angles = rng.uniform(0, 7, (t, 64))
    cos, sin = np.cos(angles).astype("bfloat16"), np.sin(angles).astype("bfloat16")
    results = cb.mxfp8.mla_q_projection(*put((x, w, cos, sin), device), backend=backend)
    assert_projection(results, project(x, w, cos, sin), share=1e-3)


def test_weights_with_extreme_scales(backend, device):
    x, w, cos, sin = exact_inputs(np.random.default_rng(0), 256, 2, 256, "bfloat16")
    w.codes[:, 1], w.codes[:, 6] = 0, 254
    x[:, 32:64] *= x.dtype.type(2.0**112)
    x[:, 192:224] = np.sign(x[:, 192:224]) * x.dtype.type(2.0**-126)
    x[:, :32] = x[:, 64:192] = x[:, 224:] = 0
    x[::2, 32:64] = x[1::2, 192:224] = 0
    results = cb.mxfp8.mla_q_projection(*put((x, w.on_host(), cos, sin), device), backend=backend)
    assert_projection(results, project(x, w.values(), cos, sin))


def test_a_batch_and_vmap_share_the_weights_and_tables(backend):
    x, w, cos, sin = exact_inputs(np.random.default_rng(0), 40, 1, 64, "bfloat16", batch=(2, 3))
    weights = w.values().astype("bfloat16")
    results = jax.vmap(lambda x: cb.mxfp8.mla_q_projection(x, weights, cos, sin, backend=backend))(x)
    assert_projection(results, project(x, weights, cos, sin))


def test_errors_name_the_operand_and_the_way_out():
    x, factor, cos, sin = exact_inputs(np.random.default_rng(0), 8, 1, 64)
    w = factor.values().astype("bfloat16")
    for arguments, message in [
        ((x.astype(np.float32), w, cos, sin), r"x is float32\[8, 64\]; cast it to bfloat16"),
        ((x, w.astype(np.float16), cos, sin), "w is float16.*cast it to bfloat16"),
        ((x, w.T, cos, sin), "x has k=64 but w has k=192"),
        ((x, w[:100], cos, sin), "192 rows for each head"),
        ((x, factor.on_host("colwise"), cos, sin), "w is colwise; quantize it rowwise"),
        ((Factor.of(x).on_host("colwise"), w, cos, sin), "x is colwise; quantize it rowwise"),
        ((x, w, cos[:, :32], sin), r"cos is float32\[8, 32\], whose axis 1 must be 64; pass \[t, 64\]"),
        ((x, w, cos, sin[:4]), r"x has t=8 but sin has t=4; pass \[t, 64\]"),
        ((x, w, cos, sin.astype("bfloat16")), "cast it to float32, the type of cos"),
    ]:
        with pytest.raises(cb.InvalidArgument, match=f"mxfp8.mla_q_projection: .*{message}"):
            cb.mxfp8.mla_q_projection(*arguments)
    with pytest.raises(cb.Unsupported, match="no gradient"):
        jax.grad(lambda x: cb.mxfp8.mla_q_projection(x, w, cos, sin)[0].data.astype(np.float32).sum())(x)


@pytest.mark.parametrize("quantized", [False, True])
def test_the_portable_plan_is_one_launch_with_no_scratch(monkeypatch, quantized):
    monkeypatch.setenv("CUBIND_ARCH", "sm_80")
    x, w, cos, sin = exact_inputs(np.random.default_rng(0), 8, 1, 64)
    weights = w.on_host() if quantized else w.values().astype("bfloat16")
    text = str(cb.mxfp8.mla_q_projection.plan(x, weights, cos, sin, backend="portable"))
    assert text.count("launch") == 1 and "scratch" not in text
