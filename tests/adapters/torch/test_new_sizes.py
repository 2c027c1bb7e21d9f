"""A library op at a new size launches, with no planning, just what its own Plan would. The driver is the stand-in."""

import functools
import itertools
import random

import pytest
import torch

import cubind as cb
from cubind._adapters.torch import eager
from cubind._calls import watching
from cubind._op.library import LibraryOp
from tests.adapters.torch.pretend_cuda import Pretence
from tests.support.stand_in_driver import take_work

pytestmark = pytest.mark.stand_in


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def attention(length):
    """The keys are the filled part of a cache."""
    k = empty(2, 2, 4096, 64)[:, :, :length].transpose(1, 2)
    return "attention", {"q": empty(2, length, 4, 64), "k": k, "v": k}, {"causal": True}


def attention_backward(length):
    q, k, lse = empty(8, 4, length, 64), empty(8, length, 2, 64).transpose(1, 2), empty(8, 4, length, dtype=torch.float)
    return "attention.backward", {"q": q, "k": k, "v": k, "out": q, "d_out": q, "lse": lse}, {"layout": "bhsd"}


def decoding(length):
    k = empty(1, length, 2, 64)
    return "attention", {"q": empty(1, 1, 8, 64), "k": k, "v": k}, {}


def paged(length):
    pool = empty(length, 2, 16, 2, 64)
    indices = {"page_table": empty(3, length // 16, dtype=torch.int32), "kv_lengths": empty(3, dtype=torch.int32)}
    return "paged_attention", {"q": empty(3, 1, 8, 64), "k_pages": pool[:, 0], "v_pages": pool[:, 1], **indices}, {}


def quantize(length):
    return "mxfp8.quantize", {"x": empty(length, 256)}, {"direction": "both"}


def matmul(length):
    operands = {}
    for name, rows in (("a", length), ("b", 256)):
        operands[f"{name}_data"] = empty(rows, 128, dtype=torch.float8_e4m3fn)
        operands[f"{name}_scales"] = empty(rows, 4, dtype=torch.float8_e8m0fnu)
    return "mxfp8.matmul", operands, {}


def new_family(make, backend="tuned"):
    name, operands, attributes = make(1000)
    invocation = LibraryOp(name).invocation(tuple(operands), attributes, backend)
    kinds = [(tensor.ndim, tensor.dtype) for tensor in operands.values()]
    return eager.family_for(invocation, torch.device("cpu"), kinds, False, None)


def work_of(family, make, length):
    outputs = family.run(tuple(make(length)[1].values()))
    return take_work(), [(output.shape, output.stride()) for output in outputs]


def test_new_sizes_launch_what_their_own_plans_would():
    _pretence = Pretence(address=1 << 20)
    makers = attention, attention_backward, decoding, paged, quantize, matmul
    for make, backend in itertools.product(makers, ("tuned", "portable")):
        family = new_family(make, backend)
        for length in random.Random(0).sample(range(1500, 4000), 30):
            assert work_of(family, make, length) == work_of(new_family(make, backend), make, length), (make, length)
        assert family.plans_made <= 6, make


def test_a_size_in_a_tuning_table_gets_its_config(monkeypatch, tmp_path):
    def write_table(problem):
        entry = f'"problem": "{problem}", "backend": "tuned", "config": {{"l2_mib": 0}}, '
        entry += '"seconds": 1, "heuristic_seconds": 2, "tuned_at": 0'
        table = f'{{"format_version": 1, "card": "sm_90a", "arch": "sm_90a", "entries": [{{{entry}}}]}}'
        (tmp_path / "sm_90a.json").write_text(table)

    _pretence = Pretence(address=1 << 20)
    untuned = work_of(new_family(attention), attention, 2001)
    write_table("attention(bfloat16, batch=2, heads=4, kv_heads=2, q_len=2001, kv_len=2001, dim=64, right=0)")
    monkeypatch.setenv("CUBIND_TUNING_DIR", str(tmp_path))
    family = new_family(attention)
    for length in (2000, 2001, 2002):
        assert work_of(family, attention, length) == work_of(new_family(attention), attention, length)
    assert work_of(family, attention, 2001) != untuned
    assert family.plans_made == 2


def test_new_sizes_skip_python_but_no_check(monkeypatch):
    def attend(q_len, kv_len, mask=None, requires_grad=False):
        q, k = empty(2, q_len, 4, 64).requires_grad_(requires_grad), empty(2, kv_len, 2, 64)
        return cb.attention(q, k, k, mask, causal=True)

    _pretence = Pretence()
    mask = cb.BlockMask.sliding_window(2000, window=(4000, 0))
    mask = torch.utils._pytree.tree_map_only(type(mask.indices), torch.tensor, mask)
    for prepare in (attend, functools.partial(attend, mask=mask), functools.partial(attend, requires_grad=True)):
        prepare(2000, 2000)
    with pytest.raises(cb.InvalidArgument, match="mask was built for q_len=2000"):
        attend(2010, 2010, mask)
    assert attend(0, 0).shape == (2, 0, 4, 64)

    monkeypatch.setattr(watching, "Lesson", None)  # A call through Python would need it.
    assert attend(2010, 2010).shape == (2, 2010, 4, 64)
    assert attend(2010, 2010, requires_grad=True).grad_fn is not None
    with pytest.raises(cb.InvalidArgument, match=r"ambiguous when the lengths differ.*q_len = 2010, kv_len = 2011"):
        attend(2010, 2011)
