"""Attention's two Plans for a case, and their inputs, with no framework."""

import numpy as np

import cubind as cb
from cubind._op.library import LibraryOp

FORWARD, BACKWARD = LibraryOp("attention"), LibraryOp("attention.backward")
LATER_OPERANDS = "q_offsets", "kv_offsets", "bias", "seed", "score_array0"


def operands_of(q, k, v, mask=None, segment_ids=None, sinks=None, kv_lengths=None, window=None, **attributes):
    q_ids, kv_ids = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
    operands = {"q": q, "k": k, "v": v, "sinks": sinks, "kv_lengths": kv_lengths}
    operands |= {"q_segment_ids": q_ids, "kv_segment_ids": kv_ids}
    operands |= {name: attributes.pop(name, None) for name in LATER_OPERANDS}
    if mask is not None:
        operands |= {"indices": mask.indices, "counts": mask.counts, "kv_block_sizes": mask.kv_block_sizes}
        attributes["block_size"] = mask.block_size
    attributes |= zip(("window_left", "window_right"), window or (None, None), strict=True)
    return {name: x for name, x in operands.items() if x is not None}, attributes


def plan_of(op, operands, attributes, config=None, backend=None):
    specs = [cb.Spec(x.shape, x.dtype) for x in operands.values()]
    return cb.Plan(op.invocation(tuple(operands), attributes, backend, config).choose(specs).plan)


def plans(case, backward=True, config=None, backend=None):
    operands, attributes = operands_of(case.q, case.k, case.v, case.mask, **case.options)
    forward = plan_of(FORWARD, operands, attributes, config, backend)
    if not backward:
        return [forward]
    return [
        forward,
        plan_of(BACKWARD, operands | forward.outputs | {"d_out": case.d_out}, attributes, config, backend),
    ]


def run_directly(q, k, v, mask=None, config=None, backend=None, backward=True, gradients=None, **options):
    """The forward and the backward pass, each array in an allocation of its own."""
    operands, attributes = operands_of(q, k, v, mask, **options)
    operands = {name: cb.DeviceArray.from_numpy(np.asarray(x)) for name, x in operands.items()}
    out, lse = plan_of(FORWARD, operands, attributes, config, backend).run(*operands.values())
    if not backward:
        return out, lse
    operands |= {"out": out, "lse": lse, "d_out": out}
    return plan_of(BACKWARD, operands, attributes | {"gradients": gradients}, config, backend).run(*operands.values())
