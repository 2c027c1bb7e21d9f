"""The host's time for an eager PyTorch call of a tiny kernel, with its outputs' allocation."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import cubind as cb
from cubind._bench.case import OURS, Case, Contestant, Options
from cubind._tools.timer import Replay

_SHAPE = (32, 32)
_BURST = 100
_LENGTHS = range(200, 1400)

_module = cb.Module(r"""
__global__ void add(const float* x, const float* y, float* out, int n) {
  const int at = blockIdx.x * 256 + threadIdx.x;
  if (at < n) out[at] = x[at] + y[at];
}""")


@cb.op(outputs=lambda x, y: x, reference=lambda x, y: x + y)
def add(plan: cb.PlanBuilder, x: cb.Buffer, y: cb.Buffer, out: cb.Buffer) -> None:
    plan.launch(_module["add"], grid=cb.ceil_div(x.size, 256), block=256, args=(x, y, out, x.size))


def cases(options: Options) -> Iterator[Case]:
    def contestant(who: str, function: Callable[[], Callable[..., Any]], second: str | None = None) -> Contestant:
        build = functools.partial(_replay, function, second)
        return Contestant(who, build, ours=who == OURS, baseline=who == "torch.add")

    adders = [contestant(who, functools.partial(adder_of, who)) for who in (OURS, "torch.add", "Triton")]
    yield Case("add", adders, rounds=15, on_host=True)
    quantize = contestant(OURS, lambda: cb.mxfp8.quantize, "rowwise")
    yield Case("quantize-with-two-outputs", [quantize, *adders[1:]], rounds=15, on_host=True)
    for work in ("repeated", "needing-a-gradient", "and-its-gradient", "at-a-new-length"):
        rivals = [Contestant(who, functools.partial(_attention, who, work), ours=who == OURS) for who in (OURS, "SDPA")]
        # For each new length SDPA would build a graph of cuDNN's, which is no launch to compare with.
        yield Case(f"attention-{work}", rivals[: 1 if work == "at-a-new-length" else 2], rounds=9, on_host=True)


def adder_of(who: str) -> Callable[..., Any]:
    if who == "Triton":
        from cubind._bench.peers import triton_add

        return triton_add.add
    import torch

    return add if who == OURS else torch.add


def _replay(load: Callable[[], Callable[..., Any]], second: str | None) -> Replay:
    """The card keeps up with the host, so the time until it is done is the host's."""
    import torch

    function, on_gpu = load(), torch.cuda.is_available()
    x, y = (torch.randn(_SHAPE, device="cuda" if on_gpu else "cpu") for _ in range(2))
    other = second or y

    def start() -> None:
        for _ in range(_BURST):
            function(x, other)

    return Replay(start, torch.cuda.synchronize if on_gpu else torch.cpu.synchronize, _BURST)


def _attention(who: str, work: str) -> Replay:
    import torch

    on_gpu = torch.cuda.is_available()
    attend: Callable[..., Any] = torch.nn.functional.scaled_dot_product_attention
    if who == OURS:
        attend = functools.partial(cb.attention, layout="bhsd")
    x = torch.randn(1, 1, 128, 64, device="cuda" if on_gpu else "cpu", dtype=torch.bfloat16)
    q = x.clone().requires_grad_("gradient" in work)
    keys = [q]
    if work == "at-a-new-length":
        # A length comes round again only after it has been forgotten.
        cache = torch.randn(1, 1, _LENGTHS.stop, 64, device=x.device, dtype=x.dtype)
        keys = [cache[:, :, :length] for length in _LENGTHS]
    endless = itertools.cycle(keys)

    def start() -> None:
        for k in itertools.islice(endless, _BURST):
            out = attend(q, k, k)
            if work == "and-its-gradient":
                torch.autograd.grad(out, q, x)

    return Replay(start, torch.cuda.synchronize if on_gpu else torch.cpu.synchronize, _BURST)
