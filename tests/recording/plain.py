"""What the vendors' CuTe DSL functions compute, in PyTorch's own ops. They get float32 tensors."""

import torch
import torch.nn.functional as F


def _attend(q, k, v, seen):
    """[..., heads, tokens, dim]."""
    k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~seen, -torch.inf).softmax(-1) @ v


def _positions(x, axis):
    return torch.arange(x.shape[axis], device=x.device)


def attention(q, k, v, causal=False):
    seen = (_positions(q, 1)[:, None] >= _positions(k, 1)) | (not causal)
    return _attend(*(x.transpose(1, 2) for x in (q, k, v)), seen).transpose(1, 2)


def packed_attention(q, k, v, qv, starts, _, **longest):
    text = torch.bucketize(_positions(q, 0), starts.long(), right=True)
    return _attend(*(x.transpose(0, 1) for x in (q, k, v)), text[:, None] == text).transpose(0, 1)


def combine(outs, lses):
    return (outs * lses.softmax(0)[..., None]).sum(0), lses.logsumexp(0)


def _listed(indices, counts, blocks):
    valid = _positions(indices, -1) < counts[..., None]
    return (F.one_hot(indices.long(), blocks) * valid[..., None]).any(-2)


def block_sparse(q, k, v, indices, counts=None, *, block):
    counts = torch.full_like(indices[..., 0], indices.shape[-1]) if counts is None else counts
    seen = _listed(indices, counts, k.shape[2] // block)
    return _attend(q, k, v, seen.repeat_interleave(block, -2).repeat_interleave(block, -1))


def selection(q, k, v, indices, counts, *starts, block_size, **longest):
    seen = _listed(indices, counts, k.shape[0] // block_size).repeat_interleave(block_size, -1).transpose(0, 1)
    seen = seen.repeat_interleave(q.shape[1] // k.shape[1], 0)
    return _attend(*(x.transpose(0, 1) for x in (q, k, v)), seen).transpose(0, 1)


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias, 1e-6)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels.long())


def top_k(x, k):
    return x.topk(k).values


def rotary(x, cos, sin):
    (first, second), cos, sin = x.chunk(2, -1), cos.detach()[:, None], sin.detach()[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def product_and_relu(a, b, activation):
    return a @ b, (a @ b).relu()
