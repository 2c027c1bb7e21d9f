"""What each rank does in test_dtensor.py. A call on DTensors must equal that on the whole tensors."""

import contextlib
import copy
import functools
import os
from unittest import mock

import pytest
import torch
from torch.distributed import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils import _pytree as pytree

import cubind as cb
from tests.adapters.torch.ops import assert_same, flipped, normal, tensors
from tests.support.transform_ops import launch_over, shifted, weighted

CASES = []
WHOLE, SUMMED = Replicate(), Partial()
QKV = [(2, 128, 4, 64), (2, 128, 2, 64), (2, 128, 2, 64)]


def case(function):
    CASES.append(function)
    return function


def place(mesh, x, *placements):
    """A number stands for Shard, and None leaves the tensor plain."""
    if placements == (None,):
        return x
    placements = [Shard(each) if isinstance(each, int) else each for each in placements]
    return distribute_tensor(x, mesh, placements, src_data_rank=None)


def whole(tree):
    return pytree.tree_map_only(DTensor, DTensor.full_tensor, tree)


def assert_close(actual, expected, tolerance=0.02):
    """Ranks round their own sums."""
    for left, right in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        assert left.dtype == right.dtype
        atol = tolerance * right.float().abs().max().item()
        torch.testing.assert_close(left.float(), right.float(), rtol=0, atol=atol)


def check(mesh, op, inputs, placements, results=None, gradients=None, *, ours=None, is_local=True):
    """`results` and `gradients` are the placements to expect. If `is_local`, the ranks may not communicate."""

    def run(op, inputs, cotangents):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        outputs = pytree.tree_leaves(op(*inputs))
        return outputs, torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], cotangents(outputs))

    def placed_like(outputs):
        pairs = zip(expected[0], outputs, strict=True)
        return [place(mesh, g.detach(), *(WHOLE if p == SUMMED else p for p in y.placements)) for g, y in pairs]

    expected = run(op, inputs, lambda outputs: [y.detach() for y in outputs])
    placed = [
        place(mesh, x, *(each if isinstance(each, tuple) else [each]))
        for x, each in zip(inputs, placements, strict=True)
    ]
    with CommDebugMode() if is_local and ours is None else contextlib.nullcontext() as mode:
        actual = run(ours or op, placed, placed_like)
    assert mode is None or mode.get_total_counts() == 0
    assert_close(whole(actual), expected)
    for found, wanted in zip(actual, (results, gradients), strict=True):
        if wanted is not None and mesh.size() > 1:
            assert [x.placements[-1] for x in found] == [Shard(p) if isinstance(p, int) else p for p in wanted]


def allowing_fallbacks():
    return mock.patch.dict(os.environ, CUBIND_ON_FALLBACK="ignore")


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@cb.op(outputs=lambda x: cb.Spec(x.shape[-1:], x.dtype), reference=lambda x: x.sum(0), signature="... n -> sum(...) n")
def column_sums(plan, x, out):
    launch_over(plan, "flip", x, x, out, out.size)


column_sums.defvjp(lambda x: (column_sums(x), x), lambda x, g: (g.expand_as(x),))


@case
def users_ops(mesh):
    w, x, odd = tensors(mesh.device_type, (8,), (4, 6, 8), (3, 8))
    for _ in range(2):  # A repeat must not take a shard for the whole.
        check(mesh, weighted, [w, x], [WHOLE, 1], [1], [SUMMED, 1])
    check(mesh, weighted, [w, odd], [WHOLE, 0], [0], [SUMMED, 0])
    check(mesh, weighted, [w, x], [None, 0], [0], is_local=False)
    check(mesh, weighted, [w, x], [0, 0], [0], [0, 0], is_local=False)
    check(mesh, weighted, [w, x], [WHOLE, WHOLE], [WHOLE], [WHOLE, WHOLE])
    check(mesh, shifted, [x], [0], [0, 0], [0])
    parts = DTensor.from_local(x, mesh, [SUMMED])
    assert_same(whole(shifted(parts)), shifted(x * mesh.size()))
    if mesh.device_type == "cpu":
        check(mesh, column_sums, [x.flatten(0, 1)], [0], [SUMMED], [0])


@case
def attention_by_heads_or_batch(mesh):
    inputs = normal(mesh.device_type, *QKV, (4,))
    mask = cb.BlockMask.sliding_window(128, (20, 0), 64, global_blocks=1)

    def attend(q, k, v, sinks):
        return cb.attention(q, k, v, mask, sinks=sinks, return_lse=True)

    check(mesh, attend, inputs, [2, 2, 2, 0], [2, 1], [2, 2, 2, 0])
    check(mesh, attend, inputs, [0, 0, 0, WHOLE], [0, 0], [0, 0, 0, SUMMED])
    heads_first = functools.partial(cb.attention, layout="bhsd", causal=True)
    check(mesh, heads_first, [x.transpose(1, 2) for x in inputs[:3]], [1, 1, 1], [1])
    for heads in (1, 3):
        check(mesh, cb.attention, normal(mesh.device_type, *[(3, 16, heads, 64)] * 3), [0, 0, 0], [0])
    check(mesh, cb.attention, normal(mesh.device_type, *[(1, 16, 3, 64)] * 3), [2, 2, 2], [2])


