"""The Hopper kernels: what ptxas makes of them, their knobs, and their schedules."""

import re
import types

import numpy as np
import pytest

import cubind as cb
from cubind import _core
from tests import ROOT
from tests.ops.attention.cases import check, normal_case, random_case, run
from tests.ops.attention.plans import plans
from tests.support.sass import assert_products_are_sound

SHAPES = [(128, 128), (128, 64), (64, 128), (64, 64), (None, 128), (None, 64)]
DIMS = [(96, 96), (72, 72), (112, 8), (40, 40), (24, 128)]
NO_OPTIONS = {
    **dict.fromkeys(["segments", "padding", "window", "scale", "softcap"]),
    **dict.fromkeys(["causal", "kv_lengths", "sinks", "deterministic"], False),
    "dtype": "bfloat16",
}
DEFAULTS = [
    *({"block_size": block_size, "dim": dim} for block_size, dim in SHAPES),
    {"block_size": None, "dim": 128, "causal": True},
    {"block_size": None, "dim": 64, "causal": True},
    {"block_size": None, "dim": 96, "causal": True},
    {"block_size": 128, "dim": 192, "v_dim": 128, "causal": True, "segments": "one"},
    {"block_size": None, "dim": 256, "causal": True, "window": (9, 0), "softcap": 30.0},
    {"block_size": 64, "dim": 64, "v_dim": 128},
    {"block_size": 64, "dim": 128, "padding": ()},
    {"block_size": 128, "dim": 128, "deterministic": True, "dtype": "float16"},
    {"block_size": 128, "dim": 128, "causal": True, "segments": "one"},
    {"block_size": 128, "dim": 128, "causal": "bottom_right", "window": (9, 0), "kv_lengths": True, "softcap": 30.0},
]


def plain_case(**choices):
    return random_case(0, **NO_OPTIONS | choices)


@pytest.mark.parametrize(
    "choices",
    [pytest.param(each, marks=() if at == 0 else pytest.mark.long) for at, each in enumerate(DEFAULTS)],
    ids=lambda choices: "-".join(map(str, choices.values())),
)
@pytest.mark.usefixtures("device")
def test_default_kernels_do_not_spill_serialize_or_lose_q(for_hopper, choices):
    binaries = dict(named for plan in plans(plain_case(**choices)) for named in plan._core.binaries())
    assert any(name.endswith("forward") for name in binaries)
    assert any(name.endswith("backward_keys") for name in binaries)
    for name, binary in binaries.items():
        if "wide_" in name or "fused_" in name:
            # Their loaders give up registers, and spill a few words.
            math = next(code for code in binary.sass.split("USETMAXREG") if "HGMMA" in code)
            assert "STL" not in math, name
        else:
            assert binary.resources.stack_bytes == 0, name
        if "ward" in name:
            assert_products_are_sound(binary.sass, name)


