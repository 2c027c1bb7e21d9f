"""Every name of PyTorch's that it does not promise to keep. Look here first when a new release breaks cubind."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._guards import TracingContext
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

pytree = _pytree
COMPILER_MODULE = "torch._dynamo"
MODE_PROBES = [torch._C._len_torch_dispatch_stack, torch._C._is_tracing, torch._C._are_functorch_transforms_active]
"""While one gives true, a call has to go through torch.library."""
FORWARD_AD = vars(forward_ad)
"""The extension reads `_current_level` from it."""
is_autocasting = torch._C._is_any_autocast_enabled


def is_transformed() -> bool:
    """True under torch.vmap, the rest of torch.func, and forward-mode differentiation."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()


def quick_apply(function: Any) -> Callable[..., Any]:
    """`apply` of an autograd Function, without the Python that serves torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def makes_tracers() -> bool:
    """True if a new tensor may be a tracer's, which must not outlive the trace."""
    return bool(torch._C._len_torch_dispatch_stack()) or torch._C._are_functorch_transforms_active()


def is_making_a_graph() -> bool:
    return TracingContext.try_get() is not None


def symbol_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) and not size.node.expr.is_number else None


def all_gather(array: torch.Tensor, axis: int, group: Any) -> Any:
    """With a gradient, and traced by torch.compile."""
    from torch.distributed import _functional_collectives

    return _functional_collectives.all_gather_tensor_autograd(array, axis, group)


def nonstrict_trace(function: Callable[..., Any]) -> Any:
    return torch._dynamo.nonstrict_trace(function)


def empty_strided(device: torch.device) -> Any:
    """What torch.compile's own code allocates with, if it has one. It skips the argument parser and the dispatcher."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)


class _PassThrough(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def through_python() -> Iterator[None]:
    """Under any mode, calls leave the quick path in C++ for the operator, and torch.compile leaves functions alone."""
    mode = _PassThrough()  # type: ignore[no-untyped-call]
    with mode, torch.autograd.set_multithreading_enabled(False):
        yield
