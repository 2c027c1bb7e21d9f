"""Paged attention as a server calls it: prompts, mixed batches, fp8 pages and MLA. It needs PyTorch."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import cubind as cb
from cubind._bench.case import Case, Config, Contestant, Options, ours
from cubind._bench.copies import copies
from cubind._bench.jax_replay import random_array
from cubind._tools.timer import Replay

_CALLS = 4


@dataclasses.dataclass(frozen=True)
class Step:
    """One layer's call. Its prompts come first, as (queries, keys); then come sequences with one query."""

    prompts: Sequence[tuple[int, int]] = ()
    decoding: Sequence[int] = ()
    heads: int = 32
    page_size: int = 16
    dtype: str = "bfloat16"
    is_mla: bool = False

    @property
    def sequences(self) -> list[tuple[int, int]]:
        return [*self.prompts, *((1, length) for length in self.decoding)]

    @property
    def key_shape(self) -> tuple[int, int]:
        return (1, 576) if self.is_mla else (8, 128)

    @property
    def flops(self) -> float:
        pairs = sum(queries * (keys - (queries - 1) / 2) for queries, keys in self.sequences)
        return 2 * self.heads * (576 + 512 if self.is_mla else 2 * 128) * pairs

    @property
    def kv_bytes(self) -> int:
        elements = 576 if self.is_mla else 2 * 8 * 128
        return sum(keys for _, keys in self.sequences) * elements * (2 if self.dtype == "bfloat16" else 1)

    def tiny(self) -> "Step":
        return dataclasses.replace(self, prompts=[(40, 64)][: len(self.prompts)], decoding=[64][: len(self.decoding)])


_RAGGED = np.random.default_rng(0).integers(1000, 7192, 128).tolist()
_CASES = {
    "prompt-8k": Step([(8192, 8192)]),
    "prompts-1k": Step([(1024, 1024)] * 8),
    "mixed": Step([(2048, 2048)] * 2, [4096] * 64),
    "mixed-chunk": Step([(512, 4096)], [2048] * 32),
    "fp8": Step(decoding=_RAGGED[:64], dtype="float8_e4m3fn"),
    "mla-16": Step(decoding=_RAGGED, heads=16, page_size=64, is_mla=True),
    "mla-128": Step(decoding=[4096] * 128, heads=128, page_size=64, is_mla=True),
    "mla-128-ragged": Step(decoding=_RAGGED, heads=128, page_size=64, is_mla=True),
}


def cases(options: Options) -> Iterator[Case]:
    for name, whole in _CASES.items():
        step = whole.tiny() if options.tiny else whole
        is_bound_by_memory = not step.prompts and step.heads < 64
        work = step.kv_bytes if is_bound_by_memory else step.flops
        contestants = ours(options, functools.partial(_in_one_call, step), work)
        if is_bound_by_memory:
            contestants += copies(functools.partial(_arrays_to_copy, step), step.kv_bytes // 2)
        elif step.prompts and step.decoding:
            contestants.append(Contestant("two calls", functools.partial(_in_two_calls, step), work, baseline=True))
        elif step.prompts:
            contestants.append(Contestant("attention", functools.partial(_without_pages, step), work, baseline=True))
        yield Case(name, contestants, "TB/s" if is_bound_by_memory else "TFLOP/s")


def _tensor(seed: int, *shape: int) -> Any:
    from cubind._bench.torch_replay import to_torch

    return to_torch(random_array(seed, shape))


def _replay(function: Any, *arguments: Any) -> Replay:
    from cubind._bench.torch_replay import torch_replay

    return torch_replay(function, [arguments] * _CALLS)


def _arguments(step: Step) -> tuple[Any, ...]:
    """q, the pools, the page table, the lengths and the offsets. The pages are shuffled."""
    import torch

    queries, lengths = np.transpose(step.sequences)
    counts = -(-lengths // step.page_size)
    table = np.zeros((len(counts), counts.max()), np.int32)
    table[np.arange(counts.max()) < counts[:, None]] = np.random.default_rng(0).permutation(counts.sum())
    q = _tensor(0, int(queries.sum()), step.heads, step.key_shape[1])
    shape = int(counts.sum()), step.page_size, *step.key_shape
    k, v = (
        None if seed == 2 and step.is_mla else _tensor(seed, *shape).to(getattr(torch, step.dtype)) for seed in (1, 2)
    )
    integers = table, lengths, np.cumsum([0, *queries])
    return q, k, v, *(torch.tensor(x, dtype=torch.int32, device=q.device) for x in integers)


def _in_one_call(step: Step, config: Config | None) -> Replay:
    q, *rest, offsets = _arguments(step)
    attend = functools.partial(cb.paged_attention, v_dim=512 if step.is_mla else None, config=config)
    if step.prompts:
        return _replay(functools.partial(attend, q_offsets=offsets), q, *rest)
    return _replay(attend, q[:, None], *rest)


def _in_two_calls(step: Step) -> Replay:
    count, tokens = len(step.prompts), sum(queries for queries, _ in step.prompts)

    def attend(q: Any, k: Any, v: Any, table: Any, lengths: Any, offsets: Any) -> tuple[Any, Any]:
        prompts = cb.paged_attention(q[:tokens], k, v, table[:count], lengths[:count], q_offsets=offsets[: count + 1])
        return prompts, cb.paged_attention(q[tokens:, None], k, v, table[count:], lengths[count:])

    return _replay(attend, *_arguments(step))


def _without_pages(step: Step) -> Replay:
    batch, length = len(step.prompts), step.prompts[0][0]
    keys = (_tensor(seed, batch, length, *step.key_shape) for seed in (1, 2))
    return _replay(functools.partial(cb.attention, causal=True), _tensor(0, batch, length, step.heads, 128), *keys)


def _arrays_to_copy(step: Step) -> list[Any]:
    """Of half our bytes, which a copy moves twice."""
    return [random_array(call, (step.kv_bytes // 4,)) for call in range(_CALLS)]
