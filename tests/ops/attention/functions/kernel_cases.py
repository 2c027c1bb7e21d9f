"""Functions that reach each path of the GPU kernels, checked against the CPU backend in float32.

`check("table", seed=3, dim=64)` joins one with the options of `random_case(3, dim=64)`.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

import cubind as cb
from tests.ops.attention.cases import random_case

PLAIN = {"batch": 1, "heads": (2, 1), "q_len": 200, "kv_len": 270, "causal": False, "window": None, "scale": None}
PLAIN |= {"block_size": None, "segments": None, "sinks": False, "kv_lengths": False, "softcap": None, "d_lse": False}
PLAIN |= {"dtype": "bfloat16", "wild": False, "deterministic": False}


@dataclasses.dataclass
class Recipe:
    keywords: Callable[..., dict]
    """Makes those of `cb.attention` from the arrays."""
    learned: dict = dataclasses.field(default_factory=dict)
    """The axes of each array with a gradient: b, h, q and k are the call's, d has its diagonals, and 1 is 1."""
    fixed: dict = dataclasses.field(default_factory=dict)
    dtype: str = "float32"


def _bucket(distance):
    return jnp.clip(jnp.sign(distance) * (jnp.abs(distance) // 7) + 8, 0, 16)


def _every_label(head, row, column, diagonal):
    return {
        "score_mod": lambda s, b, h, i, j: (
            s * (1 + 0.2 * head[h]) + 0.3 * row[b, i] * jnp.tanh(s) + column[j] + 0.5 * diagonal[j - i]
        )
    }


def _long(table):
    return {"score_mod": lambda s, b, h, i, j: s + jnp.sin(0.01 * i + 0.02 * j) * table[h, i - j]}


RECIPES = {
    "alibi": Recipe(
        lambda x: {"score_mod": lambda s, b, h, i, j: s - 0.2 * jnp.abs(x[h]) * jnp.abs(j - i)}, fixed={"x": "h"}
    ),
    "linear": Recipe(
        lambda x: {"score_mod": lambda s, b, h, i, j: s + 0.1 * x[h] * (j - i) - (3 - j) / 50.0}, {"x": "h"}
    ),
    "table": Recipe(lambda x: {"score_mod": lambda s, b, h, i, j: s + x[h, i - j]}, {"x": "hd"}),
    "buckets": Recipe(lambda x: {"score_mod": lambda s, b, h, i, j: s + x[_bucket(j - i), h]}, {"x": "kh"}),
    "every_label": Recipe(_every_label, {"head": "h", "row": "bq", "column": "k", "diagonal": "d"}),
    "low_rank": Recipe(
        lambda x, y: {"score_mod": lambda s, b, h, i, j: s + 0.2 * sum(x[i, n] * y[j, n] for n in range(8))},
        {"x": "qk", "y": "kq"},
    ),
    "long": Recipe(_long, {"table": "hd"}),
    # It is NaN where the mask hides it, and so is its slope.
    "undefined": Recipe(
        lambda: {
            "score_mod": lambda s, b, h, i, j: s / jnp.sqrt((i - j + 1) / 9.0 + (i >= j)),
            "mask_mod": lambda b, h, i, j: i >= j,
        }
    ),
    "neighbours": Recipe(
        lambda: {"mask_mod": lambda b, h, i, j: (abs(i // 16 - j // 16) < 5 + h) & (abs(i % 16 - j % 16) < 7)}
    ),
    "prefix": Recipe(
        lambda x: {"mask_mod": lambda b, h, i, j: (i >= j) | (j < 90 * jnp.abs(x[b])), "return_max_logit": True},
        fixed={"x": "b"},
    ),
    "max_logit": Recipe(lambda: {"return_max_logit": True}),
    "bias": Recipe(lambda x: {"bias": x}, {"x": "1hqk"}, dtype="bfloat16"),
    "wide_bias": Recipe(lambda x: {"bias": x, "return_max_logit": True}, {"x": "b1qk"}),
    "key_bias": Recipe(lambda x: {"bias": x}, {"x": "b11k"}),
    "token_mask": Recipe(lambda x: {"bias": x > -0.5}, fixed={"x": "b1qk"}),
    "dropout": Recipe(lambda: {"dropout": 0.3, "seed": jnp.int32(7)}),
    "t5": Recipe(lambda x: {"bias": x, "dropout": 0.1, "seed": jnp.int32(0)}, {"x": "1hqk"}, dtype="bfloat16"),
    "everything": Recipe(
        lambda x, bias: {
            "score_mod": lambda s, b, h, i, j: jnp.where(j % 5 == 0, -jnp.inf, 3 * jnp.tanh(s / 3) + x[h, i - j]),
            "mask_mod": lambda b, h, i, j: (i + j + b) % 7 != 0,
            "bias": bias,
            "dropout": 0.2,
            "seed": jnp.int32(-1),
            "return_max_logit": True,
        },
        {"x": "hd", "bias": "1hqk"},
        dtype="float16",
    ),
}


def arrays_for(recipe, case):
    q, k = ((x[None] if x.ndim == 3 else x) for x in (case.q, case.k))
    q, k = (x if case.options.get("layout") == "bhsd" else x.swapaxes(1, 2) for x in (q, k))
    sizes = dict(zip("bhq", q.shape, strict=False), k=k.shape[2], d=q.shape[2] + k.shape[2], **{"1": 1})
    rng = np.random.default_rng(1)
    return [
        {name: rng.standard_normal([sizes[a] for a in axes]).astype(recipe.dtype) for name, axes in group.items()}
        for group in (recipe.learned, recipe.fixed)
    ]


def run(recipe, case, dtype, backward, **keywords):
    options = {**case.options, **keywords}
    traced = {
        name: options.pop(name, None) for name in ("sinks", "kv_lengths", "segment_ids", "q_offsets", "kv_offsets")
    }

    def results(primals, fixed, mask, traced, d_out):
        def attend(primals):
            q, k, v = (primals[name] for name in "qkv")
            own = recipe.keywords(**{name: primals[name] for name in recipe.learned}, **fixed)
            out, *others = cb.attention(q, k, v, mask, return_lse=True, **own, **traced, **options)
            return out, dict(zip(("lse", "max_logit"), others, strict=False))

        out, pull_back, others = jax.vjp(attend, primals, has_aux=True)
        gradients = pull_back(d_out)[0] if backward else {}
        return {"out": out, **others, **{f"d_{name}": x for name, x in gradients.items()}}

    learned, fixed = arrays_for(recipe, case)
    k, v = (np.where(case.unseen, np.array(np.nan, x.dtype), x) for x in (case.k, case.v))
    q, k, v, d_out = (x.astype(dtype) for x in (case.q, k, v, case.d_out))
    found = jax.jit(results)({"q": q, "k": k, "v": v, **learned}, jax.device_put(fixed), case.mask, traced, d_out)
    return {name: np.asarray(x, np.float64) for name, x in found.items()}


def check_case(name, case, backward=True, **keywords):
    recipe = RECIPES[name]
    got = run(recipe, case, case.q.dtype, backward, **keywords)
    with cb.emulate(None), jax.default_device(jax.devices("cpu")[0]):
        exact, rounded = (run(recipe, case, dtype, backward) for dtype in (np.float32, case.q.dtype))
    eps = float(ml_dtypes.finfo(case.q.dtype).eps)
    for result, want in exact.items():
        finite = np.isfinite(want)
        # Sums with few digits left take their noise from the rounding of `out`, on the CPU too.
        limit = 3 * abs(rounded[result][finite] - want[finite]).max(initial=0)
        coarse = result.removeprefix("d_") in recipe.learned and recipe.dtype == "bfloat16"
        limit += (2**-7 if coarse else eps) * abs(want[finite]).max(initial=0) + 2e-3
        np.testing.assert_allclose(got[result], want, rtol=0, atol=limit, err_msg=f"{result} of {name} in {case}")


def check(name, seed=0, backward=True, backend=None, config=None, **choices):
    if backward and RECIPES[name].learned:
        choices = {"deterministic": False} | choices
    check_case(name, random_case(seed, **choices), backward, backend=backend, config=config)
