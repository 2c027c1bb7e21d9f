"""Whole steps of models, in fp8 and in bf16, each beside the best stock set-up of its framework."""

import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

from cubind._bench import steps
from cubind._bench.case import OURS, Case, Contestant, Options
from cubind._bench.steps.decoder import Decoder
from cubind._tools.timer import Replay

LLAMA = Decoder(2, 8192, 4096, 32, 8, 128, 14336, 2)
GEMMA = Decoder(2, 8192, 3584, 16, 8, 256, 14336, 2)
QWEN = Decoder(2, 8192, 2048, 32, 4, 128, 768, 2, experts=128, top_k=8)
LLAMA_DECODING = dataclasses.replace(LLAMA, batch=16, length=4096, layers=4)
SMALL_LLAMA = Decoder(4, 4096, 2048, 16, 4, 128, 8192, 8)


def _later(name: str, *first: Any) -> Callable[..., Replay]:
    """A function of the steps, whose framework is imported only when it is called."""
    return lambda *rest: pkgutil.resolve_name(f"{steps.__name__}.{name}")(*first, *rest)


def _ours(build: Callable[..., Replay]) -> list[Contestant]:
    return [
        Contestant(OURS, functools.partial(build, True), ours=True),
        Contestant(f"{OURS}, bf16", functools.partial(build, False), ours=True),
    ]


def _training(name: str, build: Callable[..., Replay], stock: str, *others: Contestant, on_host: bool = False) -> Case:
    contestants = [*_ours(build), Contestant(stock, functools.partial(build, None)), *others]
    return Case(name, contestants, rounds=9 if on_host else 5, on_host=on_host)


def cases(options: Options) -> Iterator[Case]:
    def step(name: str, model: Decoder) -> Callable[..., Replay]:
        return _later(name, model.tiny() if options.tiny else model)

    yield _training("jax-llama-8b", step("in_jax:training", LLAMA), "cuDNN")
    yield _training("torch-llama-8b", step("in_torch:training", LLAMA), "cuDNN")
    yield _training("torch-qwen3-30b", step("in_torch:training", QWEN), "cuDNN and grouped_mm")
    in_torch = Contestant(f"{OURS} in PyTorch", functools.partial(step("in_torch:training", QWEN), True), ours=True)
    yield _training("jax-qwen3-30b", step("in_jax:training", QWEN), "cuDNN and ragged_dot", in_torch)
    yield _training("torch-wan-1.3b", _later("video:training", options.tiny), "FlexAttention")

    sdpa = [
        Contestant("SDPA", functools.partial(step("decoding:stock", LLAMA_DECODING), backend), setting=setting)
        for setting, backend in (("cuDNN", "CUDNN_ATTENTION"), ("FlashAttention-2", "FLASH_ATTENTION"))
    ]
    yield Case("torch-llama-8b-decoding", [*_ours(step("decoding:ours", LLAMA_DECODING)), *sdpa])

    yield _training("jax-gemma-9b", step("in_jax:training", GEMMA), "cuDNN")
    for model in (SMALL_LLAMA, dataclasses.replace(SMALL_LLAMA, batch=2, length=512)):
        name = f"transformers-llama-{model.batch}x{model.length}"
        yield _training(name, step("in_transformers:training", model), "sdpa", on_host=True)
