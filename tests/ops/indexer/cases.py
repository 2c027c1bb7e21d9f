"""Inputs of the indexer, and its contract in NumPy."""

import dataclasses

import ml_dtypes  # noqa: F401  Gives NumPy bfloat16.
import numpy as np

import cubind as cb
from cubind._op.library import LibraryOp

INT32 = np.iinfo(np.int32)


@dataclasses.dataclass
class Case:
    q: np.ndarray
    k: np.ndarray
    weights: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    indices: np.ndarray
    d_scores: np.ndarray

    @property
    def arrays(self):
        return self.q, self.k, self.weights

    @property
    def top_k(self):
        return self.indices.shape[-1]

    def all_scores(self):
        q, k = self.q.astype(float), self.k.astype(float)
        with np.errstate(invalid="ignore"):
            return (self.weights[:, :, None] @ np.maximum(q @ k[:, None].swapaxes(2, 3), 0))[:, :, 0]

    def best(self):
        scores, lists = self.all_scores(), np.full(self.indices.shape, -1, np.int32)
        for row in np.ndindex(self.starts.shape):
            keys = np.arange(*np.clip([self.starts[row], self.ends[row]], 0, scores.shape[-1]))
            own = scores[row][keys]
            chosen = np.sort(keys[np.lexsort((-own, ~np.isnan(own)))[: self.top_k]])
            lists[row][: len(chosen)] = chosen
        return lists

    def listed(self):
        """The scores, their gradients, and for each of those the sum of its terms' sizes."""
        q, (batch, kv_len, dim) = self.q.astype(float), self.k.shape
        exists = (self.indices >= 0) & (self.indices < kv_len)
        places = np.arange(batch)[:, None, None], np.where(exists, self.indices, kv_len)
        keys = np.concatenate([self.k.astype(float), np.zeros((batch, 1, dim))], 1)[places]
        gates = (q @ keys.swapaxes(2, 3) > 0).astype(float)

        def results(q, keys, weights, d_scores):
            dots, gated = q @ keys.swapaxes(2, 3) * gates, gates * np.where(exists, d_scores, 0)[:, :, None]
            dk = np.zeros((batch, kv_len + 1, dim))
            np.add.at(dk, places, (gated * weights[..., None]).swapaxes(2, 3) @ q)
            scores = (dots * weights[..., None]).sum(2)
            return [scores, weights[..., None] * (gated @ keys), dk[:, :-1], (gated * dots).sum(3)]

        terms = q, keys, self.weights.astype(float), self.d_scores.astype(float)
        wanted = results(*terms)
        wanted[0][~exists] = -np.inf
        return wanted, results(*map(np.abs, terms))

    def assert_listed(self, results):
        """Gradients round one factor and the result to the inputs' type."""
        step = {"float32": 2**-20, "float16": 2**-9, "bfloat16": 2**-7}[self.q.dtype.name]
        names = "scores", "dq", "dk", "d_weights"
        for name, got, want, size in zip(names, results, *self.listed(), strict=False):
            got, bound = np.asarray(got).astype(float), size * (2**-18 if name == "scores" else step)
            bound += 2**-24 * (self.q.dtype == np.float16 and name in ("dq", "dk"))
            assert (got[np.isinf(want)] == -np.inf).all(), name
            assert (abs(np.where(np.isinf(want), 0, got) - np.nan_to_num(want, neginf=0)) <= bound).all(), name


def random_case(seed, batch=2, q_len=9, kv_len=150, heads=5, dim=24, top_k=20, dtype="bfloat16", d_scale=1.0):
    """Small integers make every score exact in any order of sums, and many of them ties."""
    rng = np.random.default_rng(seed)
    q, k = (rng.integers(-2, 3, shape).astype(dtype) for shape in ((batch, q_len, heads, dim), (batch, kv_len, dim)))
    weights = rng.integers(-2, 4, (batch, q_len, heads)).astype(np.float32) / 4

    def wild(low, high, shape):
        extremes = rng.choice([INT32.min, -1, kv_len, INT32.max], shape)
        return np.where(rng.random(shape) < 0.15, extremes, rng.integers(low, high + 1, shape)).astype(np.int32)

    starts, ends = wild(0, kv_len // 3, (batch, q_len)), wild(kv_len // 4, kv_len, (batch, q_len))
    indices = wild(0, kv_len, (batch, q_len, top_k))
    d_scores = np.where((indices >= 0) & (indices < kv_len), rng.standard_normal(indices.shape) * d_scale, np.nan)
    return Case(q, k, weights, starts, ends, indices, d_scores.astype(np.float32))


def check_top_k(case, backend=None, move=np.asarray):
    bounds = {"starts": move(case.starts), "ends": move(case.ends)}
    indices = cb.index_top_k(*map(move, case.arrays), case.top_k, **bounds, backend=backend)
    np.testing.assert_array_equal(indices, case.best(), strict=True)


def check_scores(case, backend=None, move=np.asarray):
    operands = dict(zip(("q", "k", "weights", "indices"), map(move, (*case.arrays, case.indices)), strict=True))
    gradients = LibraryOp("index_scores.backward")(operands | {"d_scores": move(case.d_scores)}, {}, backend)
    case.assert_listed([cb.index_scores(*operands.values(), backend=backend), *gradients])
