"""Attention in useful TFLOP/s, beside FlashAttention-4, FlexAttention and cuDNN Frontend, and dense cuDNN."""

import concurrent.futures
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import cubind as cb
from cubind._bench.case import OURS, Case, Config, Contestant, Options, ours
from cubind._bench.jax_replay import jax_replay, random_array
from cubind._bench.jobs import Job
from cubind._bench.peers import cudnn_sparse, flash_attention
from cubind._bench.top_k import TopK, forward_flops
from cubind._tools.timer import Replay, sets_to_rotate


@dataclasses.dataclass(frozen=True)
class Problem:
    heads: int
    tokens: int
    dim: int
    backward: bool
    pattern: TopK | None = None
    causal: bool = False
    deterministic: bool = False
    is_short: bool = False

    @property
    def name(self) -> str:
        if self.pattern:
            mask = f"block{self.pattern.block}-dim{self.dim}-density{self.pattern.density:.3f}"
        else:
            mask = f"{'causal' if self.causal else 'full'}-dim{self.dim}{'-short' * self.is_short}"
        return f"{mask}-{'deterministic' if self.deterministic else 'backward' if self.backward else 'forward'}"

    @property
    def flops(self) -> float:
        dense_pairs = self.heads * (self.tokens * (self.tokens + 1) // 2 if self.causal else self.tokens**2)
        pairs = self.pattern.visible_pairs if self.pattern else dense_pairs
        return forward_flops(pairs, self.dim) * (2.5 if self.backward else 1)

    def attend(self, config: Config | None) -> Callable[..., Any]:
        options: dict[str, Any] = {"layout": "bhsd", "causal": self.causal, "deterministic": self.deterministic}
        return functools.partial(cb.attention, config=config, **options)

    def inputs(self) -> list[list[jax.Array]]:
        return _inputs((1, self.heads, self.tokens, self.dim))


def cases(options: Options) -> Iterator[Case]:
    """Those that need no FlexAttention come first, while it compiles."""
    heads, tokens = (2, 256) if options.tiny else (12, 32768)
    for dim, causal, backward in itertools.product((128, 64), (False, True), (False, True)):
        yield _case(Problem(heads, tokens, dim, backward, causal=causal), options)
    for dim, backward in ((72, False), (72, True), (96, False), (96, True), (192, False), (256, False)):
        yield _case(Problem(heads, tokens, dim, backward), options)
    for (dim, causal), backward in itertools.product(((128, True), (256, False)), (False, True)):
        yield _case(Problem(heads, min(tokens, 4096), dim, backward, causal=causal, is_short=True), options)
    for block, density in ((128, 0.5), (128, 0.125), (64, 0.125)):
        yield _case(Problem(heads, tokens, 128, True, TopK(heads, tokens, block, density), deterministic=True), options)
    for block, dim in ((128, 128), (64, 128), (128, 64)):
        for density, backward in itertools.product((0.5, 0.125, 0.03125), (False, True)):
            yield _case(Problem(heads, tokens, dim, backward, TopK(heads, tokens, block, density)), options)


def block_mask(pattern: TopK) -> Any:
    return cb.BlockMask(jnp.asarray(pattern.indices()), jnp.asarray(pattern.counts()), block_size=pattern.block)


@functools.lru_cache(maxsize=1)
def _inputs(shape: tuple[int, ...]) -> list[list[jax.Array]]:
    """Sets of q, k, v and the output's cotangent."""
    count = sets_to_rotate(3 * 2 * math.prod(shape))
    return [[random_array(4 * at + seed, shape) for seed in range(4)] for at in range(count)]


def compile_ours(problem: Problem, configs: str) -> None:
    """Fills cubind's disk cache by lowering alone. A config that fails here fails again in its row, with the reason."""
    jax.config.update("jax_platforms", "cpu")
    mask = block_mask(problem.pattern) if problem.pattern else None
    x = jax.ShapeDtypeStruct((1, problem.heads, problem.tokens, problem.dim), jnp.bfloat16)

    def lower(config: Config) -> None:
        attend = problem.attend(config or None)
        function = (lambda q, *rest: _pull_back(attend, q, *rest)(q)) if problem.backward else attend
        jax.jit(function).trace(x, x, x, mask).lower(lowering_platforms=("cuda",))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for config in json.loads(configs):
            pool.submit(lower, config)


def _compile_job(problem: Problem, options: Options) -> Job:
    """One serves every density."""
    pattern = problem.pattern and dataclasses.replace(problem.pattern, density=0.125)
    return Job(__name__, "compile_ours", (dataclasses.replace(problem, pattern=pattern), json.dumps(options.configs)))


def _pull_back(attend: Callable[..., Any], q: Any, k: Any, v: Any, mask: Any) -> Any:
    """A pytree of the saved residuals, which is also the function from the cotangent to the gradients."""
    return jax.vjp(lambda *qkv: attend(*qkv, mask), q, k, v)[1]


def _in_cubind(problem: Problem, config: Config | None) -> Replay:
    return in_jax(problem, problem.attend(config))


def cudnn_frontend(q: Any, k: Any, v: Any, mask: Any) -> Any:
    block = q.shape[2] // mask.indices.shape[2]
    return cudnn_sparse.attention(q, k, v, mask.indices, block=block)


def in_jax(problem: Problem, attend: Callable[..., Any]) -> Replay:
    """The mask is an argument of the program, so whatever is derived from it is derived in every call."""
    mask = block_mask(problem.pattern) if problem.pattern else None
    return _replay(attend, problem.inputs(), mask, problem.backward)


def _in_flash_attention(problem: Problem) -> Replay:
    """It gets the layout that it prefers, and the lists for its backward pass ready-made."""
    inputs = [[x.swapaxes(1, 2) for x in arrays] for arrays in problem.inputs()]
    lists = jax.device_put(flash_attention.block_lists(problem.pattern)) if problem.pattern else None
    attend = functools.partial(flash_attention.attention, causal=problem.causal)
    return _replay(attend, inputs, lists, problem.backward)


def _replay(attend: Callable[..., Any], inputs: list[list[jax.Array]], mask: Any, backward: bool) -> Replay:
    if not backward:
        return jax_replay(attend, [(q, k, v, mask) for q, k, v, _ in inputs])
    save = jax.jit(functools.partial(_pull_back, attend))
    saved = [(save(q, k, v, mask), cotangent) for q, k, v, cotangent in inputs]
    return jax_replay(lambda pull_back, cotangent: pull_back(cotangent), saved)


def _in_torch(problem: Problem) -> Replay:
    from cubind._bench.peers import torch_attention

    if problem.pattern:
        return torch_attention.flex(problem.inputs(), problem.pattern, problem.backward)
    return torch_attention.cudnn(problem.inputs(), problem.causal, problem.backward)


def _case(problem: Problem, options: Options) -> Case:
    contestants = ours(
        options,
        functools.partial(_in_cubind, problem),
        problem.flops,
        None if options.tiny else _compile_job(problem, options),
    )
    if problem.deterministic:
        build = functools.partial(_in_cubind, dataclasses.replace(problem, deterministic=False), None)
        contestants.append(Contestant(f"{OURS}, as usual", build, problem.flops, baseline=True))
        return Case(problem.name, contestants, "TFLOP/s", rounds=5)
    dense = dataclasses.replace(problem, pattern=None)
    contestants.append(Contestant("cuDNN, dense", functools.partial(_in_torch, dense), dense.flops, baseline=True))
    if problem.pattern is None or (problem.pattern.block, problem.dim) == (128, 128):
        build = functools.partial(_in_flash_attention, problem)
        contestants.append(Contestant("FlashAttention-4", build, problem.flops))
    if problem.pattern:
        arguments = (problem.heads, problem.tokens, problem.pattern.block, problem.dim)
        job = Job("cubind._bench.peers.torch_attention", "compile_flex", arguments)
        contestants.append(Contestant("FlexAttention", functools.partial(_in_torch, problem), problem.flops, job=job))
        if problem.dim == 128 or not problem.backward:
            build = functools.partial(in_jax, problem, cudnn_frontend)
            contestants.append(Contestant("cuDNN Frontend", build, problem.flops))
    return Case(problem.name, contestants, "TFLOP/s", rounds=5)
