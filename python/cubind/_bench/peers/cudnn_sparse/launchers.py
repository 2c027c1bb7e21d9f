"""Launchers around the vendor's kernels. Each shows them the tensors as the vendor's own PyTorch call site does."""

import math
from typing import Any

import cutlass
from cudnn.block_sparse_attention.csrc.bwd.bucketed_k2q_csr import BucketedK2QCsrUniversal
from cudnn.block_sparse_attention.csrc.bwd.sm90_blk64.bsa_bwd_sm90 import BlockSparseAttnBackwardSm90Blk64
from cudnn.block_sparse_attention.csrc.bwd.sm90_blk64.bsa_bwd_sm90_paired import (
    MixedKvBackwardSm90,
    PairedKvMetadataSm90,
)
from cudnn.block_sparse_attention.csrc.bwd.sm90_blk128.bsa_bwd_sm90 import BlockSparseAttnBackwardSm90Blk128
from cudnn.block_sparse_attention.csrc.fwd.sm90_blk64.bsa_fwd_sm90 import BlockSparseAttnForwardSm90Blk64
from cudnn.block_sparse_attention.csrc.fwd.sm90_blk128.bsa_fwd_sm90 import BlockSparseAttnForwardSm90Blk128
from cutlass import cute


def _view(tensor: Any, rank: int, mode: tuple[int, ...] | None = None) -> Any:
    """Folds the leading dimensions into one batch, and permutes. The vendor's strides have 64 bits."""
    extra = len(tensor.shape) - rank + 1
    shape = [cutlass.Int32(math.prod(tensor.shape[:extra])), *tensor.shape[extra:]]
    strides = [math.prod(map(cutlass.Int64, shape[axis + 1 :])) for axis in range(rank)]
    axes = mode or range(rank)
    layout = cute.make_layout(tuple(shape[axis] for axis in axes), stride=tuple(strides[axis] for axis in axes))
    return cute.make_tensor(tensor.iterator, layout)


def forward(stream: Any, *tensors: Any, block: int, dim: int, scale: float, full_rows: bool, stages: int) -> None:
    q, k, v, indices, counts, out, lse = tensors
    q, k, out = (_view(tensor, 4, (2, 3, 1, 0)) for tensor in (q, k, out))
    v, indices = (_view(tensor, 4, (3, 2, 1, 0)) for tensor in (v, indices))
    lse, counts = (_view(tensor, 3, (2, 1, 0)) for tensor in (lse, counts))
    # The last tensors are block sizes, splits and an order of tiles, which these variants never read.
    if block == 128:
        kernel = BlockSparseAttnForwardSm90Blk128(
            dim, dim, 1, not full_rows, 0, 1, stages, False, False, has_tile_order=False
        )
        lists = (indices, indices if full_rows else counts, indices, indices)
        kernel(q, k, v, out, lse, *lists, cutlass.Float32(scale), cutlass.Int32(indices.shape[0]), stream)
        return
    kernel = BlockSparseAttnForwardSm90Blk64(
        gqa_ratio=1,
        head_dim=dim,
        value_dim=dim,
        blocksparse_blocksize_q=64,
        blocksparse_blocksize_k=64,
        dtype=q.element_type,
        acc_dtype=cutlass.Float32,
        has_block_sizes=False,
        num_splits=1,
        allow_empty_block_nums=not full_rows,
        nonpositive_scale=False,
        has_tile_order=False,
    )
    kernel(q, k, v, out, lse, indices, counts, counts, counts, counts, cutlass.Float32(scale), stream)


def invert_mask(stream: Any, *tensors: Any, width: int, bucket_blocks: int, full_rows: bool) -> None:
    """Lists the query blocks that see each KV block. `totals` must be zero."""
    indices, counts, totals, cursors, offsets, edges = tensors
    indices = _view(indices, 4)
    counts = indices if full_rows else _view(counts, 3)
    totals, cursors, offsets = (_view(tensor, 4) for tensor in (totals, cursors, offsets))
    kernel = BucketedK2QCsrUniversal(width, bucket_blocks, not full_rows, width, True)
    kernel(totals, totals, totals, offsets, cursors, _view(edges, 3), indices, counts, stream)


def pair_blocks(stream: Any, *tensors: Any, bucket_blocks: int) -> None:
    ranks = (4, 3, 4, 3, 4, 3, 3, 4, 5)
    PairedKvMetadataSm90(bucket_blocks)(*map(_view, tensors, ranks), stream)


def backward(stream: Any, *tensors: Any, block: int, dim: int, scale: float, direct: bool) -> None:
    ranks = (4, 4, 4, 4, 4, 3, 4, 4, 4, 4, 3, 3, 5, 4)
    d_out, out, q, k, v, lse, dq, dk, dv, offsets, edges, workspace, *pairs = map(_view, tensors, ranks)
    if block == 128:
        kernel = BlockSparseAttnBackwardSm90Blk128(q.element_type, dim, dim, False, direct, False)
    elif pairs:
        kernel = MixedKvBackwardSm90(q.element_type, dim, False, False)
    else:
        kernel = BlockSparseAttnBackwardSm90Blk64(q.element_type, dim, dim, direct_kv=direct, nonpositive_scale=False)
    batch, heads, q_len, head_dim = q.shape
    shape = (q_len, k.shape[2], head_dim, (heads, batch))
    gradients = (d_out, out, q, k, v, lse, dq, dk, dv)
    kernel(shape, *gradients, offsets, edges, None, workspace, cutlass.Float32(scale), *pairs, stream)
