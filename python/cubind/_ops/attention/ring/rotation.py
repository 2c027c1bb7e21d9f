"""Ring attention in which the keys travel around the whole ring. Both passes keep their sums in fp32."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cubind._adapters.jax import ADAPTER
from cubind._adapters.jax.mesh_types import vary_alike
from cubind._base.spec import Array
from cubind._op.library import LibraryOp
from cubind._ops.attention.block_mask import BlockMask
from cubind._ops.attention.merging import merge
from cubind._ops.attention.ring.schedule import Pair, Ring

Operands = dict[str, Array]
"""By the names that the attention ops give them."""

_FORWARD = LibraryOp("attention")
_BACKWARD = LibraryOp("attention.backward")


def attend_around_ring(
    ring: Ring, q: Array, k: Array, v: Array, mask: BlockMask | None, token_axis: int, options: dict[str, Any]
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
    attributes = {name: options[name] for name in ("scale", "softcap", "layout", "deterministic")}
    attributes["block_size"] = mask and mask.block_size
    passes = _Passes(ring, token_axis == 2, attributes, options["backend"], options["config"])
    out, lse = ADAPTER.with_gradient(passes.forward, passes.saving_forward, passes.backward)(rows, keys, whole)
    out = ring.to_shard(out, token_axis)
    return (out, ring.to_shard(lse, 2)) if options["return_lse"] else out


@dataclasses.dataclass(frozen=True)
class _Passes:
    """`rows` go with the queries and stay, `keys` travel, and `whole` describes the entire sequence."""

    ring: Ring
    heads_first: bool
    attributes: Mapping[str, Any]
    backend: str | None
    config: Mapping[str, Any] | None

    def forward(self, rows: Operands, keys: Operands, whole: Operands) -> tuple[Array, Array]:
        def visit(step: Any, keys: Operands, state: tuple[Array, Array]) -> tuple[Array, Array]:
            outs, lses = state
            for pair in self.ring.pairs(step):
                at = pair[0]
                new_out, new_lse = self._call(_FORWARD, rows, keys, whole, step, pair)
                out, lse = merge((outs[at], lses[at]), (new_out, new_lse), self.heads_first)
                outs, lses = _put(outs, at, out), _put(lses, at, lse)
            return outs, lses

        out, lse = self._diagonals(_FORWARD, rows, keys, whole)
        out, lse = self.ring.visit_others(visit, keys, visit(0, keys, (out, lse)))
        return out.astype(rows["q"].dtype), lse

    def saving_forward(self, *groups: Operands) -> tuple[Any, Any]:
        results = self.forward(*groups)
        return results, (groups, results)

    def backward(self, residuals: Any, cotangents: tuple[Array, Array]) -> tuple[Operands, ...]:
        """With the final out and lse among the rows, the pairs' gradients just add up."""
        groups, results = residuals
        rows, keys, whole = groups
        rows = rows | dict(zip(("out", "lse", "d_out", "d_lse"), (*results, *cotangents), strict=True))

        def add_pairs(step: Any, keys: Operands, sums: list[Array]) -> list[Array]:
            for pair in self.ring.pairs(step):
                parts = zip(sums, (*pair, pair[1]), self._call(_BACKWARD, rows, keys, whole, step, pair), strict=True)
                sums = [_put(total, at, total[at] + part) for total, at, part in parts]
            return sums

        def visit(step: Any, keys: Operands, sums: list[Array]) -> list[Array]:
            # dk and dv follow their keys one step behind, so that they too travel while the kernels run.
            return add_pairs(step, keys, [sums[0], *self.ring.pass_on(sums[1:])])

        dq, dk, dv, *d_sinks = self._diagonals(_BACKWARD, rows, keys, whole)
        sums = self.ring.visit_others(visit, keys, add_pairs(0, keys, [dq, dk, dv]))
        dq, dk, dv = (total.astype(rows["q"].dtype) for total in sums)
        dk, dv = self.ring.pass_on((dk, dv))
        gradients = {"q": dq, "k": dk, "v": dv, "sinks": d_sinks[0].sum(axis=(0, 1)) if d_sinks else None}
        return tuple({name: gradients.get(name) for name in group} for group in groups)

    def _diagonals(self, op: LibraryOp, rows: Operands, keys: Operands, whole: Operands) -> list[Array]:
        """Each piece with itself. This meets every query once, so it is where the sinks come in."""
        results = [self._call(op, rows, keys, whole, 0, (at, at), diagonal=True) for at in range(self.ring.pieces)]
        return [jnp.stack(pieces).astype(jnp.float32) for pieces in zip(*results, strict=True)]

    def _call(
        self,
        op: LibraryOp,
        rows: Operands,
        keys: Operands,
        whole: Operands,
        step: Any,
        pair: Pair,
        diagonal: bool = False,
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
        attributes = {**self.attributes, "causal": diagonal and ring.causal}
        if op is _BACKWARD and ADAPTER.wants_determinism():
            attributes["deterministic"] = True
        return op(operands, attributes, self.backend, self.config)


def _put(pieces: Array, at: Any, piece: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(pieces, piece, at, 0)
