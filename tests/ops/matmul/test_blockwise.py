"""fp8.matmul: its results, and its interface."""

import jax
import numpy as np
import pytest

import cubind as cb
from cubind._op.library import LibraryOp
from tests.ops.matmul.blockwise import assert_blockwise, check_blockwise, random_fp8
from tests.ops.matmul.checks import put

ROWS_BY_TILES, ROWS_BY_ROWS = (False, True), (False, False)


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "tiles"),
    [
        (640, 512, 1024, "bfloat16", ROWS_BY_TILES),
        (513, 257, 1153, "float16", ROWS_BY_TILES),
        (600, 264, 656, "float32", ROWS_BY_ROWS),
        (577, 131, 77, "bfloat16", (True, False)),
        (1, 1, 1, "float32", (True, True)),
    ],
)
def test_small_integers_are_exact(backend, device, m, n, k, dtype, tiles):
    check_blockwise(backend, m, n, k, dtype, tiles, device=device)


@pytest.mark.parametrize("tiles", [ROWS_BY_TILES, ROWS_BY_ROWS])
def test_any_scales_and_a_long_sum(backend, device, tiles):
    check_blockwise(backend, 520, 136, 4096, "float32", tiles, device=device, exact=False)


def test_rows_of_b_that_share_their_scales(backend, device):
    check_blockwise(backend, 520, 700, 900, "float32", ROWS_BY_ROWS, device=device, shared=True)


@pytest.mark.parametrize(("a_batch", "b_batch"), [((3,), ()), ((), (3,)), ((2, 1), (3,))])
@pytest.mark.parametrize("tiles", [(True, True), ROWS_BY_ROWS])
def test_leading_dimensions_broadcast(backend, device, a_batch, b_batch, tiles):
    check_blockwise(backend, 530, 136, 272, tiles=tiles, batches=(a_batch, b_batch), device=device)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 16), (8, 0, 16), (600, 8, 0), (2, 8, 0)])
def test_empty_sizes(backend, device, m, n, k):
    check_blockwise(backend, m, n, k, tiles=ROWS_BY_ROWS, device=device)


def test_only_the_product_of_two_scales_needs_to_be_in_range(backend, device):
    rng = np.random.default_rng(0)
    a, b = random_fp8(rng, (520, 256), exact=True), random_fp8(rng, (136, 256), True, exact=True)
    a.scales[:] *= 2.0**-125
    b.scales[:] *= 2.0**126
    assert_blockwise(cb.fp8.matmul(*put((a, b), device), "float32", backend=backend), a, b, exact=True)


def test_a_nan_stays_in_its_row_or_column(backend, device):
    rng = np.random.default_rng(0)
    a, b = random_fp8(rng, (520, 200), exact=True), random_fp8(rng, (136, 200), exact=True)
    a.data[3, 0] = a.scales[519, 1] = b.data[135, 199] = b.scales[64, 0] = np.nan
    expected = np.zeros((520, 136), bool)
    expected[[3, 519]] = expected[:, [64, 135]] = True
    np.testing.assert_array_equal(np.isnan(cb.fp8.matmul(*put((a, b), device), "float32", backend=backend)), expected)


def test_vmap_and_an_export_for_any_number_of_rows(device):
    rng = np.random.default_rng(0)
    a, b = random_fp8(rng, (2, 40, 144), exact=True), random_fp8(rng, (136, 144), True, exact=True)
    assert_blockwise(jax.jit(jax.vmap(cb.fp8.matmul, (0, None)))(a, b), a, b, exact=True)
    (m,) = jax.export.symbolic_shape("m")
    specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((m, x.shape[-1]), x.dtype), a)
    allowed = [jax.export.DisabledSafetyCheck.custom_call(target) for target in cb.XLA_TARGETS]
    exported = jax.export.export(jax.jit(cb.fp8.matmul), disabled_checks=allowed)(specs, b)
    for rows in (1, 700):
        a = random_fp8(rng, (rows, 144), exact=True)
        assert_blockwise(exported.call(a, b), a, b, exact=True)


def test_errors_name_the_operand_and_the_way_out():
    rng = np.random.default_rng(0)
    a, b = random_fp8(rng, (8, 256)), random_fp8(rng, (300, 256), True)
    for operands, message in [
        ((a, b.data), "b is a ndarray; pass one Fp8"),
        ((a, random_fp8(rng, (256, 300))), "k=256 but b_data has k=300.*untransposed"),
        (
            (a, cb.fp8.Fp8(b.data, b.scales)),
            r"b.scales is float32\[3, 2\].*needs float32\[300, 2\]; check the block_2d",
        ),
        ((a, b, "int32"), "dtype"),
    ]:
        with pytest.raises(cb.InvalidArgument, match=message):
            cb.fp8.matmul(*operands)


@pytest.mark.parametrize("block_2d", [True, False])
def test_the_usual_kernels_neither_spill_nor_wait_for_descriptors(monkeypatch, block_2d):
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    operands = {f"{name}_data": cb.Spec((8192, 8192), "float8_e4m3fn") for name in "ab"}
    operands["a_scales"] = cb.Spec((8192, 64), "float32")
    operands["b_scales"] = cb.Spec((64 if block_2d else 8192, 64), "float32")
    invocation = LibraryOp("fp8.matmul").invocation(tuple(operands), {"b_block_2d": block_2d}, "tuned", None)
    binaries = cb.Plan(invocation.choose(list(operands.values())).plan)._core.binaries()
    (binary,) = (binary for name, binary in binaries if "product" in name)
    assert binary.resources.stack_bytes == 0
    sass = binary.sass
    assert 4 * sass.count("gsb0 ;") == sass.count("QGMMA") > 0
    assert "R2UR" not in sass[sass.index("QGMMA") : sass.rindex("QGMMA")]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_and_knobs(seed):
    """With more tiles than the card runs at once."""
    rng = np.random.default_rng(seed)
    m, n, k = (int(size) for size in rng.integers([1500, 2500, 1], [3000, 4000, 900]))
    n, k = (n, k) if seed == 2 else (n // 8 * 8, k // 16 * 16 + 16)
    config = {
        "tile_columns": (256, 256, 192, 192, 128, 64)[seed],
        "cluster": 1 if seed == 4 else 2,
        "band": 2 << seed % 4,
    }
    check_blockwise("tuned", m, n, k, tiles=(False, seed % 2 == 0), device="cuda", config=config, shared=seed % 2 == 1)
