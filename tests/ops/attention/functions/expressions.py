"""Random functions, written once for both frameworks."""

import operator
import random

import numpy as np

SIZES = (2, 2, 70, 140)
"""Batch, heads, queries and keys."""


def arrays(seed, is_wide=False):
    rng = np.random.default_rng(seed)
    floats = {"table": rng.normal(size=(2, 37)), "pairs": rng.normal(size=(9, 11, 3)), "scalar": rng.normal(size=())}
    others = {"ids": np.sort(rng.integers(-3, 9, (2, 140))).astype(np.int32), "flags": rng.random(50) < 0.5}
    others["bytes"] = rng.integers(0, 256, 140, np.uint8)
    if is_wide:
        others["times"] = np.cumsum(rng.integers(0, 40, 140)) + (2**40 if seed % 2 else 0)
    return {name: np.asarray(x, np.float32) for name, x in floats.items()} | others


class Expression:
    """The same seed makes the same choices, whatever `xp` and the leaves are. No value grows large, or is NaN."""

    def __init__(self, seed, xp, arrays, score, *indices):
        self.rng, self.xp, self.arrays, self.score, self.indices = random.Random(seed), xp, arrays, score, indices

    def choose(self, depth, leaves, others):
        return self.rng.choice(others if depth > 0 and self.rng.random() < 0.9 else leaves)()

    def index(self, depth, size):
        """It may be negative, but is never out of range, which PyTorch would refuse."""
        return self.integer(depth) % (2 * size) - size

    def integer(self, depth):
        xp, rng, (b, h, i, j) = self.xp, self.rng, self.indices

        def x():
            return self.integer(depth - 1)

        def small():
            return rng.choice([-7, -2, 1, 3, 16, 50])

        leaves = [lambda: b + h, lambda: i, lambda: j, lambda: i - j, lambda: (j + 5) - (i - h), lambda: 2 * i - j * 2]
        leaves += [lambda: self.arrays["ids"][b, i], lambda: self.arrays["ids"][b, j]]
        leaves += [lambda: 0 * b + (~self.arrays["bytes"][i] - self.arrays["bytes"][j])]
        if "times" in self.arrays:
            leaves += [lambda: self.arrays["times"][i], lambda: self.arrays["times"][j] - self.arrays["times"][i]]
        operators = [operator.add, operator.sub, operator.and_, operator.or_, operator.xor, xp.minimum, xp.maximum]
        return self.choose(
            depth,
            leaves,
            [
                lambda: rng.choice(operators)(x(), x()),
                lambda: rng.choice(operators[:2])(x(), x()),
                lambda: rng.choice([operator.mul, operator.floordiv, operator.mod, operator.add])(x(), small()),
                lambda: rng.choice([operator.floordiv, operator.mod, operator.mul])(x(), x() % 5 + 1),
                lambda: rng.choice([operator.lshift, operator.rshift])(x(), rng.randrange(4)),
                lambda: rng.choice([operator.neg, operator.invert, abs, xp.sign])(x()),
                lambda: xp.clip(x(), -20, 60),
                lambda: xp.where(self.truth(depth - 1), x(), small()),
                lambda: self.arrays["ids"][h, self.index(depth - 1, 140)],
            ],
        )

    def truth(self, depth):
        rng = self.rng
        comparisons = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
        leaves = [
            lambda: rng.choice(comparisons)(self.integer(depth), self.integer(depth)),
            lambda: rng.choice(comparisons)(self.integer(depth), rng.randrange(-70, 70)),
        ]
        operators = [operator.and_, operator.or_, operator.xor, operator.eq]
        return self.choose(
            depth,
            leaves,
            [
                *leaves,
                lambda: rng.choice(operators)(self.truth(depth - 1), self.truth(depth - 1)),
                lambda: rng.choice(operators[:2])(self.truth(depth - 1), ~self.truth(depth - 1)),
                lambda: self.arrays["flags"][self.index(depth - 1, 50)],
                lambda: self.integer(depth - 1) / 4 < 2.1,
            ],
        )

    def real(self, depth):
        xp, rng = self.xp, self.rng

        def x():
            return self.real(depth - 1)

        def positive():
            return xp.square(x()) + 0.5

        leaves = [
            lambda: self.score,
            lambda: self.score * self.arrays["scalar"],
            lambda: self.arrays["table"][self.indices[1], self.index(1, 37)],
            lambda: self.arrays["pairs"][self.index(1, 9), self.index(0, 11)].sum(-1),
            lambda: self.integer(1) % 9 / 4 + 0.125,
        ]
        operators = [operator.add, operator.sub, operator.mul, xp.minimum, xp.maximum]
        return self.choose(
            depth,
            leaves,
            [
                lambda: rng.choice(operators)(x(), x()),
                lambda: rng.choice(operators[:3])(x(), x()),
                lambda: rng.choice([xp.tanh, xp.sin, xp.cos, operator.neg])(x()),
                lambda: rng.choice([xp.exp, xp.exp2, xp.expm1])(xp.tanh(x())),
                lambda: rng.choice([xp.log, xp.log2, xp.log1p, xp.sqrt, xp.reciprocal])(positive()),
                lambda: x() / positive(),
                lambda: positive() ** xp.tanh(x()),
                lambda: abs(xp.sin(x()) + 0.01) ** rng.choice([2, 3]),
                lambda: xp.clip(x(), -0.7, 0.9),
                lambda: xp.where(self.truth(1), x(), x()),
                lambda: x() + rng.choice([xp.floor, xp.ceil, xp.round])(self.integer(1) % 9 / 2),
            ],
        )


def score_mod(seed, xp, arrays):
    return lambda score, *indices: score + xp.sin(Expression(seed, xp, arrays, score, *indices).real(3))


def mask_mod(seed, xp, arrays):
    return lambda *indices: Expression(seed, xp, arrays, None, *indices).truth(2)
