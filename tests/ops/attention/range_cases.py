"""Seeded cases of sequences by offsets, of packs by ids, and of narrow windows."""

import dataclasses

import numpy as np

from tests.ops.attention.cases import INT32_MAX, INT32_MIN, normal_case, random_case


def random_offsets(rng, sequences, tokens, wild):
    """Some sequences are empty, and some tokens may be in none. Wild offsets fall, and leave the range."""
    offsets = np.sort(rng.integers(0, tokens + 1, sequences + 1))
    offsets[0] *= rng.random() < 0.3
    offsets[-1] = rng.choice([offsets[-1], tokens])
    offsets[1:-1] = np.where(rng.random(sequences - 1) < 0.15, offsets[:-2], offsets[1:-1])
    if wild:
        offsets = np.where(rng.random(sequences + 1) < 0.2, rng.choice([-1, 3, INT32_MIN], sequences + 1), offsets)
        offsets[-2:] = np.where(rng.random(2) < 0.5, [INT32_MAX, tokens + 1], offsets[-2:])
    return offsets.astype(np.int32)


def varlen_case(seed, dim=None, v_dim=None, tokens=700, sequences=None, **fixed):
    """Odd seeds give the keys offsets of their own. `fixed` replaces options."""
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    dim, sequences = dim or (128, 64)[seed // 2 % 2], sequences or pick(2, 5, 9, 60)
    heads, kv_heads = pick((1, 1), (2, 2), (4, 2), (3, 1), (4, 1))
    q_len, kv_len = (int(length) for length in rng.integers(tokens // 2, tokens, 2))
    options = {"q_offsets": random_offsets(rng, sequences, q_len, wild=seed % 3 == 2)}
    if seed % 2:
        options["kv_offsets"] = random_offsets(rng, sequences, kv_len, wild=seed % 3 == 2)
    else:
        kv_len = q_len
    options |= {
        "causal": pick(False, True, True),
        "window": pick(None, None, (17, 0), (64, 64), (None, 33), (150, None)),
        "align": pick("top_left", "bottom_right"),
        "softcap": pick(None, None, None, 1.5),
        "sinks": pick(None, rng.normal(2, 3, heads).astype(np.float32)),
        "layout": pick("bshd", "bshd", "bhsd"),
        "deterministic": pick(False, False, True),
    } | fixed
    unseen = (np.arange(kv_len) >= options.get("kv_offsets", options["q_offsets"]).max())[:, None, None]
    shapes = [(q_len, heads, dim), (kv_len, kv_heads, dim)]
    if options["layout"] == "bhsd":
        shapes, unseen = [(h, s, d) for s, h, d in shapes], unseen.swapaxes(0, 1)
    case = normal_case(f"varlen_case({seed})", *shapes, None, pick("bfloat16", "float16"), seed, v_dim, **options)
    return dataclasses.replace(case, d_lse=pick(None, rng.standard_normal((heads, q_len), np.float32)), unseen=unseen)


PACKS = {
    "rising": lambda documents, tokens: documents,
    "padded_with_0": lambda documents, tokens: (documents + 1) % (documents.max() + 1),
    "returning": lambda documents, tokens: documents % 3,
    "sharing_an_entry": lambda documents, tokens: documents % 2 + documents // 2 * tokens,
    "alternating": lambda documents, tokens: np.arange(tokens) % 2 - documents // 4,
}


def pack_case(kind, dim=128, tokens=600, **options):
    """The kernels find an id's tokens in a table, by its remainder, and compare ids only if that is not enough."""
    documents = np.searchsorted(np.array([1, 130, 131, 256, 290, 530]) * tokens // 600, np.arange(tokens), "right")
    ids = PACKS[kind](documents, tokens).astype(np.int32)
    shapes = (2, tokens, 2, dim), (2, tokens, 1, dim)
    return normal_case(kind, *shapes, segment_ids=np.stack([ids, ids[::-1]]), **options)


def band_case(seed, **fixed):
    """Its forward pass suits the kernel for narrow windows."""
    rng = np.random.default_rng(seed)
    dim, v_dim = [(64, 64), (64, 64), (32, 32), (40, 64), (64, 8)][seed % 5]
    heads = [(8, 1), (2, 2), (4, 2), (3, 1), (8, 2), (12, 1)][seed % 6]
    window = [(127, 0), (128, 0), (64, 64), (0, 0), (30, 2), (5, 70), (192, 0)][rng.integers(7)]
    return random_case(
        seed, **{"block_size": None, "dim": dim, "v_dim": v_dim, "heads": heads, "window": window} | fixed
    )
