"""Compiles a graph with Inductor, and runs its code, whose allocations and Triton launches are recorded like any."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from cubind._recording.child import tape
from cubind._recording.child.torch_cuda import DEVICE

_OPTIONS = {
    "emulate_precision_casts": True,  # Each op rounds its result, as it does when it runs alone.
    "pattern_matcher": False,
    "use_joint_graph_passes": False,
    "use_pre_grad_passes": False,
    "fx_graph_cache": False,
    "autotune_local_cache": False,
    "compile_threads": 1,
    "triton.autotune_pointwise": False,
    "triton.cudagraphs": False,
}


@functools.cache
def prepare() -> None:
    """It takes seconds to import."""
    import torch._inductor.compile_fx
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch._subclasses import fake_tensor

    fake_tensor.init_gpu_context = lambda device: None  # type: ignore[assignment]
    torch._C._dynamo.guards._empty_strided_cuda = tape.empty  # type: ignore[attr-defined]
    triton_helpers.set_driver_to_gpu = lambda: None
    torch._functorch.config.enable_autograd_cache = False
    CachingAutotuner.precompile = lambda *args, **kwargs: None  # type: ignore[method-assign]
    CachingAutotuner.run = _launch  # type: ignore[method-assign,assignment]


def run(graph: torch.fx.GraphModule, inputs: Sequence[torch.Tensor], callers: Mapping[str, str]) -> None:
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad(), _as_from_python():
        prepare()
        fake_mode = torch._subclasses.FakeTensorMode(shape_env=torch.fx.experimental.symbolic_shapes.ShapeEnv())
        with fake_mode:
            examples: list[Any] = [_example_of(tensor) for tensor in inputs]
        try:
            compiled = torch._inductor.compile(graph, examples, _OPTIONS)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            tape.refuse(f"Inductor cannot compile {', '.join(callers)}: {reason}", next(iter(callers.values())))
        with _LeftToPyTorch(callers):
            compiled(*inputs)


def _as_from_python() -> Any:
    """Inside an op's handler, the dispatcher skips the keys that tracing needs."""
    keys = torch._C.DispatchKeySet
    included = keys(torch._C.DispatchKey.BackendSelect) | keys(torch._C.DispatchKey.ADInplaceOrView)
    excluded = keys(torch._C.DispatchKey.AutocastCPU) | keys(torch._C.DispatchKey.AutocastCUDA)
    return torch._C._ForceDispatchKeyGuard(included, _EXCLUDED_AT_FIRST | excluded)


_EXCLUDED_AT_FIRST = torch._C._dispatch_tls_local_exclude_set()


def _example_of(tensor: torch.Tensor) -> torch.Tensor:
    """With its offset, since Inductor would copy an input that is less aligned than its example."""
    flat = torch.empty(tensor.untyped_storage().nbytes() // tensor.element_size(), dtype=tensor.dtype, device=DEVICE)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def _launch(tuner: Any, *args: Any, stream: Any) -> None:
    """With the first config that Inductor's heuristics propose."""
    config = tuner.configs[0]
    args, grid = tuner._interpret_args_grid(args, config)
    constants = {name: value for name, value in config.kwargs.items() if name in tuner.fn.arg_names}
    options = tuner._create_compile_options(config, tuner._create_compile_meta(config))
    tuner.fn[grid](*args, **constants, **{name: value for name, value in options.items() if name in _TRITON_OPTIONS})


_TRITON_OPTIONS = ("num_warps", "num_stages", "debug", "sanitize_overflow", "enable_fp_fusion", "enable_reflect_ftz")


class _LeftToPyTorch(TorchDispatchMode):
    """Inductor's code calls the ops that it has no kernel for."""

    def __init__(self, callers: Mapping[str, str]) -> None:
        super().__init__()
        self._callers = callers

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view or func.namespace == "profiler":
            return func(*args, **(kwargs or {}))
        name = str(func.overloadpacket)
        tape.refuse(
            f"it calls {name}, which only PyTorch's own libraries can run; do that outside the function",
            self._callers.get(name, next(iter(self._callers.values()))),
        )
