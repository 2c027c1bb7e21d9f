"""Mixed batches, small pages, fp8 pages and MLA, against the reference."""

import dataclasses

import jax
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cubind as cb
from tests.ops.paged_attention.cases import MLA, random_case, random_serving_case

MIX = {"lengths": [300, 70, 520, 33, 0, 129, 5], "q_len": [150, 1, 40, 3, 0, 129, 30], "heads": (6, 2)}
CASES = {
    "mix": {**MIX, "sinks": True},
    "bad-offsets-and-pages": {**MIX, "wild": True, "seed": 3},
    "peaked": {**MIX, "scale": 1.0},
    "long-chunk": {"lengths": [3000, 900], "q_len": [20, 1], "heads": (6, 2)},
    "more-sequences-than-threads": {"lengths": [40, 3, 17] * 100, "q_len": [20, 1, 0] * 100, "heads": (6, 2)},
    "prompts-of-one-length": {"lengths": [260, 90], "q_len": 100, "dtype": np.float16, "dim": 72, "page_size": 8},
    "window-and-cap": {**MIX, "dim": 64, "window": (100, 0), "softcap": 2.0, "page_size": 1, "wild": True},
    "own-dim-of-v": {**MIX, "dim": 192, "v_dim": 128, "page_size": 64},
    "mask": {**MIX, "lists": (7, 2, 5), "padding": (7,), "page_size": 5, "wild": True},
    "fp8": {**MIX, "fp8": True, "sinks": True},
    "fp8-decoding": {"lengths": [700, 31], "q_len": 2, "fp8": True, "dim": 80, "v_dim": 256, "dtype": np.float16},
    "mla-16-heads": {"lengths": [700, 0, 65], "heads": (16, 1), **MLA},
    "mla-128-heads": {"lengths": [1500, 0, 65], "heads": (128, 1), "sinks": True, "wild": True, **MLA},
    "mla-mix": {"lengths": [200, 90, 7], "q_len": [9, 1, 9], "heads": (16, 1), "page_size": 1, **MLA},
    "mla-fp8": {"lengths": [300, 20], "heads": (20, 1), "fp8": True, **MLA},
}


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", ["tuned", "portable"] if metafunc.config.getoption("gpu") else ["cpu"])


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_fp64(device, backend, name):
    case = random_case(**CASES[name])
    results = case.run(device, backend=backend)
    case.assert_accurate(results)
    assert results[0].any()
    for again, before in zip(case.run(device, backend=backend), results, strict=True):
        assert_array_equal(again, before)


@pytest.mark.parametrize("seed", range(4))
def test_random_calls(device, backend, seed):
    case = random_serving_case(np.random.default_rng(seed))
    case.assert_accurate(case.run(device, backend=backend))


def test_a_mix_gives_what_each_sequence_gives_alone():
    case = random_case(**MIX, dim=8, dtype=np.float32, window=(50, 0))
    out, lse = case.run()
    for entry, rows in enumerate(case.sequences()):
        own = {"page_table": case.page_table[entry, None], "kv_lengths": case.kv_lengths[entry, None]}
        alone = dataclasses.replace(case, q=case.q[None, rows], q_offsets=None, **own).run()
        assert_allclose(out[rows], alone[0][0], atol=1e-6)
        assert_allclose(lse[:, rows], alone[1][0], atol=1e-6)
    assert not out[rows.stop :].any() and (lse[:, rows.stop :] == -np.inf).all()


@pytest.mark.parametrize("exponent", [-60, 60])
def test_fp8_pages_take_queries_beyond_the_range_of_fp16(device, backend, exponent):
    case = random_case([300, 40], fp8=True)
    case.q = (case.q.astype(np.float32) * 2.0**exponent).astype(case.q.dtype)
    case.k_scales = case.k_scales * np.float32(2.0**-exponent)
    case.assert_accurate(case.run(device, backend=backend))


def test_every_byte_of_an_fp8_page_has_its_value(device, backend):
    """A sequence of one key gives its value. The scales are left out."""
    case = random_case([1, 1], heads=(2, 2), fp8=True)
    values = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).reshape(2, 128)
    case.v_pages[case.page_table[:, 0], 0] = values
    out, _ = dataclasses.replace(case, k_scales=None, v_scales=None).run(device, backend=backend)
    assert_allclose(out[1, 0].astype(np.float32), values.astype(np.float32), rtol=2**-7)


def test_vmap_maps_the_offsets(device):
    cases = [random_case([90, 40], q_len=q_len, seed=seed) for seed, q_len in enumerate([[30, 1], [2, 29]])]
    arrays = map(np.stack, zip(*(case.arrays() for case in cases), strict=True))
    attend = jax.vmap(lambda *given: cb.paged_attention(*given[:5], q_offsets=given[5], return_lse=True))
    for case, *results in zip(cases, *jax.device_get(attend(*map(jax.numpy.asarray, arrays))), strict=True):
        case.assert_accurate(results)


def test_one_graph_serves_any_mix(device, capture):
    """On the CPU, the calls are eager. The second takes its queries from the first, so it must wait for all of it."""
    torch = pytest.importorskip("torch")
    mixes = [400, 1, 1, 1], [1, 1, 1, 1], [0, 0, 0, 0], [100, 1, 200, 102]
    cases = [random_case([400, 900, 200, 600], q_len=mixes[0], dtype=np.float16, heads=(6, 2)) for _ in mixes]
    *tensors, offsets = (torch.from_numpy(x).to(device) for x in cases[0].arrays())

    def step():
        first = cb.paged_attention(*tensors, q_offsets=offsets, return_lse=True)
        return first, cb.paged_attention(first[0], *tensors[1:], q_offsets=offsets, return_lse=True)

    if device == "cuda":
        with capture(graph := torch.cuda.CUDAGraph()):
            results = step()
    for case, mix in zip(cases, mixes, strict=True):
        case.q_offsets = np.cumsum([0, *mix], dtype=np.int32)
        offsets.copy_(torch.from_numpy(case.q_offsets))
        if device == "cuda":
            graph.replay()
        for out, lse in results if device == "cuda" else step():
            case.assert_accurate((out.cpu().numpy(), lse.cpu().numpy()))
            case.q = out.cpu().numpy()
