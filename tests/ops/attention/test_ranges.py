"""Sequences by offsets, packs by ids, and narrow windows."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import cubind as cb
from tests.ops.attention.cases import INT32_MAX, INT32_MIN, assert_accurate, check, normal_case
from tests.ops.attention.plans import plans
from tests.ops.attention.range_cases import PACKS, band_case, pack_case, varlen_case

OFFSETS = np.array([0, 70, 70, 190], np.int32)


def small_case(seed=0, q_offsets=OFFSETS, tokens=200, **options):
    """All have the same options, so that the tests share their kernels."""
    shapes = (tokens, 4, 64), (tokens, 2, 64)
    return normal_case("small", *shapes, seed=seed, q_offsets=np.asarray(q_offsets, np.int32), causal=True, **options)


def results(q, k, v, d_out, q_offsets):
    out, pull_back = jax.vjp(lambda *qkv: cb.attention(*qkv, q_offsets=q_offsets, causal=True), q, k, v)
    return {"out": out, **dict(zip(("dq", "dk", "dv"), pull_back(d_out), strict=True))}


def operands(case):
    return case.q, case.k, case.v, case.d_out, case.options["q_offsets"]


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.gpu) for seed in range(6, 16))])
def test_random_sequences(each_backend, seed):
    check(varlen_case(seed))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("seed", "dim", "v_dim", "tokens"), [(0, 192, 128, 700), (1, 256, 256, 700), (3, 40, 64, 60), (4, 32, 32, 120)]
)
def test_sequences_at_other_dims_and_lengths(each_backend, seed, dim, v_dim, tokens):
    check(varlen_case(seed, dim, v_dim, tokens))


@pytest.mark.parametrize(
    "offsets",
    [[0], [50], [0, 0], [INT32_MAX, 0, 100], [INT32_MIN, INT32_MAX], [120, 40, 160, -1], np.arange(3000) % 1500 // 7],
    ids=lambda offsets: str(offsets[:3]),
)
def test_offsets_are_clamped_and_never_fall(each_backend, offsets):
    check(small_case(q_offsets=offsets))


def test_rows_past_the_last_offset_give_zero_whatever_they_hold(each_backend):
    case = small_case()
    q, k, v = (np.where(np.arange(200)[:, None, None] < 190, x, np.array(np.nan, x.dtype)) for x in operands(case)[:3])
    out, lse = jax.device_get(cb.attention(*jax.device_put((q, k, v)), return_lse=True, **case.options))
    assert_accurate(case, {"out": out, "lse": lse})
    assert not out[190:].any()
    assert (lse[:, 190:] == -np.inf).all()


def test_the_default_diagonal_is_that_of_flash_attention(each_backend):
    check(small_case(kv_offsets=np.array([0, 20, 60, 200], np.int32)), backward=False)


@pytest.mark.parametrize("mapped", [(0, 0, 0, 0, 0), (None, None, None, None, 0), (0, None, None, 0, None)])
def test_vmap(device, mapped):
    first, second = operands(small_case()), operands(small_case(1, [0, 5, 140, 200]))
    stacked = [np.stack(pair) if axis == 0 else pair[0] for axis, *pair in zip(mapped, first, second, strict=True)]
    found = jax.jit(jax.vmap(results, mapped))(*stacked)
    q, k, v, d_out, offsets = (x[1] if axis == 0 else x for axis, x in zip(mapped, stacked, strict=True))
    case = dataclasses.replace(small_case(q_offsets=offsets), q=q, k=k, v=v, d_out=d_out)
    assert_accurate(case, {name: x[1] for name, x in found.items()})


def test_one_exported_program_serves_any_number_of_tokens_and_sequences(device):
    shapes = jax.export.symbolic_args_specs(operands(small_case()), ("t, ...",) * 4 + ("s",))
    checks = [jax.export.DisabledSafetyCheck.custom_call(f"cubind_{kind}_v1") for kind in ("cpu", "plan")]
    exported = jax.export.export(jax.jit(results), disabled_checks=checks)(*shapes)
    for case in small_case(), small_case(1, [0, 333], tokens=333):
        # These are too short to be cut, and scratch that was left so must not pass for a count of pieces.
        jax.block_until_ready([jax.device_put(np.full(1 << size, 1000, np.int32)) for size in [*range(4, 20)] * 3])
        assert_accurate(case, exported.call(*operands(case)))


def test_pytorch(device):
    import torch

    for case in small_case(), small_case(1, [0, 5, 140, 200]):
        q, k, v, d_out = (torch.tensor(x.astype(np.float32), device=device).bfloat16() for x in operands(case)[:4])
        inputs = [x.requires_grad_() for x in (q, k, v)]
        out = cb.attention(*inputs, q_offsets=torch.tensor(case.options["q_offsets"], device=device), causal=True)
        found = zip(("out", "dq", "dk", "dv"), (out, *torch.autograd.grad(out, inputs, d_out)), strict=True)
        assert_accurate(case, {name: x.detach().float().cpu().numpy().astype("bfloat16") for name, x in found})


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"q": np.zeros((1, 200, 4, 64), "bfloat16")}, "with q_offsets, the tokens of all sequences lie on one axis"),
        ({"q_offsets": OFFSETS[:0]}, "q_offsets must have one entry more than there are sequences"),
        ({"q_offsets": OFFSETS.astype(np.float32)}, "q_offsets is float32[4]"),
        ({"q_offsets": None, "kv_offsets": OFFSETS}, "q_offsets"),
        ({"kv_offsets": OFFSETS[:3]}, "kv_offsets"),
        ({"q": np.zeros((100, 4, 64), "bfloat16")}, "different numbers of tokens; pass kv_offsets too"),
        ({"q": np.zeros((100, 4, 64), "bfloat16"), "kv_offsets": OFFSETS}, "causal=True is ambiguous"),
        ({"kv_lengths": OFFSETS[:1]}, "q_offsets cannot be combined with kv_lengths"),
        ({"segment_ids": np.zeros((1, 200), np.int32)}, "q_offsets cannot be combined with segment_ids"),
        ({"mask": cb.BlockMask.from_dense(np.ones((2, 2), bool))}, "q_offsets cannot be combined with a mask"),
    ],
)
def test_wrong_offsets_are_refused(wrong, message):
    case = small_case()
    with pytest.raises(cb.InvalidArgument, match=re.escape(message)):
        cb.attention(**{"q": case.q, "k": case.k, "v": case.v, **case.options, **wrong})


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "options"), [(128, {"causal": True}), (64, {}), (64, {"window": (40, 40)})])
@pytest.mark.parametrize("kind", PACKS)
def test_packs(each_backend, kind, dim, options):
    check(pack_case(kind, dim, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(18))
def test_narrow_windows(seed):
    case = band_case(seed)
    # A group of three heads shares no steps, so its wider windows do not fit, and take the general kernel.
    assert seed % 6 == 3 or "forward_band" in str(plans(case, backward=False)[0])
    check(case, backward=False)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [2, 6])
def test_a_narrow_window_within_sequences(seed):
    check(varlen_case(seed, window=(64, 64)), config={"forward_band": 1})


def test_a_window_that_is_too_wide_for_its_own_kernel_is_refused_there(monkeypatch):
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    with pytest.raises(cb.InvalidArgument, match="forward_band to 1, but that needs"):
        plans(band_case(0, window=(300, 0)), backward=False, config={"forward_band": 1})
