"""The one JAX primitive that all ops share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from cubind._errors import InvalidArgument, Unsupported
from cubind._invocation import Invocation
from cubind._jax import lowering
from cubind._jax.shapes import specs_of, to_jax_dim
from cubind._spec import Array

primitive = Primitive("cubind")
primitive.multiple_results = True


def call(invocation: Invocation, inputs: Sequence[Array]) -> list[Array]:
    return list(primitive.bind(*inputs, op=invocation))


@functools.lru_cache(maxsize=1024)
def _jitted(op: Invocation) -> Callable[..., list[Array]]:
    return jax.jit(functools.partial(primitive.bind, op=op))


@primitive.def_impl
def _run_eagerly(*inputs: Array, op: Invocation) -> list[Array]:
    with jax.disable_jit(False):
        return _jitted(op)(*inputs)


@primitive.def_abstract_eval
def _abstract_eval(*inputs: Any, op: Invocation) -> list[Any]:
    outputs = op.output_specs(specs_of(inputs))
    for spec in outputs:
        if jax.dtypes.canonicalize_dtype(spec.dtype) != spec.dtype:
            raise InvalidArgument(f"{op.name}: an output is {spec}; set jax_enable_x64, or declare a 32-bit type")
    return [jax.core.ShapedArray(tuple(to_jax_dim(dim, inputs) for dim in spec.shape), spec.dtype) for spec in outputs]


def _batch(inputs: Sequence[Array], axes: Sequence[int | None], *, op: Invocation) -> tuple[list[Array], list[int]]:
    pairs = [
        (x, False) if axis is None else (jnp.moveaxis(x, axis, 0), True) for x, axis in zip(inputs, axes, strict=True)
    ]
    mapped_op = op.mapped()
    if mapped_op is None:

        def one_entry(entries: list[Array]) -> list[Array]:
            rest = iter(entries)
            return call(op, [next(rest) if is_mapped else x for x, is_mapped in pairs])

        outputs = jax.lax.map(one_entry, [x for x, is_mapped in pairs if is_mapped])
    else:
        size = 1 if op.broadcasts else next(x.shape[0] for x, is_mapped in pairs if is_mapped)
        outputs = call(mapped_op, [x if is_mapped else jnp.broadcast_to(x, (size, *x.shape)) for x, is_mapped in pairs])
    return outputs, [0] * len(outputs)


def _refuse_gradient(primals: Sequence[Array], tangents: Sequence[Array], *, op: Invocation) -> Any:
    raise Unsupported(op.why_no_gradient())


batching.primitive_batchers[primitive] = _batch
ad.primitive_jvps[primitive] = _refuse_gradient
mlir.register_lowering(primitive, lowering.lower_for_gpu, platform="cuda")
mlir.register_lowering(primitive, lowering.lower_for_cpu, platform="cpu")
mlir.register_lowering(primitive, lowering.lower_reference)
