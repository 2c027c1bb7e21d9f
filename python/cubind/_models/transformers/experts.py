"""The function that a model's experts call: `moe` where it computes the same, and otherwise grouped products."""

import functools
import inspect
import sys
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel, activations
from transformers.integrations import finegrained_fp8
from transformers.integrations import moe as interface

from cubind._models.fp8_layers import Fp8Layer
from cubind._models.transformers import refusal
from cubind._ops.experts.grouped_linear import grouped_linear
from cubind._ops.experts.moe import moe
from cubind._ops.fp8.casts import Fp8

_ACTIVATIONS = {
    activations.SiLUActivation: "silu",
    torch.nn.SiLU: "silu",
    activations.GELUTanh: "gelu",
    activations.NewGELUActivation: "gelu",
    activations.QuickGELUActivation: "quick_gelu",
    torch.nn.ReLU: "relu",
    activations.ReLUSquaredActivation: "squared_relu",
}
_KNOWN_OPTIONS = ("is_concatenated", "is_transposed", "has_bias", "has_gate", "has_post_expert_norm")
_NEWER_OPTIONS = [
    (name, option.default)
    for name, option in inspect.signature(interface.use_experts_implementation).parameters.items()
    if not name.startswith("experts_") and name not in _KNOWN_OPTIONS
]
"""What a later Transformers may let a class declare, with the value at which it changes nothing."""


class Fp8Experts(Fp8Layer):
    has_split_scales = False
    """Whether the blocks of a frozen gate_up_proj start anew at its middle, which is inside a block."""

    def forward(self, *arguments: Any, **more: Any) -> torch.Tensor:
        return run_experts(self, *arguments, **more)


def register(name: str) -> None:
    # A name that Transformers has for experts, such as "auto", stays its own.
    if name not in interface.ALL_EXPERTS_FUNCTIONS and name not in finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS:
        interface.ExpertsInterface.register(name, run_experts)
        finegrained_fp8.FP8ExpertsInterface.register(name, _refuse_stock_fp8)
    _watch()


def is_ours(name: Any) -> bool:
    return interface.ExpertsInterface._global_mapping.get(name) is run_experts


def _refuse(what: str, way_out: str = 'use experts_implementation="grouped_mm" or "eager"') -> NoReturn:
    refusal.refuse(what, way_out, "cubind experts for Transformers")


def fused_activation(layer: Any) -> str | None:
    """The activation with which `moe` is this layer, if there is one."""
    if (
        not layer.has_gate
        or layer.has_bias
        or layer.is_transposed
        or vars(layer).get("has_post_expert_norm")
        or vars(layer).get("has_split_scales")
        or not _has_default_gate(layer)
    ):
        return None
    return "silu" if layer.act_fn is torch.nn.functional.silu else _ACTIVATIONS.get(type(layer.act_fn))


def run_experts(
    layer: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Takes [tokens, hidden] and two of [tokens, top_k]. An index past this rank's experts adds nothing."""
    for name, default in _NEWER_OPTIONS:
        if getattr(layer, name, default) != default:
            _refuse(f"{name} in {type(layer).__name__}")
    if layer.has_gate and not layer.is_concatenated and _has_default_gate(layer):
        _refuse(f"{type(layer).__name__}, which interleaves its gate but has no _apply_gate,")
    is_fp8 = isinstance(layer, Fp8Experts)
    x = _in_16_bits(layer, hidden_states, is_fp8)
    format = "e4m3" if is_fp8 else None
    if activation := fused_activation(layer):
        w_in, w_out = _matrix(layer, "gate_up_proj"), _matrix(layer, "down_proj")
        y: torch.Tensor = moe(x, w_in, w_out, top_k_index, top_k_weights, activation, format)
    else:
        y = _by_grouped_products(layer, x, top_k_index, top_k_weights, format)
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)


def _has_default_gate(layer: Any) -> bool:
    return type(layer)._apply_gate is interface._default_apply_gate and "_apply_gate" not in vars(layer)


