"""cubind: GPU kernels, compiled at run time, as first-class ops."""

from cubind import cutedsl, diffusers, flax, fp8, mxfp8, transformers, triton
from cubind._adapters.frameworks import XLA_TARGETS
from cubind._base.errors import (
    CompileError,
    Error,
    FallbackError,
    FallbackWarning,
    InvalidArgument,
    KernelFault,
    Unsupported,
)
from cubind._base.spec import Spec, ceil_div, maximum, minimum
from cubind._core import Binary
from cubind._core import version as __version__
from cubind._kernels.arguments import Buffer, Pointer, Scalar, TensorMap
from cubind._kernels.builder import PlanBuilder
from cubind._kernels.device_array import DeviceArray
from cubind._kernels.module import Kernel, Module
from cubind._kernels.plan import Plan
from cubind._op.user import Op, op
from cubind._ops.attention.block_mask import BlockMask
from cubind._ops.attention.gather import gather_attention
from cubind._ops.attention.indexer import index_scores, index_top_k
from cubind._ops.attention.merging import merge_attention
from cubind._ops.attention.paged import paged_attention
from cubind._ops.attention.ring import ring_attention
from cubind._ops.attention.sparse import attention
from cubind._ops.attention.writing import write_pages
from cubind._ops.experts.grouped_linear import grouped_linear
from cubind._ops.experts.moe import moe
from cubind._recording.op import from_torch
from cubind._tools.autotune import autotune
from cubind._tools.check import check
from cubind._tools.check.report import CheckReport
from cubind._tools.emulate import emulate
from cubind._tools.explain import explain

__all__ = [
    "XLA_TARGETS",
    "Binary",
    "BlockMask",
    "Buffer",
    "CheckReport",
    "CompileError",
    "DeviceArray",
    "Error",
    "FallbackError",
    "FallbackWarning",
    "InvalidArgument",
    "Kernel",
    "KernelFault",
    "Module",
    "Op",
    "Plan",
    "PlanBuilder",
    "Pointer",
    "Scalar",
    "Spec",
    "TensorMap",
    "Unsupported",
    "__version__",
    "attention",
    "autotune",
    "ceil_div",
    "check",
    "cutedsl",
    "diffusers",
    "emulate",
    "explain",
    "flax",
    "fp8",
    "from_torch",
    "gather_attention",
    "grouped_linear",
    "index_scores",
    "index_top_k",
    "maximum",
    "merge_attention",
    "minimum",
    "moe",
    "mxfp8",
    "op",
    "paged_attention",
    "ring_attention",
    "transformers",
    "triton",
    "write_pages",
]

# Pickles, tracebacks and the manual name a class or a function by its module, and the private modules may move.
for _names in (globals(), *map(vars, (cutedsl, diffusers, flax, fp8, mxfp8, transformers, triton))):
    for _value in map(_names.__getitem__, _names["__all__"]):
        if callable(_value) and _value is not Binary:  # The extension's stubs are generated from its own names.
            _value.__module__ = _names["__name__"]