@case
def attention_counts_heads_and_batch_in_the_whole(mesh):
    inputs = normal(mesh.device_type, *QKV, (4, 128, 128))

    def slope(score, b, h, i, j):
        return score - (h + b) * abs(i - j) / 16

    def attend(q, k, v, bias):
        return cb.attention(q, k, v, bias=bias, score_mod=slope, dropout=0.5, seed=3)

    check(mesh, attend, inputs, [2, 2, 2, 0], [2], [2, 2, 2, 0])
    check(mesh, attend, inputs, [0, 0, 0, WHOLE], [0], [0, 0, 0, SUMMED])
    check(mesh, attend, normal(mesh.device_type, *[(1, 16, 3, 64)] * 3, (3, 16, 16)), [2, 2, 2, 0], [2])


@case
def attention_with_sharded_masks(mesh):
    device = mesh.device_type
    lengths, ids = torch.tensor([100, 128], device=device), (torch.arange(256, device=device) // 50).view(2, 128)

    def top_k(q, k, v):
        scores = q.detach()[:, :4, :, 0].transpose(1, 2).unflatten(2, (2, 2))
        return cb.attention(q, k, v, cb.BlockMask.from_scores(scores, 1, 64))

    def padded(q, k, v, lengths, ids):
        mask = cb.BlockMask.sliding_window(128, (40, 0), 64, align="bottom_right")
        return cb.attention(q, k, v, mask, kv_lengths=lengths, segment_ids=ids)

    inputs = normal(device, *QKV)
    check(mesh, top_k, inputs, [2, 2, 2], [2])
    check(mesh, padded, [*inputs, lengths, ids], [0] * 5, [0])
    check(mesh, padded, [*inputs, lengths, ids], [0, 0, 0, None, None], [0])
    visible = ids[:, None, :, None] == ids[:, None, None]
    check(mesh, lambda q, k, v, bias: cb.attention(q, k, v, bias=bias), [*inputs, visible], [0] * 4, [0])


@case
def gathered_attention_and_its_indexer(mesh):
    def attend(q, k, v):
        indices = cb.index_top_k(q.detach(), k.detach()[:, :, 0], q.detach()[..., 0], 8)
        return cb.gather_attention(q, k, v, indices[:, :, None])

    check(mesh, attend, normal(mesh.device_type, *QKV), [0, 0, 0], [0], [0, 0, 0])


@case
def a_paged_cache(mesh):
    q, pages, new = normal(mesh.device_type, (1, 1, 4, 64), (2, 16, 2, 64), (2, 2, 64))
    slots, table, lengths = (torch.tensor(x, device=q.device) for x in ([3, 17], [[1, 0]], [20]))
    written = cb.write_pages(pages.clone(), new, slots)
    for placement in (WHOLE, 0, 2):
        pool = place(mesh, pages.clone(), placement)
        with allowing_fallbacks() if placement == 0 else contextlib.nullcontext():
            cb.write_pages(pool, place(mesh, new, 1), slots)
        assert_same(whole(pool), written)
    out = cb.paged_attention(place(mesh, q, 2), pool, pool, table, lengths)
    assert_close(whole(out), cb.paged_attention(q, written, written, table, lengths))


@case
def casts_and_products(mesh):
    x, w = normal(mesh.device_type, (256, 256), (256, 256), seed=1)
    for family in (cb.fp8, cb.mxfp8):
        a, b = family.quantize(x), family.quantize(w)
        for of_x, of_w, of_y in ((0, WHOLE, Shard(0)), (WHOLE, 0, Shard(1)), (1, 1, SUMMED), (0, 0, Shard(0))):
            ours = family.quantize(place(mesh, x, of_x)), family.quantize(place(mesh, w, of_w))
            y = family.matmul(*ours)
            assert mesh.size() == 1 or y.placements == (of_y,)
            assert_close(whole(y), family.matmul(a, b))


@case
def linear_layers(mesh):
    x, w, gamma = normal(mesh.device_type, (2, 128, 256), (256, 256), (256,))

    def normed(x, w, gamma):
        return cb.fp8.linear(x, w, norm="rms", gamma=gamma)

    def frozen(x):
        return cb.fp8.linear(x, cb.fp8.quantize(place(mesh, w, 0 if isinstance(x, DTensor) else None), block_2d=True))

    for linear in (cb.fp8.linear, cb.mxfp8.linear):
        check(mesh, linear, [x, w], [WHOLE, 0], [2], [SUMMED, 0])
        check(mesh, linear, [x, w], [2, 1], [SUMMED], [2, 1])
        check(mesh, linear, [x, w], [0, WHOLE], [0], [0, SUMMED])
    check(mesh, cb.fp8.linear, [x, w], [0, 0], [0], [0, 0], is_local=False)
    check(mesh, normed, [x, w, gamma], [WHOLE, 0, WHOLE], [2], [SUMMED, 0, SUMMED])
    check(mesh, frozen, [x], [WHOLE], [2], [SUMMED])


@case
def a_partial_result_feeds_the_next_layer(mesh):
    def layers(x, first, second):
        return cb.fp8.linear(cb.fp8.linear(x, first / 16), second / 16)

    check(mesh, layers, normal(mesh.device_type, (128, 256), (256, 256), (256, 256)), [1, 1, 0], [1], is_local=False)


@case
def experts(mesh):
    device = mesh.device_type
    x, w_in, w_out, weights = normal(device, (8, 128), (2, 256, 128), (2, 128, 128), (8, 2))
    chosen, sizes = (torch.arange(16, device=device) // 3 % 2).view(8, 2), torch.tensor([3, 5], device=device)
    inputs = [x, w_in / 8, w_out, chosen, weights]
    check(mesh, cb.moe, inputs, [0, WHOLE, WHOLE, 0, 0], [0], [0, SUMMED, SUMMED, 0])
    check(mesh, cb.moe, inputs, [WHOLE, 0, 0, WHOLE, WHOLE], [SUMMED], [SUMMED, 0, 0, SUMMED])
    check(mesh, cb.moe, inputs, [0] * 5, [0], [0] * 4, is_local=False)
    check(mesh, cb.grouped_linear, [x, w_in, sizes], [WHOLE, 1, None], [1], [SUMMED, 1])
    check(mesh, cb.grouped_linear, [x, w_in, sizes], [1, 2, None], [SUMMED], [1, 2])


def check_model(mesh, parallelize, wrap=lambda model: model):
    """With float32 weights under autocast."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(128, 256), torch.nn.ReLU(), torch.nn.Linear(256, 128)
    model = cb.fp8.convert(torch.nn.Sequential(*layers).to(mesh.device_type))
    (x,) = normal(mesh.device_type, (128, 128), dtype=torch.float32)
    ours = copy.deepcopy(model)
    parallelize(ours)
    results = []
    for each in (wrap(ours), model):
        given = x.clone().requires_grad_()
        with torch.autocast(mesh.device_type, torch.bfloat16):
            y = each(given).float()
        y.backward(x)
        results.append((y, given.grad, [weight.grad for weight in each.parameters()]))
    assert_close(whole(results[0]), results[1], 0.1)  # A last bit may change how an element is quantized.
    assert all(
        weight.grad.placements == weight.placements for name, weight in ours.named_parameters() if "weight" in name
    )


def by_columns_and_rows(mesh):
    return lambda model: parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


@case
def tensor_parallel(mesh):
    check_model(mesh, by_columns_and_rows(mesh))


@case
def fsdp(mesh):
    check_model(mesh, lambda model: fully_shard(model, mesh=mesh))


@case
def a_mesh_of_two_axes(mesh):
    grid = DeviceMesh(mesh.device_type, mesh.mesh.view(1, -1), mesh_dim_names=("data", "model"))
    check(grid, cb.attention, normal(mesh.device_type, *QKV), [(0, 2)] * 3, [2])
    check_model(mesh, lambda model: fully_shard(by_columns_and_rows(grid["model"])(model), mesh=grid["data"]))
    w, x = tensors(mesh.device_type, (8,), (4, 8))
    with pytest.raises(cb.InvalidArgument, match="put them on one mesh"):
        weighted(place(mesh, w, WHOLE), place(grid, x, 0, 0))


def under_torch_compile(mesh):
    w, x, longer = tensors(mesh.device_type, (8,), (4, 8), (6, 8))
    ours = compiled(weighted)
    for rows in (x, longer):
        check(mesh, weighted, [w, rows], [WHOLE, 0], [0], [SUMMED, 0], ours=ours)
    causal = functools.partial(cb.attention, causal=True)
    ours = compiled(causal)
    for length in (128, 64):
        check(mesh, causal, [x[:, :length].clone() for x in normal(mesh.device_type, *QKV)], [2, 2, 2], [2], ours=ours)
    check_model(mesh, by_columns_and_rows(mesh), compiled)
    pages, new = normal(mesh.device_type, (2, 16, 2, 64), (2, 2, 64))
    pool, slots = place(mesh, pages.clone(), 2), torch.tensor([3, 17], device=pages.device)
    compiled(cb.write_pages)(pool, place(mesh, new, 1), slots)
    assert_same(whole(pool), cb.write_pages(pages, new, slots))


@case
def what_cannot_be_cut_is_a_fallback(mesh):
    qkv, (x,) = normal(mesh.device_type, *QKV), tensors(mesh.device_type, (8,))
    calls = [(cb.attention, qkv, [1] * 3, "axis 1 of q is in 2 shards"), (flipped, [x], [0], "axis 0 of x")]
    for op, inputs, placements, reason in calls:
        with pytest.raises(cb.FallbackError, match=reason) if mesh.size() > 1 else contextlib.nullcontext():
            check(mesh, op, inputs, placements)
        with allowing_fallbacks():
            check(mesh, op, inputs, placements, [WHOLE], placements, is_local=False)


COMPILED = [under_torch_compile]
ON_A_CARD = [users_ops, tensor_parallel, fsdp, under_torch_compile]
