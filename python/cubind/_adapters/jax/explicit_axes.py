"""Runs a layer under shard_map where its operands' types show how they are sharded."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from cubind import _core
from cubind._adapters.adapter import Cut
from cubind._adapters.jax import mesh_types
from cubind._adapters.jax.shapes import specs_of
from cubind._adapters.shards import Names, Operand, Shards, of_cuts, of_product
from cubind._base.spec import Array, Dim
from cubind._calls import watching


def on_shards(op: str, layer: Callable[..., Array], operands: Sequence[Any], units: tuple[int, int | None]) -> Array:
    def choose(arrays: Sequence[Any], sizes: Any) -> Shards:
        return of_product(_operands("xw", _avals(arrays[:2])), units, sizes)

    return _run(op, layer, operands, choose)


def on_cuts(
    op: str,
    layer: Callable[..., Array],
    operands: Mapping[str, Any],
    shape: Sequence[Dim],
    cuts: Sequence[Cut],
    indices: Mapping[str, int] | None = None,
) -> Array:
    def localize(shards: Shards, arrays: Sequence[Any]) -> Sequence[Any]:
        local = dict(zip(operands, arrays, strict=True))
        for name, cut in (indices or {}).items():
            if names := shards.names_along(cut):
                size: Any = cuts[cut][0] // jax.lax.axis_size(names)
                start = jax.lax.axis_index(names) * size
                local[name] = local[name] - start.astype(local[name].dtype)
        return list(local.values())

    def choose(arrays: Sequence[Any], sizes: Any) -> Shards:
        avals = _avals(arrays)
        (y,) = specs_of([jax.ShapeDtypeStruct(shape, avals[0].dtype)])
        return of_cuts(cuts, _operands(operands, avals), y, sizes)

    return _run(op, layer, list(operands.values()), choose, localize)


def _run(
    op: str,
    layer: Callable[..., Array],
    operands: Sequence[Any],
    choose: Callable[[Sequence[Any], Any], Shards],
    localize: Callable[[Shards, Sequence[Any]], Sequence[Any]] = lambda _, arrays: arrays,
) -> Array:
    """`choose` takes the operands and the sizes of the mesh's axes. The operands after those that it cuts are whole."""
    operands = mesh_types.vary_alike(tuple(operands))
    avals = [jax.typeof(leaf) for leaf in jax.tree.leaves(operands)]
    mesh = next((aval.sharding.mesh for aval in avals if mesh_types.is_sharded(aval)), None)
    if mesh is None or watching.is_uncompiled():
        return layer(*operands)
    shards = choose(operands, mesh.shape)
    shards.report(op, _core.PlanSettings.from_environment())
    count = shards.input_count
    *cut, y_spec = (_spec(shards.sharding_of(at)) for at in range(count + 1))
    specs = (*cut, *[PartitionSpec()] * (len(operands) - count))

    def local(*operands: Any) -> Array:
        y = layer(*localize(shards, operands))
        return jax.lax.psum(y, summed) if (summed := shards.summed_over(count)) else y

    pairs = zip(operands, specs, strict=True)
    placed = [jax.sharding.reshard(operand, NamedSharding(mesh, spec)) for operand, spec in pairs]
    # No names stand for all, less any axis that vmap has taken.
    axes = frozenset(() if mesh.are_all_axes_explicit else mesh.explicit_axes)
    y = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=y_spec, axis_names=axes)(*placed)
    last_spec = _spec(shards.sharding_after_sum())
    return y if last_spec == y_spec else jax.sharding.reshard(y, NamedSharding(mesh, last_spec))


def _spec(sharding: Sequence[Names]) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in sharding))


def _avals(operands: Sequence[Any]) -> list[Any]:
    """A container has that of its first array."""
    return [jax.typeof(jax.tree.leaves(operand)[0]) for operand in operands]


def _operands(names: Iterable[str], avals: Sequence[Any]) -> list[Operand]:
    return [
        Operand(name, spec, [mesh_types.names_in(entry) for entry in aval.sharding.spec])
        for name, spec, aval in zip(names, specs_of(avals), avals, strict=True)
    ]
