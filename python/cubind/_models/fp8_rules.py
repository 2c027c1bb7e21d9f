"""What decides in every framework whether a layer goes to fp8: its name and its size."""

import fnmatch
from collections.abc import Iterable
from typing import Any

from cubind._ops.fp8.casts import BLOCK

SENSITIVE = ("lm_head", "gate", "*router*", "lora_*")
_ROW_BYTES = 16
"""What the tuned kernels' loads are aligned to."""


def patterns_in(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern matches any run of the name's dotted parts."""
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def gains_from_fp8(sides: Iterable[int]) -> bool:
    return all(side >= BLOCK and side % _ROW_BYTES == 0 for side in sides)
