"""The frameworks' integer types, and the range of an exact result. A node has 64 bits only if its range needs them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable

import numpy as np

Range = tuple[int, int]
"""Both ends are included."""

RANGES: dict[str, Range] = {
    name: (int(np.iinfo(name).min), int(np.iinfo(name).max))
    for name in ("int8", "uint8", "int16", "uint16", "int32", "int64")
}
_ANY = (-(2**64), 2**64)
_MONOTONE: dict[str, Callable[..., int]] = {
    **{kind: getattr(operator, kind) for kind in ("add", "sub", "mul", "neg")},
    **{"not": operator.invert, "min": min, "max": max},
}


def fits(own: Range, dtype: str) -> bool:
    return RANGES[dtype][0] <= own[0] and own[1] <= RANGES[dtype][1]


def range_of(kind: str, *operands: Range) -> Range:
    """Of the result if nothing wrapped."""
    (low, high), last = operands[0], operands[-1]
    ends = [end for operand in operands for end in operand]
    rule = _MONOTONE.get(kind)
    if kind in ("shl", "shr") and last[0] >= 0 and last[1] < 64:
        rule = operator.lshift if kind == "shl" else operator.rshift
    elif kind == "floor_div" and last[0] > 0:
        rule = operator.floordiv
    if rule is not None:
        corners = list(itertools.starmap(rule, itertools.product(*operands)))
        return min(corners), max(corners)
    if kind == "select":
        return min(ends[2:]), max(ends[2:])
    if kind == "mod":
        return min(last[0] + 1, 0), max(last[1] - 1, 0)
    if kind == "and" and max(low, last[0]) >= 0:
        return 0, min(end for start, end in operands if start >= 0)
    if kind in ("and", "or", "xor"):
        width = max((end if end >= 0 else ~end).bit_length() for end in ends)
        return 0 if min(ends) >= 0 else -(1 << width), (1 << width) - 1
    if kind in ("abs", "floor_div"):
        return 0 if kind == "abs" else min(low, -high), max(-low, high)
    return (min(low, 0), max(high, 0)) if kind == "shr" or (kind == "ushr" and low >= 0) else _ANY
