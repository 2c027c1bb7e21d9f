"""The Plans of paged attention, and what ptxas makes of its kernels. None of this needs a card."""

import re

import ml_dtypes
import numpy as np
import pytest

import cubind as cb
from cubind import _core
from tests import ROOT
from tests.support.sass import assert_products_are_sound

pytestmark = pytest.mark.usefixtures("for_hopper")


def plan(batch=1, q_len=1, dim=128, page_size=64, max_pages=512, listed=32, dtype=ml_dtypes.bfloat16, **keywords):
    def integers(*shape):
        return cb.Spec(shape, np.int32)

    pages = cb.Spec((batch * max_pages, page_size, 8, dim), dtype)
    mask = cb.BlockMask(integers(batch, 8, 1, listed), integers(batch, 8, 1)) if listed else None
    q = cb.Spec((batch, q_len, 32, dim), dtype)
    return cb.paged_attention.plan(q, pages, pages, integers(batch, max_pages), integers(batch), mask, **keywords)


def kernels(plan):
    return {name.rpartition("::")[2].removesuffix("<>"): binary for name, binary in plan._core.binaries()}


@pytest.mark.parametrize(
    ("problem", "names"),
    [
        ({}, ["attend_split"]),
        ({"batch": 32, "q_len": 8}, ["attend_split"]),
        ({"batch": 32, "listed": 0}, ["attend_stream_k", "merge_cuts"]),
        ({"q_len": 500, "listed": 0}, ["schedule", "attend_prompts", "merge_cuts"]),
        ({"backend": "portable"}, ["portable_stream_k", "merge_cuts"]),
        ({"backend": "portable", "dim": 200, "dtype": np.float16}, ["portable_stream_k", "merge_cuts"]),
    ],
    ids=str,
)
def test_even_work_takes_one_launch_and_no_kernel_spills(problem, names):
    found = kernels(plan(**problem))
    assert list(found) == names
    # The widest portable kernel keeps one word of stream-K's state on the stack.
    assert max(binary.resources.stack_bytes for binary in found.values()) <= (8 if problem.get("dim") else 0)
    if "attend_prompts" in found:
        assert_products_are_sound(found["attend_prompts"].sass, "attend_prompts")


@pytest.mark.parametrize(
    ("problem", "blocks"),
    [({}, 8), ({"q_len": 8}, 8), ({"listed": 64}, 16), ({"batch": 4}, 4), ({"listed": 1}, 2)],
    ids=str,
)
def test_the_default_size_of_a_cluster(problem, blocks):
    assert f" cluster={blocks} " in str(plan(**problem))


@pytest.mark.parametrize(("listed", "overlap"), [(32, 2), (64, 1)])
def test_the_next_kernel_waits_for_the_keys_where_large_clusters_take_the_card(listed, overlap):
    def code(**keywords):
        return kernels(plan(listed=listed, **keywords))["attend_split"].sass

    assert code() == code(config={"overlap": overlap}) != code(config={"overlap": 3 - overlap})


@pytest.mark.parametrize(
    "problem", [{}, {"batch": 32, "listed": 0}, {"dim": 64, "page_size": 1}, {"dim": 576}], ids=str
)
def test_no_copy_under_a_policy_has_a_uniform_part_in_its_address(problem):
    """ptxas accepts that, and the card takes it for an illegal instruction."""
    copies = re.findall(r"LDGSTS.*;", next(iter(kernels(plan(**problem)).values())).sass)
    assert copies
    assert not [copy for copy in copies if "+UR" in copy]


@pytest.mark.parametrize(("q_len", "evicts"), [(1, 1), (8, 1), (12, 0)])
def test_keys_leave_l2_first_unless_another_query_tile_reads_them(q_len, evicts):
    def code(**keywords):
        return kernels(plan(q_len=q_len, **keywords))["attend_split"].sass

    assert code() == code(config={"evict_first": evicts}) != code(config={"evict_first": 1 - evicts})


@pytest.mark.parametrize(("dim", "config"), [(64, {}), (128, {}), (128, {"stages": 3}), (128, {"splits": 1})], ids=str)
def test_an_sm_has_room_for_two_blocks_and_no_third(dim, config):
    reserved = int(re.search(r"smem_bytes=(\d+)", str(plan(batch=32, listed=0, dim=dim, config=config)))[1])
    assert 228 * 1024 // (reserved + 2048) == 228 * 1024 // (reserved + 1024) == 2


def test_new_sizes_compile_no_new_kernel():
    plan()
    before = _core.cache_stats()["compilations"]
    plan(q_len=3, page_size=16, max_pages=999, listed=20)
    assert _core.cache_stats()["compilations"] == before


@pytest.mark.parametrize("arch", ["sm_80", "sm_120a"])
def test_other_cards_get_plans_that_fit(monkeypatch, arch):
    monkeypatch.setenv("CUBIND_ARCH", arch)
    assert list(kernels(plan(config={"splits": 1}))) == ["attend_split"]
    for dim in (64, 128, 256):
        assert len(kernels(plan(backend="portable", dim=dim))) == 2
    with pytest.raises(cb.InvalidArgument, match=f"splits to 16, but the clusters of {arch.rstrip('a')} allow at most"):
        plan(config={"splits": 16})


@pytest.mark.parametrize(
    ("problem", "error", "reason"),
    [
        ({"dtype": np.float32}, cb.Unsupported, "needs bfloat16 or float16, found float32"),
        ({"dim": 100}, cb.Unsupported, "dim to be a multiple of 8, found 100"),
        ({"dim": 640}, cb.Unsupported, "dim to be at most 576, found 640"),
        ({"dim": 512, "config": {"splits": 2}}, cb.InvalidArgument, "only stream-K serves q_offsets and dims past"),
        ({"config": {"warps": 8, "stages": 6}}, cb.InvalidArgument, "8 warps 6 stages each, .* lower warps or stages"),
    ],
)
def test_what_the_kernels_cannot_serve_is_named(problem, error, reason):
    with pytest.raises(error, match=reason):
        plan(**problem)


def test_the_manual_lists_every_knob():
    manual = (ROOT / "docs/internals/paged-kernels.md").read_text().partition("## Knobs")[2]
    assert re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE) == list(_core.op_knobs("paged_attention"))
