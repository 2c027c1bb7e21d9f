"""Attention over disjoint sets of keys, from that over each."""

from __future__ import annotations

from cubind._base.spec import Array
from cubind._op.entry import entry
from cubind._op.library import LibraryOp

_OP = LibraryOp("merge_attention")


@entry
def merge_attention(
    outs: Array, lses: Array, *, layout: str = "bshd", backend: str | None = None
) -> tuple[Array, Array]:
    """Attention over all the keys, from the results over parts that share no key. Both arguments have gradients.

    A part whose lse is -inf has no effect, whatever its out holds. If all are, the result is 0 and -inf. Count a sink
    in one part only.

    Args:
        outs: [parts, batch, q_len, heads, dim], or without the batch; bfloat16, float16 or float32.
        lses: float32 [parts, batch, heads, q_len], or without the batch.
        layout: "bhsd" if `outs` has its heads before q_len.
        backend: "tuned", "portable" or "cpu". One that is named never falls back.

    Returns:
        out and lse, each like one part.
    """
    out, lse = _OP.with_gradient({"outs": outs, "lses": lses}, {"layout": layout}, backend, outputs=2)
    return out, lse


def merge(first: tuple[Array, Array], second: tuple[Array, Array], heads_first: bool) -> tuple[Array, Array]:
    """Of two pairs of out and lse, which are not stacked. The result has the type of the first."""
    names = "outs", "lses", "more_outs", "more_lses"
    operands = {name: array[None] for name, array in zip(names, (*first, *second), strict=True)}
    out, lse = _OP.with_gradient(operands, {"layout": "bhsd" if heads_first else "bshd"}, outputs=2)
    return out, lse
