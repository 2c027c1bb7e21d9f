"""Runs an op on the local shards of DTensors. Its gradient is then local too, and DTensor moves what has to move."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from cubind import _core
from cubind._adapters import shards
from cubind._adapters.adapter import Cut
from cubind._adapters.shards import Factor, Names, Operand, Shards
from cubind._adapters.torch.tensors import specs_of, to_tensor, to_torch_dim
from cubind._base.containers import leaves_of, map_leaves
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array, Dim, Spec
from cubind._calls.invocation import Invocation


def per_shard(op: Invocation, function: Callable[..., Sequence[Array]], inputs: Sequence[Array]) -> list[Array]:
    mesh = _Mesh(op.name, inputs)
    placed = [mesh.hold(array) for array in inputs]
    # What is written in place stays where it is, and the other operands follow it.
    offers = [_sharding(x) if at == 0 or not op.in_place else [()] * x.ndim for at, x in enumerate(placed)]

    def choose(specs: list[Spec]) -> tuple[Shards, list[Spec]]:
        outputs = op.output_specs(specs)
        factors = [_factor(split, [*specs, *outputs]) for split in op.factors(specs) or op.splits(specs)]
        operands = list(map(Operand, op.operand_names, specs, offers))
        return Shards(factors, operands, list(map(shards.result, outputs)), mesh.sizes), outputs

    try:
        chosen, outputs = choose(specs_of(placed))
    except InvalidArgument:
        chosen = None
    if chosen is None or chosen.gathers:  # A cut may need a symbolic size's value, as may the op.
        chosen, outputs = choose([Spec(map(int, x.shape), x.dtype) for x in placed])
    chosen.report(op.name, op.settings)
    results = function(*(mesh.local(chosen, at, x) for at, x in enumerate(placed)))
    sizes = [x.shape for x in placed]
    shapes = [[to_torch_dim(size, sizes) for size in spec.shape] for spec in outputs]
    joined = [mesh.join(y, shapes[at], chosen, len(placed) + at) for at, y in enumerate(results)]
    if op.in_place:
        if joined[0].placements != placed[0].placements:
            placed[0].copy_(_moved(joined[0], placed[0].placements))
        joined[0] = inputs[0]
    return joined


def on_shards(op: str, layer: Callable[..., Array], operands: Sequence[Any], units: tuple[int, int | None]) -> Array:
    mesh = _Mesh(op, operands)
    placed = map_leaves(mesh.hold, tuple(operands))
    x, w = _first_arrays(placed[:2])
    chosen = shards.of_product(_operands("xw", (x, w)), units, mesh.sizes)
    return mesh.run(layer, placed, chosen, (*x.shape[:-1], w.shape[0]))


def on_cuts(
    op: str,
    layer: Callable[..., Array],
    operands: Mapping[str, Any],
    shape: Sequence[Dim],
    cuts: Sequence[Cut],
    indices: Mapping[str, int],
) -> Array:
    mesh = _Mesh(op, list(operands.values()))
    placed = map_leaves(mesh.hold, tuple(operands.values()))
    arrays = _first_arrays(placed)
    (y,) = specs_of([types.SimpleNamespace(shape=shape, dtype=arrays[0].dtype)])
    chosen = shards.of_cuts(cuts, _operands(operands, arrays), y, mesh.sizes, indices.values())
    starts = {name: mesh.start_of_shard(cuts[cut][0], chosen.names_along(cut)) for name, cut in indices.items()}

    def local(*arrays: Any) -> Array:
        return layer(*(x - starts[name] if name in starts else x for name, x in zip(operands, arrays, strict=True)))

    return mesh.run(local, placed, chosen, shape)


def replicated_beside(array: Array, model: Array) -> Array:
    return _Mesh("", [model]).hold(array)


class _Mesh:
    """That of a call's DTensors. Its axes are named by their positions."""

    def __init__(self, op: str, operands: Sequence[Any]) -> None:
        first, *others = (leaf for leaf in leaves_of(list(operands)) if isinstance(leaf, DTensor))
        for other in others:
            if other.device_mesh != first.device_mesh:
                raise InvalidArgument(
                    f"{op}: its inputs are on {first.device_mesh} and {other.device_mesh}; put them on one mesh"
                )
        self._op, self._mesh, self._device = op, first.device_mesh, first.device
        self.sizes = dict(enumerate(self._mesh.shape))

    def hold(self, array: Array) -> DTensor:
        """Any other array, such as a mask's, counts as the same on every rank."""
        if isinstance(array, DTensor):
            return array
        tensor = to_tensor(array, self._device)
        if tensor.device != self._device:
            raise InvalidArgument(f"{self._op}: its inputs are on {self._device} and {tensor.device}; move them to one")
        return DTensor.from_local(tensor, self._mesh, [Replicate()] * len(self.sizes))

    def run(self, layer: Callable[..., Array], operands: Sequence[Any], chosen: Shards, shape: Sequence[Any]) -> Array:
        chosen.report(self._op, _core.PlanSettings.from_environment())
        local = [map_leaves(functools.partial(self.local, chosen, at), each) for at, each in enumerate(operands)]
        y = self.join(layer(*local), shape, chosen, chosen.input_count)
        return _moved(y, self._placements(chosen.sharding_after_sum(), chosen.cutting))

    def local(self, chosen: Shards, at: int, array: DTensor) -> Array:
        """Where the call is cut and this input is whole, each rank has a part of its gradient."""
        sharding = chosen.sharding_of(at) if at < chosen.input_count else []
        moved = _moved(array, self._placements(sharding, ()))
        return moved.to_local(grad_placements=self._placements(sharding, chosen.cutting))

    def join(self, local: Array, shape: Sequence[Any], chosen: Shards, at: int) -> DTensor:
        sharding = chosen.sharding_of(at)
        placements = self._placements(sharding, chosen.cutting)
        counts = [math.prod(self.sizes[name] for name in names) for names in sharding]
        if all(size % count == 0 for size, count in zip(shape, counts, strict=True)):
            return DTensor.from_local(local, self._mesh, placements)
        whole = torch.empty(tuple(shape), device="meta")
        return DTensor.from_local(local.contiguous(), self._mesh, placements, shape=whole.shape, stride=whole.stride())

    def start_of_shard(self, size: Any, names: Names) -> Any:
        """This rank's, in a dimension that is cut evenly."""
        start = 0
        for name in names:
            size //= self.sizes[name]
            start += size * self._mesh.get_local_rank(name)
        return start

    def _placements(self, sharding: Sequence[Names], summed: Names) -> tuple[Placement, ...]:
        cut = {name: Shard(axis) for axis, names in enumerate(sharding) for name in names}
        return tuple(cut.get(name, Partial() if name in summed else Replicate()) for name in self.sizes)


