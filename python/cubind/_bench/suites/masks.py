"""Building a mask from a function at 131,072 tokens, host included, beside FlexAttention's compiled builder."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import cubind as cb
from cubind._bench.case import OURS, Case, Contestant, Options
from cubind._tools.timer import Replay

_FUNCTIONS: dict[str, Callable[[Any], Callable[..., Any]]] = {
    "causal": lambda ids: lambda b, h, i, j: i >= j,
    "documents": lambda ids: lambda b, h, i, j: (ids[i] == ids[j]) & (i >= j),
    "neighbours": lambda ids: lambda b, h, i, j: (abs(i // 256 - j // 256) < 7) & (abs(i % 256 - j % 256) < 7),
}
"""Each is made from the tokens' documents."""


def cases(options: Options) -> Iterator[Case]:
    tokens = 512 if options.tiny else 131072
    for name, make in _FUNCTIONS.items():
        contestants = [
            Contestant(way, functools.partial(_build, make, tokens, way == OURS), ours=way == OURS)
            for way in (OURS, "FlexAttention")
        ]
        yield Case(f"from-function-{name}", contestants, rounds=3, on_host=True)


def _build(make: Callable[[Any], Callable[..., Any]], tokens: int, is_ours: bool) -> Replay:
    import torch
    from torch.nn.attention.flex_attention import create_block_mask

    ids = torch.arange(tokens, dtype=torch.int32, device="cuda" if torch.cuda.is_available() else "cpu") // 3000
    call: Callable[[], Any] = functools.partial(cb.BlockMask.from_function, make(ids), tokens, tokens, like=ids)
    if not is_ours:
        theirs = torch.compile(create_block_mask, dynamic=False)
        call = functools.partial(theirs, make(ids), None, None, tokens, tokens, ids.device)
    call()
    return Replay(call, torch.cuda.synchronize) if ids.is_cuda else Replay(call)
