"""A training step of a decoder's layers in PyTorch: each is compiled, and the step is one CUDA graph."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from cubind._bench.peers.torch_everyday import device
from cubind._bench.peers.torch_experts import grouped_mm_layer, normal
from cubind._bench.steps.decoder import EPSILON, Decoder, Parts, layer, rotary_table
from cubind._bench.torch_replay import set_up_inductor, torch_replay
from cubind._tools.timer import Replay


def norm(x: torch.Tensor, gamma: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, gamma.shape, gamma, EPSILON)


def rotate(x: torch.Tensor, rotary: torch.Tensor) -> torch.Tensor:
    (first, second), (cos, sin) = x.chunk(2, -1), rotary
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _route(logits: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    best, experts = logits.topk(top_k)
    return experts.int(), best.float().softmax(-1).to(logits.dtype)


def sdpa(*qkv: torch.Tensor, causal: bool = False, backend: SDPBackend = SDPBackend.CUDNN_ATTENTION) -> torch.Tensor:
    """Of [batch, tokens, heads, dim]."""
    q, k, v = (x.transpose(1, 2) for x in qkv)
    with sdpa_kernel(backend if q.is_cuda else SDPBackend.MATH):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


STOCK = Parts(
    torch.split, norm, rotate, torch.nn.functional.silu, _route, functools.partial(sdpa, causal=True), grouped_mm_layer
)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """With no GPU, the run only shows that the case works, which takes no compiler."""
    if device() == "cpu":
        return function
    set_up_inductor()
    return torch.compile(function, fullgraph=True, dynamic=False)


def rotary_tensor(length: int, dim: int) -> torch.Tensor:
    return torch.from_numpy(rotary_table(length, dim)).to(device())


def random_weights(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
    """Those of a norm lie around 1."""
    return {name: 0.02 * normal(*shape) + name.endswith("norm") for name, shape in shapes.items()}


def with_gradients(
    run_layer: Callable[..., torch.Tensor], weights: list[dict[str, torch.Tensor]], cotangent: Any
) -> Callable[[torch.Tensor], Any]:
    """A step through the layers, which gives the gradients of x and of every weight. Each has leaves of its own."""
    leaves = [{name: w.detach().requires_grad_() for name, w in each.items()} for each in weights]

    def step(x: torch.Tensor) -> Any:
        x = x.detach().requires_grad_()
        y = functools.reduce(lambda x, w: run_layer(w, x), leaves, x)
        return torch.autograd.grad(y, [x, *(w for each in leaves for w in each.values())], cotangent)

    return step


@functools.lru_cache(maxsize=1)
def arguments(model: Decoder) -> tuple[Any, ...]:
    """Each layer's weights, x, the rotary table and the cotangent."""
    torch.manual_seed(0)
    weights = [random_weights(model.weight_shapes()) for _ in range(model.layers)]
    x, cotangent = (normal(model.batch, model.length, model.width) for _ in range(2))
    return weights, x, rotary_tensor(model.length, model.dim), cotangent


def step(model: Decoder, parts: Parts) -> Callable[[torch.Tensor], Any]:
    weights, _, rotary, cotangent = arguments(model)
    return with_gradients(compiled(lambda w, x: layer(model, parts, w, x, rotary)), weights, cotangent)


def training(model: Decoder, fp8: bool | None) -> Replay:
    """With None it is the stock model."""
    return torch_replay(step(model, STOCK if fp8 is None else STOCK.with_cubind(fp8)), [[arguments(model)[1]]])
