"""Seeded cases for the ways in which the Hopper backward pass divides its work. Every other option is random."""

import numpy as np

from tests.ops.attention.cases import random_case

# Each form of the kernel for few keys: the most keys, and the dims.
FEW_KEYS = [(64, 32, 32), (256, 64, 64), (128, 128, 128), (128, 40, 64), (64, 64, 8), (256, 24, 48), (128, 72, 104)]


def unmasked_case(seed, q_len, kv_len, **fixed):
    if q_len != kv_len:
        rng = np.random.default_rng(seed)
        causal, segments = (False, False, "top_left", "bottom_right")[rng.integers(4)], (None, "pair")[seed % 5 == 4]
        fixed = {"causal": causal, "segments": segments} | fixed
    return random_case(seed, q_len=q_len, kv_len=kv_len, **{"block_size": None} | fixed)


def few_keys_case(seed, **fixed):
    rng = np.random.default_rng(seed)
    most, dim, v_dim = FEW_KEYS[seed % len(FEW_KEYS)]
    kv_len = int(rng.integers(most // 2 + 1, most + 1))
    q_len = (kv_len, int(rng.integers(2, 300)), 64 * int(rng.integers(1, 4)) + int(rng.integers(1, 17)))[seed % 3]
    return unmasked_case(seed, q_len, kv_len, **{"dim": dim, "v_dim": v_dim} | fixed)


def few_columns_case(seed, **fixed):
    """So few and so long that they are cut."""
    rng = np.random.default_rng(seed)
    dim, v_dim = ((128, 128), (64, 64), (72, 40), (24, 56))[seed % 4]
    choices = {"batch": 1, "heads": (int(rng.integers(4, 9)), 1), "dim": dim, "v_dim": v_dim, "window": None}
    choices["block_size"] = (None, 128, 64)[seed % 3]
    return unmasked_case(seed, int(rng.integers(600, 900)), int(rng.integers(260, 500)), **choices | fixed)
