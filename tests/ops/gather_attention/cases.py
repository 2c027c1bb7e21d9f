"""Seeded cases of gather_attention. Their reference is attention's, with each key seen as often as a list names it."""

import dataclasses
import functools

import jax
import numpy as np

import cubind as cb
from cubind._op.library import LibraryOp
from tests.ops.attention.cases import INT32_MAX, INT32_MIN, assert_accurate
from tests.ops.attention.reference import allowed, reference

LATENT = {"heads": (64, 1), "dims": (576, 512), "has_v": False, "block_size": 1}
NSA = {"heads": (32, 2), "dims": (192, 128), "has_v": True, "block_size": 64}
GRADIENTS = {"q": "dq", "k": "dk", "v": "dv", "sinks": "d_sinks"}


@dataclasses.dataclass(eq=False)
class Case:
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray | None
    indices: np.ndarray
    counts: np.ndarray | None
    sinks: np.ndarray | None
    d_out: np.ndarray
    d_lse: np.ndarray | None
    options: dict

    def __str__(self):
        arrays = (f"{name}={x.dtype}{list(x.shape)}" for name, x in vars(self).items() if isinstance(x, np.ndarray))
        return f"{', '.join(arrays)}, {self.options}"

    @functools.cached_property
    def visible(self):
        """[batch, 1, q_len, kv_len]"""
        return allowed(*self.q.shape[:2], self.k.shape[1], self.options["causal"])

    def entries(self):
        """Each entry that is read and in range: its list, its place and its keys."""
        size = self.options["block_size"]
        for row in np.ndindex(self.indices.shape[:3]):
            count = None if self.counts is None else max(self.counts[row], 0)
            for place, entry in enumerate(self.indices[row][:count].tolist()):
                if entry >= 0:
                    yield row, place, slice(entry * size, (entry + 1) * size)

    @functools.cached_property
    def seen(self):
        """[batch, heads, q_len, kv_len]"""
        seen = np.zeros((*self.indices.shape[:3], self.k.shape[1]), np.int16)
        for row, _, keys in self.entries():
            seen[row][keys] += 1
        return (seen.swapaxes(1, 2) * self.visible).repeat(self.q.shape[2] // seen.shape[2], axis=1)

    def reference(self, plain):
        k = np.broadcast_to(self.k, (len(self.q), *self.k.shape[1:]))
        v = k[..., : self.options["v_dim"]] if self.v is None else np.broadcast_to(self.v, (len(k), *self.v.shape[1:]))
        given = {"d_out": self.d_out, "d_lse": self.d_lse, "sinks": self.sinks, "scale": self.options["scale"]}
        results = reference(self.q, k, v, self.seen, plain=plain, **given)
        if self.v is None:
            results["dk"][..., : v.shape[-1]] += results.pop("dv")
        for name in {"dk", "dv"} & results.keys():
            total = results[name].sum(0, keepdims=True) if len(self.k) == 1 else results[name]
            results[name] = total.astype(self.q.dtype).astype(np.float32) if plain else total
        return results

    @functools.cached_property
    def references(self):
        return self.reference(False), self.reference(True)

    def weights(self):
        (batch, q_len, heads, dim), lists = self.q.shape, self.indices.shape[2]
        q, k = (x.astype(np.float64).swapaxes(1, 2) for x in (self.q, self.k))
        scale = dim**-0.5 if self.options["scale"] is None else self.options["scale"]
        logits = q @ k.repeat(heads // k.shape[1], axis=1).mT * scale
        p = np.exp(np.where(self.seen > 0, logits - self.references[0]["lse"][..., None], -np.inf))
        of_list = p.reshape(batch, lists, heads // lists, q_len, -1).sum(2).swapaxes(1, 2)
        weights = np.zeros((batch, q_len, self.indices.shape[3]))
        for row, place, keys in self.entries():
            weights[(*row[:2], place)] += of_list[row][keys].sum()
        return weights

    def operands(self):
        """With NaN in every key that no query sees."""
        seen = self.seen.any(2).reshape(len(self.q), self.k.shape[2], -1, self.k.shape[1]).any(2).swapaxes(1, 2)
        seen = (seen.any(0, keepdims=True) if len(self.k) == 1 else seen)[..., None]
        k, v = (x if x is None else np.where(seen, x, np.array(np.nan, x.dtype)) for x in (self.k, self.v))
        return {"q": self.q, "k": k, "v": v, "indices": self.indices, "counts": self.counts, "sinks": self.sinks}

    def assert_accurate(self, results):
        if "weights" in results:
            np.testing.assert_allclose(results["weights"], self.weights(), rtol=1e-3, atol=1e-5, err_msg=str(self))
        assert_accurate(self, {name: x for name, x in results.items() if name != "weights"})


def random_case(seed, **fixed):
    """Any choice below can be fixed by its name. Wild lists have duplicates, bad indices and bad counts."""
    rng = np.random.default_rng(seed)

    def pick(name, *values):
        return fixed.pop(name, values[rng.integers(len(values))])

    def normal(*shape):
        return rng.standard_normal(shape, np.float32).astype(dtype)

    dtype = pick("dtype", "bfloat16", "float16")
    batch = pick("batch", 1, 2, 3)
    kv_batch = 1 if pick("shares_keys", False, True) else batch
    heads, kv_heads = pick("heads", (1, 1), (6, 2), (16, 1), (40, 2), (70, 1))
    has_v = pick("has_v", True, True, False)
    dim, v_dim = pick("dims", (64, 64), (72, 40), (192, 128), (128, 128), (8, 8), (328, 320))
    block_size = pick("block_size", 1, 1, 3, 16, 64)
    causal = pick("causal", False, False, True, "top_left", "bottom_right")
    q_len = pick("q_len", 1, 9, 40)
    kv_len = pick("kv_len", 50, 129, 300)
    kv_len = q_len if causal is True else kv_len
    blocks = -(-kv_len // block_size)
    top_k = pick("top_k", *(-(-keys // block_size) for keys in (5, 64, 100, 260)))
    shape = (batch, q_len, pick("list_heads", 1, kv_heads), top_k)
    indices = rng.integers(0, max(blocks, 1), shape)
    counts = rng.integers(top_k // 2, top_k + 1, shape[:3]) if pick("has_counts", False, True) else None
    if pick("wild", False, True):
        junk = rng.choice([-1, blocks, blocks + 1, 2**26, 2**29, INT32_MIN, INT32_MAX], shape)
        is_padding = np.arange(top_k) >= rng.integers(0, 3 * top_k + 1, (*shape[:3], 1))
        indices = np.where(is_padding | (rng.random(shape) < 0.2), junk, indices)
        if counts is not None:
            odd = rng.choice([0, -1, top_k + 1, INT32_MIN, INT32_MAX], counts.shape)
            counts = np.where(rng.random(counts.shape) < 0.25, odd, counts)
    case = Case(
        q=normal(batch, q_len, heads, dim),
        k=normal(kv_batch, kv_len, kv_heads, dim),
        v=normal(kv_batch, kv_len, kv_heads, v_dim) if has_v else None,
        indices=indices.astype(np.int32),
        counts=None if counts is None else counts.astype(np.int32),
        sinks=rng.normal(2, 3, heads).astype(np.float32) if pick("sinks", False, True) else None,
        d_out=normal(batch, q_len, heads, v_dim),
        d_lse=rng.standard_normal((batch, heads, q_len), np.float32) if pick("d_lse", False, True) else None,
        options={"block_size": block_size, "v_dim": None if has_v else v_dim, "causal": causal},
    )
    case.options["scale"] = pick("scale", None, None, None, 0.25, -0.1)
    assert not fixed, f"there is no such choice: {fixed}"
    return case


def check(case, **keywords):
    """Every result and gradient, under `jax.jit` on the default device."""

    def run(operands, d_out, d_lse):
        def attend(floats):
            given = operands | floats | case.options | keywords
            out, lse, weights = cb.gather_attention(**given, return_lse=True, return_weights=True)
            return (out, None if d_lse is None else lse), {"out": out, "lse": lse, "weights": weights}

        floats = {name: operands[name] for name in GRADIENTS if operands[name] is not None}
        _, pull_back, results = jax.vjp(attend, floats, has_aux=True)
        return results | {GRADIENTS[name]: x for name, x in pull_back((d_out, d_lse))[0].items()}

    case.assert_accurate(jax.device_get(jax.jit(run)(case.operands(), case.d_out, case.d_lse)))


def check_with_numpy(case, backend=None, config=None, backward=True, weights=True):
    """The same with no framework, which is quicker."""
    operands, keywords = case.operands(), {"backend": backend, "config": config}
    found = cb.gather_attention(**operands, **case.options, **keywords, return_lse=True, return_weights=weights)
    results = dict(zip(("out", "lse", "weights"), found, strict=False))
    if backward:
        saved = {"out": results["out"], "lse": results["lse"], "d_out": case.d_out, "d_lse": case.d_lse}
        gradients = LibraryOp("gather_attention.backward")(operands | saved, case.options, **keywords)
        results |= zip((d for name, d in GRADIENTS.items() if operands[name] is not None), gradients, strict=True)
        if case.sinks is not None:
            results["d_sinks"] = results["d_sinks"].sum(0)
    case.assert_accurate(results)
