"""Ring attention with a window, by a halo exchange: a device fetches the keys in its reach, and calls `attention` once.

That call sees a frame of the sequence: the device's shard, and a halo on each side. The kernels put the diagonal at
the first query and the first key, so the queries get the left halo too, as rows whose results are dropped. A frame
that would start before the sequence starts with it instead.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from cubind._base.spec import Array
from cubind._ops.attention.block_mask import BlockMask
from cubind._ops.attention.mods import Mods
from cubind._ops.attention.ring.schedule import Ring, key_columns
from cubind._ops.attention.sparse import attend_with


@dataclasses.dataclass(frozen=True)
class _Frame:
    ring: Ring
    left: int
    right: int
    """The halos, in tokens. They are whole blocks."""

    @property
    def shard_start(self) -> Array:
        return jax.lax.axis_index(self.ring.axis_name) * self.ring.kv_len

    @property
    def start(self) -> Array:
        return jnp.maximum(self.shard_start - self.left, 0)

    @property
    def offset(self) -> Array:
        """Of the shard in the frame."""
        return self.shard_start - self.start

    def keys(self, shard: Array, axis: int) -> Array:
        """What came around the ends of the ring is last."""
        length = self.ring.kv_len
        parts = [shard]
        for hops, done in enumerate(range(0, self.left, length), 1):
            last = jax.lax.slice_in_dim(shard, max(length - self.left + done, 0), length, axis=axis)
            parts.insert(0, self.ring.pass_on(last, hops))
        for hops, done in enumerate(range(0, self.right, length), 1):
            first = jax.lax.slice_in_dim(shard, 0, min(self.right - done, length), axis=axis)
            parts.append(self.ring.pass_on(first, -hops))
        return jnp.roll(jnp.concatenate(parts, axis), self.offset - self.left, axis)

    def rows(self, shard: Array, axis: int, tokens_each: int = 1) -> Array:
        widths = [(self.left // tokens_each if at == axis else 0, 0) for at in range(shard.ndim)]
        return jnp.roll(jnp.pad(shard, widths), (self.offset - self.left) // tokens_each, axis)

    def own_rows(self, rows: Array, axis: int) -> Array:
        return jax.lax.dynamic_slice_in_dim(rows, self.offset, self.ring.kv_len, axis)

    def mask(self, mask: BlockMask) -> BlockMask:
        block, sizes = self.ring.block, mask.kv_block_sizes
        if sizes is not None:
            blocks = (self.left + self.ring.kv_len + self.right) // block
            sizes = jnp.pad(sizes, [(0, 0)] * (sizes.ndim - 1) + [(0, blocks)])
            sizes = jax.lax.dynamic_slice_in_dim(sizes, self.start // block, blocks, axis=-1)
        indices = self.rows(mask.indices - self.start // block, 2, block)
        return BlockMask(indices, self.rows(mask.counts, 2, block), block, sizes)

    def bias(self, bias: Array) -> Array:
        bias = self.rows(bias, 2) if bias.shape[2] > 1 else bias
        return key_columns(bias, self.start, self.left + self.ring.kv_len + self.right)

    def lengths(self, kv_lengths: Array | None, batch: int) -> Array:
        end = jnp.minimum(self.shard_start + self.ring.kv_len + self.right, self.ring.size * self.ring.kv_len)
        return (jnp.full(batch, end) if kv_lengths is None else jnp.clip(kv_lengths, self.start, end)) - self.start


def attend_in_window(
    ring: Ring,
    mods: Mods,
    q: Array,
    k: Array,
    v: Array,
    mask: BlockMask | None,
    token_axis: int,
    options: dict[str, Any],
) -> Any:
    """The window has a bound on each side, and queries and keys are equally many."""

    def halo(reach: int) -> int:
        return min(-(-int(reach) // ring.block) * ring.block, (ring.size - 1) * ring.kv_len)

    left, right = options["window"]
    frame = _Frame(ring, halo(left), 0 if ring.causal else halo(right))
    rules = {"kv_lengths": frame.lengths(options["kv_lengths"], q.shape[0]), "return_lse": True}
    if options["segment_ids"] is not None:
        q_ids, kv_ids = options["segment_ids"]
        rules["segment_ids"] = frame.rows(q_ids, 1), frame.keys(kv_ids, 1)
    arrays = frame.rows(q, token_axis), frame.keys(k, token_axis), frame.keys(v, token_axis)
    if mods.score_mod or options["return_max_logit"]:
        mods = mods.only_queries(frame.shard_start, frame.shard_start + ring.kv_len)
    if mods:
        bias = None if mods.bias is None else frame.bias(mods.bias)
        mods = dataclasses.replace(mods, bias=bias, origin=jnp.full(2, frame.start, jnp.int32))
    out, lse, *max_logit = attend_with(mods, *arrays, mask and frame.mask(mask), **options | rules)
    return frame.own_rows(out, token_axis), frame.own_rows(lse, 2), *max_logit
