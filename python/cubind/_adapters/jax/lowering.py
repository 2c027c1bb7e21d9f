"""Lowers the primitive to our custom calls, or to a user's reference."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from cubind import _core
from cubind._adapters.jax import agreement, mesh_types, partitioning
from cubind._adapters.jax.shapes import specs_of, to_jax_dim
from cubind._adapters.jax.watching import add_listener, is_watched
from cubind._base.errors import InvalidArgument, Unsupported
from cubind._calls import watching
from cubind._calls.invocation import Invocation, Placement
from cubind._calls.reference import run_reference


def _register(target: tuple[str, dict[str, Any]], platform: str) -> str:
    name, stages = target
    jax.ffi.register_ffi_target(name, stages, platform=platform)
    jax.ffi.register_ffi_target_as_batch_partitionable(name)
    return name


GPU_TARGET = _register(_core.xla_gpu_target(), "CUDA")
UNRECORDED_TARGET = _register(_core.xla_unrecorded_gpu_target(), "CUDA")
CPU_TARGET = _register(_core.xla_cpu_target(), "cpu")
EMULATOR_TARGET = _register(_core.xla_emulator_target(), "cpu")


def lower_for_gpu(ctx: mlir.LoweringRuleContext, *operands: Any, op: Invocation) -> Sequence[Any]:
    if _is_empty(ctx):
        return _lower_empty(ctx)
    if op.in_xla and partitioning.device_count(ctx) > 1:
        return _lower_function(ctx, operands, functools.partial(op.in_xla, jnp))
    partition = partitioning.partition_of(ctx, op)
    inputs = partitioning.planned_inputs(partition, ctx.avals_in)
    add_listener(ctx, operands, op, inputs)
    # A call that is cut has layouts of its own.
    placed, placement = (None if partition else op.placed(inputs)) or (op, None)
    plan = agreement.plan_for_all_hosts(ctx, placed, inputs)
    if plan is None:
        return lower_reference(ctx, *operands, op=op)
    # A handler that XLA may record must use no memory but its buffers, so scratch is a hidden result.
    sm_count = op.settings.target().sm_count
    needs_host = (placement and placement.host_inputs) or _core.may_wait(plan)
    target = GPU_TARGET if op.may_be_recorded and not needs_host else UNRECORDED_TARGET
    if partition:
        partition.add_scratch(plan, sm_count)
        return partitioning.emit(ctx, target, partition, operands, plan=plan.serialize())
    scratch = [
        jax.core.ShapedArray((to_jax_dim(size, ctx.avals_in, sm_count),), np.uint8) for size in plan.scratch_bytes()
    ]
    layouts = {} if placement is None else _layouts(ctx, op, placement, len(scratch))
    rule = jax.ffi.ffi_lowering(
        target, operand_output_aliases=plan.aliases(), has_side_effect=op.has_side_effect, **layouts
    )
    results = rule(ctx.replace(avals_out=[*ctx.avals_out, *scratch]), *operands, plan=plan.serialize(), partition=b"")
    return list(results)[: len(ctx.avals_out)]


def _layouts(ctx: mlir.LoweringRuleContext, op: Invocation, placement: Placement, scratch: int) -> dict[str, Any]:
    for at in placement.host_inputs:
        if getattr(ctx.avals_in[at], "memory_space", None) != jax.memory.Space.Host:
            raise InvalidArgument(
                f"{op.name}: input {at} is read on the host, but it is on the device; "
                "put it in pinned_host memory, outside jit"
            )
    layouts, count = [order[::-1] for order in placement.orders], len(ctx.avals_in)
    return {"operand_layouts": layouts[:count], "result_layouts": layouts[count:] + [(0,)] * scratch}


def lower_for_cpu(ctx: mlir.LoweringRuleContext, *operands: Any, op: Invocation) -> Sequence[Any]:
    if op.in_xla and partitioning.device_count(ctx) > 1 and not _is_empty(ctx):
        return _lower_function(ctx, operands, functools.partial(op.in_xla, jnp))
    if (watching.cpu_listeners or is_watched()) and not _is_empty(ctx):
        inputs = partitioning.planned_inputs(partitioning.partition_of(ctx, op), ctx.avals_in)
        watching.announce_cpu_call(op, inputs)
        add_listener(ctx, operands, op, inputs)
    if op.emulation is not None:
        return _lower_for_emulator(ctx, operands, op, op.emulation)
    call = op.cpu_call(specs_of(ctx.avals_in))
    if call is None:
        return lower_reference(ctx, *operands, op=op)
    serialized = call.for_cpu()
    if _is_empty(ctx):
        return _lower_empty(ctx)
    if partition := partitioning.partition_of(ctx, op):
        return partitioning.emit(ctx, CPU_TARGET, partition, operands, call=serialized)
    aliases = {0: 0} if op.in_place else {}
    return jax.ffi.ffi_lowering(CPU_TARGET, operand_output_aliases=aliases)(
        ctx, *operands, call=serialized, partition=b""
    )


def _lower_for_emulator(
    ctx: mlir.LoweringRuleContext, operands: Sequence[Any], op: Invocation, emulation: _core.Emulation
) -> Sequence[Any]:
    if _is_empty(ctx):
        return _lower_empty(ctx)
    partition = partitioning.partition_of(ctx, op)
    plan = op.for_emulator().choose(partitioning.planned_inputs(partition, ctx.avals_in)).plan
    if plan is None:
        return lower_reference(ctx, *operands, op=op)
    _core.EmulatedPlan(plan, emulation)  # What it refuses then keeps its type, which XLA would drop.
    attributes = {"plan": plan.serialize(), "emulation": str(emulation).encode()}
    if partition:
        return partitioning.emit(ctx, EMULATOR_TARGET, partition, operands, **attributes)
    return jax.ffi.ffi_lowering(EMULATOR_TARGET)(ctx, *operands, **attributes, partition=b"")


def lower_elsewhere(ctx: mlir.LoweringRuleContext, *operands: Any, op: Invocation) -> Sequence[Any]:
    if op.reference is None:
        platforms = ", ".join(ctx.platforms or ctx.module_context.platforms)
        raise Unsupported(f"{op.name} has no backend for the platform {platforms}; run it on an NVIDIA GPU")
    return lower_reference(ctx, *operands, op=op)


def lower_reference(ctx: mlir.LoweringRuleContext, *operands: Any, op: Invocation) -> Sequence[Any]:
    def reference(*inputs: Any) -> list[Any]:
        return run_reference(op, inputs, ctx.avals_out, jnp.asarray)

    return _lower_function(ctx, operands, reference)


def _lower_function(ctx: mlir.LoweringRuleContext, operands: Sequence[Any], body: Callable[..., Any]) -> Sequence[Any]:
    function = mesh_types.with_automatic_axes(body, ctx.avals_in, ctx.avals_out)
    return list(mlir.lower_fun(function, multiple_results=True)(ctx, *operands))


def _is_empty(ctx: mlir.LoweringRuleContext) -> bool:
    return all(any(isinstance(dim, int) and dim == 0 for dim in aval.shape) for aval in ctx.avals_out)


def _lower_empty(ctx: mlir.LoweringRuleContext) -> Sequence[Any]:
    rule = mlir.lower_fun(lambda: [jnp.zeros(aval.shape, aval.dtype) for aval in ctx.avals_out], multiple_results=True)
    return list(rule(ctx.replace(avals_in=[])))
