"""The Hopper block-sparse attention of nvidia-cudnn-frontend as one differentiable op. It uses only public names."""

import math
from typing import Any

import cubind as cb

_QKV = "... h q d, ... h k d, ... h k d, ... h rows width, ... h rows"


def attention(
    q: Any,
    k: Any,
    v: Any,
    indices: Any,
    counts: Any,
    *,
    block: int = 128,
    scale: float | None = None,
    full_rows: bool = False,
    stages: int | None = None,
    bucket_blocks: int | None = None,
    paired: bool | None = None,
) -> Any:
    """Attention of each block of queries over the blocks of keys that it lists.

    The last three arguments are knobs. Left None, they are what `cubind.autotune` has found, or else the vendor's.

    Args:
        q: [..., heads, q_len, dim], in whole blocks.
        k: [..., heads, kv_len, dim], in whole blocks.
        v: Like k.
        indices: int32 [..., heads, q_len / block, width]. The kernels trust them to be in range.
        counts: int32 [..., heads, q_len / block]: how many of each row's indices count.
        block: 64 or 128.
        scale: Multiplies q·k, and is positive. The default is dim ** -0.5.
        full_rows: Promises that every count is the width.
        stages: The depth of the forward pipeline for blocks of 128: 1 or 2.
        bucket_blocks: How many query blocks one task of the backward pass covers.
        paired: Lets the backward pass take two KV blocks of 64 at once.
    """
    knobs = {"full_rows": full_rows, "stages": stages, "bucket_blocks": bucket_blocks, "paired": paired}
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return forward(q, k, v, indices, counts, block=block, scale=scale, **knobs)[0]


def _launch(plan: cb.PlanBuilder, launcher: str, args: tuple[cb.Buffer, ...], **constants: Any) -> None:
    """With no factor of any size promised, one compilation serves every shape, as the vendor's does."""
    specs = [cb.cutedsl.TensorSpec(ptr_assumed_align=128, divisibility=(1,) * buffer.ndim) for buffer in args]
    cb.cutedsl.launch(plan, f"{__name__}.launchers:{launcher}", args=args, specs=specs, constants=constants)


@cb.op(
    outputs=lambda q, *_, **__: (q, cb.Spec(q.shape[:-1], "float32")),
    signature=f"{_QKV} -> ... h q d, ... h q",
    knobs={"stages": (1, 2)},
)
def forward(
    plan: cb.PlanBuilder,
    *buffers: cb.Buffer,
    block: int,
    scale: float,
    full_rows: bool,
    stages: int | None = None,
    **for_backward: Any,
) -> None:
    q, k, v, indices, counts, _, _ = buffers
    (q_len, dim), (rows, width) = q.shape[-2:], indices.shape[-2:]
    if plan.arch != "sm_90a":
        raise cb.Unsupported(f"these kernels need sm_90a, not {plan.arch}")
    plan.require(block in (64, 128) and dim in (64, 128), "block and dim must each be 64 or 128")
    plan.require(q.dtype.name in ("bfloat16", "float16") and q.dtype == k.dtype == v.dtype, "q, k, v must be 16-bit")
    plan.require(indices.dtype == counts.dtype == "int32", "indices and counts must be int32")
    plan.require(q_len == rows * block, "indices must have a row for each whole block of q")
    plan.require(k.shape[-2] % block == 0, "k must have whole blocks")
    plan.require(k.size > 0, "k must not be empty")
    plan.require(scale > 0 and width > 0, "scale and the width of indices must be positive")
    stages = stages or (1 if full_rows and width == 1 else 2)
    plan.require(stages == 2 or (stages == 1 and full_rows and width == 1), "stages is 2, or 1 for rows of one block")
    _launch(plan, "forward", buffers, block=block, dim=dim, scale=scale, full_rows=full_rows, stages=stages)


@cb.op(
    outputs=lambda q, k, v, *_, **__: (q, k, v),
    signature=f"{_QKV}, ... h q d, ... h q, ... h q d -> ... h q d, ... h k d, ... h k d",
    knobs={"bucket_blocks": (64, 128, 256, 384, 512), "paired": (False, True)},
)
def backward(
    plan: cb.PlanBuilder,
    *buffers: cb.Buffer,
    block: int,
    scale: float,
    full_rows: bool,
    bucket_blocks: int | None = None,
    paired: bool | None = None,
    **for_forward: Any,
) -> None:
    q, k, v, indices, counts, out, lse, d_out, dq, dk, dv = buffers
    *lead, heads, q_len, dim = q.shape
    batch, kv_len, (rows, width) = math.prod(lead), k.shape[-2], indices.shape[-2:]
    bucket = bucket_blocks or (256 if block == 128 else 384)
    plan.require(bucket > 0, "bucket_blocks must be positive")
    plan.require(dim == 128, "the backward pass needs a dim of 128")
    groups, columns = cb.ceil_div(rows, bucket), kv_len // block

    def integers(*shape: Any) -> cb.Buffer:
        return plan.scratch((batch, heads, *shape), "int32")

    totals, cursors, offsets = integers(groups, columns), integers(groups, columns), integers(groups, columns + 1)
    edges = integers(rows * width)
    plan.fill(totals, 0)
    lists = (indices, counts, totals, cursors, offsets, edges)
    _launch(plan, "invert_mask", lists, width=width, bucket_blocks=bucket, full_rows=full_rows)

    if paired is None:
        all_columns = (batch if isinstance(batch, int) else 1) * heads * columns
        paired = bool(block == 64 and columns > 1 and all_columns >= 1024)
    pairs: tuple[cb.Buffer, ...] = ()
    if paired:
        plan.require(block == 64 and columns > 1, "paired needs two or more KV blocks of 64")
        count = cb.ceil_div(columns, 2)
        bits, tasks = integers(columns, cb.ceil_div(rows, 32)), integers(groups, count, 8)
        work = (bits, integers(count), integers(columns + count), integers(groups, columns), tasks)
        pairs = (tasks, integers(2, columns))
        plan.fill(pairs[1], 0)
        _launch(plan, "pair_blocks", (offsets, edges, indices, counts, *work), bucket_blocks=bucket)

    direct = groups == 1 and not paired
    workspace = plan.scratch((batch, heads, q_len * (2 + dim) + (0 if direct else 2 * kv_len * dim)), "float32")
    if not direct and not paired:
        plan.fill(workspace, 0)  # Several tasks add to each block of dk and dv.
    tensors = (d_out, out, q, k, v, lse, dq, dk, dv, offsets, edges, workspace, *pairs)
    _launch(plan, "backward", tensors, block=block, dim=dim, scale=scale, direct=direct)


def _save(*inputs: Any, **knobs: Any) -> Any:
    results = forward(*inputs, **knobs)
    return results, (*inputs, *results)


# `attention` does not return the lse, so that has no cotangent.
forward.defvjp(_save, lambda saved, cotangents, **knobs: (*backward(*saved, cotangents[0], **knobs), None, None))