def _matrix(layer: Any, name: str) -> Any:
    return layer.matrix(name) if isinstance(layer, Fp8Experts) else getattr(layer, name)


def _in_16_bits(layer: Any, x: torch.Tensor, is_fp8: bool) -> torch.Tensor:
    if torch.is_autocast_enabled(kind := x.device.type):
        return x.to(torch.get_autocast_dtype(kind))
    if x.dtype in (torch.bfloat16, torch.float16):
        return x
    if not is_fp8:
        _refuse(f"{type(layer).__name__} in {x.dtype}", 'load the model with dtype="bfloat16", or use torch.autocast')
    return x.bfloat16()


def _by_grouped_products(
    layer: Any, x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor, format: str | None
) -> torch.Tensor:
    """Sorts the pairs of a token and an expert, with no word to the host. Those of no expert here come last."""
    count = layer.down_proj.shape[0]
    is_elsewhere = (index < 0) | (index >= count)
    experts, order = index.masked_fill(is_elsewhere, count).flatten().sort(stable=True)
    sizes = torch.searchsorted(experts, torch.arange(count + 1, dtype=experts.dtype, device=x.device)).diff()
    experts = experts.clamp(max=count - 1)

    def project(name: str, rows: torch.Tensor) -> torch.Tensor:
        w = _matrix(layer, name)
        if name == "gate_up_proj" and vars(layer).get("has_split_scales"):
            y = _by_halves(rows, w, sizes)
        else:
            y = grouped_linear(rows, w, sizes, format, transposed=layer.is_transposed and not isinstance(w, Fp8))
        # The gradient of an embedding adds many rows of one index faster than that of indexing, and in float32.
        return y + torch.nn.functional.embedding(experts, getattr(layer, f"{name}_bias")) if layer.has_bias else y

    rows = torch.nn.functional.embedding(order // index.shape[1], x)
    if layer.has_gate:
        hidden = layer._apply_gate(project("gate_up_proj", rows))
    else:
        hidden = layer.act_fn(project("up_proj", rows))
    results: torch.Tensor = project("down_proj", hidden.to(x.dtype))
    if vars(layer).get("has_post_expert_norm"):
        results = layer._apply_post_expert_norm(results, experts)
    results = torch.empty_like(results).index_copy(0, order, results).unflatten(0, index.shape)
    return (results * weights.masked_fill(is_elsewhere, 0).unsqueeze(-1)).sum(1)


def _by_halves(rows: torch.Tensor, w: Fp8, sizes: torch.Tensor) -> torch.Tensor:
    """Each half of a matrix is a group of its own, and every other group is empty."""
    halves = Fp8(w.data.unflatten(1, (2, -1)).flatten(0, 1), w.scales.unflatten(1, (2, -1)).flatten(0, 1), True)
    none = torch.zeros_like(sizes)
    pairs = (sizes, none), (none, sizes)
    return torch.cat([grouped_linear(rows, halves, torch.stack(pair, 1).flatten()) for pair in pairs], 1)


def _refuse_stock_fp8(layer: Any, *_: Any, **__: Any) -> NoReturn:
    _refuse(
        "a layer that Transformers' own fp8 quantizer has made",
        'pass experts_implementation="cubind" to from_pretrained',
    )


@functools.cache
def _watch() -> None:
    """Transformers takes any registered name for any model, even one whose experts would never look it up."""
    choose = PreTrainedModel.get_correct_experts_implementation

    @functools.wraps(choose)
    def choosing(model: Any, *arguments: Any, **more: Any) -> Any:
        if is_ours(name := choose(model, *arguments, **more)):
            variables = vars(sys.modules.get(type(model).__module__, object)).values()
            kinds = [kind for kind in variables if isinstance(kind, type) and kind.__name__.endswith("Experts")]
            if kinds and not any(hasattr(kind, "_apply_gate") for kind in kinds):
                what = f"{kinds[0].__name__}, which does not call Transformers' ExpertsInterface,"
                _refuse(what, "leave experts_implementation out")
        return name

    PreTrainedModel.get_correct_experts_implementation = choosing
