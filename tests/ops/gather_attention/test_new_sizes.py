"""Eager calls at new sizes share a traced Plan, which launches what their own would. The driver is the stand-in."""

import pytest
import torch

from tests.adapters.torch.pretend_cuda import Pretence
from tests.adapters.torch.test_new_sizes import empty, new_family, work_of

pytestmark = pytest.mark.stand_in


def latent(length):
    operands = {"q": empty(1, length, 128, 576), "k": empty(1, length, 1, 576)}
    return "gather_attention", operands | {"indices": empty(1, length, 1, 2048, dtype=torch.int32)}, {"v_dim": 512}


def nsa(length):
    operands = {"q": empty(1, length, 64, 192), "k": empty(1, length, 4, 192), "v": empty(1, length, 4, 128)}
    return "gather_attention", operands | {"indices": empty(1, length, 4, 16, dtype=torch.int32)}, {"block_size": 64}


def backward_of(make, v_dim):
    def make_backward(length):
        name, operands, attributes = make(length)
        out = empty(*operands["q"].shape[:3], v_dim)
        saved = {"out": out, "lse": empty(1, out.shape[2], length, dtype=torch.float32), "d_out": out}
        return f"{name}.backward", operands | saved, attributes

    return make_backward


def test_new_sizes_launch_what_their_own_plans_would():
    _pretence = Pretence(address=1 << 20)
    for make in latent, nsa, backward_of(latent, 512), backward_of(nsa, 128):
        family = new_family(make)
        for length in range(1100, 2000, 97):
            assert work_of(family, make, length) == work_of(new_family(make), make, length), (make, length)
        assert family.plans_made <= 3, make
