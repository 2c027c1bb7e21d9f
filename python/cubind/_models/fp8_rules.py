"""What decides in every framework whether a layer goes to fp8: its name and its size."""

import fnmatch
from collections.abc import Collection, Iterable
from typing import Any

from cubind._base.errors import InvalidArgument
from cubind._ops.fp8.casts import BLOCK

SENSITIVE = ("lm_head", "gate", "*router*", "lora_*")
_ROW_BYTES = 16
"""What the tuned kernels' loads are aligned to."""


def patterns_in(op: str, argument: str, given: Any) -> tuple[str, ...]:
    patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InvalidArgument(f'{op}: {argument} is {given!r:.80}; pass patterns such as "mlp.*"')
    return patterns


def named(op: str, argument: str, given: Any, names: Collection[str]) -> set[str]:
    """The names that the patterns match, each of which must match one."""
    patterns = patterns_in(op, argument, given)
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            raise InvalidArgument(
                f"{op}: {argument} has {pattern!r:.80}, which matches no layer that could be converted; pass parts of "
                f"names such as {[*names][:3]}"
            )
    return {name for name in names if matches(name, patterns)}


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern matches any run of the name's dotted parts."""
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def gains_from_fp8(sides: Iterable[int]) -> bool:
    return all(side >= BLOCK and side % _ROW_BYTES == 0 for side in sides)
