"""Which tokens each device of a ring holds, and which of them meet at each step: the zigzag schedule.

A device holds its tokens as pieces, stacked on a new first axis. Without `causal` there is one piece: its shard. With
it the sequence is 2n pieces, and each device trades its second for that of the device at the opposite end. Device d
then has pieces 2d and 2n - 1 - 2d, an early one and a late one. Of the four pairs that these make with another
device's pieces, two are wholly visible and two are wholly hidden, whichever the devices are.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from cubind._base.spec import Array

Pair = tuple[Any, Any]
"""The number of a piece of this device's queries, and that of a piece of the keys at hand."""


@dataclasses.dataclass(frozen=True)
class Ring:
    axis_name: Hashable
    size: int
    causal: bool
    kv_len: int
    """Of one shard."""
    block: int
    """A piece is a multiple of this many tokens."""

    @property
    def pieces(self) -> int:
        return 2 if self.causal else 1

    @property
    def piece_len(self) -> int:
        return -(-self.kv_len // (self.pieces * self.block)) * self.block

    @property
    def padded(self) -> bool:
        """A shard that does not halve evenly has padding at the end of its second piece."""
        return self.pieces * self.piece_len != self.kv_len

    def to_pieces(self, shard: Array, axis: int) -> Array:
        """`axis` counts tokens or blocks."""
        if not self.causal:
            return shard[None]
        length = shard.shape[axis]
        padding = length * 2 * self.piece_len // self.kv_len - length if self.padded else 0
        widths = [(0, padding if at == axis else 0) for at in range(shard.ndim)]
        kept, traded = jnp.split(jnp.pad(shard, widths), 2, axis)
        return jnp.stack([kept, self._trade(traded)])

    def to_shard(self, pieces: Array, axis: int) -> Array:
        if not self.causal:
            return pieces[0]
        whole = jnp.concatenate([pieces[0], self._trade(pieces[1])], axis)
        return jax.lax.slice_in_dim(whole, 0, self.kv_len, axis=axis)

    def extent(self, step: Any, piece: Any) -> tuple[Array, Array]:
        """Where in the sequence a piece of the keys at hand starts, and how many real tokens it has."""
        source = self._source(step)
        second_start = (self.size - 1 - source) * self.kv_len + self.piece_len
        start = jnp.where(piece == 0, source * self.kv_len, second_start)
        return start, jnp.where(piece == 0, self.piece_len, self.kv_len - self.piece_len).astype(jnp.int32)

    def pairs(self, step: Any) -> list[Pair]:
        """The pairs of a step, but for each piece with itself, which is all that needs the causal rule."""
        at_home = isinstance(step, int) and step == 0
        if not self.causal:
            return [] if at_home else [(0, 0)]
        (my_early, my_rank), (their_early, their_rank) = (self._early(self._source(at)) for at in (0, step))
        always = (1 - my_early, their_early)
        if at_home:
            return [always]
        both_early = their_rank < my_rank
        either = tuple(jnp.where(both_early, early, 1 - early) for early in (my_early, their_early))
        return [always, (either[0], either[1])]

    def pass_on(self, arrays: Any, hops: int = 1) -> Any:
        return jax.lax.ppermute(arrays, self.axis_name, [(at, (at + hops) % self.size) for at in range(self.size)])

    def visit_others(self, visit: Callable[[Any, Any, Any], Any], keys: Any, state: Any) -> Any:
        """Folds `visit(step, keys, state)` over the other devices' keys. No transfer depends on its step's visit."""

        def body(carried: tuple[Any, Any], step: Array) -> tuple[tuple[Any, Any], None]:
            keys, state = carried
            return (self.pass_on(keys), visit(step, keys, state)), None

        keys = self.pass_on(keys)
        if self.size > 2:
            keys, state = jax.lax.scan(body, (keys, state), jnp.arange(1, self.size - 1, dtype=jnp.int32))[0]
        return visit(self.size - 1, keys, state)

    def _source(self, step: Any) -> Array:
        return (jax.lax.axis_index(self.axis_name) - step) % self.size

    def _early(self, device: Array) -> tuple[Array, Array]:
        """Which of a device's pieces comes first in the sequence, and its place there."""
        kept, received = 2 * device, 2 * self.size - 1 - 2 * device
        return (received < kept).astype(jnp.int32), jnp.minimum(kept, received)

    def _trade(self, array: Array) -> Array:
        return jax.lax.ppermute(array, self.axis_name, [(at, self.size - 1 - at) for at in range(self.size)])


def key_columns(bias: Array, start: Array, count: int) -> Array:
    """Of a bias for all keys. Past their end, the last one repeats."""
    return bias if bias.shape[-1] == 1 else jnp.take(bias, start + jnp.arange(count, dtype=jnp.int32), -1, mode="clip")
