"""Small calls of the library's ops that together launch every kernel, each compared with its NumPy reference."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import numpy as np

import cubind as cb
from tests.ops.attention import cases as attention_cases
from tests.ops.attention.functions import kernel_cases as function_cases
from tests.ops.attention.functions.lists import check_documents
from tests.ops.attention.range_cases import varlen_case
from tests.ops.cast.checks import WIDE_TYPES, check_dequantize, check_quantize, random_quantized, random_values
from tests.ops.cast.fused_checks import check_activation, check_norm, normal
from tests.ops.experts.checks import check_grouped, check_moe
from tests.ops.fp8 import checks as blockwise_casts
from tests.ops.gather_attention import cases as gather_cases
from tests.ops.indexer import cases as indexer_cases
from tests.ops.matmul import skinny_checks as skinny
from tests.ops.matmul.blockwise import check_blockwise
from tests.ops.matmul.checks import Factor, assert_product, assert_projection, exact_inputs, project
from tests.ops.merge_attention.checks import check_merge
from tests.ops.paged_attention import cases as paged_cases

ARCHS = ("sm_90a", "sm_80", "sm_89")
HOPPER, WITH_FP8 = ("sm_90a",), ("sm_90a", "sm_89")
HALVES, DIMS = ("bfloat16", "float16"), (64, 128, 256)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    backend: str
    archs: tuple[str, ...]
    kernels: str
    """Those that it launches, with no namespace and no template arguments."""
    check: Callable[[str], None]
    """Takes the backend."""
    sm_count: int = 2
    """With so few, a persistent block takes several tiles."""


def casts(backend, dtype, shape=(70, 264), **options):
    rng = np.random.default_rng(0)
    check_quantize(random_values(rng, shape, dtype), backend, direction="both", **options)
    check_dequantize(*random_quantized(rng, shape, "colwise"), backend, dtype, "colwise")


def gradient(backend, dtype="bfloat16", sizes=None):
    x, g = normal((70, 704), dtype), normal((70, 352), dtype, seed=1)
    check_activation(x, g, backend, activation="silu", gated=True, dbias=True, direction="both", group_sizes=sizes)


def norm(backend, shape, config=None):
    gamma, beta = (normal(shape[-1:], "float32", seed) for seed in (1, 2))
    check_norm(normal(shape), gamma, beta, backend, config, kind="layer", direction="both")


def fp8_casts(backend, dtype="bfloat16", shape=(144, 264), **options):
    blockwise_casts.check_quantize(backend, shape, dtype, direction="both", **options)
    blockwise_casts.check_dequantize(backend, shape, dtype)


def fp8_fused(backend):
    blockwise_casts.check_activation(backend, (144, 136), "relu", True, True, direction="both")
    blockwise_casts.check_wide_gradient(backend, (20, 128), True)


def matmul(backend, m, n, k, direction="rowwise", config=None):
    rng = np.random.default_rng(0)
    a, b = Factor.random(rng, (m, k)), Factor.random(rng, (n, k), "e5m2")
    operands = a.on_host(direction), b.on_host(direction, "swizzled")
    c = cb.mxfp8.matmul(*operands, "bfloat16", backend=backend, config=config)
    assert_product(c, a.values(), b.values(), "bfloat16")


def projections(backend, forms):
    """Each form says what x and w hold."""
    x, w, cos, sin = exact_inputs(np.random.default_rng(0), 150, 1, 136)
    w.elements[3, 32:64], w.codes[3, 1] = 0, 0
    xs, ws = {"bf16": x, "mxfp8": Factor.of(x).on_host()}, {"bf16": w.values().astype("bfloat16"), "mxfp8": w.on_host()}
    for of_x, of_w in map(str.split, forms):
        results = cb.mxfp8.mla_q_projection(xs[of_x], ws[of_w], cos, sin, backend=backend)
        assert_projection(results, project(x, w.values(), cos, sin))


def attention(backend, seed, backward=True, config=None, **choices):
    plain = {"batch": 1, "heads": (2, 1), "q_len": 200, "kv_len": 150, "causal": False, "window": None}
    plain |= {"block_size": None, "segments": None, "sinks": False, "deterministic": False}
    case = attention_cases.random_case(seed, **plain | choices)
    attention_cases.check(case, backward, backend=backend, config=config)


def sequences(backend, seed, backward=True, **options):
    attention_cases.check(varlen_case(seed, 64, tokens=400, deterministic=False, **options), backward, backend=backend)


def with_function(backend, recipe, backward=True, **choices):
    function_cases.check(recipe, backward=backward, backend=backend, **function_cases.PLAIN | choices)


def both_gradients(backend, dtype, dim):
    for deterministic in (False, True):
        sizes = {"heads": (1, 1), "q_len": 70, "kv_len": 90}
        attention(backend, dim, dtype=dtype, dim=dim, causal="bottom_right", deterministic=deterministic, **sizes)


def paged(backend, config=None, **choices):
    case = paged_cases.random_case([420, 70], lists=(2, 2, 6), padding=(2,), wild=True, sinks=True, q_len=3, **choices)
    keywords = {"sinks": case.sinks, "return_lse": True, "backend": backend, "config": config}
    case.assert_accurate(cb.paged_attention(*case.arguments(), **keywords))


def serving(backend, **choices):
    case = paged_cases.random_case(sinks=True, wild=True, seed=3, **choices)
    case.assert_accurate(case.call(backend=backend))


def write_pages(backend):
    for choices in ({"fp8": True}, {"dim": 5}):
        paged_cases.check_write(backend, **choices)


def gathered(backend, config=None, weights=True, **choices):
    usual = {"dtype": "bfloat16", "scale": None, "batch": 1, "kv_len": 200, "causal": "bottom_right", "wild": True}
    case = gather_cases.random_case(0, **usual | {"sinks": False} | choices)
    gather_cases.check_with_numpy(case, backend, config, weights=weights)


def indexer(backend, **sizes):
    case = indexer_cases.random_case(0, batch=1, **sizes)
    indexer_cases.check_top_k(case, backend)
    if backend == "portable":
        indexer_cases.check_scores(case, backend)


def tuned(name, archs, kernels, check, sm_count=2, **keywords):
    return Case(name, "tuned", archs, kernels, functools.partial(check, **keywords), sm_count)


def portable(name, kernels, check, **keywords):
    return Case(name, "portable", ARCHS, kernels, functools.partial(check, **keywords))


EVERY_RULE = {"segments": "pair", "sinks": True, "wild": True, "kv_lengths": True, "padding": (1,), "batch": 2}
MIX = {"lengths": [1300, 70, 140, 9], "q_len": [30, 1, 50, 3], "heads": (3, 1)}
FP8_PROMPTS = {"lengths": [300, 90], "q_len": 100, "fp8": True, "dim": 64, "page_size": 3, "window": (150, 0)}
LATENT = {"lengths": [900, 70], **paged_cases.MLA}
LISTS = "sort_entries scan_counts"
RULES = "find_runs find_spans sum_d_sinks"
OFFSETS = "order_offsets find_spans"
BAND = {"window": (127, 0), "kv_lengths": True}
DECODING = {"heads": (12, 1), "q_len": 3, "kv_len": 2000, "causal": "bottom_right", "sinks": True, "backward": False}
BY_LISTS = {"block_size": 64, "mask_heads": 1, "wild": True}
# Scores so far apart that later steps outgrow the softmax's reference.
PEAKED = {"kv_len": 400, "scale": 2.0, "softcap": None, "backward": False}
FORWARD_AND_KEYS = "forward schedule_columns prepare_rows backward_keys join_pieces"
WIDE = "start_queue prepare_rows wide_backward_keys wide_backward_queries"
FUSED = "start_queue prepare_rows fused_backward_keys round_dq"
PORTABLE = "portable_forward prepare_rows portable_backward_keys round_dq"
LARGE, SKINNY = "survey_codes widen large_matmul", "arrange_rows skinny_matmul"
IN_THIRDS = {"splits": 3, "stages": 4, "warpgroups": 1}
PROJECTIONS = ("bf16 bf16", "bf16 mxfp8", "mxfp8 bf16", "mxfp8 mxfp8")
WIDEST_TILES = {"skinny": 0, "tile_columns": 256}
MANY_GROUPS = np.arange(-1, 39, dtype=np.int32) % 4

CASES = [
    tuned("function_lists", ARCHS, "measure classify compact", check_documents),
    tuned("casts", WITH_FP8, "quantize dequantize", casts, dtype="bfloat16", scale_layout="swizzled"),
    tuned("whole_tiles", HOPPER, "quantize dequantize", casts, dtype="float32", shape=(128, 256), block_2d=True),
    tuned("gradient", WITH_FP8, "list_strips quantize_activation sum_dbias", gradient, sizes=MANY_GROUPS),
    tuned("norm_in_clusters", HOPPER, "quantize_norm", norm, shape=(70, 768), sm_count=16),
    tuned("norm_in_two_passes", WITH_FP8, "row_stats quantize_norm", norm, shape=(37, 200), config={"cluster": 0}),
    tuned("fp8_casts", WITH_FP8, "quantize turn_scales dequantize", fp8_casts, config={"turns_scales": 1}),
    tuned("fp8_fused", HOPPER, "quantize_activation sum_dbias activation_gradient", fp8_fused),
    tuned(
        "fp8_conversions", HOPPER, "transpose to_mxfp8 from_mxfp8", blockwise_casts.check_conversions, shape=(144, 136)
    ),
    tuned("large_matmul", HOPPER, LARGE, matmul, m=272, n=400, k=160, config={"skinny": 0, "cluster": 2}),
    tuned("colwise_matmul", HOPPER, LARGE, matmul, m=131, n=70, k=75, direction="colwise"),
    tuned("extreme_scales", HOPPER, LARGE, skinny.check_extremes, m=40, n=70, k=304, config={"skinny": 0}),
    tuned("skinny_matmul", HOPPER, SKINNY, matmul, m=3, n=200, k=1056, config={"splits": 2}),
    tuned("skinny_extremes", HOPPER, SKINNY, skinny.check_extremes, m=12, n=70, k=304, config={"splits": 1}),
    tuned("skinny_cast_odd_k", HOPPER, SKINNY, skinny.check_cast_to_mxfp8, m=3, n=131, k=1032),
    tuned("skinny_fp8", HOPPER, "skinny_blockwise", skinny.check_cast_to_fp8, m=13, n=200, k=1552, config=IN_THIRDS),
    tuned("skinny_fp8_odd_k", HOPPER, "cast_rows_to_fp8 skinny_blockwise", skinny.check_cast_to_fp8, m=50, n=90, k=301),
    tuned("projection", HOPPER, "survey_codes widen project", projections, forms=("bf16 bf16", "mxfp8 mxfp8")),
    tuned("blockwise", HOPPER, "product", check_blockwise, m=300, n=520, k=656, config=WIDEST_TILES),
    tuned(
        "blockwise_by_rows",
        HOPPER,
        "transpose_scales pad_rows product",
        check_blockwise,
        m=160,
        n=261,
        k=300,
        tiles=(False, False),
        shared=True,
        config=WIDEST_TILES,
    ),
    tuned(
        "dense_attention",
        HOPPER,
        f"start_queue {FORWARD_AND_KEYS} round_dq",
        attention,
        seed=0,
        dim=128,
        causal="top_left",
        heads=(4, 1),
        q_len=260,
        sm_count=3,
    ),
    tuned(
        "sparse_attention",
        HOPPER,
        f"{FORWARD_AND_KEYS} schedule_rows backward_queries {LISTS} {RULES}",
        attention,
        seed=1,
        dim=128,
        block_size=64,
        **EVERY_RULE,
    ),
    tuned(
        "narrow_attention",
        HOPPER,
        f"{FORWARD_AND_KEYS} schedule_rows round_dq {LISTS}",
        attention,
        seed=2,
        dim=64,
        block_size=128,
        q_len=700,
        dtype="float16",
    ),
    tuned("wide_attention", HOPPER, f"forward {WIDE}", attention, seed=3, dim=256, q_len=130),
    tuned("widest_attention", HOPPER, f"wide_forward {WIDE}", attention, seed=3, dim=264, v_dim=136, q_len=70),
    tuned("latent_attention", HOPPER, f"forward {FUSED}", attention, seed=3, dim=192, v_dim=128, softcap=None),
    tuned("few_keys", HOPPER, "start_queue forward backward_short", attention, seed=5, dim=64, q_len=75, heads=(3, 3)),
    tuned("band", HOPPER, "forward_band", attention, seed=4, dim=64, heads=(8, 1), backward=False, **BAND),
    tuned("band_in_sequences", HOPPER, f"{OFFSETS} forward_band", sequences, seed=2, backward=False, window=(64, 64)),
    tuned("split_keys", HOPPER, "start_queue forward merge_splits", attention, seed=6, dim=128, sm_count=6, **DECODING),
    tuned(
        "split_lists",
        HOPPER,
        "schedule_rows forward merge_splits",
        attention,
        seed=7,
        dim=64,
        sm_count=6,
        **DECODING,
        **BY_LISTS,
    ),
    tuned(
        "table",
        HOPPER,
        "start_queue forward prepare_rows backward_keys round_dq",
        with_function,
        recipe="table",
        dim=128,
    ),
    tuned(
        "bias", HOPPER, "align_rows start_queue forward", with_function, recipe="bias", backward=False, dim=32, batch=2
    ),
    Case("dropout", "portable", ("sm_80",), PORTABLE, functools.partial(with_function, recipe="dropout", dim=64)),
    tuned("idle_rows", HOPPER, "start_queue forward", attention, seed=8, dim=40, q_len=450, **PEAKED),
    tuned("paged_in_clusters", HOPPER, "attend_split", paged, config={"splits": 2}),
    tuned("paged_alone", ARCHS, "attend_split", paged, config={"splits": 1}),
    tuned("paged_stream_k", ARCHS, "attend_stream_k merge_cuts", paged, config={"splits": 0}),
    tuned("paged_mix", HOPPER, "schedule attend_stream_k attend_prompts merge_cuts", serving, sm_count=7, **MIX),
    tuned("paged_fp8_prompts", HOPPER, "schedule attend_prompts merge_cuts", serving, **FP8_PROMPTS),
    tuned("paged_latent", HOPPER, "schedule attend_latent merge_cuts", serving, sm_count=5, heads=(70, 1), **LATENT),
    portable("paged_mix", "schedule portable_stream_k merge_cuts", serving, fp8=True, page_size=3, dim=64, **MIX),
    portable("paged_latent", "portable_stream_k merge_cuts", serving, heads=(16, 1), **LATENT),
    portable("write_pages", "write_pages", write_pages),
    portable("merge", "merge_rows merge_gradients", check_merge),
    tuned("indexer", HOPPER, "score_tiles select_best", indexer, heads=50, dim=128, kv_len=700),
    portable("norm", "row_stats prologue_bfloat16 quantize_float32", norm, shape=(37, 200)),
    portable(
        "fp8_conversions",
        "transpose_any to_mxfp8_any from_mxfp8_any",
        blockwise_casts.check_conversions,
        shape=(131, 70),
    ),
    portable("matmul", "matmul", matmul, m=131, n=70, k=160),
    portable("colwise_matmul", "matmul", matmul, m=131, n=70, k=75, direction="colwise"),
    portable("cast_matmul", "cast_rows_to_mxfp8 matmul", skinny.check_cast_to_mxfp8, m=5, n=70, k=75),
    portable("fp8_matmul", "cast_rows_to_fp8 blockwise_matmul", skinny.check_cast_to_fp8, m=131, n=70, k=304),
    portable(
        "projection", " ".join(f"project_{x.replace(' ', '_')}" for x in PROJECTIONS), projections, forms=PROJECTIONS
    ),
    portable("sequences", f"{OFFSETS} {PORTABLE}", sequences, seed=5, sinks=None),
    portable("sparse_attention", f"{PORTABLE} {LISTS} {RULES}", attention, seed=1, dim=64, block_size=64, **EVERY_RULE),
]
SUMS = "make_statistics round_sums"
CASES += [
    tuned(
        "gathered_latent",
        HOPPER,
        f"latent_forward merge_list_splits latent_weights latent_backward {SUMS}",
        gathered,
        **gather_cases.LATENT | {"q_len": 5, "top_k": 300, "has_counts": True, "scale": 0.5},
    ),
    tuned(
        "gathered_inverted",
        HOPPER,
        f"invert_lists inverted_forward merge_pieces inverted_backward {SUMS}",
        gathered,
        config={"kernels": 2, "chunk": 64},
        weights=False,
        **gather_cases.NSA | {"q_len": 70, "top_k": 2, "heads": (16, 1)},
    ),
    tuned(
        "gathered_plain",
        ("sm_90a", "sm_80"),
        f"plain_forward merge_list_splits plain_weights plain_backward sum_sink_gradients {SUMS}",
        gathered,
        config={"splits": 2},
        **{"heads": (20, 1), "dims": (72, 40), "has_v": True, "block_size": 3, "q_len": 3, "top_k": 30, "sinks": True},
    ),
]
for dtype in WIDE_TYPES:
    CASES += [
        portable(f"casts_{dtype}", f"quantize_{dtype} dequantize_{dtype}", casts, dtype=dtype),
        portable(f"fp8_casts_{dtype}", f"quantize_{dtype} dequantize_{dtype}", fp8_casts, dtype=dtype, shape=(131, 70)),
        portable(f"gradient_{dtype}", f"prologue_{dtype} sum_dbias quantize_{dtype}", gradient, dtype=dtype),
    ]
for dtype, dim in itertools.product(HALVES, DIMS):
    variant = f"{dtype}_{dim}"
    CASES += [
        portable(f"attention_{variant}", f"{PORTABLE} portable_backward_queries", both_gradients, dtype=dtype, dim=dim),
        portable(f"paged_{variant}", "portable_stream_k merge_cuts", paged, dtype=dtype, dim=dim),
    ]
for dtype in HALVES:
    of_type = " ".join(
        f"{name}_{dtype}" for name in ("score_candidates", "score_listed", "score_gradients", "round_dk")
    )
    CASES.append(
        portable(f"indexer_{dtype}", f"select_best {of_type}", indexer, dtype=dtype, q_len=2, heads=20, top_k=70)
    )
ROUTING = "rank_pairs lay_out_groups place_pairs sum_dp"
LAYER = {"t": 150, "d": 144, "h": 128, "count": 3, "top_k": 2}
GROUPS = {"sizes": [1, 0, 127, -3, 129], "m": 300, "n": 72, "k": 80}
FUSED_LAYER = f"{ROUTING} gate_product product tiles sums"
CASES += [
    tuned(
        "moe", HOPPER, f"{FUSED_LAYER} gathering_product", check_moe, config={"fuse": 1, "tile_columns": 256}, **LAYER
    ),
    tuned(
        "fp8_moe",
        HOPPER,
        f"{FUSED_LAYER} gathering_product quantize",
        check_moe,
        format="e4m3",
        config={"fuse": 1},
        **LAYER,
    ),
    portable(
        "fp8_groups",
        "lay_out_groups rows_bfloat16 quantize_bfloat16 grouped_float8_e4m3fn",
        check_grouped,
        format="e4m3",
        **GROUPS,
    ),
]
for dtype, sizes in zip(HALVES, ({"t": 350, "d": 16, "top_k": 3}, {"t": 40, "d": 21, "top_k": 2}), strict=True):
    of_type = " ".join(f"{name}_{dtype}" for name in ("rows", "gate", "gate_gradient", "sum", "grouped"))
    scans = "scan_chunks" if sizes["t"] * sizes["top_k"] > 1024 else ""
    CASES.append(
        portable(f"moe_{dtype}", f"{ROUTING} {scans} {of_type}", check_moe, dtype=dtype, h=8, count=3, **sizes)
    )
