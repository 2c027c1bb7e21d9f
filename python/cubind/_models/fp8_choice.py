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
from cubind._models.fp8_rules import SENSITIVE, gains_from_fp8, matches, named

OP = "fp8.convert"
_WIDE_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_INDEXING = re.compile("LOAD_CONST|LOAD_SMALL_INT|BINARY_")


def matrix_names(layer: Any) -> tuple[str, ...]:
    """Those of a linear layer or of the experts of Transformers' interface, and none for any other module."""
    if is_plain_linear(layer):
        return ("weight",)
    if is_experts(layer) and (isinstance(layer, Fp8Layer) or _only_calls_the_interface(layer)):
        return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"
    return ()


def is_experts(layer: Any) -> bool:
    """Whether it is one of Transformers' interface."""
    return hasattr(layer, "has_gate") and hasattr(layer, "_apply_gate") and hasattr(layer, "down_proj")


def _only_calls_the_interface(experts: Any) -> bool:
    """Its decorator gives the method the name and module of the one that it replaces, but not the globals."""
    variables = getattr(type(experts).forward, "__globals__", {})
    return bool(variables.get("__name__") == "transformers.integrations.moe")


def choose(
    model: torch.nn.Module, frozen: bool, include: str | Iterable[str], exclude: str | Iterable[str]
) -> list[torch.nn.Module]:
    """Raises before any layer has changed."""
    layers = {name: layer for name, layer in model.named_modules() if matrix_names(layer)}
    included, excluded = named(OP, "include", include, layers), named(OP, "exclude", exclude, layers)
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


def _spared(model: Any, layers: dict[str, Any], frozen: bool) -> set[str]:
    """The layers that are left by default."""
    patterns = [*SENSITIVE]
    for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
        patterns += {name for part in model.modules() for name in getattr(part, attribute, None) or ()}
    heads = _heads_of(model)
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
        return layer in heads or matches(name, patterns)

    return {name for name, layer in layers.items() if is_spared(name, layer)}


def _heads_of(model: Any) -> set[torch.nn.Module]:
    """A trainer's module may hold the model, and an adapter may hold its head."""
    if not hasattr(model, "get_output_embeddings"):
        return {head for part in model.children() for head in _heads_of(part)}
    head = model.get_output_embeddings()
    return set(head.modules()) if isinstance(head, torch.nn.Module) else set()


def _is_read_from_above(model: torch.nn.Module, name: str) -> bool:
    parts = name.split(".")
    owners: list[Any] = [type(model.get_submodule(".".join(parts[:depth]))) for depth in range(len(parts))]
    attribute = next((part for part in reversed(parts) if not part.isdigit()), None)
    return any(attribute in _layers_read_by(owner) for owner in owners)


@functools.cache
def _layers_read_by(kind: type) -> set[str]:
    """Each x of which its methods read `x.weight` or `x[0].weight`. They would take a frozen one's bytes for values."""
    found = set()
    for name, method in (item for base in kind.__mro__ for item in vars(base).items()):
        if inspect.isfunction(method) and not re.search("init|reset|tie_|resize", name):
            steps = [step for step in dis.get_instructions(inspect.unwrap(method)) if not _INDEXING.match(step.opname)]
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
                f"has a {name} of {matrix.dtype}; exclude it. For an fp8 checkpoint, call "
                'cubind.transformers.register() and pass attn_implementation="cubind" to from_pretrained'
            )
        if frozen and (type(matrix) is not torch.nn.Parameter or (matrix.is_meta and "_old_forward" in vars(layer))):
            return f"has a {name} that is sharded, offloaded or computed; freeze the model first, or exclude it"
    return None
