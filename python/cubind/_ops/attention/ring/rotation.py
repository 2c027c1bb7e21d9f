"""Ring attention in which the keys travel around the whole ring. Both passes keep their sums in fp32."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cubind._adapters.jax import ADAPTER
from cubind._adapters.jax.mesh_types import vary_alike
from cubind._base.spec import Array
from cubind._op.library import LibraryOp
from cubind._ops.attention.block_mask import BlockMask
from cubind._ops.attention.masking import mask_operands
from cubind._ops.attention.merging import merge
from cubind._ops.attention.mods import Mods
from cubind._ops.attention.ring.schedule import Pair, Ring, key_columns

Operands = dict[str, Array]
"""By the names that the attention ops give them."""

_FORWARD = LibraryOp("attention")
_BACKWARD = LibraryOp("attention.backward")


def attend_around_ring(
    ring: Ring,
    mods: Mods,
    q: Array,
    k: Array,
    v: Array,
    mask: BlockMask | None,
    token_axis: int,
    options: dict[str, Any],
) -> Any:
    q_ids, kv_ids = options["segment_ids"] or (None, None)
    device = jax.lax.axis_index(ring.axis_name)

    def in_pieces(**arrays: tuple[Array | None, int]) -> Operands:
        return {
            name: ring.to_pieces(vary_alike((jnp.asarray(array), device))[0], axis)
            for name, (array, axis) in arrays.items()
            if array is not None
        }

    indices, counts, sizes = (mask.indices, mask.counts, mask.kv_block_sizes) if mask else (None, None, None)
    rows = in_pieces(q=(q, token_axis), indices=(indices, 2), counts=(counts, 2), q_segment_ids=(q_ids, 1))
    keys = in_pieces(k=(k, token_axis), v=(v, token_axis), kv_segment_ids=(kv_ids, 1))
    whole = {"kv_block_sizes": sizes, "kv_lengths": options["kv_lengths"], "sinks": options["sinks"]}
    whole = {name: jnp.asarray(array) for name, array in whole.items() if array is not None}
    if mods.bias is not None:
        bias = jnp.asarray(mods.bias)
        pieces = in_pieces(bias=(bias, 2))["bias"] if bias.shape[2] > 1 else jnp.stack([bias] * ring.pieces)
        mods = dataclasses.replace(mods, bias=pieces)
    attributes = {name: options[name] for name in ("scale", "softcap", "layout", "deterministic")}
    attributes |= {"block_size": mask and mask.block_size, "return_max_logit": options["return_max_logit"] or None}
    passes = _Passes(ring, token_axis == 2, attributes, options["backend"], options["config"])
    attend = ADAPTER.with_gradient(passes.forward, passes.saving_forward, passes.backward, selective=bool(mods))
    out, lse, *max_logit = attend(rows, keys, whole, mods)
    return ring.to_shard(out, token_axis), ring.to_shard(lse, 2) if options["return_lse"] else None, *max_logit


@dataclasses.dataclass(frozen=True)
class _Passes:
    """`rows` go with the queries and stay, `keys` travel, and `whole` describes the entire sequence. So do `mods`, but
    their bias is in pieces, like the rows."""

    ring: Ring
    heads_first: bool
    attributes: Mapping[str, Any]
    backend: str | None
    config: Mapping[str, Any] | None

    def forward(self, rows: Operands, keys: Operands, whole: Operands, mods: Mods) -> tuple[Array, ...]:
        call = functools.partial(self._call, _FORWARD, rows, whole, mods)

        def visit(step: Any, keys: Operands, state: tuple[Array, ...]) -> tuple[Array, ...]:
            outs, lses, *maxima = state
            for pair in self.ring.pairs(step):
                at = pair[0]
                new_out, new_lse, *new_maxima = call(keys, step, pair)
                out, lse = merge((outs[at], lses[at]), (new_out, new_lse), self.heads_first)
                outs, lses = _put(outs, at, out), _put(lses, at, lse)
                maxima = list(map(jnp.maximum, maxima, new_maxima))
            return outs, lses, *maxima

        out, lse, *maxima = _stacked(self._diagonals(call, keys))
        first = visit(0, keys, (out, lse, *(each.max(0) for each in maxima)))
        out, *others = self.ring.visit_others(visit, keys, first)
        return out.astype(rows["q"].dtype), *others

    def saving_forward(self, *groups: Any) -> tuple[Any, Any]:
        results = self.forward(*groups)
        return results, (groups, results[:2])

    def backward(self, residuals: Any, cotangents: tuple[Array, ...], needed: Sequence[bool] = ()) -> tuple[Any, ...]:
        """With the final out and lse among the rows, the pairs' gradients just add up."""
        groups, results = residuals
        rows, keys, whole, mods = groups
        rows = rows | dict(zip(("out", "lse", "d_out", "d_lse"), (*results, *cotangents[:2]), strict=True))
        is_needed = jax.tree.unflatten(jax.tree.structure(groups), needed)[3].operands() if mods else {}
        learned = {name: 1 << bit for bit, name in enumerate(mods.learned()) if is_needed.get(name)}
        call = functools.partial(self._call, _BACKWARD, rows, whole, mods, gradients=sum(learned.values()) or None)

        def add_learned(step: Any, pair: Pair, sums: Operands, parts: list[Array]) -> Operands:
            named = zip(learned, parts[len(parts) - len(learned) :], strict=True)
            return {name: self._add(name, sums[name], part, step, pair) for name, part in named}

        def add_pairs(step: Any, keys: Operands, sums: list[Array], of_mods: Operands) -> tuple[list[Array], Operands]:
            for pair in self.ring.pairs(step):
                parts = call(keys, step, pair)
                triples = zip(sums, (*pair, pair[1]), parts[:3], strict=True)
                sums = [_put(total, at, total[at] + part) for total, at, part in triples]
                of_mods = add_learned(step, pair, of_mods, parts)
            return sums, of_mods

        def visit(step: Any, keys: Operands, state: Any) -> tuple[list[Array], Operands]:
            # dk and dv follow their keys one step behind, so that they too travel while the kernels run.
            return add_pairs(step, keys, [state[0][0], *self.ring.pass_on(state[0][1:])], state[1])

        diagonals = self._diagonals(call, keys)
        dq, dk, dv, *d_sinks = _stacked([parts[: len(parts) - len(learned)] for parts in diagonals])
        of_mods = {name: jnp.zeros_like(mods.operands()[name], jnp.float32) for name in learned}
        for at, parts in enumerate(diagonals):
            of_mods = add_learned(0, (at, at), of_mods, parts)
        sums, of_mods = self.ring.visit_others(visit, keys, add_pairs(0, keys, [dq, dk, dv], of_mods))
        dq, dk, dv = (total.astype(rows["q"].dtype) for total in sums)
        dk, dv = self.ring.pass_on((dk, dv))
        gradients = {"q": dq, "k": dk, "v": dv, "sinks": d_sinks[0].sum(axis=(0, 1)) if d_sinks else None}
        return *({name: gradients.get(name) for name in group} for group in groups[:3]), mods.gradient(of_mods)

    def _add(self, name: str, total: Array, part: Array, step: Any, pair: Pair) -> Array:
        """What one pair gives to the gradient of an array of the mods."""
        if name != "bias":
            return total + part
        piece = total[pair[0]]
        if piece.shape[-1] == 1:
            return _put(total, pair[0], piece + part)
        columns = self.ring.extent(step, pair[1])[0] + jnp.arange(part.shape[-1], dtype=jnp.int32)
        return _put(total, pair[0], piece.at[..., columns].add(part, mode="drop"))

    def _diagonals(self, call: Callable[..., list[Array]], keys: Operands) -> list[list[Array]]:
        """Each piece with itself. This meets every query once, so it is where the sinks come in."""
        return [call(keys, 0, (at, at), diagonal=True) for at in range(self.ring.pieces)]

    def _call(
        self,
        op: LibraryOp,
        rows: Operands,
        whole: Operands,
        mods: Mods,
        keys: Operands,
        step: Any,
        pair: Pair,
        diagonal: bool = False,
        gradients: int | None = None,
    ) -> list[Array]:
        ring = self.ring
        operands = {name: x[at] for group, at in zip((rows, keys), pair, strict=True) for name, x in group.items()}
        start, length = ring.extent(step, pair[1])
        if "indices" in rows:
            # The blocks of other pieces fall out of range, where the op skips them.
            operands["indices"] -= start // ring.block
        if "kv_block_sizes" in whole:
            sizes = whole["kv_block_sizes"]
            sizes = jnp.pad(sizes, [(0, 0)] * (sizes.ndim - 1) + [(0, int(ring.padded))])
            blocks = ring.piece_len // ring.block
            operands["kv_block_sizes"] = jax.lax.dynamic_slice_in_dim(sizes, start // ring.block, blocks, axis=-1)
        if "kv_lengths" in whole:
            operands["kv_lengths"] = jnp.clip(whole["kv_lengths"], start, start + length) - start
        elif ring.padded:
            operands["kv_lengths"] = jnp.full(operands["q"].shape[:1], length)
        if diagonal:
            operands["sinks"] = whole.get("sinks")
        attributes = {**self.attributes, "causal": diagonal and ring.causal, "gradients": gradients}
        if mods or (ring.padded and attributes["return_max_logit"]):
            operands, own = self._with_mods(operands, mods, start, pair[0])
            attributes |= own
        if op is _BACKWARD and ADAPTER.wants_determinism():
            attributes["deterministic"] = True
        return op(operands, attributes, self.backend, self.config)

    def _with_mods(
        self, operands: Operands, mods: Mods, key_start: Array, piece: Any
    ) -> tuple[Operands, dict[str, Any]]:
        """The operands of one pair's call, and the attributes to add."""
        ring, q = self.ring, operands["q"]
        tokens, heads = (2, 1) if self.heads_first else (1, 2)
        sizes = q.shape[0], q.shape[heads], q.shape[tokens], operands["k"].shape[tokens]
        first, count = ring.extent(0, piece) if ring.causal else (jax.lax.axis_index(ring.axis_name) * sizes[2], 0)
        if ring.padded:
            mods = mods.only_queries(first, first + count)
        bias = None if mods.bias is None else key_columns(mods.bias[piece], key_start, sizes[3])
        mods = dataclasses.replace(mods, bias=bias, origin=jnp.stack([first, key_start]).astype(jnp.int32))
        attributes = mods.attributes()
        if "indices" not in operands:
            mods, lists = mods.with_lists(ADAPTER, q, sizes)
            operands |= mask_operands(lists)
        return operands | mods.operands() | mods.shard_ids(ADAPTER, *sizes[:2]), attributes


def _stacked(results: list[list[Array]]) -> list[Array]:
    return [jnp.stack(pieces).astype(jnp.float32) for pieces in zip(*results, strict=True)]


def _put(pieces: Array, at: Any, piece: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(pieces, piece, at, 0)
