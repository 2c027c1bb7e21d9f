"""Each contestant of the suite `experts`, in PyTorch. The products have the shape of the layer's first."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import cubind as cb
from cubind._bench.case import Config
from cubind._bench.expert_shapes import Layer
from cubind._bench.peers.torch_attention import need_gpu
from cubind._bench.peers.torch_everyday import device
from cubind._bench.torch_replay import set_up_inductor, torch_replay
from cubind._ops.experts.grouped_linear import MATMUL, OUTER
from cubind._tools.timer import Replay


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device(), dtype=torch.bfloat16)


@functools.lru_cache(maxsize=1)
def _operands(layer: Layer) -> tuple[torch.Tensor, ...]:
    """Those of moe. Some experts are more popular than others."""
    generator = torch.Generator().manual_seed(0)
    popularity = torch.randn(layer.experts, generator=generator).mul(0.4).exp()
    experts = torch.multinomial(popularity.expand(layer.t, -1), layer.top_k, generator=generator).int().to(device())
    w_in, w_out = normal(layer.experts, 2 * layer.h, layer.d) / 50, normal(layer.experts, layer.d, layer.h) / 50
    return normal(layer.t, layer.d), w_in, w_out, experts, normal(layer.t, layer.top_k).softmax(-1)


def grouped_mm_layer(
    x: torch.Tensor, w_in: torch.Tensor, w_out: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    chosen, order = experts.flatten().sort(stable=True)
    ends = torch.searchsorted(chosen, torch.arange(len(w_in), device=x.device), right=True).int()
    gate, value = torch._grouped_mm(x[order // experts.shape[1]], w_in.mT, offs=ends).chunk(2, -1)
    y = torch._grouped_mm(torch.nn.functional.silu(gate) * value, w_out.mT, offs=ends)
    return (y[order.argsort()].view(*experts.shape, -1) * weights[..., None]).sum(1)


def _replay(function: Callable[..., torch.Tensor], operands: tuple[Any, ...], trains: bool) -> Replay:
    if not trains:
        return torch_replay(function, [operands] * 3)
    cotangent = torch.randn_like(operands[0])
    leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in operands]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    return torch_replay(lambda *each: torch.autograd.grad(function(*each), wanted, cotangent), [leaves])


def peer_layer(layer: Layer, trains: bool) -> Replay:
    need_gpu(device() == "cuda")
    set_up_inductor()
    return _replay(torch.compile(grouped_mm_layer, dynamic=False), _operands(layer), trains)


def our_layer(layer: Layer, trains: bool, format: str | None, config: Config | None) -> Replay:
    """For decoding, the weights are quantized beforehand."""
    x, *matrices, experts, weights = _operands(layer)
    taken = [cb.fp8.quantize(w, block_2d=True) if format and not trains else w for w in matrices]
    return _replay(functools.partial(cb.moe, format=format, config=config), (x, *taken, experts, weights), trains)


@functools.lru_cache(maxsize=1)
def _factors(layer: Layer) -> tuple[torch.Tensor, ...]:
    """x, w, the cotangent and the groups' sizes."""
    _, w, _, experts, _ = _operands(layer)
    sizes = experts.flatten().bincount(minlength=layer.experts).int()
    return normal(experts.numel(), layer.d), w, normal(experts.numel(), 2 * layer.h), sizes


def peer_product(layer: Layer, product: str) -> Replay:
    need_gpu(device() == "cuda")
    x, w, g, sizes = _factors(layer)
    factors = {"y": (x, w.mT), "dx": (g, w), "dw": (g.T, x)}[product]
    return torch_replay(functools.partial(torch._grouped_mm, offs=sizes.cumsum(0).int()), [factors])


def our_product(layer: Layer, product: str, config: Config | None) -> Replay:
    def multiply(x: torch.Tensor, w: torch.Tensor, g: torch.Tensor, sizes: torch.Tensor) -> Any:
        if product == "dw":
            return OUTER({"d_y": g, "x": x, "group_sizes": sizes}, {}, None, config)
        operands = {"x": x if product == "y" else g, "w": w, "group_sizes": sizes}
        return MATMUL(operands, {"transposed": product == "dx" or None}, None, config)

    return torch_replay(multiply, [_factors(layer)])
