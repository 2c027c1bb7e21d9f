"""How torch.compile and torch.autocast reach a public function. A graph can hold text, but not a function."""

import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any

functions: weakref.WeakValueDictionary[str, Callable[..., Any]] = weakref.WeakValueDictionary()
_serial = itertools.count()

# The PyTorch adapter replaces these.
is_autocasting: Callable[[], bool] = bool
autocast: Callable[..., tuple[tuple[Any, ...], dict[str, Any]]] = NotImplemented

# And these, once torch.compile is loaded.
is_compiling: Callable[[], bool] = bool
call_opaquely: Callable[..., Any] = NotImplemented
call_unread: Callable[..., Any] = operator.call
"""Calls a function that torch.compile must not read into."""


def register(function: Callable[..., Any]) -> str:
    handle = str(next(_serial))
    functions[handle] = function
    return handle
