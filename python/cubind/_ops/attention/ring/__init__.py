"""Attention over a sequence that is split among devices."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from cubind._adapters import frameworks
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array
from cubind._ops.attention.block_mask import BlockMask


def ring_attention(
    q: Array,
    k: Array,
    v: Array,
    mask: BlockMask | None = None,
    *,
    axis_name: Hashable,
    causal: bool | str | None = False,
    window: tuple[int | None, int | None] | None = None,
    align: str | None = None,
    kv_lengths: Array | None = None,
    segment_ids: Array | tuple[Array, Array] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    bias: Array | None = None,
    dropout: float = 0.0,
    seed: Array | int | None = None,
    layout: str = "bshd",
    deterministic: bool = False,
    return_lse: bool = False,
    return_max_logit: bool = False,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Any:
    """Inside `jax.shard_map`, this device's part of `attention` over the whole sequence.

    Keys and values pass around the ring of devices, so that memory does not grow with its size. The arguments that
    are not listed here are those of `attention`.

    Args:
        q: This device's stretch of the sequence. k, v and segment_ids are split likewise, and so are the results.
        mask: The lists of this device's query blocks. Their indices count blocks of the whole sequence, and
            kv_block_sizes covers all of it.
        axis_name: The mesh axis over which the sequence is split.
        causal: True or "top_left"; it needs equal lengths. Every device then does the same work. "bottom_right" is the
            same rule, so it takes no kv_lengths, which would move it.
        window: It needs equal lengths, and a bound on each side that `causal` leaves open. A device then fetches and
            holds just the keys within its reach.
        kv_lengths: Integers [batch], counted in the whole sequence.
        score_mod: Its positions count in the whole sequence, as do those of `mask_mod` and of dropout. Every device
            needs all of the arrays that they capture.
        bias: The rows of this device's queries, for the keys of the whole sequence.
        return_max_logit: It is the same on every device.
    """
    arguments = dict(locals())
    if frameworks.adapter_for("ring_attention", {"q": q, "k": k, "v": v}) is not frameworks.loaded.get("jax"):
        raise InvalidArgument(f"ring_attention: q is a {type(q).__name__}; call it on JAX arrays, inside jax.shard_map")
    from cubind._ops.attention.ring import shard  # It imports JAX.

    return shard.attend(**arguments)
