"""The adapter for PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from cubind._adapters.adapter import Adapter, Cut
from cubind._adapters.torch import autocast, autograd, compiling, constants, custom_op, eager, private, tensors
from cubind._base.containers import Container, leaves_of
from cubind._base.errors import Unsupported
from cubind._base.spec import Array, Dim, to_dtype
from cubind._calls import handles, watching
from cubind._calls.invocation import Invocation
from cubind._calls.watching import Watcher


class TorchAdapter(Adapter):
    xp = torch
    specs_of = staticmethod(tensors.specs_of)
    with_gradient = staticmethod(autograd.with_gradient)
    repeater = staticmethod(autograd.repeater)
    may_differentiate = staticmethod(autograd.may_differentiate)
    wants_determinism = staticmethod(torch.are_deterministic_algorithms_enabled)
    forget_plans = staticmethod(eager.forget_plans)

    def call(self, invocation: Invocation, inputs: Sequence[Array]) -> list[Array]:
        if any(map(tensors.is_dtensor, inputs)):
            return list(self.per_shard(invocation, lambda *local: self.call(invocation, local), inputs))
        moved = tensors.on_one_device(invocation.name, inputs)

        def dispatch(*operands: Array) -> list[Array]:
            # torch.library costs several times a launch, so it gets only the calls that something else has to see.
            run = eager.run if eager.FRAMEWORK.is_unwatched(operands) else custom_op.call
            return run(invocation, operands)

        def refuse(residuals: None, cotangents: Sequence[Array]) -> None:
            raise Unsupported(invocation.why_no_gradient())

        if not self.may_differentiate(moved):
            return dispatch(*moved)
        return list(self.with_gradient(dispatch, lambda *operands: (dispatch(*operands), None), refuse)(*moved))

    # Importing DTensor takes a second, so `distributed` waits for the first one.

    def per_shard(
        self, invocation: Invocation, function: Callable[..., Sequence[Array]], inputs: Sequence[Array]
    ) -> Sequence[Array]:
        if not any(map(tensors.is_dtensor, inputs)):
            return function(*inputs)
        from cubind._adapters.torch import distributed

        return distributed.per_shard(invocation, function, inputs)

    def on_shards(
        self, op: str, layer: Callable[..., Array], operands: Sequence[Any], units: tuple[int, int | None]
    ) -> Array:
        if not any(map(tensors.is_dtensor, leaves_of(operands))):
            return layer(*operands)
        from cubind._adapters.torch import distributed

        return distributed.on_shards(op, layer, operands, units)

    def on_cuts(
        self,
        op: str,
        layer: Callable[..., Array],
        operands: Mapping[str, Any],
        shape: Sequence[Dim],
        cuts: Sequence[Cut],
        indices: Mapping[str, int] | None = None,
    ) -> Array:
        if not any(map(tensors.is_dtensor, leaves_of(operands))):
            return layer(*operands.values())
        from cubind._adapters.torch import distributed

        return distributed.on_cuts(op, layer, operands, shape, cuts, indices or {})

    def shard_count(self, array: Array) -> int:
        return array.device_mesh.size() if tensors.is_dtensor(array) else 1

    def constant_beside(self, array: Array, model: Array) -> Array:
        array = constants.constant_beside(array, model)
        if not tensors.is_dtensor(model) or not isinstance(array, torch.Tensor) or array.device != model.device:
            return array
        from cubind._adapters.torch import distributed

        return distributed.replicated_beside(array, model)

    def note_differentiated(self, function: Callable[..., Any], inputs: Sequence[Array], outputs: Any) -> None:
        if (lesson := watching.lesson.get()) is not None and self.may_differentiate(inputs):
            lesson.launches[:] = [watching.Launch(eager.FRAMEWORK, tuple(inputs), outputs, function)]

    def filled_beside(self, shape: Sequence[Any], value: int, model: Array) -> Array:
        return torch.full(tuple(shape), value, dtype=torch.int32, device=model.device)

    def to_seed(self, seed: Any, model: Array) -> Any:
        return torch.randint(2**31 - 1, (), dtype=torch.int32, device=model.device) if seed is None else seed

    def stop_gradient(self, array: Array) -> Array:
        return array.detach() if isinstance(array, torch.Tensor) else array

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)

    def register(self, container: Container) -> None:
        compiling.register(container)
        torch.serialization.add_safe_globals([container.cls])

    def open_node(self, value: Any) -> tuple[list[Any], Any] | None:
        children, node = private.pytree.tree_flatten(value, is_leaf=lambda each: each is not value)
        return None if node.is_leaf() else (children, node)

    def to_host(self, array: Array) -> Array:
        dense = array.detach().resolve_conj().resolve_neg().cpu().contiguous().reshape(-1)
        raw = dense.view(torch.uint8).numpy() if dense.numel() else np.empty(0, np.uint8)
        return super().to_host(raw.view(to_dtype(array.dtype)).reshape(tuple(array.shape)))

    def from_host(self, host: Array, device: Any) -> Array:
        return tensors.to_tensor(host, device)

    def copy(self, array: Array) -> Array:
        return array.detach().clone().requires_grad_(array.requires_grad)

    def device_of(self, array: Array) -> Any:
        return array.device

    def gpu_of(self, array: Array) -> int | None:
        return int(array.device.index) if array.is_cuda else None

    def on_device(self, device: Any) -> AbstractContextManager[Any]:
        return torch.cuda.device(device) if device.type == "cuda" else nullcontext()

    def vjp(self, function: Callable[..., Any], primals: Sequence[Array], cotangents_for: Callable[..., Any]) -> Any:
        with torch.enable_grad():
            leaves = [primal.detach().requires_grad_() for primal in primals]
            results = function(*(leaf.clone() for leaf in leaves))  # A reference may work in place.
            pairs = [pair for pair in zip(results, cotangents_for(results), strict=True) if pair[0].requires_grad]
            if not pairs:
                return [torch.zeros_like(leaf) for leaf in leaves]
            outputs, cotangents = zip(*pairs, strict=True)
            return torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)

    def reporting_to(self, watcher: Watcher) -> AbstractContextManager[Any]:
        return private.through_python()

    def is_capturing(self) -> bool:
        records_a_graph = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return bool(torch.compiler.is_compiling() or records_a_graph)


ADAPTER: Adapter = TorchAdapter()
handles.is_autocasting, handles.autocast = private.is_autocasting, autocast.cast_arguments
