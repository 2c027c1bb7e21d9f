"""One new token for each sequence, through a decoder's layers, compiled and in a CUDA graph."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend

import cubind as cb
from cubind._bench.peers.torch_everyday import device
from cubind._bench.peers.torch_experts import normal
from cubind._bench.steps import in_torch
from cubind._bench.steps.decoder import Decoder, Parts, layer
from cubind._bench.torch_replay import torch_replay
from cubind._tools.timer import Replay

_PAGE_SIZE = 16

Cache = Sequence[torch.Tensor]
"""One layer's keys and values."""


@functools.lru_cache(maxsize=1)
def arguments(model: Decoder) -> tuple[list[dict[str, Any]], list[Cache], torch.Tensor]:
    """Each layer's weights and cache, [batch, kv_heads, tokens, dim], and x. The last slot is the new token's."""
    torch.manual_seed(0)
    weights = [in_torch.random_weights(model.weight_shapes()) for _ in range(model.layers)]
    shape = model.batch, model.kv_heads, model.length, model.dim
    caches: list[Cache] = [[normal(*shape) for _ in "kv"] for _ in weights]
    return weights, caches, normal(model.batch, 1, model.width)


def _step(
    model: Decoder, parts: Parts, attend: Callable[..., torch.Tensor], weights: Sequence[Any], caches: Sequence[Cache]
) -> Callable[[torch.Tensor], torch.Tensor]:
    rotary = in_torch.rotary_tensor(model.length, model.dim)[:, -1:].contiguous()

    def step(x: torch.Tensor) -> torch.Tensor:
        for w, cache in zip(weights, caches, strict=True):
            x = layer(model, dataclasses.replace(parts, attend=functools.partial(attend, cache)), w, x, rotary)
        return x

    return in_torch.compiled(step)


def stock_step(model: Decoder, backend: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """On terms that favour it: the cache has no pages, and is full, so it needs no mask."""
    position, chosen = torch.tensor([model.length - 1], device=device()), getattr(SDPBackend, backend)

    def attend(cache: Cache, q: torch.Tensor, *new: torch.Tensor) -> torch.Tensor:
        for old, token in zip(cache, new, strict=True):
            old[:, :, position] = token.transpose(1, 2)
        return in_torch.sdpa(q, *(each.transpose(1, 2) for each in cache), backend=chosen)

    return _step(model, in_torch.STOCK, attend, *arguments(model)[:2])


def our_step(model: Decoder, fp8: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """The pages are shuffled."""
    weights, caches, _ = arguments(model)
    order = torch.randperm(model.batch * model.length // _PAGE_SIZE, device=device())
    table = order.argsort().int().view(model.batch, -1)
    slots = (table[:, -1] + 1) * _PAGE_SIZE - 1
    lengths = torch.full_like(slots, model.length)

    def paged(whole: torch.Tensor) -> torch.Tensor:
        pages = whole.transpose(1, 2).reshape(-1, _PAGE_SIZE, model.kv_heads, model.dim)[order]
        return pages.to(torch.float8_e4m3fn) if fp8 else pages

    def frozen(w: torch.Tensor) -> Any:
        return cb.fp8.quantize(w, block_2d=True) if fp8 and w.ndim == 2 else w

    def attend(cache: Cache, q: torch.Tensor, *new: torch.Tensor) -> Any:
        k, v = (cb.write_pages(pages, token[:, 0], slots) for pages, token in zip(cache, new, strict=True))
        return cb.paged_attention(q, k, v, table, lengths)

    weights = [{name: frozen(w) for name, w in each.items()} for each in weights]
    return _step(
        model, in_torch.STOCK.with_cubind(fp8), attend, weights, [[paged(each) for each in cache] for cache in caches]
    )


def stock(model: Decoder, backend: str) -> Replay:
    return torch_replay(stock_step(model, backend), [[arguments(model)[2]]] * 3)


def ours(model: Decoder, fp8: bool) -> Replay:
    return torch_replay(our_step(model, fp8), [[arguments(model)[2]]] * 3)
