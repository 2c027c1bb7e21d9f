"""DeepSeek-V3.2's indexer in TFLOP/s of its causal products, beside the same in XLA."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import cubind as cb
from cubind._bench.case import OURS, Case, Contestant, Options
from cubind._bench.jax_replay import jax_replay, random_array
from cubind._tools.timer import Replay

_HEADS, _DIM = 64, 128


def cases(options: Options) -> Iterator[Case]:
    for name, tokens in {"8k": 8192, "32k": 32768}.items():
        tokens, top_k = (64, 8) if options.tiny else (tokens, 2048)
        contestants = [
            Contestant(
                way, functools.partial(_build, select, tokens, top_k), tokens**2 * _HEADS * _DIM, ours=way == OURS
            )
            for way, select in {OURS: _in_cubind, "XLA": _in_xla}.items()
        ]
        yield Case(f"top-k-{name}", contestants, "TFLOP/s", rounds=3)


def _build(select: Callable[..., Any], tokens: int, top_k: int) -> Replay:
    q, k = random_array(0, (1, tokens, _HEADS, _DIM)), random_array(1, (1, tokens, _DIM))
    weights, ends = random_array(2, (1, tokens, _HEADS), jnp.float32), jnp.arange(1, tokens + 1)[None]
    return jax_replay(functools.partial(select, top_k), [(q, k, weights, ends)])


def _in_cubind(top_k: int, q: jax.Array, k: jax.Array, weights: jax.Array, ends: jax.Array) -> Any:
    return cb.index_top_k(q, k, weights, top_k, ends=ends)


def _in_xla(top_k: int, q: jax.Array, k: jax.Array, weights: jax.Array, ends: jax.Array) -> jax.Array:
    """In eight bands that skip later keys, and 256 queries at a time, since all the products would not fit."""

    def select(keys: jax.Array, query: tuple[jax.Array, ...]) -> jax.Array:
        heads, own_weights, end = query
        scores = (own_weights[:, None] * jax.nn.relu(heads @ keys.T)).sum(0)
        return jax.lax.top_k(jnp.where(jnp.arange(len(keys)) < end, scores, -jnp.inf), top_k)[1]

    band = max(q.shape[1] // 8, top_k)
    lists = []
    for end in range(band, q.shape[1] + 1, band):
        queries = tuple(x[0, end - band : end] for x in (q, weights, ends))
        lists.append(jax.lax.map(functools.partial(select, k[0, :end]), queries, batch_size=256))
    return jnp.concatenate(lists)
