"""Classes and functions that are known by name, so that their modules need not be imported."""

import sys
from typing import Any


def is_instance(value: Any, module: str, kind: str) -> bool:
    """Nothing is an instance of a class whose module has not been imported."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def is_function(value: Any) -> bool:
    """A callable, or the name of one as "module:function"."""
    if not isinstance(value, str):
        return callable(value)
    parts = value.split(":")
    return len(parts) == 2 and all(word.isidentifier() for part in parts for word in part.split("."))
