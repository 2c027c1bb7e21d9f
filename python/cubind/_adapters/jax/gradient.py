"""Gives a function its gradient, so that it also holds on a mesh."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from cubind._adapters.jax import mesh_types
from cubind._adapters.jax.reverse_only import reverse_only
from cubind._base.arrays import snapshot


def with_gradient(
    function: Callable[..., Any], forward: Callable[..., Any], backward: Callable[..., Any], selective: bool = False
) -> Callable[..., Any]:
    def differentiable(*inputs: Any) -> Any:
        # JAX then sums a shared input's cotangent over the shards, which `backward` knows nothing of.
        inputs = mesh_types.vary_alike(inputs)
        avals = jax.tree.map(jax.typeof, inputs)

        def place(cotangent: Any, aval: Any) -> Any:
            is_real = isinstance(cotangent, jax.Array) and cotangent.dtype != jax.dtypes.float0
            return mesh_types.shard_like(cotangent, aval) if is_real else cotangent

        def saving_forward(*inputs: Any) -> Any:
            outputs, residuals = forward(*inputs)
            return outputs, jax.tree.map(snapshot, residuals)

        def placed_backward(*arguments: Any) -> Any:
            return jax.tree.map(place, backward(*arguments), avals, is_leaf=lambda node: node is None)

        def selective_forward(*inputs: Any) -> Any:
            outputs, residuals = saving_forward(*jax.tree.map(lambda primal: primal.value, inputs))
            return outputs, (residuals, _Needed(primal.perturbed for primal in jax.tree.leaves(inputs)))

        def selective_backward(saved: Any, cotangent: Any) -> Any:
            return placed_backward(saved[0], jax.tree.map(_instantiate, cotangent), saved[1])

        custom = jax.custom_vjp(function)
        if selective:
            custom.defvjp(selective_forward, selective_backward, symbolic_zeros=True)
        else:
            custom.defvjp(saving_forward, placed_backward)
        # An eager shard_map takes no symbolic zeros, but it takes a compiled function whole.
        is_manual = selective and jax.sharding.get_abstract_mesh().manual_axes
        return (jax.jit(custom) if is_manual else custom)(*reverse_only(inputs))

    return differentiable


@jax.tree_util.register_static
class _Needed(tuple[bool, ...]):
    pass


def _instantiate(cotangent: Any) -> Any:
    return ad.zeros_like_aval(cotangent.aval) if isinstance(cotangent, SymbolicZero) else cotangent
