"""Lets XLA tell an op with `factors` its shards, through `custom_partitioning`, so that a product is cut as XLA's own.

That cannot be exported, nor used under a partial shard_map. Those calls take the form of partitioning.py.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cubind import _core
from cubind._adapters.jax import mesh_types
from cubind._adapters.jax.shapes import specs_of
from cubind._adapters.jax.watching import is_watched
from cubind._adapters.shards import Factor, Names, Operand, Shards
from cubind._base.spec import Array, Spec
from cubind._calls.invocation import Invocation


def before(rule: Callable[..., Sequence[Any]], primitive: Primitive) -> Callable[..., Sequence[Any]]:
    """A lowering rule that leaves to `rule` the calls that it cannot take."""

    def lower(ctx: mlir.LoweringRuleContext, *operands: Any, op: Invocation) -> Sequence[Any]:
        splits = _factors(ctx, op)
        if splits is None:
            return rule(ctx, *operands, op=op)
        # JAX names the devices only to its own primitive. Any will do, since XLA's shardings only count them.
        context: Any = ctx.module_context.axis_context
        devices = tuple(jax.devices(ctx.module_context.backend)[: context.num_devices])
        module = ctx.module_context.replace(axis_context=dataclasses.replace(context, device_assignment=devices))
        factors = [Factor(split.parts or 1, split.axes) for split in splits]
        specs = specs_of([*ctx.avals_in, *ctx.avals_out])
        function = _partitioned(functools.partial(primitive.bind, op=op), op, factors, specs, devices)
        return list(mlir.lower_fun(function, multiple_results=True)(ctx.replace(module_context=module), *operands))

    return lower


def _factors(ctx: mlir.LoweringRuleContext, op: Invocation) -> list[_core.Split] | None:
    """None unless XLA may shard the call as it likes, and compiles it in this process."""
    count = getattr(ctx.module_context.axis_context, "num_devices", 1)
    if count == 1 or ctx.module_context.lowering_parameters.for_export or is_watched():
        return None
    if count > jax.device_count(ctx.module_context.backend) or not getattr(
        jax.config, "jax_use_shardy_partitioner", True
    ):
        return None
    specs = specs_of(ctx.avals_in)
    if any(map(mesh_types.is_sharded, ctx.avals_in)) or any(0 in spec.shape for spec in specs):
        return None
    return op.factors(specs)


def _partitioned(
    run: Callable[..., Any], op: Invocation, factors: Sequence[Factor], specs: Sequence[Spec], devices: Sequence[Any]
) -> Callable[..., Any]:
    """`specs` are those of the inputs, and then the outputs."""
    count = len(op.operand_names)

    def partition(mesh: Any, arguments: Any, results: Any) -> Any:
        mesh = _finest_mesh(devices, mesh)
        names = [*op.operand_names, *["a result"] * (len(specs) - count)]
        given = zip(names, specs, [*arguments[:-1], *results], strict=True)
        operands = [Operand(name, spec, _decode(each.sharding, spec.ndim, mesh)) for name, spec, each in given]
        shards = Shards(factors, operands[:count], operands[count:], mesh.shape)
        shards.report(op.name, op.settings)

        def local(*arrays: Array) -> tuple[Array, ...]:
            sums = map(shards.summed_over, range(count, len(specs)))
            return tuple(jax.lax.psum(y, axes) if axes else y for y, axes in zip(run(*arrays[:-1]), sums, strict=True))

        placed = [
            NamedSharding(mesh, PartitionSpec(*(axes or None for axes in shards.sharding_of(at))))
            for at in range(len(specs))
        ]
        return mesh, local, tuple(placed[count:]), (*placed[:count], NamedSharding(mesh, PartitionSpec()))

    function = custom_partitioning(lambda *arrays: tuple(run(*arrays[:-1])))
    rule, sizes = _sharding_rule(factors, [spec.shape for spec in specs], count)
    function.def_partition(partition, decode_shardings=False, sharding_rule=rule, **sizes)
    # The program does not hold the Plan, so JAX's persistent cache gets this to tell it from others.
    identity = hashlib.sha256(f"{_core.version} {op.lasting_name(False)}".encode()).digest()
    return lambda *arrays: function(*arrays, np.frombuffer(identity, np.uint32))


def _sharding_rule(factors: Sequence[Factor], shapes: Sequence[Any], input_count: int) -> tuple[str, dict[str, int]]:
    """A dimension is its factor's parts, and then a rest that is its own."""
    sizes: dict[str, int] = {}

    def dimension(operand: int, axis: int, size: int) -> str:
        rest = f"rest{operand}_{axis}"
        at = next((at for at, factor in enumerate(factors) if factor.axes[operand] == axis), None)
        if at is None or factors[at].parts == size:
            return rest if at is None else f"parts{at}"
        sizes.update({f"parts{at}": factors[at].parts, rest: size // factors[at].parts})
        return f"(parts{at} {rest})"

    arrays = [" ".join(dimension(at, *each) for each in enumerate(shape)) for at, shape in enumerate(shapes)]
    rule = f"{', '.join(arrays[:input_count])}, identity -> {', '.join(arrays[input_count:])}"
    # JAX takes the size only of a factor that is nowhere a whole dimension.
    whole = set(" ".join(arrays).split())
    return rule, {name: size for name, size in sizes.items() if name not in whole}


def _finest_mesh(devices: Sequence[Any], mesh: Any) -> Mesh:
    """With an axis for each prime factor, since XLA may cut a dimension along a part of one of the program's axes."""
    primes = []
    for size in mesh.axis_sizes if mesh.size == len(devices) else [len(devices)]:
        for prime in range(2, size + 1):
            while size % prime == 0:
                primes.append(prime)
                size //= prime
    return Mesh(np.array(devices).reshape(primes), tuple(f"part{at}" for at in range(len(primes))))


def _decode(sharding: Any, rank: int, mesh: Mesh) -> list[Names]:
    """By where one step along each axis moves a device's shard. XLA reshards whatever this does not describe."""
    places = sharding.devices_indices_map((mesh.size,) * rank)

    def corner(index: tuple[int, ...]) -> Any:
        return np.array([part.start or 0 for part in places[mesh.devices[index]]])

    steps: list[list[tuple[int, Any]]] = [[] for _ in range(rank)]
    origin = (0,) * len(mesh.axis_names)
    for at, name in enumerate(mesh.axis_names):
        step = corner((*origin[:at], 1, *origin[at + 1 :])) - corner(origin)
        if step.any():
            steps[int(np.argmax(step != 0))].append((-int(abs(step).max()), name))
    return [tuple(name for _, name in sorted(each)) for each in steps]
