"""Ops from launchers written in CuTe DSL. Compiling one needs the `cutedsl` extra. See docs/guides/cutedsl.md."""

from cubind._sources.cutedsl.cache import Artifacts
from cubind._sources.cutedsl.cutlass_call import (
    cutlass_call,
    cutlass_to_jax_dtype,
    get_export_disabled_safety_checks,
    jax_to_cutlass_dtype,
)
from cubind._sources.cutedsl.ops import artifacts, launch, op
from cubind._sources.cutedsl.tensors import TensorSpec

__all__ = [
    "Artifacts",
    "TensorSpec",
    "artifacts",
    "cutlass_call",
    "cutlass_to_jax_dtype",
    "get_export_disabled_safety_checks",
    "jax_to_cutlass_dtype",
    "launch",
    "op",
]
