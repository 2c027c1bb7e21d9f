"""Attention with functions, as PyTorch evaluates it on whole matrices of scores."""

import numpy as np
import torch

import cubind as cb
from tests.ops.attention.functions.lists import kept_pairs


def tensors(device, batch=2, heads=(4, 2), lengths=(150, 200), dim=64):
    """q, k and v with heads first, in a dtype that the device's kernels take."""
    generator, dtype = torch.Generator().manual_seed(0), torch.float32 if device == "cpu" else torch.bfloat16
    shapes = [(batch, heads[side], lengths[side], dim) for side in (0, 1, 1)]
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def learned(device, *shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device).requires_grad_()


def grid(sizes, device="cpu"):
    """b, h, q_idx and kv_idx, which broadcast to `sizes`."""
    return [torch.from_numpy(axis).to(device, torch.int32) for axis in np.ix_(*map(np.arange, sizes))]


def dense(q, k, v, score_mod=None, mask_mod=None, bias=None, dropout=0, seed=None, softcap=None, visible=True):
    """out, lse and max_logit in float32."""
    k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q.float() @ k.mT * q.shape[-1] ** -0.5
    indices, visible = grid(scores.shape, q.device), torch.as_tensor(visible, device=q.device)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores, visible = (scores, visible & bias) if bias.dtype == torch.bool else (scores + bias, visible)
    if mask_mod is not None:
        visible = visible & mask_mod(*indices)
    if score_mod is not None:
        scores = score_mod(torch.where(visible, scores, 1), *indices)
    scores = torch.where(visible, scores, -torch.inf).expand(*q.shape[:3], k.shape[2])
    is_empty = (scores == -torch.inf).all(-1, keepdim=True)
    weights = torch.where(is_empty, 0, torch.where(is_empty, 0, scores).softmax(-1))
    if dropout:
        weights = weights * torch.from_numpy(kept_pairs(scores.shape, dropout, seed)).to(q.device)
    lse = torch.where(is_empty[..., 0], -torch.inf, torch.where(is_empty, 0, scores).logsumexp(-1))
    return weights @ v, lse, scores.amax((2, 3)).detach()


def assert_agree(results, expected, inputs):
    """The results, and the gradients of `inputs` through the first two."""
    tolerance = 2e-4 if results[0].dtype == torch.float32 else 3e-2

    def with_gradients(outputs):
        weights = [learned(x.device, *x.shape, seed=2).detach() for x in outputs[:2]]
        loss = sum((torch.where(x.isinf(), 0, x) * weight).sum() for x, weight in zip(outputs, weights, strict=False))
        return *outputs, *torch.autograd.grad(loss, inputs, materialize_grads=True, retain_graph=True)

    pairs = zip(with_gradients(results), with_gradients(expected[: len(results)]), strict=True)
    for place, (ours, theirs) in enumerate(pairs):
        limit = tolerance * max(1, theirs.detach().nan_to_num(neginf=0).abs().max().item())
        torch.testing.assert_close({place: ours.float()}, {place: theirs.float()}, rtol=0, atol=limit)


def attend(q, k, v, mask=None, **options):
    return cb.attention(q, k, v, mask, layout="bhsd", return_lse=True, return_max_logit=True, **options)


def check(qkv, arrays=(), **options):
    assert_agree(attend(*qkv, **options), dense(*qkv, **options), [*qkv, *arrays])
