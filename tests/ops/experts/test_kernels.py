"""What only a card shows: many tiles for each SM, the knobs, the same bits on every run, and captured graphs."""

import numpy as np
import pytest

import cubind as cb
from cubind import _core
from cubind._adapters.frameworks import to_host
from tests.ops.experts.checks import assert_moe, check_moe, moe_operands, run_moe
from tests.ops.experts.test_interface import FORMATS, SHAPE, in_torch

pytestmark = pytest.mark.gpu


@FORMATS
def test_a_large_layer_has_the_same_bits_on_every_run(format):
    operands = moe_operands(4000, 1024, 256, 20, 4)
    first, *others = ([np.asarray(each) for each in run_moe(operands, format=format)] for _ in range(4))
    assert_moe(first, operands, format=format)
    for results in others:
        assert [each.tobytes() for each in results] == [each.tobytes() for each in first]


@pytest.mark.parametrize(("seed", "format"), [(0, None), (1, "e4m3")])
def test_random_knobs_and_shapes(format, seed):
    rng = np.random.default_rng(seed)
    knobs = _core.op_knobs("moe")
    config = {name: int(rng.choice(knobs[name])) for name in ("tile_columns", "cluster")} | {"fuse": 1, "gather": 0}
    t, count, top_k = rng.integers(1, [1500, 20, 5])
    check_moe(
        "tuned", t, 16 * rng.integers(1, 40), 128 * rng.integers(1, 4), count, top_k, format, config=config, seed=seed
    )


@FORMATS
def test_a_graph_replays_with_new_routing(format, capture):
    torch, tensors = in_torch(moe_operands(*SHAPE), "cuda")
    x, w_in, w_out, experts, weights, g = tensors
    sizes = torch.zeros(5, dtype=torch.int32, device="cuda")

    def step():
        leaves = [each.detach().requires_grad_() for each in (x, w_in, w_out, weights)]
        y = cb.moe(*leaves[:3], experts, leaves[3], format=format)
        z = cb.grouped_linear(*leaves[:2], sizes, format)
        return y, *torch.autograd.grad(y, leaves, g), z, *torch.autograd.grad(z, leaves[:2], z)

    graph = torch.cuda.CUDAGraph()
    step()
    with capture(graph):
        results = step()
    for seed, new_sizes in enumerate(([100, 0, 3, 50, 7], [0, 129, 1, 0, 200]), 1):
        operands = moe_operands(*SHAPE, seed=seed)
        for tensor, new in zip([*tensors, sizes], in_torch([*operands, np.int32(new_sizes)], "cuda")[1], strict=True):
            tensor.copy_(new)
        graph.replay()
        assert_moe([to_host(each) for each in results[:5]], operands, format=format)
        assert results[5].any() and all(map(torch.equal, results, step()))
