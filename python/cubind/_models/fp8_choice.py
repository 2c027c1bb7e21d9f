"""Which layers of a PyTorch model go to fp8."""

import collections
import dis
import functools
import inspect
import re
from collections.abc import Iterable
from typing import Any

import torch

from cubind._base.errors import InvalidArgument, Unsupported
from cubind._models.fp8_layers import SCALES, Fp8Layer, frozen_names, is_plain_linear
from cubind._models.fp8_rules import SENSITIVE, gains_from_fp8, matches, patterns_in

OP = "fp8.convert"
_WIDE_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def matrix_names(layer: Any) -> tuple[str, ...]:
    """Those of a linear layer or of the experts of Transformers' interface, and none for any other module."""
    if is_plain_linear(layer):
        return ("weight",)
    if hasattr(layer, "has_gate") and hasattr(layer, "_apply_gate") and hasattr(layer, "down_proj"):
        return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"
    return ()


def choose(
    model: torch.nn.Module, frozen: bool, include: str | Iterable[str], exclude: str | Iterable[str]
) -> list[torch.nn.Module]:
    """Raises before any layer has changed."""
    layers = {name: layer for name, layer in model.named_modules() if matrix_names(layer)}
    included, excluded = _named("include", include, layers), _named("exclude", exclude, layers)
    spared = _spared(model, layers, frozen)
    chosen = {name: layer for name, layer in layers.items() if name not in excluded | (spared - included)}
    if not chosen:
        raise InvalidArgument(
            f"{OP}: none of the {len(layers)} linear layers and experts of this {type(model).__name__} would be "
            "converted; pass include= for small ones, and for others that are left by default. A linear layer is a "
            "torch.nn.Linear with its usual forward, so GPT-2's Conv1D is none"
        )
    if not frozen and all(isinstance(layer, Fp8Layer) and frozen_names(layer) for layer in chosen.values()):
        raise InvalidArgument(
            f"{OP}: the layers of this {type(model).__name__} are frozen in fp8 already, so none would train; convert "
            "a model with 16-bit or float32 weights, or train LoRA on this one as it is"
        )
    for name, layer in chosen.items():
        if reason := _why_not(layer, frozen):
            raise Unsupported(f"{OP}: {name or 'the model'} {reason}")
    return list(chosen.values())


def _named(argument: str, patterns: Any, names: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for pattern in patterns_in(patterns):
        named = {name for name in names if isinstance(pattern, str) and matches(name, [pattern])}
        if not named:
            raise InvalidArgument(
                f"{OP}: {argument} has {pattern!r:.80}, which matches no linear layer or experts; pass parts of the "
                'names in model.named_modules(), as in "down_proj" or "layers.0"'
            )
        found |= named
    return found


def _spared(model: Any, layers: dict[str, Any], frozen: bool) -> set[str]:
    """The layers that are left by default."""
    patterns = [*SENSITIVE]
    for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
        patterns += getattr(model, attribute, None) or ()
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    # Frozen, a tied weight would be a copy, and a first parameter is how libraries tell a model's dtype.
    places = [id(parameter) for layer in model.modules() for parameter in layer.parameters(recurse=False)]
    held = {place for place, count in collections.Counter(places).items() if count > 1}
    held |= set(places[:1] if hasattr(type(model), "dtype") else ())

    def is_spared(name: str, layer: Any) -> bool:
        matrices = [getattr(layer, key) for key in matrix_names(layer)]
        if not gains_from_fp8(side for matrix in matrices for side in matrix.shape[-2:]):
            return True
        if frozen and (_is_read_from_above(model, name) or any(id(matrix) in held for matrix in matrices)):
            return True
        return layer is head or matches(name, patterns)

    return {name for name, layer in layers.items() if is_spared(name, layer)}


def _is_read_from_above(model: torch.nn.Module, name: str) -> bool:
    parts = name.split(".")
    owners: list[Any] = [type(model.get_submodule(".".join(parts[:depth]))) for depth in range(len(parts))]
    return any(parts[-1] in _layers_read_by(owner) for owner in owners)


@functools.cache
def _layers_read_by(kind: type) -> set[str]:
    """Each x of which its methods read `x.weight`. They would take the bytes of a frozen one for its values."""
    found = set()
    for name, method in (item for base in kind.__mro__ for item in vars(base).items()):
        if inspect.isfunction(method) and not re.search("init|reset|tie_|resize", name):
            steps = list(dis.get_instructions(inspect.unwrap(method)))
            for owner, read, use in zip(steps, steps[1:], steps[2:], strict=False):
                is_read = owner.opname == read.opname == "LOAD_ATTR" and read.argval == "weight"
                if is_read and use.argval not in ("device", "shape"):
                    found.add(owner.argval)
    return found


def _why_not(layer: Any, frozen: bool) -> str | None:
    if isinstance(layer, Fp8Layer) and frozen_names(layer):
        return None
    if "forward" in vars(layer) and "_old_forward" not in vars(layer):
        return "has had its forward method replaced, as by tensor parallelism; convert the model first, or exclude it"
    for name in matrix_names(layer):
        matrix = getattr(layer, name)
        if matrix.dtype not in _WIDE_TYPES or hasattr(layer, name + SCALES):
            return (
                f"has a {name} of {matrix.dtype}; exclude it. For an fp8 checkpoint, call cubind.transformers.register()"
                ' and pass attn_implementation="cubind" to from_pretrained'
            )
        if frozen and (type(matrix) is not torch.nn.Parameter or (matrix.is_meta and "_old_forward" in vars(layer))):
            return f"has a {name} that is sharded, offloaded or computed; freeze the model first, or exclude it"
    return None
