"""Stored score and mask functions keep their meaning."""

import math
import pickle
from pathlib import Path

import numpy as np
import pytest

import cubind as cb
from cubind._ops.attention.functions.function import Function

GOLDEN = Path(__file__).with_name("golden")
TABLE = np.arange(6, dtype=np.float32).reshape(2, 3)
SCORES = np.float32([0.3, 1.5, 2.5, 4.25])

# Of the score s, and of x = 3 * query - 4. A second operand is 1.5 or 3.
MEANINGS = {
    **{name: lambda s, x, name=name: getattr(np, name)(s) for name in ("exp", "exp2", "log", "log2", "tanh", "sqrt")},
    **{name: lambda s, x, name=name: getattr(np, name)(s) for name in ("sin", "cos", "floor", "round")},
    "sigmoid": lambda s, x: 1 / (1 + np.exp(-s)),
    "erf": lambda s, x: np.vectorize(math.erf)(s),
    "detach": lambda s, x: s,
    "div": lambda s, x: s / 1.5,
    "pow": lambda s, x: s**1.5,
    "to_int": lambda s, x: np.trunc(s),
    "round_bf16": lambda s, x: s.astype("bfloat16").astype("float32"),
    "round_fp16": lambda s, x: s.astype("float16"),
    "to_long": lambda s, x: x << 40,
    "neg": lambda s, x: -x,
    "abs": lambda s, x: abs(x),
    "not": lambda s, x: ~x,
    "add": lambda s, x: x + 3,
    "sub": lambda s, x: x - 3,
    "mul": lambda s, x: x * 3,
    "min": lambda s, x: np.minimum(x, 3),
    "max": lambda s, x: np.maximum(x, 3),
    "floor_div": lambda s, x: x // 3,
    "mod": lambda s, x: x % 3,
    "shl": lambda s, x: x << 3,
    "shr": lambda s, x: x >> 3,
    "ushr": lambda s, x: x % 2**32 >> 3,
    "and": lambda s, x: x & 3,
    "or": lambda s, x: x | 3,
    "xor": lambda s, x: x ^ 3,
    "lt": lambda s, x: s < 1.5,
    "le": lambda s, x: s <= 1.5,
    "eq": lambda s, x: s == 1.5,
    "ne": lambda s, x: s != 1.5,
    "select": lambda s, x: np.where(s < 1.5, x, 3),
    "load": lambda s, x: TABLE[0, [0, 2, 2, 2]],
}


def value_of(text):
    q, k = SCORES[None, :, None, None], np.ones((1, 1, 1, 1), np.float32)
    score_mod = Function((TABLE,) * text.count("array"), text)
    return cb.attention(q, k, k, score_mod=score_mod, return_lse=True)[1][0, 0]


def test_each_operation():
    stored = dict(line.split(": ") for line in (GOLDEN / "functions_v1.txt").read_text().splitlines())
    assert set(stored) == set(MEANINGS)
    for name, text in stored.items():
        expected = MEANINGS[name](SCORES, 3 * np.arange(4) - 4)
        np.testing.assert_allclose(value_of(text), expected, rtol=1e-5, atol=1e-6, err_msg=name)


def test_a_pickled_mask_keeps_its_function():
    mask, q = pickle.loads((GOLDEN / "mask_with_function_v1.pickle").read_bytes()), np.zeros((1, 130, 1, 8), np.float32)
    assert b"cubind._" not in pickle.dumps(mask)
    lse = cb.attention(q, q, q, mask, return_lse=True)[1][0, 0]
    np.testing.assert_allclose(np.exp(lse), np.maximum(np.arange(130) + 1, 70), rtol=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("v2;score", 'starts with "v2", and this release reads "v1"'),
        ("v1", "no result"),
        ("v1;query", "its result is no float"),
        ("v1;score;exp 1", '"1" is no number from 0 to 0'),
        ("v1;score;query;add 0 1", "operand 0 of add cannot be of type float"),
        ("v1;array float 2;query;load 0 0", "has 2 axes, and gets 1"),
        ("v1;score;index 0", "operand 0 of index"),
        ("v1" + ";score" * 4097, "more than 4096 operations"),
    ],
    ids=lambda value: value[:20],
)
def test_a_text_that_is_not_sound_is_refused(text, message):
    with pytest.raises(cb.InvalidArgument, match=f"score_mod is no function that can be run: .*{message}"):
        value_of(text)
