"""Emits a custom call in the form that XLA shards without communication, which dispatch/partition.h explains."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir

from cubind import _core
from cubind._adapters.jax.shapes import specs_of
from cubind._base.spec import Spec, to_core
from cubind._calls.invocation import Invocation


def partition_of(ctx: mlir.LoweringRuleContext, op: Invocation) -> _core.Partition | None:
    """None on one device, and for a call that cannot be cut. XLA then gives each device the whole call."""
    return partition_among(device_count(ctx), op, ctx.avals_in, ctx.avals_out)


def partition_among(
    devices: int, op: Invocation, avals_in: Sequence[Any], avals_out: Sequence[Any]
) -> _core.Partition | None:
    if devices == 1:
        return None
    specs = specs_of([*avals_in, *avals_out])
    inputs = specs[: len(avals_in)]
    return _core.Partition.make(map(to_core, specs), len(inputs), op.splits(inputs), devices)


def planned_inputs(partition: _core.Partition | None, avals_in: Sequence[Any]) -> list[Spec]:
    """The specs that the op is planned for: those of any shard, if the call is cut."""
    return [Spec(*spec) for spec in partition.shard_inputs()] if partition else specs_of(avals_in)


def device_count(ctx: mlir.LoweringRuleContext) -> int:
    """The devices among which XLA shares out this call: those of the program, less what shard_map has taken."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return math.prod(size for axis, size in context.mesh.shape.items() if axis not in context.manual_axes)
    return int(getattr(context, "num_devices", 1))


def emit(
    ctx: mlir.LoweringRuleContext,
    target: str,
    partition: _core.Partition,
    operands: Sequence[Any],
    **attributes: bytes,
) -> list[Any]:
    """Gives the op's outputs, without the scratch."""
    count, leading_rank = len(operands), partition.leading_rank
    arrangements = partition.arrangements()
    natural: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    dtypes = [aval.dtype for aval in natural]
    dtypes += ["uint8"] * (len(arrangements) - len(dtypes))
    avals = [jax.core.ShapedArray(tuple(each.shape), dtype) for each, dtype in zip(arrangements, dtypes, strict=True)]
    inputs = sorted(range(count), key=lambda at: at != partition.guide)
    passed = [arrangements[at] for at in inputs]
    rule = jax.ffi.ffi_lowering(
        target,
        operand_layouts=[each.order[::-1] for each in passed],
        result_layouts=[each.order[::-1] for each in arrangements[count:]],
        extra_attributes={
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(leading_rank)}),
            "sdy.sharding_rule": _sharding_rule(passed, arrangements[count:], leading_rank),
        },
    )
    results: Sequence[Any] = rule(
        ctx.replace(avals_in=[avals[at] for at in inputs], avals_out=avals[count:]),
        *(_arrange(operands[at], arrangements[at]) for at in inputs),
        partition=partition.serialize(),
        **attributes,
    )
    return [
        _reshape(_add_up(ctx, result, aval, each), wanted.shape)
        for result, aval, each, wanted in zip(results, avals[count:], arrangements[count:], ctx.avals_out, strict=False)
    ]


def _add_up(ctx: mlir.LoweringRuleContext, result: Any, aval: Any, arrangement: _core.Arrangement) -> Any:
    """Gives its axes the order of memory, and adds the copies of a sum, which then come first."""
    result, count = stablehlo.transpose(result, arrangement.order), len(arrangement.copies)
    shape = tuple(aval.shape[axis] for axis in arrangement.order)
    if math.prod(shape[:count]) == 1:
        return result
    rule = mlir.lower_fun(lambda x: x.sum(range(count)).astype(aval.dtype), multiple_results=False)
    ordered, summed = (jax.core.ShapedArray(each, aval.dtype) for each in (shape, shape[count:]))
    return rule(ctx.replace(avals_in=[ordered], avals_out=[summed]), result)[0]


def _arrange(operand: Any, arrangement: _core.Arrangement) -> Any:
    own = arrangement.order[len(arrangement.copies) :]
    operand = _reshape(operand, [arrangement.shape[axis] for axis in own])
    operand = stablehlo.transpose(operand, [own.index(axis) for axis in sorted(own)])
    return stablehlo.broadcast_in_dim(_type_like(operand, arrangement.shape), operand, sorted(own))


def _reshape(value: Any, shape: Sequence[int]) -> Any:
    return stablehlo.reshape(_type_like(value, shape), value)


def _type_like(value: Any, shape: Sequence[int]) -> Any:
    return ir.RankedTensorType.get(shape, ir.RankedTensorType(value.type).element_type)


def _sharding_rule(inputs: list[_core.Arrangement], results: list[_core.Arrangement], leading_rank: int) -> Any:
    """Buffers share a factor for each leading dimension that they have in full. Any other dimension stays whole."""
    sizes = results[0].shape[:leading_rank]

    def mapping(arrangement: _core.Arrangement) -> Any:
        factors = []
        for axis, size in enumerate(arrangement.shape):
            if axis < leading_rank < len(arrangement.shape) and size == sizes[axis]:
                factors.append(axis)
            else:
                factors.append(len(sizes))
                sizes.append(size)
        return sdy.TensorMappingAttr.get(dim_mappings=[sdy.DimMappingAttr.get(factor_indices=[f]) for f in factors])

    operand_mappings, result_mappings = list(map(mapping, inputs)), list(map(mapping, results))
    return sdy.OpShardingRuleAttr.get(
        factor_sizes=sizes,
        operand_mappings=operand_mappings,
        result_mappings=result_mappings,
        need_replication_factors=list(range(leading_rank, len(sizes))),
        is_custom=True,
    )
