"""Attention over each query's own keys in useful TFLOP/s, beside cuDNN Frontend's kernels for DeepSeek-V3.2."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cubind as cb
from cubind._bench.case import Case, Config, Contestant, Options, ours
from cubind._bench.jax_replay import jax_replay, random_array
from cubind._bench.peers import cudnn_gather
from cubind._tools.timer import Replay


@dataclasses.dataclass(frozen=True)
class Problem:
    """One causal sequence. A query lists all the blocks up to its own, or `top_k` of them at random, rising."""

    tokens: int
    heads: int
    kv_heads: int = 1
    dim: int = 576
    v_dim: int = 512
    top_k: int = 2048
    block_size: int = 1

    @property
    def is_latent(self) -> bool:
        return self.block_size == 1

    def indices(self) -> jax.Array:
        """The first block and the query's own are always among them."""
        blocks = (jnp.arange(self.tokens) // self.block_size + 1)[:, None, None]
        spare = jnp.maximum(blocks - self.top_k, 0)
        gaps = jax.random.randint(jax.random.key(0), (self.tokens, self.kv_heads, self.top_k), 0, spare + 1).sort(-1)
        chosen = gaps.at[..., 0].set(0).at[..., -1:].set(spare) + jnp.arange(self.top_k)
        return jnp.where(chosen < blocks, chosen, -1)[None]

    def flops(self, backward: bool) -> float:
        tokens = np.arange(self.tokens)
        keys = np.minimum(tokens // self.block_size, self.top_k - 1) * self.block_size + tokens % self.block_size + 1
        features = 3 * self.dim + 2 * self.v_dim if backward else self.dim + self.v_dim
        return 2.0 * self.heads * features * float(keys.sum())

    def inputs(self) -> tuple[Any, ...]:
        """q, k, v and the lists."""
        keys = (1, self.tokens, self.kv_heads)
        v = None if self.is_latent else random_array(2, (*keys, self.v_dim))
        q = random_array(0, (1, self.tokens, self.heads, self.dim))
        return q, random_array(1, (*keys, self.dim)), v, self.indices()


_NSA = {"heads": 64, "kv_heads": 4, "dim": 192, "v_dim": 128, "top_k": 16, "block_size": 64}
_PROBLEMS = {
    **{f"latent-heads{heads}-{k}k": Problem(1024 * k, heads) for k in (8, 32) for heads in (64, 128)},
    "latent512-heads64-8k": Problem(8192, 64, dim=512, top_k=640),
    **{f"nsa-{k}k": Problem(1024 * k, **_NSA) for k in (8, 32)},
}


def cases(options: Options) -> Iterator[Case]:
    for name, whole in _PROBLEMS.items():
        problem = dataclasses.replace(whole, tokens=8, top_k=4) if options.tiny else whole
        for backward in (False, True):
            flops = problem.flops(backward)
            contestants = ours(options, functools.partial(_in_cubind, problem, backward), flops)
            if problem.is_latent:
                contestants.append(Contestant("cuDNN Frontend", functools.partial(_in_cudnn, problem, backward), flops))
            yield Case(f"{name}-{'backward' if backward else 'forward'}", contestants, "TFLOP/s", rounds=3)


def _in_cubind(problem: Problem, backward: bool, config: Config | None) -> Replay:
    options: dict[str, Any] = {"block_size": problem.block_size, "v_dim": problem.v_dim, "config": config}
    attend = functools.partial(cb.gather_attention, causal=True, **options)
    if not backward:
        return jax_replay(attend, [problem.inputs()])
    save = jax.jit(lambda q, k, v, indices: jax.vjp(functools.partial(attend, indices=indices), q, k, v))
    out, pull_back = save(*problem.inputs())
    return jax_replay(lambda pull_back, cotangent: pull_back(cotangent), [(pull_back, out)])


def _in_cudnn(problem: Problem, backward: bool) -> Replay:
    """It gets each list's length ready-made, so that it skips the padding as we do."""
    q, k, _, indices = problem.inputs()
    q, kv, indices = q[0], k[0, :, 0], indices[0, :, 0]
    lengths = (indices >= 0).sum(-1)
    if not backward:
        return jax_replay(cudnn_gather.forward, [(q, kv, indices, lengths)])
    out, lse = cudnn_gather.forward(q, kv, indices, lengths)
    sinks = jnp.full(problem.heads, -jnp.inf, jnp.float32)
    return jax_replay(cudnn_gather.backward, [(q, kv, out, out, lse, sinks, indices, lengths)])
