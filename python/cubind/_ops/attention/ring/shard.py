"""One device's call of ring attention: its checks, and the choice between rotating the keys and a halo exchange."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from cubind._adapters import frameworks
from cubind._adapters.adapter import Adapter
from cubind._adapters.jax.mesh_types import vary_alike
from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import Array
from cubind._op.library import spelling
from cubind._ops.attention.block_mask import BlockMask
from cubind._ops.attention.masking import Part, attend_in_parts, parts_of, segment_id_pair, window_sides
from cubind._ops.attention.mods import KEYWORDS, Mods, broadcasts
from cubind._ops.attention.ring.halo import attend_in_window
from cubind._ops.attention.ring.rotation import attend_around_ring
from cubind._ops.attention.ring.schedule import Ring
from cubind._ops.attention.sparse import attend_with, attention, finish
from cubind._ops.operand_types import to_float32, to_int32, to_segment_ids

_OP = "ring_attention"


def attend(q: Array, k: Array, v: Array, mask: BlockMask | None, axis_name: Hashable, **options: Any) -> Any:
    size = _ring_size(axis_name)
    mods = Mods.of(_OP, q, *(options.pop(name) for name in KEYWORDS))
    _check_shard(q, k, v, mask, options)
    adapter = frameworks.load("jax")
    heads_first = spelling(options["layout"]) == "bhsd"
    q_len, kv_len = (size * array.shape[2 if heads_first else 1] for array in (q, k))
    sizes = q.shape[0], q.shape[1 if heads_first else 2], q_len, kv_len
    mods = dataclasses.replace(mods.with_mask(_OP, mask, sizes), whole_blocks=None)
    _check_bias(mods.bias, (*sizes[:2], q_len // size, kv_len))
    options |= {"kv_lengths": to_int32(options["kv_lengths"]), "sinks": to_float32(options["sinks"])}
    if options["segment_ids"] is not None:
        options["segment_ids"] = _segment_ids(adapter, q, axis_name, *segment_id_pair(_OP, options["segment_ids"]))
    call = Part(mask, options["causal"], window_sides(_OP, options["window"]), options["align"])
    # A device has only its own rows of the lists, so a rule's lists cannot be made anew for other lengths.
    parts = parts_of(_OP, adapter, q, call, (q_len, kv_len), None if mask and mask._rule else options["kv_lengths"])
    maxima: list[Array] = []

    def attend_part(part: Part, sinks: Array | None, needs_lse: bool) -> Any:
        window = part.window
        if window != call.window:  # The mask's window may leave a side open, and then reaches every device.
            window = (kv_len if window[0] is None else window[0], kv_len if window[1] is None else window[1])
            window = call.window if part.causal and part.window[0] is None else window
        own = {"causal": part.causal, "window": window, "align": part.align, "sinks": sinks, "return_lse": needs_lse}
        results = _attend(mods, q, k, v, part.mask, axis_name, heads_first, options | own)
        maxima.extend(jax.lax.pmax(jax.lax.stop_gradient(each), axis_name) for each in results[2:])
        return results[:2]

    result = attend_in_parts(attend_part, parts, options["sinks"], options["return_lse"], heads_first)
    return finish(jnp, mask, result if options["return_lse"] else (result,), maxima)


def _check_bias(bias: Array | None, sizes: tuple[int, ...]) -> None:
    if bias is not None and not broadcasts(bias.shape, sizes):
        raise InvalidArgument(
            f"{_OP}: bias has shape {bias.shape}; it must broadcast to {sizes}: this device's queries, and all keys"
        )


def _segment_ids(adapter: Adapter, q: Array, axis_name: Hashable, q_ids: Array, kv_ids: Array) -> tuple[Array, Array]:
    """Ids of 64 bits are numbered anew, and every device has to number them alike."""
    if not any(isinstance(ids, jax.Array) and ids.dtype.itemsize == 8 for ids in (q_ids, kv_ids)):
        return to_segment_ids(_OP, adapter, q, q_ids, kv_ids)
    device = jax.lax.axis_index(axis_name)
    shards = vary_alike((jnp.asarray(q_ids), jnp.asarray(kv_ids), device))[:2]
    whole = to_segment_ids(_OP, adapter, q, *(jax.lax.all_gather(ids, axis_name, axis=1, tiled=True) for ids in shards))
    q_ids, kv_ids = (
        jax.lax.dynamic_slice_in_dim(ids, device * shard.shape[1], shard.shape[1], axis=1)
        for ids, shard in zip(whole, shards, strict=True)
    )
    return q_ids, kv_ids


def _attend(
    mods: Mods,
    q: Array,
    k: Array,
    v: Array,
    mask: BlockMask | None,
    axis_name: Hashable,
    heads_first: bool,
    options: dict[str, Any],
) -> Any:
    """The mask is bare lists. It gives out, a place for lse and, if that is asked for, max_logit."""
    size, token_axis = _ring_size(axis_name), 2 if heads_first else 1
    ring = Ring(axis_name, size, bool(options["causal"]), k.shape[token_axis], int(mask.block_size) if mask else 1)
    _check_ring(ring, q.shape[token_axis], mask)
    has_window = _check_diagonal(ring, q.shape[token_axis], options)
    options |= {"causal": ring.causal, "align": "top_left", "q_offsets": None, "kv_offsets": None}
    if size == 1:
        return attend_with(mods, q, k, v, mask, **options | {"return_lse": True})
    return (attend_in_window if has_window else attend_around_ring)(ring, mods, q, k, v, mask, token_axis, options)


def _ring_size(axis_name: Hashable) -> int:
    if isinstance(axis_name, tuple) or not isinstance(axis_name, Hashable):
        raise InvalidArgument(f"{_OP}: axis_name is {axis_name!r:.80}; name the one axis that splits the sequence")
    try:
        return jax.lax.axis_size(axis_name)
    except NameError:
        raise InvalidArgument(
            f"{_OP}: axis_name is {axis_name!r:.80}, but no such axis is mapped here; call it inside jax.shard_map, "
            "with the sequence split over that axis"
        ) from None


def _check_shard(q: Array, k: Array, v: Array, mask: Any, options: dict[str, Any]) -> None:
    """A shard must be a valid call of `attention`, but for what covers the whole sequence."""
    if isinstance(mask, BlockMask):
        mask = BlockMask(mask.indices, mask.counts, mask.block_size)
    if options["align"] is None and not isinstance(options["causal"], str):
        options = {**options, "align": "top_left"}  # Unequal lengths get the ring's own message.
    try:
        jax.eval_shape(lambda: attention(q, k, v, mask, **options))
    except (InvalidArgument, Unsupported) as error:
        raise type(error)(f"{_OP}: on each device's shard, {str(error).removeprefix('attention: ')}") from None


def _check_ring(ring: Ring, q_len: int, mask: BlockMask | None) -> None:
    if not isinstance(ring.kv_len, int) or not isinstance(q_len, int):
        raise InvalidArgument(f"{_OP}: a shard has q_len={q_len} and kv_len={ring.kv_len}; they cannot be symbolic")
    if ring.size * ring.kv_len >= 1 << 30:
        raise InvalidArgument(f"{_OP}: the sequence has {ring.size * ring.kv_len} keys; it must stay below 2^30")
    if ring.size > 1 and (q_len % ring.block or ring.kv_len % ring.block):
        raise InvalidArgument(
            f"{_OP}: a shard has q_len={q_len} and kv_len={ring.kv_len}, so blocks of {ring.block} would straddle "
            f"devices; pad the sequence to a multiple of {ring.size * ring.block}, and pass kv_lengths"
        )
    blocks = ring.size * -(-ring.kv_len // ring.block)
    if mask and mask.kv_block_sizes is not None and (shape := jnp.shape(mask.kv_block_sizes))[-1:] != (blocks,):
        raise InvalidArgument(
            f"{_OP}: kv_block_sizes has shape {shape}, but the whole sequence has {blocks} KV blocks; give every "
            "device all of it, with P() as its entry of in_specs"
        )


def _check_diagonal(ring: Ring, q_len: int, options: dict[str, Any]) -> bool:
    """True if there is a window. The kernels fix a diagonal while tracing, so it must be the same on every device."""
    causal, window = options["causal"], options["window"]
    left, right = window or (None, None)
    has_window = left is not None or (right is not None and not causal)
    if (causal or has_window) and q_len != ring.kv_len:
        raise InvalidArgument(
            f"{_OP}: causal is {causal!r} and window is {window}, but a shard has q_len={q_len} and "
            f"kv_len={ring.kv_len}; on a ring both need equal lengths, so pad the queries to the keys' positions"
        )
    if (causal or has_window) and options["align"] == "bottom_right" and options["kv_lengths"] is not None:
        raise InvalidArgument(
            f'{_OP}: the call is aligned "bottom_right", so kv_lengths would move the diagonal; pass "top_left", with '
            "each query at the position of its own key"
        )
    if has_window and (left is None or (right is None and not causal)):
        raise InvalidArgument(
            f"{_OP}: window is {window}, and a device holds every key within reach; bound both sides, "
            "or pass causal=True"
        )
    return has_window
