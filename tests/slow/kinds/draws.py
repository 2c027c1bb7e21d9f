"""What all kinds of case are made of."""

import dataclasses
from collections.abc import Callable

import numpy as np


@dataclasses.dataclass
class Case:
    text: str
    check: Callable[[str], None]


@dataclasses.dataclass
class Kind:
    draw: Callable[[np.random.Generator], Case]
    ops: tuple[str, ...]
    """Each of its cases must run all of these."""


def runs(*ops):
    return lambda draw: Kind(draw, ops)


def pick(rng, *values):
    return values[rng.integers(len(values))]


def seed_from(rng):
    return int(rng.integers(2**30))


def size(rng, most):
    """Whole tiles, sizes just beside them, whole vectors and any others, since each has its own code."""
    unit = pick(rng, 1, 1, 8, 32, 128, 256)
    count = int(rng.integers(1, max(most // unit, 1) + 1))
    if unit == 1:
        return pick(rng, count, count, 1 + count % 9)
    return unit * count + pick(rng, 0, 0, 0, 0, -1, 1)


def described(*arrays, **options):
    shown = [f"{x.dtype}{list(x.shape)}" for x in arrays if x is not None]
    return ", ".join([*shown, *(f"{name}={np.array(value, object).tolist()!r}" for name, value in options.items())])
