"""What JAX's types say of a mesh: the explicit axes that shard an array, and the manual ones over which it varies."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from cubind._adapters.jax.shapes import specs_of
from cubind._base.spec import Array
from cubind._calls.invocation import Invocation


def vary_alike(arrays: Any) -> Any:
    """Under shard_map, makes a tree's arrays vary over the same axes. That cast's gradient is the sum over them.

    Anywhere, it first settles their `reduced` and `unreduced` axes.
    """
    arrays = jax.tree.map(_settled, arrays)
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return arrays
    axes = _varying(jax.typeof(array) for array in jax.tree.leaves(arrays))

    def cast(array: Array) -> Array:
        missing = tuple(sorted(axes - _varying([jax.typeof(array)]), key=str))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, arrays)


def place_outputs(op: Invocation, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """Gives the outputs' avals the inputs' sharding along independent dimensions. Along any other they are whole."""
    mesh = next((aval.sharding.mesh for aval in inputs if not aval.sharding.mesh.empty), None)
    if mesh is None:
        return list(outputs)
    specs: list[list[Any]] = [[None] * aval.ndim for aval in outputs]
    taken: set[Any] = set()
    for split in op.splits(specs_of(inputs)) if any(map(is_sharded, inputs)) else []:
        axes = split.axes
        entries = [aval.sharding.spec[axis] for aval, axis in zip(inputs, axes, strict=False) if axis is not None]
        names = next((names for names in map(names_in, entries) if names and taken.isdisjoint(names)), ())
        taken.update(names)
        shards = math.prod(mesh.shape[name] for name in names)
        for spec, aval, axis in zip(specs, outputs, axes[len(inputs) :], strict=True):
            if names and axis is not None and aval.shape[axis] % shards == 0:
                spec[axis] = names
    manual = jax.sharding.ManualAxisType(varying=_varying(inputs))
    return [
        aval.update(sharding=NamedSharding(mesh, PartitionSpec(*spec)), manual_axis_type=manual)
        for aval, spec in zip(outputs, specs, strict=True)
    ]


def with_automatic_axes(
    function: Callable[..., list[Array]], inputs: Sequence[Any], outputs: Sequence[Any]
) -> Callable[..., list[Array]]:
    """Leaves a function's shardings to XLA. With explicit axes, JAX would refuse some that the op itself takes."""
    if not any(map(is_sharded, inputs)):
        return function

    def automatic(*arrays: Array) -> list[Array]:
        mesh = outputs[0].sharding.mesh
        with jax.sharding.use_abstract_mesh(mesh):
            specs = [aval.sharding.spec for aval in outputs]
            return list(jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*arrays))

    return automatic


def shard_count(array: Array) -> int:
    """Counts every automatic axis, since types do not show which of them XLA will use."""
    sharding = jax.typeof(array).sharding
    return math.prod(sharding.mesh.shape[name] for name in (*names_in(sharding.spec[0]), *sharding.mesh.auto_axes))


def ready_to_flatten(array: Array) -> Array:
    """Among the dimensions that become one, only the first that is longer than 1 may stay sharded."""
    array = _settled(array)
    aval = jax.typeof(array)
    inner = [axis for axis, size in enumerate(aval.shape[:-1]) if size != 1][1:]
    spec = PartitionSpec(*(None if axis in inner else entry for axis, entry in enumerate(aval.sharding.spec)))
    return shard_like(array, aval.update(sharding=aval.sharding.update(spec=spec))) if is_sharded(aval) else array


def shard_like(array: Array, aval: Any) -> Array:
    """Moves an array to the explicit sharding of `aval`, if it has another."""
    own = jax.typeof(array)
    if own.shape != aval.shape or tuple(own.sharding.spec) == tuple(aval.sharding.spec):
        return array
    mesh = own.sharding.mesh if aval.sharding.mesh.empty else aval.sharding.mesh
    return jax.sharding.reshard(array, NamedSharding(mesh, aval.sharding.spec))


def shard_leading(array: Array, entry: Any) -> Array:
    """Shards the first dimension over the explicit axes of a PartitionSpec's entry."""
    aval = jax.typeof(array)
    spec = PartitionSpec(entry, *aval.sharding.spec[1:])
    return array if aval.sharding.spec[0] == entry else jax.sharding.reshard(array, aval.sharding.update(spec=spec))


def _settled(array: Array) -> Array:
    """With no `reduced` or `unreduced` axes, which an op's rules know nothing of."""
    sharding = jax.typeof(array).sharding
    if not (sharding.spec.reduced or sharding.spec.unreduced):
        return array
    spec = sharding.spec.update(reduced=frozenset(), unreduced=frozenset())
    return jax.sharding.reshard(array, sharding.update(spec=spec))


def is_sharded(aval: Any) -> bool:
    return any(entry is not None for entry in aval.sharding.spec)


def _varying(avals: Any) -> frozenset[Any]:
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def names_in(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)
