"""All that cubind asks of a framework."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import numpy as np

from cubind._base.containers import Container, leaves_of
from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import Array, Dim, Spec, dtype_name, is_shaped, spec_of
from cubind._calls import watching
from cubind._calls.invocation import Invocation
from cubind._calls.reference import run_reference

Cut = tuple[Dim, int, Sequence[int | None]]
"""A size, its least part, and its axis in each operand and in the result. A result that lacks it is summed over it."""


class Adapter:
    """As it stands it serves NumPy, whose arrays run on the CPU. JAX's and PyTorch's adapters override what differs."""

    xp: ModuleType = np
    """The framework's NumPy-like namespace."""

    # For ops.

    def call(self, invocation: Invocation, inputs: Sequence[Array]) -> list[Array]:
        return watching.offer(_run, invocation, inputs)

    def specs_of(self, arrays: Sequence[Array]) -> list[Spec]:
        return [spec_of(array) for array in arrays]

    def with_gradient(
        self,
        function: Callable[..., Any],
        forward: Callable[..., Any],
        backward: Callable[..., Any],
        selective: bool = False,
    ) -> Callable[..., Any]:
        """`function` of arrays, with a gradient in the convention of `jax.custom_vjp`.

        If `selective`, `backward` has a third argument, which says of each array whether its gradient is needed.
        """
        return function

    def repeater(
        self, launcher: Any, output_count: int, saved: Sequence[int], backward: Callable[..., Any]
    ) -> Callable[..., tuple[Array, ...]] | None:
        """Makes `Launch.differentiate`, of its first outputs. `saved` places the residuals among inputs and outputs."""
        return None

    def note_differentiated(self, function: Callable[..., Any], inputs: Sequence[Array], outputs: Any) -> None:
        """The current call came down to `function`, from `with_gradient`, and so would a like one."""

    def named(self, arrays: list[Array], name: str) -> list[Array]:
        """The arrays under a name by which a policy of rematerialization can keep them."""
        return arrays

    def stop_gradient(self, array: Array) -> Array:
        return array

    def may_differentiate(self, leaves: Sequence[Any]) -> bool:
        """False if no gradient of these arrays can be asked for."""
        return False

    def wants_determinism(self) -> bool:
        """True if the framework is now set to give the same bits on every run."""
        return False

    def shard_count(self, array: Array) -> int:
        """How many devices the framework may share an array's first dimension among."""
        return 1

    def ready_to_flatten(self, array: Array) -> Array:
        """The array, gathered along any dimension whose sharding would keep all but the last from becoming one."""
        return array

    def on_shards(
        self, op: str, layer: Callable[..., Array], operands: Sequence[Any], units: tuple[int, int | None]
    ) -> Array:
        """`layer(*operands)`, a product of x [..., k] and w [n, k], on each device's shards if their types show any.

        w may be a container of such arrays. A shard holds a multiple of `units` along n and k; None keeps k whole.
        Any further operand is whole.
        """
        return layer(*operands)

    def on_cuts(
        self,
        op: str,
        layer: Callable[..., Array],
        operands: Mapping[str, Any],
        shape: Sequence[Dim],
        cuts: Sequence[Cut],
        indices: Mapping[str, int] | None = None,
    ) -> Array:
        """The same for any layer that may be cut along `cuts`, and whose result has that shape.

        `indices` names operands that hold places along one of the cuts. A shard gets them counted from its own start.
        """
        return layer(*operands.values())

    def constant_beside(self, array: Array, model: Array) -> Array:
        """A NumPy array that nothing will write to, ready for calls on the device of `model`. Any other is kept."""
        return array

    def filled_beside(self, shape: Sequence[Any], value: int, model: Array) -> Array:
        """int32, ready for calls on the device of `model`."""
        return self.xp.full(shape, value, "int32")

    def to_seed(self, seed: Any, model: Array) -> Any:
        """An integer scalar, if `seed` is how this framework's users ask for random numbers. Any other is kept."""
        return seed

    def cast(self, array: Array, dtype: Any) -> Array:
        """`dtype` is the framework's, or a name."""
        return array.astype(dtype)

    def register(self, container: Container) -> None:
        """Makes its class a pytree."""

    def open_node(self, value: Any) -> tuple[list[Any], Any] | None:
        """If its class is a pytree of the framework: its children, and a hashable object with `unflatten`."""
        return None

    def emulating(self, setting: str) -> AbstractContextManager[Any]:
        """Meanwhile this thread reuses no program that was compiled under another setting of the emulator."""
        return nullcontext()

    # For tools.

    def to_host(self, array: Array) -> Array:
        """A dense NumPy array that nothing else refers to."""
        host = np.asarray(array)
        return np.array(host, host.dtype.newbyteorder("="), order="C")

    def from_host(self, host: Array, device: Any) -> Array:
        return host.copy()

    def copy(self, array: Array) -> Array:
        return array.copy()

    def device_of(self, array: Array) -> Any:
        """In the framework's own form. None is its default."""
        return None

    def gpu_of(self, array: Array) -> int | None:
        return None

    def on_device(self, device: Any) -> AbstractContextManager[Any]:
        """Makes that GPU the current one."""
        return nullcontext()

    def vjp(self, function: Callable[..., Any], primals: Sequence[Array], cotangents_for: Callable[..., Any]) -> Any:
        """The primals' gradients. `function` gives a list of arrays, and `cotangents_for` takes that list."""
        raise Unsupported("NumPy has no gradients; pass arrays of JAX or PyTorch")

    def calls_of(self, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[list[watching.Call], bool]:
        """Each op with the specs that it would be planned for, and whether it would be on the CPU. Nothing runs."""
        with watching.setting(watching.planned, []) as calls:
            function(*args, **kwargs)
        arrays = filter(is_shaped, leaves_of((args, kwargs)))
        return calls, all(isinstance(x, np.ndarray | np.generic) or getattr(x, "is_cpu", False) for x in arrays)

    def reporting_to(self, watcher: watching.Watcher) -> AbstractContextManager[Any]:
        """Meanwhile no call of this thread takes a path that the watcher cannot see."""
        return nullcontext()

    def afresh(self, token: object) -> AbstractContextManager[Any]:
        """Meanwhile the framework reuses only what it has compiled under the same token."""
        return nullcontext()

    def is_capturing(self) -> bool:
        """True while this thread traces a function, or records a CUDA graph."""
        return False

    def wait(self) -> None:
        """Until the watcher has been told of all that is queued."""

    def forget_plans(self) -> None:
        """Drops those that compiled graphs would keep using after a tuning table has changed."""


class Planner(Adapter):
    """Takes every call under `.plan(...)`. It gives only Specs, so that nothing is computed."""

    def call(self, invocation: Invocation, inputs: Sequence[Array]) -> list[Array]:
        for array in inputs:
            if not is_shaped(array):
                raise InvalidArgument(
                    f"{invocation.name}: an input is a {type(array).__name__}; pass a cubind.Spec or an array"
                )
        specs, calls = self.specs_of(inputs), watching.planned.get()
        assert calls is not None
        calls.append((invocation, specs))
        return invocation.output_specs(specs)

    def constant_beside(self, array: Array, model: Array) -> Array:
        return spec_of(array) if is_shaped(array) else array


def _run(invocation: Invocation, inputs: Sequence[Array]) -> list[Array]:
    specs = [spec_of(array) for array in inputs]
    outputs = invocation.output_specs(specs)
    watching.announce_cpu_call(invocation, specs)
    work = invocation.cpu_work(specs)
    if work is None:
        return run_reference(invocation, inputs, outputs, np.array)
    arrays = [np.require(array, array.dtype.newbyteorder("="), ("C", "A")) for array in inputs]
    results = [np.empty(spec.shape, spec.dtype) for spec in outputs[invocation.in_place :]]
    if invocation.in_place:
        if arrays[0].ctypes.data != inputs[0].ctypes.data or not arrays[0].flags.writeable:
            raise InvalidArgument(
                f"{invocation.name}: it writes to its first argument in place, so a NumPy array there must be "
                "writable and C-contiguous; pass a copy"
            )
        results.insert(0, inputs[0])
    work.run_on_cpu([(array.ctypes.data, array.shape, dtype_name(array.dtype)) for array in (*arrays, *results)])
    return results
