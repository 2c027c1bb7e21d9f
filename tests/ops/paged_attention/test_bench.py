"""The contestants of the decode suite do the work that they are credited with."""

import numpy as np
import pytest

import cubind as cb
from cubind._bench.case import Options
from cubind._bench.decoding import BLOCK, Decoding
from cubind._bench.suites import decode, serving
from cubind._tools.timer import PAST_L2_BYTES
from tests.ops.paged_attention.cases import Case


@pytest.mark.parametrize("selected", [BLOCK, None])
def test_the_bytes_are_those_of_the_visible_keys_and_values(selected):
    problem = Decoding(2, context=512, selected=selected)
    pages = np.empty(problem.pages_shape, np.float16)
    mask = cb.BlockMask(*problem.lists(1), BLOCK) if selected else None
    case = Case(np.empty(problem.q_shape), pages, pages, problem.page_table(1), problem.lengths(), mask)
    keys = sum(len(set(zip(*case.seen(entry, head)[:2], strict=True))) for entry in (0, 1) for head in range(0, 32, 4))
    assert problem.kv_bytes == 2 * keys * pages[0, 0, 0].nbytes


def test_the_calls_at_batch_1_share_no_page_and_outgrow_l2():
    problem = Decoding(1)
    pages = np.concatenate([problem.page_table(call) for call in range(problem.calls)])
    assert np.unique(pages).size == pages.size
    assert problem.calls * problem.kv_bytes >= PAST_L2_BYTES


def test_flex_is_given_our_lists():
    torch = pytest.importorskip("torch")
    from cubind._bench.peers.torch_decoding import argument_sets

    problem = Decoding(2, context=512, selected=2 * BLOCK)
    pages = torch.empty(problem.pages_shape)
    q, k, _, mask = argument_sets(problem, torch.empty(problem.q_shape), pages, pages)[3]
    assert mask.shape == (*q.shape[:3], k.shape[2]) == (2, 8, 4, 512)
    np.testing.assert_array_equal(mask.kv_indices, problem.lists(3)[0])
    assert (mask.kv_num_blocks == 2).all()


def test_our_contestant_runs():
    pytest.importorskip("torch")
    results = next(decode.cases(Options(tiny=True))).contestants[0].build().start()
    assert [tuple(out.shape) for out in results] == [(1, 1, 32, 128)] * 4
    assert not results[0].equal(results[1])


def test_a_mixed_batch_does_the_work_of_its_two_calls():
    pytest.importorskip("torch")
    mixed = next(case for case in serving.cases(Options(tiny=True)) if case.name == "mixed")
    whole, (prompts, decoding) = (contestant.build().start()[0] for contestant in mixed.contestants)
    assert whole[:40].equal(prompts) and whole[40:].equal(decoding[:, 0])
    assert mixed.contestants[0].work == 4 * 32 * 128 * (sum(range(25, 65)) + 64)
