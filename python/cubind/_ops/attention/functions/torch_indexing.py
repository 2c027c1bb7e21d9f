"""Lets a function index a tensor with several traced values under torch.compile."""

from typing import Any

import torch

from cubind._ops.attention.functions.tape import first_symbol


class IndexingMode(torch.overrides.TorchFunctionMode):
    """The compiler does not look for overrides inside a tuple, but it tells a mode of every call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        symbol = first_symbol(args)
        if symbol is None:
            return func(*args, **(kwargs or {}))
        return symbol.__torch_function__(func, types, args, kwargs)
