"""The suite `everyday` credits the work that is done, and sums its cases up."""

import numpy as np
import pytest
import torch

from cubind._bench import summary
from cubind._bench.everyday_shapes import Shape
from cubind._bench.peers import torch_everyday
from cubind._bench.report import CaseResult, Row


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"causal": True, "window": 7}, {"causal": True, "document": 9}]
)
def test_the_flops_are_those_of_the_pairs_that_cubind_sees(device, options):
    shape = Shape(1, 2, 1, 64, 64, 32, v_dim=64, **options)
    q, k = (torch.zeros(sizes, device=device, dtype=torch.bfloat16) for sizes in shape.operands[:2])
    v = torch.eye(64, device=device, dtype=torch.bfloat16).reshape(shape.operands[2])
    weights = torch_everyday.in_cubind(shape)(q, k, v)
    pairs = int(weights.count_nonzero())
    assert (shape.flops(False), shape.flops(True)) == (2 * pairs * (32 + 64), 2 * pairs * (4 * 32 + 3 * 64))
    if shape.document:
        assert torch.equal(torch_everyday.by_offsets(shape)(q, k, v), weights)


def test_sdpa_computes_what_cubind_does(device):
    shape = Shape(2, 4, 2, 40, 40, 32, causal=True)
    qkv = torch_everyday.tensors(shape)[:3]
    ours, theirs = (
        each(*qkv).float().cpu() for each in (torch_everyday.in_cubind(shape), torch_everyday.sdpa(shape, "MATH"))
    )
    np.testing.assert_allclose(ours, theirs, atol=2e-2)


def test_the_summary_is_against_each_cases_best_peer():
    def result(name, *speeds):
        peers = [Row("peer", False, our_speed=speed) for speed in speeds]
        return CaseResult("suite", name, [Row("cubind", True), Row("ours too", True, our_speed=0.1), *peers])

    (line,) = summary.lines(
        {"group": [result("a", 9.0, 8.0), result("b", 0.5, None), result("c")], "alone": [result("d", 1.0)]}
    )
    assert "over 2 of 3 cases" in line and "is 2.00, and the lowest 0.50 (b)" in line
