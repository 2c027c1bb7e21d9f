"""The adapter for JAX."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import find_top_trace

from cubind._adapters.adapter import Adapter
from cubind._adapters.jax import explicit_axes, faults, gradient, mesh_types, primitive, shapes, watching
from cubind._base.containers import Container
from cubind._base.spec import Array

_DETERMINISM_FLAG = re.compile(r"(?<!\S)--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(?:=(\S*))?(?!\S)")

# JAX traces, lowers and compiles anew for each value.
_emulation: Any = jax.make_user_context(None)


class JaxAdapter(Adapter):
    xp = jnp
    call = staticmethod(primitive.call)
    specs_of = staticmethod(shapes.specs_of)
    with_gradient = staticmethod(gradient.with_gradient)
    shard_count = staticmethod(mesh_types.shard_count)
    ready_to_flatten = staticmethod(mesh_types.ready_to_flatten)
    on_shards = staticmethod(explicit_axes.on_shards)
    on_cuts = staticmethod(explicit_axes.on_cuts)
    calls_of = staticmethod(watching.calls_of)
    reporting_to = staticmethod(watching.reporting_to)
    afresh = staticmethod(watching.afresh)

    def filled_beside(self, shape: Sequence[Any], value: int, model: Array) -> Array:
        device = None if isinstance(model, jax.core.Tracer) else self.device_of(model)
        return jnp.full(shape, value, "int32", device=device)

    def to_seed(self, seed: Any, model: Array) -> Any:
        is_array = isinstance(seed, jax.Array)
        is_key = is_array and (
            jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) or (seed.dtype, seed.ndim) == ("uint32", 1)
        )
        return jax.random.bits(seed, (), "uint32") if is_key else seed

    def named(self, arrays: list[Array], name: str) -> list[Array]:
        return [checkpoint_name(array, name) for array in arrays]

    def stop_gradient(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array)

    def may_differentiate(self, leaves: Sequence[Any]) -> bool:
        """A traced function can be differentiated later. XLA drops the gradients that go unused."""
        return True

    def wants_determinism(self) -> bool:
        """Neither jaxlib nor a custom call's handler is told of XLA's flags."""
        flags = os.environ.get("XLA_FLAGS", "").strip()
        if flags and not flags.startswith("--"):  # XLA then takes it for the name of a file of flags.
            flags = Path(flags).read_text()
        last_values = dict(_DETERMINISM_FLAG.findall(flags))
        return any(value.strip("'\"").lower() in ("", "true", "1") for value in last_values.values())

    def register(self, container: Container) -> None:
        def read_static(saved: bytes) -> tuple[Any, ...]:
            values = json.loads(saved)
            return (*values, *[None] * (len(container.static) - len(values)))

        flatten = container.flatten_with_keys(jax.tree_util.GetAttrKey)
        jax.tree_util.register_pytree_with_keys(container.cls, flatten, container.rebuild)
        # Saved programs hold this name and the static fields in their order, so fields may only be added, last.
        jax.export.register_pytree_node_serialization(
            container.cls,
            serialized_name=f"cubind.{container.cls.__name__}",
            serialize_auxdata=lambda static: json.dumps(static, default=int).encode(),
            deserialize_auxdata=read_static,
        )

    def open_node(self, value: Any) -> tuple[list[Any], Any] | None:
        children, node = jax.tree.flatten(value, is_leaf=lambda each: each is not value)
        return None if len(children) == 1 and children[0] is value else (children, node)

    @contextlib.contextmanager
    def emulating(self, setting: str) -> Iterator[None]:
        with _emulation(setting), faults.as_kernel_faults():
            yield

    def to_host(self, array: Array) -> Array:
        """JAX passes NumPy arrays and scalars on as they are, and narrows their types only when it runs an op."""
        return super().to_host(array if isinstance(array, jax.Array) else jnp.asarray(array))

    def from_host(self, host: Array, device: Any) -> Array:
        return jax.device_put(host.copy(), device)

    def device_of(self, array: Array) -> Any:
        return next(iter(array.devices())) if array.committed and len(array.devices()) == 1 else None

    def gpu_of(self, array: Array) -> int | None:
        return min((int(each.local_hardware_id) for each in array.devices() if each.platform == "gpu"), default=None)

    def vjp(self, function: Callable[..., Any], primals: Sequence[Array], cotangents_for: Callable[..., Any]) -> Any:
        results, pull_back = jax.vjp(function, *primals)
        return pull_back(cotangents_for(results))

    def is_capturing(self) -> bool:
        with jax.core.eval_context():
            outermost = find_top_trace(())
        return find_top_trace(()) is not outermost

    def wait(self) -> None:
        jax.effects_barrier()
        jax.block_until_ready(jax.live_arrays())


ADAPTER: Adapter = JaxAdapter()
