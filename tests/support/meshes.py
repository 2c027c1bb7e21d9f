"""Meshes of eight devices, and what a compiled program does on them. They are virtual CPUs, or a card and mocks."""

import functools
import math
import re

import jax
import numpy as np
from jax.sharding import AxisType

KINDS = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
_COLLECTIVE = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"


def make_mesh(kind, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=(KINDS[kind],) * len(sizes))


def place(mesh, array, *spec):
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*spec)))


def constrained(mesh, function, *specs):
    """Shards the inputs inside the program, which unlike device_put takes sizes that the mesh does not divide."""

    def sharded(*inputs):
        shardings = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
        return function(*jax.lax.with_sharding_constraint(inputs, shardings))

    return sharded


def collectives(compiled):
    return set(re.findall(rf" ({_COLLECTIVE})(?:-start)?\(", compiled.as_text()))


def traffic(compiled):
    """For each kind of collective, the elements and the bytes of every array that one gives a device."""
    arrays = {}
    for types, kind in re.findall(rf"= (.*?) ({_COLLECTIVE})(?:-done)?\(", compiled.as_text()):
        for bits, shape in re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", types):
            size = math.prod(map(int, filter(None, shape.split(","))))
            arrays.setdefault(kind, []).append((size, size * int(bits or 8) // 8))
    return arrays


def assert_no_more_traffic(own, allowed):
    """Of two results of `traffic`: in kinds of collective, and for each in the arrays and the bytes."""
    assert own and own.keys() <= allowed.keys(), (own, allowed)
    for kind, arrays in own.items():
        assert len(arrays) <= len(allowed[kind]), (kind, arrays, allowed[kind])
        assert sum(size for _, size in arrays) <= sum(size for _, size in allowed[kind]), (kind, arrays, allowed[kind])


def run(function, *inputs):
    """The results, and the kinds of communication that they took."""
    compiled = jax.jit(function).lower(*inputs).compile()
    return compiled(*inputs), collectives(compiled)


def check_shards(kind, function, inputs, specs, tolerance=0.0):
    """On a mesh with data=2 and model=4, the program has no collective, and each shard of a result equals that slice
    of the result on one device. `tolerance` is a share of a result's largest value.

    With mocked GPUs only the card's shard exists. The card comes last in the mesh, so that shard has an offset.
    """
    devices = np.array(jax.devices()[::-1]).reshape(2, 4)
    mesh = jax.sharding.Mesh(devices, ("data", "model"), axis_types=(KINDS[kind],) * 2)

    def place_locally(spec, array):
        # device_put compares the hosts' arrays with a collective, and a mocked collective moves no data.
        return jax.make_array_from_callback(array.shape, jax.NamedSharding(mesh, spec), array.__getitem__)

    inputs = jax.device_get(inputs)
    placed = [jax.tree.map(functools.partial(place_locally, spec), x) for spec, x in zip(specs, inputs, strict=True)]
    results, communication = run(function, *placed)
    assert not communication
    expected = jax.tree.leaves(jax.jit(function)(*inputs))
    for (path, result), whole in zip(jax.tree.leaves_with_path(results), expected, strict=True):
        name = f"result{jax.tree_util.keystr(path)}"
        assert result.dtype == whole.dtype, name
        assert result.addressable_shards and not result.is_fully_replicated, name
        whole = np.asarray(whole).astype(np.float32)
        assert np.isfinite(whole).all() and whole.any(), name
        for shard in result.addressable_shards:
            actual, limit = np.asarray(shard.data).astype(np.float32), tolerance * np.abs(whole).max()
            np.testing.assert_allclose(actual, whole[shard.index], rtol=0, atol=limit, err_msg=name, strict=True)