def _moved(array: DTensor, placements: tuple[Placement, ...]) -> DTensor:
    if array.placements == placements:
        return array  # Redistributing it would also add up its gradient, which the caller may do later and once.
    if array.dtype.itemsize > 1 or not array.is_floating_point():
        return array.redistribute(placements=placements)
    # The collectives do not take every 8-bit float.
    return _as_type(_as_type(array, torch.uint8).redistribute(placements=placements), array.dtype)


def _as_type(array: DTensor, dtype: torch.dtype) -> DTensor:
    local = array.to_local().view(dtype)
    return DTensor.from_local(local, array.device_mesh, array.placements, shape=array.shape, stride=array.stride())


def _sharding(array: DTensor) -> list[Names]:
    """A shard that is no run of its axis, as FSDP makes of a tensor-parallel one, counts as one and is then moved."""
    dims = [getattr(placement, "dim", None) for placement in array.placements]
    return [tuple(name for name, dim in enumerate(dims) if dim == axis) for axis in range(array.ndim)]


def _first_arrays(operands: Sequence[Any]) -> list[DTensor]:
    return [leaves_of(operand)[0] for operand in operands]


def _operands(names: Iterable[str], arrays: Sequence[DTensor]) -> list[Operand]:
    return list(map(Operand, names, specs_of(arrays), map(_sharding, arrays)))


def _factor(split: _core.Split, specs: Sequence[Spec]) -> Factor:
    """Shards may be uneven if a part is one entry of every operand."""
    sizes = {str(spec.shape[axis]) for spec, axis in zip(specs, split.axes, strict=True) if axis is not None}
    is_by_entries = len(sizes) == 1 and (split.parts is None or str(split.parts) in sizes)
    return Factor(0 if is_by_entries else split.parts or 1, split.axes)
