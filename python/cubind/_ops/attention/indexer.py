"""The indexer, by which a model chooses each query's keys."""

from __future__ import annotations

from cubind._base.spec import Array
from cubind._op.entry import entry_with
from cubind._op.library import LibraryOp
from cubind._ops.operand_types import to_float32, to_int32

_TOP_K = LibraryOp("index_top_k", "indices have no gradient; train the indexer through cubind.index_scores")
_SCORES = LibraryOp("index_scores")


@entry_with(autocast=("q", "k"))
def index_top_k(
    q: Array,
    k: Array,
    weights: Array,
    top_k: int,
    *,
    starts: Array | None = None,
    ends: Array | None = None,
    backend: str | None = None,
) -> Array:
    """Each query's keys with the highest scores, as `gather_attention` takes them.

    The score of query t and key s is the sum over h of weights[t, h] * relu(q[t, h] · k[s]), in float32. Selection is
    exact: a tie goes to the earlier key, and NaN ranks highest. No q_len x kv_len matrix is stored.

    Args:
        q: [batch, q_len, heads, dim]; bfloat16 or float16, and on the CPU also float32. A GPU takes up to 64 heads,
            and a dim that is a multiple of 8 up to 128.
        k: [batch, kv_len, dim].
        weights: Floats [batch, q_len, heads], of either sign.
        top_k: How many keys each query takes.
        starts: Integers [batch, q_len], clamped to 0..kv_len: each query's first candidate. The default is 0.
        ends: Likewise, one past its last. The default is kv_len; t + 1 is causal.
        backend: "tuned", "portable" or "cpu". One that is named never falls back.

    Returns:
        int32 [batch, q_len, top_k]. Each list rises, and is padded with -1 if there are too few candidates.
    """
    operands = {"q": q, "k": k, "weights": to_float32(weights), "starts": to_int32(starts), "ends": to_int32(ends)}
    return _TOP_K(operands, {"top_k": top_k}, backend)[0]


@entry_with(autocast=("q", "k"))
def index_scores(q: Array, k: Array, weights: Array, indices: Array, *, backend: str | None = None) -> Array:
    """The scores of `index_top_k` at the listed keys, with gradients for q, k and weights.

    Args:
        q: As in `index_top_k`, like k, weights and backend.
        indices: Integers [batch, q_len, top_k], in any order. An entry out of range scores -inf, and its cotangent is
            ignored.

    Returns:
        float32 [batch, q_len, top_k].
    """
    operands = {"q": q, "k": k, "weights": to_float32(weights), "indices": to_int32(indices)}
    return _SCORES.with_gradient(operands, {"deterministic": False}, backend)[0]
