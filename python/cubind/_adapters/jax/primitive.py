"""The one JAX primitive that all ops share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from cubind._adapters.jax import automatic_axes, faults, lowering, mesh_types
from cubind._adapters.jax.shapes import specs_of, to_jax_dim
from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import Array
from cubind._calls import watching
from cubind._calls.invocation import Invocation

primitive = Primitive("cubind")
primitive.multiple_results = True


def call(invocation: Invocation, inputs: Sequence[Array]) -> list[Array]:
    if watching.is_uncompiled() and jax.sharding.get_abstract_mesh().manual_axes:
        raise InvalidArgument(
            f"check: {invocation.name} is inside a shard_map, which hides its values; check one shard's function"
        )
    return list(primitive.bind(*mesh_types.vary_alike(list(inputs)), op=invocation))


@functools.lru_cache(maxsize=1024)
def _jitted(op: Invocation) -> Callable[..., list[Array]]:
    return jax.jit(functools.partial(primitive.bind, op=op))


@primitive.def_impl
def _run_eagerly(*inputs: Array, op: Invocation) -> list[Array]:
    return watching.offer(_run_jitted, op, inputs) if watching.is_uncompiled() else _run_jitted(op, inputs)


def _run_jitted(op: Invocation, inputs: Sequence[Array]) -> list[Array]:
    with jax.disable_jit(False):
        if op.emulation is None:
            return _jitted(op)(*inputs)
        with faults.as_kernel_faults():
            return list(jax.block_until_ready(_jitted(op)(*inputs)))


@functools.cache
def _side_effects() -> Any:
    """Those of any FFI call, which JAX allows in control flow and in exported programs."""
    return jax.make_jaxpr(jax.ffi.ffi_call(lowering.GPU_TARGET, (), has_side_effect=True))().effects


@primitive.def_effectful_abstract_eval
def _abstract_eval(*inputs: Any, op: Invocation) -> tuple[list[Any], Any]:
    outputs = op.output_specs(specs_of(inputs))
    for spec in outputs:
        if jax.dtypes.canonicalize_dtype(spec.dtype) != spec.dtype:
            raise InvalidArgument(f"{op.name}: an output is {spec}; set jax_enable_x64, or declare a 32-bit type")
    avals = [jax.core.ShapedArray(tuple(to_jax_dim(dim, inputs) for dim in spec.shape), spec.dtype) for spec in outputs]
    return mesh_types.place_outputs(op, inputs, avals), _side_effects() if op.has_side_effect else frozenset()


def _batch(inputs: Sequence[Array], axes: Sequence[int | None], *, op: Invocation) -> tuple[list[Array], list[int]]:
    pairs = enumerate(zip(inputs, axes, strict=True))
    mapped = {at: jnp.moveaxis(x, axis, 0) for at, (x, axis) in pairs if axis is not None}
    mapped_op = op.mapped()
    if mapped_op is None or not op.shared.isdisjoint(mapped):
        outputs = _loop(lambda entries: call(op, [entries.get(at, x) for at, x in enumerate(inputs)]), mapped)
    else:
        size = 1 if op.broadcasts else next(iter(mapped.values())).shape[0]
        for at in set(range(len(inputs))) - op.shared - set(mapped):
            mapped[at] = jax.lax.broadcast(inputs[at], (size,))
        outputs = call(mapped_op, [mapped.get(at, x) for at, x in enumerate(inputs)])
    return outputs, [0] * len(outputs)


def _loop(body: Callable[[dict[int, Array]], list[Array]], mapped: dict[int, Array]) -> list[Array]:
    """A loop cannot run along an explicitly sharded dimension, so that is gathered first and cut again afterwards."""
    entry = jax.typeof(next(iter(mapped.values()))).sharding.spec[0]
    outputs = jax.lax.map(body, {at: mesh_types.shard_leading(x, None) for at, x in mapped.items()})
    return [mesh_types.shard_leading(output, entry) for output in outputs]


def _refuse_gradient(primals: Sequence[Array], tangents: Sequence[Array], *, op: Invocation) -> Any:
    raise Unsupported(op.why_no_gradient())


batching.primitive_batchers[primitive] = _batch
ad.primitive_jvps[primitive] = _refuse_gradient
mlir.register_lowering(primitive, automatic_axes.before(lowering.lower_for_gpu, primitive), platform="cuda")
mlir.register_lowering(primitive, automatic_axes.before(lowering.lower_for_cpu, primitive), platform="cpu")
mlir.register_lowering(primitive, lowering.lower_elsewhere)
