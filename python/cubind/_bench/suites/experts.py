"""The layer of experts and the grouped products, against PyTorch's grouped_mm."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from cubind._bench.case import Case, Config, Contestant, Options, ours
from cubind._bench.expert_shapes import HELD_OUT, LAYERS, Layer
from cubind._tools.timer import Replay


def cases(options: Options) -> Iterator[Case]:
    for name, layer in ({"tiny": Layer(64, 128, 128, 4, 2)} if options.tiny else LAYERS).items():
        for format in (None, "e4m3"):
            yield _layer(f"moe-{name}-training-{format or 'bf16'}", layer, format, True, options)
            yield _layer(
                f"moe-{name}-decoding-{format or 'bf16'}", dataclasses.replace(layer, t=16), format, False, options
            )
        for product in ("y", "dx", "dw"):
            flops = 4 * layer.t * layer.top_k * layer.d * layer.h
            peer = Contestant("grouped_mm", functools.partial(_replay, "peer_product", layer, product), flops)
            in_cubind = functools.partial(_replay, "our_product", layer, product)
            yield Case(f"grouped-{name}-{product}", [*ours(options, in_cubind, flops), peer], "TFLOP/s", rounds=5)
    for (name, layer), format in itertools.product(() if options.tiny else HELD_OUT.items(), (None, "e4m3")):
        yield _layer(f"moe-{name}-training-{format or 'bf16'}", layer, format, True, options)


def _replay(name: str, *arguments: Any) -> Replay:
    from cubind._bench.peers import torch_experts

    replay: Replay = getattr(torch_experts, name)(*arguments)
    return replay


def _layer(name: str, layer: Layer, format: str | None, trains: bool, options: Options) -> Case:
    def in_cubind(config: Config | None) -> Replay:
        return _replay("our_layer", layer, trains, format, config)

    flops = (18 if trains else 6) * layer.t * layer.top_k * layer.d * layer.h
    peer = Contestant("grouped_mm", functools.partial(_replay, "peer_layer", layer, trains), flops, "torch.compile")
    return Case(name, [*ours(options, in_cubind, flops), peer], "TFLOP/s", rounds=5)
