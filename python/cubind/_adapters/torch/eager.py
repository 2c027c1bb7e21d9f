"""Runs an op on real tensors: on their device, on its current stream, into memory from PyTorch's allocator."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from cubind import _core
from cubind._adapters.torch import private
from cubind._adapters.torch.tensors import dense_copy, to_tensor, to_torch_dim, to_torch_dtype
from cubind._base.containers import CONTAINERS
from cubind._base.errors import Unsupported
from cubind._base.spec import Array, Spec, to_core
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
    )


FRAMEWORK = describe_framework(torch.Tensor.__dlpack_c_exchange_api__)


def run(invocation: Invocation, inputs: tuple[Array, ...]) -> list[Array]:
    device = inputs[0].device
    runner = _prepare(invocation, device, tuple([(tensor.shape, tensor.dtype) for tensor in inputs]))
    if not isinstance(runner, _core.Launcher):
        return runner(inputs)
    outputs = runner.run(inputs)
    if (seen := watching.launches.get()) is not None:
        seen.append((runner, inputs, outputs))
    return list(outputs)


@functools.lru_cache(maxsize=4096)
def _prepare(
    invocation: Invocation, device: torch.device, layouts: tuple[tuple[torch.Size, torch.dtype], ...]
) -> Prepared:
    inputs = [Spec(*layout) for layout in layouts]
    outputs = invocation.output_specs(inputs)
    if device.type == "meta" or (device.type == "cuda" and all(spec.size == 0 for spec in outputs)):
        return lambda tensors: [_allocator(spec, device)[2]() for spec in outputs]
    if device.type == "cuda":
        with torch.cuda.device(device):
            return prepare_for_gpu(invocation, device, inputs, outputs)
    if device.type != "cpu":
        raise Unsupported(f"{invocation.name}: its inputs are on {device}; move them to a CUDA device or the CPU")
    watching.announce_cpu_call(invocation, inputs)
    work = invocation.cpu_work(inputs)
    if work is None:
        return functools.partial(_run_reference, invocation, outputs)
    return _launcher(work, device, inputs, outputs, [])


def forget_plans() -> None:
    _prepare.cache_clear()


def prepare_for_gpu(invocation: Invocation, device: torch.device, inputs: list[Spec], outputs: list[Spec]) -> Prepared:
    """The device must be the current one."""
    plan = invocation.choose(inputs).plan
    if plan is None:
        return functools.partial(_run_reference, invocation, outputs)
    shapes, sm_count = [spec.shape for spec in inputs], invocation.settings.target().sm_count
    scratch = [Spec(to_torch_dim(size, shapes, sm_count), "uint8") for size in plan.scratch_bytes()]
    return _launcher(plan, device, inputs, outputs, scratch)


def _launcher(
    work: _core.Plan | _core.Call | _core.EmulatedPlan,
    device: torch.device,
    inputs: list[Spec],
    outputs: list[Spec],
    scratch: list[Spec],
) -> _core.Launcher:
    operands = [to_core(spec) for spec in inputs + outputs + scratch]
    allocators = [_allocator(spec, device) for spec in outputs + scratch]
    return _core.Launcher(FRAMEWORK, work, device.index or 0, operands, allocators, len(outputs))


def _allocator(spec: Spec, device: torch.device) -> tuple[Callable[..., Array], tuple[Any, ...], Callable[[], Array]]:
    shape, dtype = tuple(map(int, spec.shape)), to_torch_dtype(spec.dtype)
    general = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    if (quick := private.empty_strided(device)) is None:
        return general, (), general
    strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
    return quick, (shape, strides, dtype), general


def _run_reference(invocation: Invocation, outputs: list[Spec], inputs: Sequence[Array]) -> list[Array]:
    def convert(result: Array, dtype: Any) -> Array:
        # A copy, since a reference may give back its input, or a view of it.
        tensor = to_tensor(result, inputs[0].device)
        return tensor.to(inputs[0].device, to_torch_dtype(dtype), copy=True).contiguous()

    with torch.no_grad():
        return run_reference(invocation, inputs, outputs, convert)
