"""One call that gives a PyTorch model fp8. PyTorch and Transformers are imported only when it is made."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from cubind._base.by_name import is_instance
from cubind._base.errors import InvalidArgument

Model = TypeVar("Model")


def convert(
    model: Model, *, frozen: bool = False, include: str | Iterable[str] = (), exclude: str | Iterable[str] = ()
) -> Model:
    """Makes a PyTorch module's linear layers, and Transformers' experts, multiply in fp8. It returns the same module.

    It leaves the output head, routers, LoRA's own layers, those that the model keeps in float32, and those with a side
    below 128 or no multiple of 16. Freezing also leaves tied weights, those that another module's code reads,
    and the first parameter of a model that has a `dtype`. A subclass with its own `forward` is never converted.

    Args:
        model: Any `torch.nn.Module`.
        frozen: quantizes the weights once, and drops the wide ones. Their inputs still get gradients. Otherwise the
            parameters stay as they are, for training, and each call casts them.
        include: layers to convert although they would be left. A pattern matches any run of a name's dotted parts, as
            "down_proj", "layers.0" and "layers.*.mlp" do. One that matches nothing is an error.
        exclude: layers to leave, even if they are included.
    """
    if not is_instance(model, "torch.nn", "Module"):
        raise InvalidArgument(f"fp8.convert: model is a {type(model).__name__}; pass a torch.nn.Module")
    _convert(model, frozen, include, exclude)
    return model


def is_pretrained(model: Any) -> bool:
    return is_instance(model, "transformers.modeling_utils", "PreTrainedModel")


def _convert(model: Any, frozen: bool, include: str | Iterable[str], exclude: str | Iterable[str]) -> None:
    from cubind._models import fp8_choice, fp8_layers

    layers = fp8_choice.choose(model, frozen, include, exclude)
    if is_pretrained(model) or not all(map(fp8_layers.is_plain_linear, layers)):
        from cubind._models.transformers import checkpoints

        checkpoints.convert_layers(model, layers, frozen)
        if is_pretrained(model) and frozen:
            checkpoints.describe(model)
    else:
        for layer in layers:
            fp8_layers.convert_linear(layer, frozen)
