"""Records `kernel[grid](...)`, through the code of `cubind.triton.launch`."""

from __future__ import annotations

import dataclasses
import types
from typing import Any

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction

from cubind._kernels.arguments import Scalar, TensorMap
from cubind._recording.child import configs, fusion, tape
from cubind._recording.child.ptx_writes import written_parameters
from cubind._recording.child.torch_cuda import DEVICE, Properties
from cubind._recording.program import Place
from cubind._recording.request import Card
from cubind._sources.triton import compiler
from cubind._sources.triton.step import Address


def install(properties: Properties) -> None:
    major, minor = properties.card.capability

    def device_properties(device: Any) -> dict[str, int]:
        sizes = {"max_shared_mem": properties.card.smem_bytes, "max_num_regs": 65536, "warpSize": 32}
        return sizes | {"multiprocessor_count": properties.multi_processor_count}

    driver.set_active(
        types.SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device=None: 0,
            get_device_capability=torch.cuda.get_device_capability,
            get_active_torch_device=lambda: DEVICE,
            get_device_interface=lambda: torch.cuda,
            utils=types.SimpleNamespace(get_device_properties=device_properties),
        )
    )
    CompiledKernel._init_handles = lambda kernel: tape.refuse(
        f"it loads the compiled kernel {kernel.name} itself; launch it as kernel[grid](...)"
    )
    for cls in (JITFunction, Autotuner, Heuristics):
        cls.run = _recording(cls.run, properties.card)


def _recording(real: Any, card: Card) -> Any:
    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
        if warmup:
            return real(kernel, *args, grid=grid, warmup=True, **keywords)
        with tape.refusing_on_error():
            return record(kernel, grid, args, keywords)

    def record(kernel: Any, grid: Any, args: Any, keywords: dict[str, Any]) -> None:
        name = compiler.layers_of(kernel)[-1].__name__
        config = configs.choose(name, compiler.config_names(kernel))
        step = compiler.prepare(
            kernel, grid, args, keywords, arch=card.arch, max_smem_bytes=card.smem_bytes, config=config
        )
        fusion.flush()
        parameters, places = zip(*(_placed(name, each) for each in step.parameters), (None, None), strict=True)
        written = written_parameters(step.ptx)
        step = dataclasses.replace(step, grid=tuple(map(int, step.grid)), parameters=parameters[:-1])
        tape.append(name, step, places, [place for at, place in enumerate(places) if at in written])

    return run


def _placed(kernel: str, parameter: Any) -> tuple[Any, Place | None]:
    """With a Place for its tensor."""
    if isinstance(parameter, Address):
        place = tape.place_of(_unwrapped(parameter.tensor), kernel)
        return dataclasses.replace(parameter, tensor=place), place
    if isinstance(parameter, TensorMap):
        place = tape.place_of(_unwrapped(parameter.base), kernel)
        return dataclasses.replace(parameter, base=place), place  # type: ignore[arg-type]
    if isinstance(parameter, Scalar) and isinstance(parameter.value, int) and tape.at_address(parameter.value):
        tape.refuse(f"{kernel} gets a tensor's address as a number, and that changes with each call; pass the tensor")
    return parameter, None


def _unwrapped(tensor: Any) -> Any:
    """What `triton.reinterpret` was given."""
    return tensor if isinstance(tensor, torch.Tensor) else getattr(tensor, "base", None)
