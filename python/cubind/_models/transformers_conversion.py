"""One call that moves a Transformers model to cubind's kernels. Transformers is imported only when it is made."""

from __future__ import annotations

from typing import Any, TypeVar

from cubind._base.errors import InvalidArgument
from cubind._models import fp8_conversion
from cubind._models.transformers.registration import register

Model = TypeVar("Model")


def convert(model: Model, fp8: str | None = None) -> Model:
    """Moves a Transformers model's attention and experts to cubind, in place, and returns it.

    Args:
        model: A `PreTrainedModel`. If it or a part of it has an attention that came from `register`, all its attention
            stays as it is.
        fp8: "train" or "frozen" also does what `cubind.fp8.convert` does. Call that yourself to choose the layers.
    """
    if not fp8_conversion.is_pretrained(model):
        raise InvalidArgument(
            f"transformers.convert: model is a {type(model).__name__}; pass a PreTrainedModel, before it is wrapped"
        )
    if fp8 not in (None, "train", "frozen"):
        raise InvalidArgument(f'transformers.convert: fp8 is {fp8!r:.80}; pass "train", "frozen" or None')
    _set_implementations(model)
    return model if fp8 is None else fp8_conversion.convert(model, frozen=fp8 == "frozen")


def _set_implementations(model: Any) -> None:
    from cubind._models.fp8_choice import is_experts
    from cubind._models.transformers.rules import is_ours

    name = "cubind" if is_ours("cubind") else register()
    parts = filter(fp8_conversion.is_pretrained, model.modules())
    if not any(is_ours(part.config._attn_implementation) for part in parts):
        model.set_attn_implementation(name)
    if any(map(is_experts, model.modules())):
        model.set_experts_implementation(name)
