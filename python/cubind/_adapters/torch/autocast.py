"""torch.autocast, which the dispatcher applies only to PyTorch's own operators."""

from collections.abc import Mapping
from typing import Any

import torch

# As in PyTorch, float64 stays. So does fp8, which has scales.
_ELIGIBLE = (torch.float32, torch.bfloat16, torch.float16)


def cast_arguments(
    places: Mapping[str, int], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`places` has the names and positions of those to cast."""
    positional, keywords = list(args), dict(kwargs)
    for name, at in places.items():
        if at < len(args):
            positional[at] = _cast(args[at])
        elif name in kwargs:
            keywords[name] = _cast(kwargs[name])
    return tuple(positional), keywords


def _cast(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.dtype not in _ELIGIBLE:
        return value
    kind = "cuda" if value.is_cuda else "cpu" if value.is_cpu else None
    if kind is None or not torch.is_autocast_enabled(kind):
        return value
    dtype = torch.get_autocast_dtype(kind)
    return value if value.dtype is dtype else value.to(dtype)
