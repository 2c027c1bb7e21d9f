"""PyTorch layers that multiply in blockwise fp8. Each is the model's own object, whose class has gained a base."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import ceil_div
from cubind._ops.fp8.casts import BLOCK, Fp8, dequantize, quantize
from cubind._ops.fp8.linear import linear

SCALES = "_scale_inv"
"""Checkpoints name a matrix's scales by adding this to its own name."""

_E4M3 = torch.float8_e4m3fn


class Fp8Layer(torch.nn.Module):
    """A frozen matrix is stored as [..., n, k] beside its scales. Any other is cast in each call."""

    def matrix(self, name: str) -> torch.Tensor | Fp8:
        data: torch.Tensor = getattr(self, name)
        if (scales := getattr(self, name + SCALES, None)) is None:
            return data
        if name in cast(Any, self._modules).get("parametrizations", ()):  # It would change the bytes.
            raise Unsupported(
                f"fp8.convert: the frozen {name} of a {type(self).__name__} has a parametrization, such as LoRA on "
                'experts; name only linear layers as LoRA\'s targets, or freeze the model with exclude="experts"'
            )
        if data.dtype != _E4M3 or scales.dtype != torch.float32:  # FSDP's mixed precision casts every parameter.
            data, scales = data.to(_E4M3), scales.float()
        return Fp8(data, scales, True)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`to(dtype)` and its kin move frozen matrices and their scales, but leave their types."""
        frozen = {id(self._parameters[key]) for name in frozen_names(self) for key in (name, name + SCALES)}

        def keeping_types(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in frozen:
                return fn(tensor)
            sample = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            return fn(tensor) if sample.dtype == tensor.dtype else tensor.to(sample.device)

        return cast(Any, super())._apply(keeping_types, recurse)

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *arguments: Any) -> None:
        """Without `strict`, PyTorch would copy values into bytes, or bytes into values."""
        for name, own in self._parameters.items():
            given = state.get(prefix + name)
            if own is not None and given is not None and (own.dtype == _E4M3) != (given.dtype == _E4M3):
                raise InvalidArgument(
                    f"fp8.convert: {prefix}{name} is {own.dtype} in the model, but {given.dtype} in the state dict; "
                    "load wide weights before you freeze a model, and frozen ones after"
                )
        cast(Any, super())._load_from_state_dict(state, prefix, *arguments)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle could not find the class by its name. Saved models name `_blank` and the bases, so those must stay."""
        return _blank, type(self).__bases__, cast(Any, self).__getstate__()


class Fp8Linear(Fp8Layer):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = linear(input, self.matrix("weight"))
        bias = cast(torch.Tensor | None, self.bias)
        return y if bias is None else y + bias.to(y.dtype)

    @property
    def W_q(self) -> torch.Tensor:
        """Only if a layer has this does PEFT ask `dequantize` for the weight, as DoRA needs it."""
        return cast(torch.Tensor, self.weight)

    def dequantize(self) -> torch.Tensor:
        return wide_weight(self, torch.float32)


def convert_linear(layer: Any, frozen: bool) -> None:
    if frozen and not frozen_names(layer):
        layer.compute_dtype = layer.weight.dtype  # Otherwise PEFT casts an adapter to fp8.
        freeze(layer, "weight", layer.weight)
    adopt(layer, Fp8Linear)


def adopt(layer: Any, kind: type) -> None:
    """Its hooks, its parameters and whatever else refers to it stay as they are."""
    if isinstance(layer, kind):
        return
    layer.__class__ = _combined(kind, layer.__class__)
    if "_old_forward" in vars(layer):  # Accelerate's hooks keep the method that they wrap.
        vars(layer)["_old_forward"] = type(layer).forward.__get__(layer)


def freeze(layer: torch.nn.Module, name: str, matrix: torch.Tensor, parts: int = 1) -> None:
    """Stores `matrix` as `name`. Its rows are `parts` equal parts, in each of which blocks start anew."""
    by_part = matrix.detach().unflatten(-2, (parts, -1))
    if matrix.is_meta:
        data = torch.empty(by_part.shape, dtype=_E4M3, device="meta")
        blocks = [int(ceil_div(side, BLOCK)) for side in by_part.shape[-2:]]
        scales = torch.empty(*by_part.shape[:-2], *blocks, dtype=torch.float32, device="meta")
    else:
        quantized = _safe_to_misread(quantize(by_part, block_2d=True))
        data, scales = quantized.data, quantized.scales
    for key, value in ((name, data), (name + SCALES, scales)):
        setattr(layer, key, torch.nn.Parameter(value.flatten(-3, -2), requires_grad=False))


def _safe_to_misread(q: Fp8) -> Fp8:
    """Transformers cuts a side into equal blocks, as 192 into two of 96. With one scale along it, that does no harm."""
    axes = [at for at in (-2, -1) if q.data.shape[at] % BLOCK and q.data.shape[at] % q.scales.shape[at] == 0]
    if not axes:
        return q
    shared = q.scales.amax(axes, keepdim=True).expand_as(q.scales).contiguous()
    # The scales are powers of two, so only elements that become subnormal lose bits.
    return Fp8(dequantize(Fp8(q.data, q.scales / shared, True), torch.bfloat16).to(_E4M3), shared, True)


def frozen_names(layer: torch.nn.Module) -> list[str]:
    return [key.removesuffix(SCALES) for key in layer._parameters if key.endswith(SCALES)]


def is_plain_linear(layer: torch.nn.Module) -> bool:
    """Whether its class computes no more than the product with its weight, and a bias."""
    return isinstance(layer, torch.nn.Linear) and type(layer).forward in (torch.nn.Linear.forward, Fp8Linear.forward)


def wide_weight(layer: Any, dtype: torch.dtype) -> torch.Tensor:
    """A linear layer's weight, for other products than its own. `dtype` is that of a frozen one."""
    weight = layer.matrix("weight") if isinstance(layer, Fp8Layer) else layer.weight
    return cast(torch.Tensor, dequantize(weight, dtype) if isinstance(weight, Fp8) else weight)


@functools.cache
def _combined(kind: type, own: type) -> Any:
    return type(f"Fp8{own.__name__}", (kind, own), {"__module__": __name__})


def _blank(kind: type, own: type) -> Any:
    return object.__new__(_combined(kind, own))
