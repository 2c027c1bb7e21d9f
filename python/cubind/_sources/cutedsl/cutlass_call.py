"""The interface of `cutlass.jax`, on cubind's Plans."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from cubind._adapters import frameworks
from cubind._base.errors import InvalidArgument
from cubind._base.spec import to_dtype
from cubind._sources.cutedsl.step import Function, Launcher
from cubind._sources.cutedsl.tensors import DSL_TYPES

_VMAP_METHODS = (None, "sequential", "sequential_unrolled", "expand_dims", "broadcast_all")


def cutlass_call(
    fn: Function,
    *,
    output_shape_dtype: Any = None,
    input_spec: Any = None,
    output_spec: Any = None,
    input_mode: Any = None,
    output_mode: Any = None,
    input_output_aliases: Mapping[Any, Any] | None = None,
    has_side_effect: bool = False,
    allow_cuda_graph: bool | None = None,
    ffi_call_target: str | None = None,
    ffi_abi_version: int | None = None,
    compile_options: str | None = None,
    compile_key: Hashable | None = None,
    use_static_tensors: bool = False,
    vmap_method: str | None = None,
    **kwargs: Any,
) -> Callable[..., Any]:
    """Gives a JAX function that runs `fn(stream, *inputs, *outputs, **kwargs)`, as `cutlass.jax.cutlass_call` does.

    Inputs and outputs may be pytrees, and None. Arrays of four bits need an even innermost size.

    Args:
        fn: a `@cute.jit` function, or its name as "module:function".
        output_shape_dtype: a pytree with each output's shape and dtype. A tuple or a list stands for several outputs.
        input_spec: a TensorSpec or None for each input array, in order or in the inputs' own tree. A tuple of integers
            stands for a `mode`.
        output_spec: the same for the outputs.
        input_mode: an older name of input_spec.
        output_mode: an older name of output_spec.
        input_output_aliases: maps positions of inputs to those of outputs, or key paths of arrays to key paths. `fn`
            writes to the input. It does not get an output that is named by position, and gets None for a path.
        has_side_effect: keeps the call even if its results go unused.
        allow_cuda_graph: False keeps the call out of CUDA graphs, for a launcher that waits or allocates. By default
            it stays out only if an input is in host memory.
        ffi_call_target: must be None, since the call is a Plan.
        ffi_abi_version: has no effect.
        compile_options: more options for `cute.compile`.
        compile_key: has no effect, since launchers are cached by their traced code.
        use_static_tensors: the default of `TensorSpec.static`.
        vmap_method: with "broadcast_all", vmap calls `fn` once, with one more leading dimension in each tensor. With
            "expand_dims", its size is 1 in the inputs that are not mapped. Otherwise vmap loops.
        kwargs: constants for `fn`.
    """
    frameworks.load("jax")
    from cubind._sources.cutedsl.jax_call import JaxCall

    launcher = Launcher(fn, bool(use_static_tensors), compile_options or "")
    if output_shape_dtype is None:
        raise InvalidArgument(f"{launcher.name}: output_shape_dtype is missing; give each output's shape and dtype")
    if vmap_method not in _VMAP_METHODS:
        raise InvalidArgument(f"{launcher.name}: vmap_method is {vmap_method!r}; pass one of {_VMAP_METHODS}")
    if ffi_call_target is not None:
        raise InvalidArgument(
            f"{launcher.name}: ffi_call_target is {ffi_call_target!r}, but Plans have their own; drop it"
        )
    if (input_spec and input_mode) or (output_spec and output_mode):
        raise InvalidArgument(
            f"{launcher.name}: a mode is an older name of a spec; pass input_spec and output_spec alone"
        )
    if not isinstance(input_output_aliases, Mapping | None):
        raise InvalidArgument(f"{launcher.name}: input_output_aliases is {input_output_aliases!r}; pass a dict")
    specs = input_mode or input_spec, output_mode or output_spec
    aliases = dict(input_output_aliases or {})
    return JaxCall(launcher, kwargs, *specs, aliases, bool(has_side_effect), allow_cuda_graph, vmap_method).giving(
        output_shape_dtype
    )


def get_export_disabled_safety_checks() -> Sequence[Any]:
    """The `disabled_checks` with which `jax.export` allows cubind's custom calls."""
    import jax

    return tuple(map(jax.export.DisabledSafetyCheck.custom_call, frameworks.XLA_TARGETS))


def jax_to_cutlass_dtype(dtype: Any) -> Any:
    """The DSL's type for a dtype, such as `cutlass.Float32`."""
    import cutlass

    name = to_dtype(dtype).name
    if name not in DSL_TYPES:
        raise InvalidArgument(f"CuTe DSL has no type for {name}; use one of {', '.join(DSL_TYPES)}")
    return getattr(cutlass, DSL_TYPES[name])


def cutlass_to_jax_dtype(dtype: Any) -> Any:
    """The dtype for one of the DSL's types."""
    for name, dsl_name in DSL_TYPES.items():
        if dsl_name == getattr(dtype, "__name__", None):
            return to_dtype(name)
    raise InvalidArgument(f"{dtype!r} has no dtype; use one of cutlass's {', '.join(DSL_TYPES.values())}")
