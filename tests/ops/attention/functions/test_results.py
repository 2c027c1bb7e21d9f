"""Functions, bias and dropout, alone and with the other options, against PyTorch's evaluation of the same."""

import itertools

import numpy as np
import pytest
import torch

import cubind as cb
from tests.ops.attention.functions.dense import assert_agree, attend, check, dense, learned, tensors
from tests.ops.attention.functions.lists import kept_pairs
from tests.ops.attention.reference import allowed, times_seen


def test_the_order_is_softcap_bias_score_mod_and_masks(device):
    table, bias = learned(device, 4, 350), learned(device, 4, 150, 200)
    prefix = torch.tensor([20, 170], device=device)
    check(
        tensors(device),
        (table, bias),
        score_mod=lambda s, b, h, i, j: s * torch.sigmoid(table[h, i - j + 200]),
        mask_mod=lambda b, h, i, j: (i >= j) | (j < prefix[b]),
        bias=bias,
        softcap=2.0,
    )


@pytest.mark.parametrize("shape", [(2, 4, 150, 200), (2, 1, 1, 200), (150, 1)], ids=str)
def test_a_bias_broadcasts_and_has_a_gradient_of_its_own_type(shape):
    qkv = tensors("cpu")
    bias = learned("cpu", *shape).detach().to(qkv[0].dtype).requires_grad_()
    check(qkv, (bias,), bias=bias)


def test_a_bias_of_bools_is_a_token_mask():
    visible = learned("cpu", 2, 1, 150, 200) > 0
    visible[0, :, :128, 128:], visible[1, :, :128, :128], visible[:, :, 140] = False, True, False
    check(tensors("cpu"), bias=visible.expand(2, 4, 150, 200))


def test_a_score_of_minus_infinity_hides_and_a_hidden_nan_is_harmless():
    qkv, slope = tensors("cpu"), learned("cpu")

    def decay(s, b, h, i, j):
        return torch.where(i == 5, -torch.inf, s + slope * torch.log1p(i - j))

    def finite(s, b, h, i, j):
        return decay(s, b, h, i, torch.minimum(i, j))

    expected = dense(*qkv, score_mod=finite, mask_mod=lambda b, h, i, j: i >= j)
    assert_agree(attend(*qkv, score_mod=decay, causal="top_left"), expected, [*qkv, slope])


def test_they_combine_with_a_mask_and_the_rules():
    qkv, keys = tensors("cpu"), learned("cpu", 2, 200)
    mask = cb.BlockMask.sliding_window(150, (70, 0), 64, kv_len=200, global_blocks=1, causal="bottom_right")
    ids = np.arange(150)[None].repeat(2, 0) // 100, np.arange(200)[None].repeat(2, 0) // 130
    visible = (times_seen(mask, 2, 4, 150, 200) > 0) & allowed(2, 150, 200, segment_ids=ids)
    options = {"score_mod": lambda s, b, h, i, j: s + keys[b, j], "mask_mod": lambda b, h, i, j: (i + j) % 7 != 0}
    assert_agree(attend(*qkv, mask, segment_ids=ids, **options), dense(*qkv, visible=visible, **options), [*qkv, keys])


def test_with_offsets_b_is_the_sequence_and_positions_count_within_it(device):
    qkv, table = tensors(device, batch=1), learned(device, 3, 200)
    of_q, of_kv = [0, 70, 70, 150], [0, 30, 90, 190]
    offsets = {"q_offsets": torch.tensor(of_q, device=device), "kv_offsets": torch.tensor(of_kv, device=device)}

    def options(first):
        return {
            "score_mod": lambda s, b, h, i, j: s + table[b + first, j] * (h - 0.01 * i),
            "mask_mod": lambda b, h, i, j: j <= i + 10,
        }

    q, k, v = qkv
    spans = zip(itertools.pairwise(of_q), itertools.pairwise(of_kv), strict=True)
    each = [
        dense(q[:, :, q0:q1], k[:, :, k0:k1], v[:, :, k0:k1], **options(at))
        for at, ((q0, q1), (k0, k1)) in enumerate(spans)
        if q1 > q0
    ]
    outs, lses, maxima = zip(*each, strict=True)
    expected = torch.cat(outs, 2)[0], torch.cat(lses, 2)[0], torch.cat(maxima).amax(0)
    assert_agree(attend(q[0], k[0], v[0], **offsets, **options(0)), expected, [*qkv, table])


def test_no_index_leaves_its_array(device):
    qkv, table = tensors(device), learned(device, 3, 10)

    def wild(s, b, h, i, j):
        return s + table[(i - 75) * 28_000_000, j - 100]

    def tame(s, b, h, i, j):
        return s + table[torch.where(i > 75, 2, 0), (j - 100).clamp(-10, 9)]

    assert_agree(attend(*qkv, score_mod=wild), dense(*qkv, score_mod=tame), [*qkv, table])


def test_dropout_is_the_same_in_both_passes_and_on_every_backend(device):
    check(tensors(device), dropout=0.3, seed=7)


def test_dropout_keeps_each_weight_independently():
    kept = np.stack([kept_pairs((2, 2, 256, 256), 0.25, seed) for seed in (0, 1)])
    np.testing.assert_allclose(np.unique(kept), [0, 4 / 3], rtol=1e-6)
    noise = (kept - 1) * np.sqrt(3)
    assert abs(noise.mean()) < 4 / np.sqrt(noise.size)
    for axis in range(noise.ndim):
        assert abs((noise * np.roll(noise, 1, axis)).mean()) < 6 / np.sqrt(noise.size), axis
    for matrix in noise[0, 0, 0], noise[0, 0, 0].T:
        assert np.abs(np.triu(matrix @ matrix.T, 1)).max() < 6 * 16
    assert not kept_pairs((1, 1, 9, 9), 1.0, 0).any()


