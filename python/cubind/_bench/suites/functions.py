"""Attention with score and mask functions, a bias and dropout, in PyTorch."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import cubind as cb
from cubind._bench.case import OURS, Case, Contestant, Options, ours
from cubind._bench.everyday_shapes import MODELS, Shape
from cubind._bench.jobs import Job, in_fresh_processes
from cubind._tools.target import assume_a_card
from cubind._tools.timer import Replay

_LONG = Shape(2, 16, 16, 8192, 8192, 128)
_CASES = {
    "alibi": (dataclasses.replace(_LONG, causal=True), "alibi", "FlexAttention"),
    "prefix-lm": (_LONG, "prefix_lm", "FlexAttention"),
    "neighbours": (_LONG, "neighbours", "FlexAttention"),
    "learned-table": (_LONG, "learned_table", "FlexAttention"),
    "bias": (Shape(64, 8, 8, 512, 512, 32), "bias", "cuDNN"),
    "dropout-bert": (MODELS["bert"], "dropout", "cuDNN"),
    "dropout-gpt2": (MODELS["gpt2"], "dropout", "cuDNN"),
}


def cases(options: Options) -> Iterator[Case]:
    for name, (shape, variant, peer) in _CASES.items():
        for work in ("forward", "training"):
            replay = functools.partial(_replay, shape.tiny() if options.tiny else shape, variant, work)
            contestants = [
                *ours(options, functools.partial(replay, "in_cubind"), None),
                Contestant(peer, functools.partial(replay, "in_cudnn" if peer == "cuDNN" else "in_flex")),
            ]
            if variant not in ("prefix_lm", "neighbours"):
                contestants.append(Contestant(f"{OURS}, plain", functools.partial(replay, "plain"), baseline=True))
            yield Case(f"{name}-{work}", contestants, rounds=5)
    build = functools.partial(in_fresh_processes, Job(__name__, "before_compiling"), options.rounds_or(3))
    yield Case("compile-forward-and-backward", [Contestant(OURS, build, ours=True)], rounds=3, on_host=True)


def _replay(shape: Shape, variant: str, work: str, attention: str, *arguments: Any) -> Replay:
    from cubind._bench.peers import torch_everyday, torch_functions

    attend = getattr(torch_functions, attention)(shape, getattr(torch_functions, variant)(shape), *arguments)
    return torch_everyday.replay(attend, shape, work)


def before_compiling() -> Callable[[], object]:
    """The timed part lowers a step with a learned table, in a process that has compiled plain attention."""
    import jax

    assume_a_card()
    q, table = (jax.ShapeDtypeStruct(*each) for each in ((_LONG.operands[0], "bfloat16"), ((16, 16384), np.float32)))

    def loss(learns: bool, q: Any, table: Any) -> Any:
        score_mod = (lambda score, b, h, i, j: score + table[h, i - j]) if learns else None
        return cb.attention(q, q, q, score_mod=score_mod).sum()

    def lower(learns: bool) -> object:
        step = jax.jit(jax.grad(functools.partial(loss, learns), (0, 1)))
        return step.trace(q, table).lower(lowering_platforms=("cuda",))

    lower(False)
    return functools.partial(lower, True)
