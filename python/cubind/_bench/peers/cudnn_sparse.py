"""The block-sparse attention of nvidia-cudnn-frontend, recorded."""

from typing import Any

import cubind as cb

_forward = cb.from_torch("cudnn.block_sparse_attention:block_sparse_attention_forward")
_backward = cb.from_torch("cudnn.block_sparse_attention:block_sparse_attention_backward")


def attention(q: Any, k: Any, v: Any, indices: Any, counts: Any = None, *, block: int) -> Any:
    """q, k and v are [batch, heads, tokens, dim]. With no counts, every row of indices is full."""
    return _forward(q, k, v, indices, None, None, counts, sparse_block_size=block)["o_tensor"]


def _save(*inputs: Any, **options: Any) -> Any:
    results = _forward(*inputs, **options)
    return results, (*inputs[:3], results["o_tensor"], results["lse_tensor"], *inputs[3:])


def _pull_back(saved: Any, cotangents: Any, **options: Any) -> Any:
    found = _backward(cotangents["o_tensor"], *saved, **options)
    return found["dq_tensor"], found["dk_tensor"], found["dv_tensor"], None, None, None, None


_forward.defvjp(_save, _pull_back)
