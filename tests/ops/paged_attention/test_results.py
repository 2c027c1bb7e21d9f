"""Paged attention against its reference, and against results that are known by hand."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cubind as cb
from tests.ops.paged_attention.cases import Case, random_case

# Each combination of type, dim, rows, mask, window and softcap is a kernel to compile, so there are few.
CASES = {
    "ragged": {"lengths": [300, 0, 1, 17, 64]},
    "odd-lengths": {"lengths": [-1, 2**31 - 1, -(2**31), 97, 3], "max_pages": 2, "page_size": 48, "q_len": 5},
    "bad-pages": {"lengths": [200, 150], "wild": True, "sinks": True, "scale": -0.1},
    "long": {"lengths": [2400, 30], "heads": (2, 1), "page_size": 128, "q_len": 2},
    "selected": {"lengths": [500, 290], "lists": (2, 2, 5), "page_size": 32, "q_len": 3},
    "shared-list": {"lengths": [400, 333], "lists": (1, 1, 3), "block_size": 128, "padding": (), "page_size": 256},
    "list-per-head": {"lengths": [260, 100], "lists": (2, 4, 4), "padding": (2,), "wild": True, "sinks": True},
    "long-list": {"lengths": [190], "lists": (1, 1, 70), "heads": (3, 1), "wild": True, "scale": 0.0, "seed": 2},
    "many-query-tiles": {"lengths": [20, 3, 0] * 22, "heads": (2, 2), "max_pages": 2},
    # Stream-K gives each query tile its own blocks where it can, and in these two it cannot.
    "skewed": {"lengths": [2400, *[5, 0] * 9, 900], "heads": (2, 2), "sinks": True},
    "more-tiles-than-blocks": {"lengths": [200, 3, 0] * 50, "heads": (2, 2)},
    "many-rows": {"lengths": [150, 5], "heads": (5, 1), "q_len": 8, "dim": 64, "window": (37, 0), "sinks": True},
    # Logits so far apart that the softmax has to move its reference, in some rows of a warp and not in others.
    "peaked": {"lengths": [700, 40], "q_len": 3, "sinks": True, "scale": 1.0},
    "peaked-many-rows": {"lengths": [700, 5], "heads": (5, 1), "q_len": 8, "dim": 64, "window": (600, 0), "scale": 1.0},
    "every-rule": {
        **{"lengths": [420, 200], "lists": (2, 2, 6), "padding": (1,), "wild": True, "sinks": True, "q_len": 4},
        **{"dim": 72, "dtype": np.float16, "window": (250, None), "softcap": 1.5, "scale": 0.25},
    },
    "wide": {"lengths": [130], "heads": (6, 1), "q_len": 3, "dim": 192},
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_fp64(attend, name):
    case = random_case(**CASES[name])
    results = attend(case)
    case.assert_accurate(results)
    assert results[0].any()


@pytest.mark.parametrize("seed", range(12))
def test_stream_k_shares_out_alike_and_unlike_lengths(seed):
    random = np.random.default_rng(seed)
    lengths = random.choice([0, 1, 250, 300, 2000] if seed % 2 else [290, 300, 310], random.integers(1, 6))
    case = random_case([*lengths, 280], heads=(2, 1), dim=64, sinks=True, seed=seed)
    with cb.emulate("sm_80", sm_count=int(random.integers(1, 7)), seed=seed):
        case.assert_accurate(case.run("cpu", backend="portable"))


def test_the_cpu_takes_fp32_and_any_size():
    case = random_case([70, 31], heads=(10, 1), q_len=9, dim=5, page_size=3, dtype=np.float32, lists=(2, 1, 2))
    case.assert_accurate(case.run())


def test_it_is_attention_over_the_gathered_keys():
    case = random_case([300, 140], q_len=4, dtype=np.float32, lists=(2, 2, 4), sinks=True, window=(200, 0))
    k, v = (np.nan_to_num(x)[case.page_table].reshape(2, -1, 2, 128) for x in (case.k_pages, case.v_pages))
    rules = {"causal": "bottom_right", "kv_lengths": case.kv_lengths, "sinks": case.sinks, **case.options}
    for got, want in zip(case.run(), cb.attention(case.q, k, v, case.mask, return_lse=True, **rules), strict=True):
        assert_allclose(got, want, atol=1e-5)


def counting(length, q_len=1, table=range(8), indices=None, count=1, sizes=None):
    """q = 0 and v[j] = j, in pages of 16: out is the mean of the visible positions, and lse the log of their number."""
    v = np.arange(128.0).repeat(128).reshape(8, 16, 1, 128).astype(ml_dtypes.bfloat16)
    mask = None
    if indices is not None:
        sizes = sizes and np.array(sizes, np.int32)
        mask = cb.BlockMask(np.array([[[indices]]], np.int32), np.array([[[count]]], np.int32), 64, sizes)
    q = np.zeros((1, q_len, 1, 128), v.dtype)
    return Case(q, v, v, np.array([table], np.int32), np.array([length], np.int32), mask).poisoned()


@pytest.mark.parametrize(
    ("case", "means", "counts"),
    [
        ({"length": 128, "q_len": 3}, [62.5, 63, 63.5], [126, 127, 128]),
        ({"length": 2, "q_len": 5}, [0, 0, 0, 0, 0.5], [0, 0, 0, 1, 2]),
        ({"length": 100}, [49.5], [100]),
        ({"length": 64, "table": [0, -1, 8, 1]}, [15.5], [32]),
        ({"length": 32, "table": [7, 7]}, [119.5], [32]),
        ({"length": 5, "table": []}, [0], [0]),
        ({"length": 100, "indices": [1, 0], "count": 2}, [49.5], [100]),
        ({"length": 128, "indices": [1, 0], "count": 2, "sizes": [64, 36]}, [49.5], [100]),
        ({"length": 128, "indices": [0, -1, -1]}, [31.5], [64]),
        ({"length": 128, "indices": [1, 1, 2], "count": 9}, [95.5], [128]),
        ({"length": 128, "indices": [0], "count": 0}, [0], [0]),
        ({"length": 128, "indices": []}, [0], [0]),
    ],
)
def test_known_results(attend, case, means, counts):
    out, lse = attend(counting(**case))
    assert_array_equal(out[0, :, 0].astype(np.float32), np.array(means)[:, None].repeat(128, 1))
    with np.errstate(divide="ignore"):
        assert_allclose(lse[0, 0], np.log(counts), atol=1e-5)


def test_an_infinite_sink_takes_all_the_weight(attend):
    out, lse = attend(dataclasses.replace(random_case([100, 0]), sinks=np.full(4, np.inf, np.float32)))
    assert not out.any() and (lse == np.inf).all()


def test_a_pool_with_no_pages_leaves_only_the_sink(attend):
    case = counting(20)
    case = dataclasses.replace(case, k_pages=case.k_pages[:0], v_pages=case.v_pages[:0], sinks=np.float32([1.5]))
    out, lse = attend(case)
    assert not out.any()
    assert_allclose(lse, 1.5, atol=1e-6)


@pytest.mark.parametrize("shape", [(0, 1, 4, 128), (2, 0, 4, 128)])
def test_no_queries_give_empty_results(attend, shape):
    case = random_case([20, 20], lists=(1, 1, 1))
    rest = {"page_table": case.page_table[: shape[0]], "kv_lengths": case.kv_lengths[: shape[0]]}
    out, lse = attend(dataclasses.replace(case, q=np.zeros(shape, case.q.dtype), **rest))
    assert (out.shape, lse.shape) == (shape, (shape[0], 4, shape[1]))


def test_nan_in_a_visible_key_reaches_only_its_own_heads(attend):
    case = random_case([200, 200])
    case.k_pages[case.page_table[1, 7], 3, 1, 5] = np.nan
    out, _ = attend(case)
    assert_array_equal(np.isnan(out.astype(np.float32)).all(-1)[:, 0], [[0, 0, 0, 0], [0, 0, 1, 1]])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"splits": 16},
        {"splits": 2, "warps": 8, "stages": 2, "overlap": 1, "wide_fetch": 1},
        {"splits": 0, "warps": 2, "stages": 6, "overlap": 0, "evict_first": 0},
    ],
    ids=str,
)
def test_knobs_keep_the_accuracy_and_every_run_gives_the_same_bits(config):
    case = random_case([1300, 700], lists=(2, 2, 18), q_len=2)
    first = case.run("cuda", config=config)
    case.assert_accurate(first)
    for again, before in zip(case.run("cuda", config=config), first, strict=True):
        assert_array_equal(again, before)
