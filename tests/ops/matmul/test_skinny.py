"""Products with few rows, the cast that they fuse, and MXFP8 scales that bf16 cannot hold."""

import numpy as np
import pytest

import cubind as cb
from cubind._ops.fp8 import products as fp8_products
from tests.ops.cast.checks import LAYOUTS, WIDE_TYPES
from tests.ops.matmul import blockwise
from tests.ops.matmul.checks import put
from tests.ops.matmul.skinny_checks import check_cast_to_fp8, check_cast_to_mxfp8, check_extremes

CASTING_CHECKS = pytest.mark.parametrize("check", [check_cast_to_fp8, check_cast_to_mxfp8], ids=["fp8", "mxfp8"])


@CASTING_CHECKS
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [(1, 384, 1024, "bfloat16"), (16, 264, 1032, "float16"), (100, 131, 301, "float32"), (300, 200, 256, "bfloat16")],
)
def test_a_wide_operand_is_cast_as_quantize_does(backend, device, check, m, n, k, dtype):
    check(backend, m, n, k, dtype, device=device)


@CASTING_CHECKS
def test_a_wide_operand_with_leading_dimensions(backend, device, check):
    check(backend, 3, 70, 160, batch=(2, 2), device=device)


@pytest.mark.parametrize("m", [4, 40])
def test_nan_and_infinity_in_a_wide_operand_show_in_its_row(backend, device, m):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((m, 256)).astype("bfloat16"), blockwise.random_fp8(rng, (70, 256), True)
    a[0, 3], a[1, 200], a[2, :128] = np.nan, -np.inf, np.nan
    c = np.asarray(fp8_products.cast_and_matmul(*put((a, b), device), "float32", backend=backend))
    assert np.isnan(c[:3]).all() and np.isfinite(c[3:]).all()


@pytest.mark.parametrize(
    ("m", "direction", "format"),
    [(12, "rowwise", "e5m2"), (100, "rowwise", "e4m3"), (210, "rowwise", "e4m3"), (210, "colwise", "e5m2")],
)
def test_scales_that_bf16_cannot_hold(backend, device, m, direction, format):
    check_extremes(backend, m, 200, 304, format, direction, device)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(9))
def test_random_shapes_and_knobs(seed):
    rng = np.random.default_rng(seed)
    m, n = (int(2 ** rng.uniform(0, 8)), int(rng.integers(1, 3000)))
    k = int(rng.integers(1, 300)) * int(rng.choice([1, 8, 16, 32]))
    choices = {"warpgroups": [1, 2, 3, 4], "splits": [1, 2, 3, 4, 6, 8], "stages": [2, 3], "rows": [8, 48, 64]}
    config = {name: int(rng.choice(values)) for name, values in choices.items() if rng.random() < 0.7} | {"skinny": 1}
    options = {"dtype": str(rng.choice(WIDE_TYPES)), "device": "cuda", "config": config}
    if seed % 3 == 0:
        check_cast_to_mxfp8("tuned", m, n, k, layout=str(rng.choice(LAYOUTS)), **options)
    elif seed % 3 == 1:
        check_cast_to_fp8("tuned", m, n, k, tiled=seed % 2 == 0, **options)
    else:
        tiles = tuple(map(bool, rng.integers(0, 2, 2)))
        blockwise.check_blockwise("tuned", m, n, k, tiles=tiles, batches=((2,), (2,)), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 128])
@pytest.mark.parametrize("module", [cb.fp8, cb.mxfp8], ids=["fp8", "mxfp8"])
def test_layers_that_overlap_wait_for_their_inputs(module, tokens):
    """Each launch may start before the last has ended. Waiting for the card after each gives the bits to expect."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    x, *weights = (torch.randn(rows, 2048, device="cuda", dtype=torch.bfloat16) for rows in [tokens] + [2048] * 8)

    def chain(wait):
        y = x
        for w in weights:
            y = module.linear(module.linear(y, frozen := module.quantize(w / 45)), frozen)
            wait()
        return y

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(y, expected)


@pytest.mark.parametrize("shape", [(5, 200), (3, 1, 200)], ids=str)
@pytest.mark.parametrize("module", [cb.fp8, cb.mxfp8], ids=["fp8", "mxfp8"])
def test_decoding_has_the_bits_of_a_cast_and_a_matmul(backend, device, module, shape):
    rng = np.random.default_rng(0)
    x, w = put([rng.standard_normal(dims).astype("bfloat16") for dims in (shape, (300, 200))], device)
    frozen = module.quantize(w, backend=backend)
    expected = module.matmul(module.quantize(x, backend=backend), frozen, backend=backend)
    np.testing.assert_array_equal(module.linear(x, frozen, backend=backend), expected)


@pytest.mark.parametrize("k", [4096, 4104])
def test_decoding_is_one_launch_that_copies_no_weights(monkeypatch, k):
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    w = cb.fp8.Fp8(cb.Spec((8192, k), "float8_e4m3fn"), cb.Spec((64, -(-k // 128)), "float32"), block_2d=True)
    plan = cb.fp8.linear.plan(cb.Spec((16, 1, k), "bfloat16"), w)._core
    ((name, binary),) = plan.binaries()
    assert "skinny" in name and binary.resources.stack_bytes == 0 and sum(plan.scratch_bytes()) == 0


def test_weights_of_another_format_are_refused_with_a_way_out():
    x = np.ones((4, 128), "bfloat16")
    with pytest.raises(cb.InvalidArgument, match=r"fp8\.linear: w is an Mxfp8; pass it to its own format's linear"):
        cb.fp8.linear(x, cb.mxfp8.quantize(x))
    e5m2 = cb.fp8.Fp8(cb.mxfp8.quantize(x, format="e5m2").data, np.ones((4, 1), np.float32))
    with pytest.raises(cb.InvalidArgument, match=r"w\.data is float8_e5m2\[4, 128\]; quantize to float8_e4m3fn"):
        cb.fp8.linear(x, e5m2)
