"""Runs an op on real tensors: on their device, on its current stream, into memory from PyTorch's allocator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from cubind import _core
from cubind._adapters.torch import private
from cubind._adapters.torch.tensors import dense_copy, to_tensor, to_torch_dim, to_torch_dtype
from cubind._base.containers import CONTAINERS
from cubind._base.errors import Unsupported
from cubind._base.spec import Array, Spec, to_core, to_dtype
from cubind._calls import watching
from cubind._calls.invocation import Invocation
from cubind._calls.reference import run_reference

Prepared: TypeAlias = _core.Launcher | Callable[[Sequence[Array]], list[Array]]


def describe_framework(exchange_api: object) -> _core.Framework:
    return _core.Framework.make(
        exchange_api,
        [torch.Tensor, torch.nn.Parameter],
        CONTAINERS,
        torch.is_grad_enabled,
        private.MODE_PROBES,
        private.FORWARD_AD,
        lambda tensor: tensor.is_conj() or tensor.is_neg(),
        dense_copy,
        torch.autograd.graph.increment_version,
    )


FRAMEWORK = describe_framework(torch.Tensor.__dlpack_c_exchange_api__)


def run(invocation: Invocation, inputs: tuple[Array, ...], dense_outputs: bool = False) -> list[Array]:
    device = inputs[0].device
    runner: Prepared | _core.LauncherFamily | None
    runner = _family(invocation, device, tuple([(tensor.ndim, tensor.dtype) for tensor in inputs]), dense_outputs)
    if runner is None or (outputs := runner.run(inputs)) is None:
        runner = _prepare(invocation, device, tuple([(tensor.shape, tensor.dtype) for tensor in inputs]))
        if not isinstance(runner, _core.Launcher):
            return runner(inputs)
        outputs = runner.run(inputs)
    if (lesson := watching.lesson.get()) is not None:
        lesson.launches.append(watching.Launch(runner, inputs, outputs))
    return list(outputs)


@functools.lru_cache(maxsize=1024)
def _family(
    invocation: Invocation, device: torch.device, kinds: tuple[tuple[int, torch.dtype], ...], dense_outputs: bool
) -> _core.LauncherFamily | None:
    """For a library op's kernels, on a card or in the emulator."""
    if device.type == "cuda":
        return family_for(invocation, device, kinds, dense_outputs, None)
    if device.type != "cpu" or invocation.emulation is None or watching.cpu_listeners:
        return None
    return family_for(invocation.for_emulator(), device, kinds, dense_outputs, invocation.emulation)


def family_for(
    invocation: Invocation,
    device: torch.device,
    kinds: Sequence[tuple[int, torch.dtype]],
    dense_outputs: bool,
    emulation: _core.Emulation | None,
) -> _core.LauncherFamily | None:
    call = invocation.cpu_call([Spec((1,) * rank, dtype) for rank, dtype in kinds])
    if call is None:
        return None
    settings, index = invocation.settings, device.index or 0
    return _core.LauncherFamily(FRAMEWORK, call, settings, index, emulation, dense_outputs, _allocator(device))


@functools.lru_cache(maxsize=4096)
def _prepare(
    invocation: Invocation, device: torch.device, layouts: tuple[tuple[torch.Size, torch.dtype], ...]
) -> Prepared:
    inputs = [Spec(*layout) for layout in layouts]
    outputs = invocation.output_specs(inputs)
    if device.type == "meta" or (device.type == "cuda" and all(spec.size == 0 for spec in outputs)):
        kept = int(invocation.in_place)
        return lambda tensors: [*tensors[:kept], *(_empty(spec, device) for spec in outputs[kept:])]
    if device.type == "cuda":
        with torch.cuda.device(device):
            return prepare_for_gpu(invocation, device, inputs, outputs)
    if device.type != "cpu":
        raise Unsupported(f"{invocation.name}: its inputs are on {device}; move them to a CUDA device or the CPU")
    watching.announce_cpu_call(invocation, inputs)
    work = invocation.cpu_work(inputs)
    if work is None:
        return functools.partial(_run_reference, invocation, outputs)
    return _launcher(work, device, inputs, outputs, [], invocation.in_place)


def forget_plans() -> None:
    _family.cache_clear()
    _prepare.cache_clear()


def prepare_for_gpu(invocation: Invocation, device: torch.device, inputs: list[Spec], outputs: list[Spec]) -> Prepared:
    """The device must be the current one."""
    plan = invocation.choose(inputs).plan
    if plan is None:
        return functools.partial(_run_reference, invocation, outputs)
    shapes, sm_count = [spec.shape for spec in inputs], invocation.settings.target().sm_count
    scratch_bytes = [to_torch_dim(size, shapes, sm_count) for size in plan.scratch_bytes()]
    return _launcher(plan, device, inputs, outputs, scratch_bytes, invocation.in_place)


def _launcher(
    work: _core.Plan | _core.Call | _core.EmulatedPlan,
    device: torch.device,
    inputs: list[Spec],
    outputs: list[Spec],
    scratch_bytes: list[int],
    in_place: bool = False,
) -> _core.Launcher:
    operands = map(to_core, inputs), map(to_core, outputs)
    return _core.Launcher(FRAMEWORK, work, device.index or 0, *operands, scratch_bytes, _allocator(device), in_place)


def _allocator(device: torch.device) -> _core.Allocator:
    def general(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Array:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return _core.Allocator(private.empty_strided(device) or general, general, _dtype_named)


@functools.cache
def _dtype_named(name: str) -> torch.dtype:
    return to_torch_dtype(to_dtype(name))


def _empty(spec: Spec, device: torch.device) -> Array:
    return torch.empty(tuple(map(int, spec.shape)), dtype=to_torch_dtype(spec.dtype), device=device)


def _run_reference(invocation: Invocation, outputs: list[Spec], inputs: Sequence[Array]) -> list[Array]:
    def convert(result: Array, dtype: Any) -> Array:
        # A copy, since a reference may give back its input, or a view of it.
        tensor = to_tensor(result, inputs[0].device)
        return tensor.to(inputs[0].device, to_torch_dtype(dtype), copy=True).contiguous()

    # It stands in for a kernel, which autocast would not change.
    with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        return run_reference(invocation, inputs, outputs, convert)