@pytest.mark.parametrize(
    ("tokens", "listed", "window", "separate"),
    [(1 << 20, 32, None, True), (1 << 16, 32, None, False), (1 << 17, 65, None, False), (1 << 20, 32, (9, 0), False)],
)
def test_dq_gets_a_pass_of_its_own_where_its_sums_would_outgrow_l2(for_hopper, tokens, listed, window, separate):
    x, rows = cb.Spec((1, tokens, 1, 128), "bfloat16"), (1, 1, tokens // 128)
    mask = cb.BlockMask(np.zeros((*rows, listed), np.int32), np.zeros(rows, np.int32), 128)
    backward = plans(types.SimpleNamespace(q=x, k=x, v=x, d_out=x, mask=mask, options={"window": window}))[1]
    assert ("backward_queries" in str(backward)) == separate


def test_an_option_that_is_off_leaves_no_code(for_hopper):
    def forward_sass(**choices):
        return plans(plain_case(block_size=128, dim=128, **choices), backward=False)[0]._core.binaries()[-1][1].sass

    assert "MUFU.TANH" not in forward_sass()
    assert "MUFU.TANH" in forward_sass(softcap=30.0)


@pytest.mark.parametrize(
    ("choices", "config", "reason"),
    [
        ({}, {"stages": 2}, "no knob stages; the knobs are forward_warpgroups"),
        ({}, {"forward_stages": 1}, "forward_stages to 1; pass one of 2, 3"),
        ({}, {"forward_stages": 8}, "forward_stages to 8, but .* allow 2 to 6, by their shared memory"),
        ({}, {"forward_warpgroups": 1}, "a mask with blocks of 128 needs 2"),
        ({}, {"forward_step_keys": 64}, "whole blocks of 128"),
        ({}, {"dq_q_in_registers": 1}, "only with blocks of 64"),
        ({"block_size": None}, {"forward_warpgroups": 3}, "only for dim 64"),
        ({}, {"forward_pipelines": 2}, "that makes 4 warpgroups, and at this dim a block has at most 2"),
        ({"dim": 64}, {"forward_pipelines": 2}, "four warpgroups cannot take blocks of 128"),
        ({"heads": (4, 2), "mask_heads": 4}, {"forward_tile_heads": 2}, "each head has a mask of its own"),
        ({"dim": 192}, {"forward_chain_tasks": 1}, "only up to dim 128"),
        ({"dim": 256, "block_size": 64}, {"forward_step_keys": 128}, "forward_step_keys to 128, but past dim 128"),
        ({"dim": 192}, {"forward_q_in_registers": 1}, "only up to dim 128"),
        ({"block_size": 64, "dim": 64, "v_dim": 128}, {"dq_q_in_registers": 1}, "dims above 64"),
        ({"block_size": 64}, {"backward_dq": 2}, "no shared memory"),
        ({"deterministic": True}, {"backward_dq": 1}, "deterministic=True needs 0"),
    ],
)
def test_an_illegal_config_is_refused_with_the_reason(for_hopper, choices, config, reason):
    with pytest.raises(cb.InvalidArgument, match=reason):
        plans(plain_case(**{"block_size": 128, "dim": 128} | choices), config=config)


@pytest.mark.parametrize(
    ("arch", "choices", "reason"),
    [
        ("sm_80", {}, r"tuned: needs a Hopper card \(sm_90\), found sm_80"),
        ("sm_90a", {"dim": 100}, "tuned: needs dim to be a multiple of 8, found 100"),
        ("sm_90a", {"v_dim": 520}, "tuned: needs the dim of v to be at most 512, found 520"),
        ("sm_90a", {"dtype": "float32"}, "tuned: needs bfloat16 or float16, found float32"),
    ],
)
def test_what_the_kernels_cannot_serve_is_named(monkeypatch, arch, choices, reason):
    monkeypatch.setenv("CUBIND_ARCH", arch)
    with pytest.raises(cb.Unsupported, match=reason):
        plans(plain_case(**choices), backend="tuned")


def test_the_manual_lists_every_knob():
    knobs = _core.op_knobs("attention")
    manual = (ROOT / "docs/internals/attention-kernels.md").read_text()
    assert re.findall(r"^\| `([a-z0-9]+_\w+)` \|", manual, re.MULTILINE) == list(knobs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("block_size", "dim", "config"),
    [
        (128, 128, {"forward_stages": 2, "forward_take_turns": 0, "backward_dq": 1, "backward_stages": 2, "l2_mib": 0}),
        (128, 64, {"forward_q_in_registers": 0, "backward_dq": 0, "dq_stages": 2, "backward_split_columns": 0}),
        (64, 128, {"forward_step_keys": 128, "forward_q_in_registers": 1, "backward_dq": 1}),
        (64, 64, {"forward_stages": 3, "forward_chain_tasks": 0, "backward_dq": 0}),
        (None, 128, {"forward_warpgroups": 1}),
        (128, 96, {"forward_q_in_registers": 0, "backward_dq": 1}),
        (None, 64, {"forward_warpgroups": 3}),
        (None, 64, {"forward_warpgroups": 4, "forward_splits": 3}),
        (None, 128, {"forward_tile_heads": 4, "forward_splits": 1, "forward_stage_output": 1}),
        (None, 32, {"forward_warpgroups": 2, "backward_dq": 0}),
    ],
)
def test_knobs_change_no_result(block_size, dim, config):
    check(random_case(5, block_size=block_size, dim=dim, deterministic=False), config=config)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2 * len(DIMS)))
def test_random_options_and_dims(seed):
    dim, v_dim = DIMS[seed % len(DIMS)]
    check(random_case(seed, dim=dim, v_dim=v_dim))


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "v_dim"), [(64, 128), (128, 64), (80, 112)])
def test_the_separate_pass_for_dq_with_a_v_of_another_dim(dim, v_dim):
    check(random_case(2, block_size=64, dim=dim, v_dim=v_dim, **NO_OPTIONS))


@pytest.mark.gpu
@pytest.mark.parametrize(("block_size", "dim", "v_dim"), [(64, 128, 128), (128, 128, 128), (128, 72, 40)])
def test_a_column_that_every_row_lists_is_split_and_sums_the_same_every_time(block_size, dim, v_dim):
    blocks = 3072 // block_size
    indices = np.stack([np.zeros(blocks), np.arange(blocks)], -1).astype(np.int32)[None, None]
    mask = cb.BlockMask(indices, np.full((1, 1, blocks), 2, np.int32), block_size)
    case = normal_case("popular", (1, 3072, 2, dim), (1, 3072, 1, dim), mask, v_dim=v_dim, deterministic=True)
    first = check(case)
    for name, again in run(case).items():
        np.testing.assert_array_equal(again, first[name])
