"""Array kinds, transformations, errors, and the outside oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import cubind as cb
from tests.ops.cast import reference
from tests.ops.cast.checks import as_bytes, assert_quantized, assert_same_values, random_values

X = random_values(np.random.default_rng(0), (70, 96), "bfloat16")


def test_numpy_arrays_of_any_strides():
    for x in [X, X.T, X[::-2, 1:]]:
        rows, columns = cb.mxfp8.quantize(x, "both")
        assert isinstance(rows.data, np.ndarray)
        assert_quantized((rows, columns), x, "both")
        assert_same_values(cb.mxfp8.dequantize(rows), reference.dequantize(rows.data, as_bytes(rows.scales)))


def test_a_result_is_a_pytree_whatever_the_spelling():
    q = jax.jit(lambda x: cb.mxfp8.quantize(x, "Colwise", scale_layout="SWIZZLED"))(X)
    assert jax.tree.structure(q) == jax.tree.structure(cb.mxfp8.Mxfp8(0, 0, "colwise", "swizzled"))
    assert_same_values(jax.jit(cb.mxfp8.dequantize)(q), cb.mxfp8.dequantize(cb.mxfp8.quantize(X, "colwise")))


def test_one_export_serves_any_size(backend):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, m, n"), X.dtype)
    function = jax.jit(lambda x: cb.mxfp8.quantize(x, "both", scale_layout="swizzled", backend=backend))
    targets = [cb._core.xla_gpu_target()[0], cb._core.xla_cpu_target()[0]]
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
    exported = jax.export.export(function, disabled_checks=checks)(spec)
    for shape in [(2, 64, 128), (1, 131, 77)]:
        x = random_values(np.random.default_rng(0), shape, "bfloat16")
        assert_quantized(exported.call(x), x, "both", scale_layout="swizzled")


@pytest.mark.parametrize(
    ("m", "axes", "options", "gathers"),
    [
        (12, ("x",), {"direction": "both", "scale_layout": "swizzled"}, False),
        (12, (None, "x"), {}, False),
        (128, (None, "x"), {"direction": "both"}, False),
        (512, (None, "x"), {"scale_layout": "swizzled"}, False),
        (64, (None, "x"), {"direction": "colwise"}, True),
        (64, (None, "x"), {"block_2d": True}, True),
        (256, (None, "x"), {"scale_layout": "padded"}, True),
        (512, (None, "x"), {"direction": "colwise", "scale_layout": "swizzled"}, True),
    ],
    ids=str,
)
def test_a_shard_never_cuts_a_block(m, axes, options, gathers, monkeypatch):
    monkeypatch.setenv("CUBIND_ON_FALLBACK", "ignore" if gathers else "error")
    x = random_values(np.random.default_rng(0), (4, m, 200), "bfloat16")
    sharded = jax.device_put(x, NamedSharding(Mesh(jax.devices()[:4], "x"), PartitionSpec(*axes)))
    compiled = jax.jit(lambda x: cb.mxfp8.quantize(x, **options)).lower(sharded).compile()
    assert_quantized(compiled(sharded), x, **options)
    assert gathers or "all-gather" not in compiled.as_text()


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.zeros((2, 32), np.int32), {}, r"x is int32\[2, 32\]; cast it"),
        (X[0, 0], {}, r"it must be \[..., m, n\] or \[n\]"),
        (X[0], {"direction": "both"}, r"bfloat16\[96\]; it must be \[..., m, n\]"),
        (X, {"direction": "up"}, 'direction is "up"; pass one of "rowwise"'),
        (X, {"format": "e3m4"}, 'format is "e3m4"'),
        (X, {"scale_layout": 1}, "scale_layout is 1"),
        (X, {"rounding": "even"}, 'rounding is "even"'),
        (X, {"block_2d": "yes"}, "pass True or False"),
        (X, {"config": {"warps_down": 3}}, "config sets warps_down to 3"),
        ([1.0], {}, "x is a list"),
    ],
)
def test_quantize_refuses(x, options, message):
    with pytest.raises(cb.InvalidArgument, match=f"mxfp8.quantize: .*{message}"):
        cb.mxfp8.quantize(x, **options)


def test_vmap_does_not_make_a_matrix_of_vectors():
    with pytest.raises(cb.InvalidArgument, match=r"bfloat16\[96\]; it must be \[..., m, n\]"):
        jax.vmap(lambda vector: cb.mxfp8.quantize(vector, "colwise"))(X)


def test_dequantize_refuses():
    q = cb.mxfp8.quantize(X)
    for arguments, message in [
        (((q, q),), "q is a tuple"),
        ((q, np.int8), 'dtype is "int8"'),
        ((cb.mxfp8.Mxfp8(as_bytes(q.data), q.scales),), "data is uint8"),
        ((cb.mxfp8.Mxfp8(q.data, as_bytes(q.scales)),), "scales is uint8.*view its bytes as float8_e8m0fnu"),
        ((q, "bf16"), "dtype: 'bf16' is not a dtype"),
        ((q, "f4,,"), "is not a dtype"),
        ((cb.mxfp8.Mxfp8(q.data, q.scales.ravel()),), r"needs float8_e8m0fnu\[70, 3\]"),
        ((cb.mxfp8.Mxfp8(q.data, q.scales, "colwise"),), r"needs float8_e8m0fnu\[3, 96\]"),
        ((cb.mxfp8.Mxfp8(q.data, q.scales, scale_layout="padded"),), r"needs float8_e8m0fnu\[128, 4\]"),
        ((cb.mxfp8.Mxfp8(q.data, q.scales, "both"),), 'direction is "both"'),
    ]:
        with pytest.raises(cb.InvalidArgument, match=f"mxfp8.dequantize: .*{message}"):
            cb.mxfp8.dequantize(*arguments)


def test_there_is_no_gradient():
    with pytest.raises(cb.Unsupported, match="fp8 cotangent"):
        jax.grad(lambda x: cb.mxfp8.dequantize(cb.mxfp8.quantize(x)).sum())(jnp.ones(32))


def test_the_straight_through_estimator():
    def rounded(x):
        fixed = jax.lax.stop_gradient(x)
        return (x - fixed + cb.mxfp8.dequantize(cb.mxfp8.quantize(fixed), x.dtype)).sum()

    value, gradient = jax.value_and_grad(rounded)(jnp.full(32, 1.01))
    assert value == 32 and (gradient == 1).all()


@pytest.mark.parametrize("format", reference.FORMATS)
@pytest.mark.parametrize("rounding", ["rceil", "floor"])
def test_torchao_agrees(format, rounding):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    import torch
    from torchao.prototype.mx_formats.utils import to_blocked

    x = np.nan_to_num(random_values(np.random.default_rng(0), (200, 352), "float32"), posinf=1, neginf=-1)
    q = cb.mxfp8.quantize(x.astype("bfloat16"), format=format, rounding=rounding, scale_layout="swizzled")
    mode = mx.ScaleCalculationMode[rounding.upper()]
    scales, data = mx.to_mx(torch.from_numpy(x).bfloat16(), getattr(torch, q.data.dtype.name), 32, mode)
    np.testing.assert_array_equal(as_bytes(q.data), data.view(torch.uint8).numpy())
    np.testing.assert_array_equal(as_bytes(q.scales).ravel(), to_blocked(scales.view(torch.uint8)).numpy().ravel())