def test_pytorchs_generator_draws_the_seed():
    qkv, results = tensors("cpu"), []
    for seed in (0, None, None, 0):
        if seed is not None:
            torch.manual_seed(seed)
        results.append(cb.attention(*qkv, dropout=0.5, layout="bhsd"))
    assert [torch.equal(results[2 if at == 1 else 0], results[at]) for at in (1, 2, 3)] == [False, False, True]


def test_a_closure_is_never_stale_and_new_arrays_compile_nothing(device):
    qkv, held = tensors(device), {"table": learned(device, 4), "factor": 1}

    def score_mod(s, b, h, i, j):
        return s + held["table"][h] * (j % 5) * held["factor"]

    def plan():
        return cb.attention.plan(*qkv, score_mod=score_mod, layout="bhsd").__getstate__()

    for change in ({}, {}, {"table": learned(device, 4, seed=5).detach()}, {"table": learned(device, 4, seed=6)}):
        held |= change
        arrays = [*qkv, held["table"]][: 3 + held["table"].requires_grad]
        for _ in range(2):  # The second time, the call is recognized in C++.
            results = cb.attention(*qkv, score_mod=score_mod, layout="bhsd", return_lse=True)
            assert_agree(results, dense(*qkv, score_mod=score_mod), arrays)
            held["table"].data += 0.5
    if device == "cuda":
        before = plan()
        held["table"] = learned(device, 4, seed=9)
        assert plan() == before
    else:
        held["factor"] = -1
        check(qkv, score_mod=score_mod)


def test_torch_func_maps_the_arrays_and_gives_each_entry_its_gradient(device):
    qkv, tables = [x.detach() for x in tensors(device, lengths=(70, 90))], learned(device, 3, 90).detach()

    def loss(attention, table):
        options = {"score_mod": lambda s, b, h, i, j: s + table[j], "mask_mod": lambda b, h, i, j: table[j] > -1}
        return attention(*qkv, **options)[1].square().sum()

    ours = torch.vmap(torch.func.grad(lambda table: loss(attend, table)))(tables)
    expected = torch.stack([torch.func.grad(lambda table: loss(dense, table))(table) for table in tables])
    assert (ours - expected).abs().max() < 1e-2 * expected.abs().max()


def test_torch_compile_takes_them_whole_and_guards_their_closures():
    qkv, table, limit = tensors("cpu", lengths=(70, 90), dim=8), learned("cpu", 4, 160), torch.tensor(30)

    def step(attention, width):
        doubled = 2 * table

        def mask_mod(b, h, i, j):
            return (j >= limit - width) | (limit <= i)

        options = {"score_mod": lambda s, b, h, i, j: s - doubled[h, i - j + 90] / limit, "dropout": 0.1, "seed": 3}
        if attention is dense:
            return dense(*qkv, mask_mod=mask_mod, **options)
        return attend(*qkv, cb.BlockMask.from_function(mask_mod, 70, 90, like=table), **options)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for width in (3, 20):
        assert_agree(compiled(attend, width), step(dense, width), [*qkv, table])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": np.zeros((3, 5, 5), np.float32)}, r"bias must broadcast.*its heads = 3"),
        ({"bias": np.zeros((3, 5, 5), bool)}, r"attention: bias must broadcast"),
        ({"bias": np.zeros((5, 5), np.int32)}, "bias is int32"),
        ({"bias": np.zeros((1,) * 5)}, r"bias has shape \(1, 1, 1, 1, 1\)"),
        ({"bias": 1.0}, "bias is 1.0"),
        ({"dropout": 1.5, "seed": 0}, "dropout is 1.5; pass a probability"),
        ({"dropout": 0.5}, "seed is None"),
        ({"dropout": 0.5, "seed": np.zeros(2, np.int32)}, "seed is array"),
        ({"score_mod": "alibi"}, "score_mod is 'alibi'; pass a function"),
        ({"return_max_logit": 1}, "return_max_logit is 1"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(cb.InvalidArgument, match=message):
        cb.attention(*np.zeros((3, 1, 5, 2, 8), np.float32), **options)


@pytest.mark.parametrize("sizes", [(0, 5, 5), (2, 0, 5), (2, 5, 0)], ids=str)
def test_empty_calls(device, sizes):
    qkv, table = tensors(device, sizes[0], lengths=sizes[1:]), learned(device, 4)
    options = {"score_mod": lambda s, b, h, i, j: s + table[h], "mask_mod": lambda b, h, i, j: i + b >= j}
    out, _, max_logit = attend(*qkv, **options)
    assert not out.any()
    assert max_logit.isneginf().all()
    assert not torch.autograd.grad(out.sum(), table)[0].any()


def test_the_lowest_float_hides_a_key_on_every_backend(device):
    x = torch.ones((1, 8, 1, 64), dtype=torch.bfloat16, device=device)
    bias = torch.full((8, 8), torch.finfo(torch.float32).min, device=device).triu()
    out = cb.attention(x, x, x, bias=bias)
    assert (out[:, 0] == 0).all()
    assert (out[:, 1:] == 1).all()
