"""Refuses a model whose attention would never reach cubind. Transformers takes any registered name for any model."""

import functools
import sys
from collections.abc import Iterator
from typing import Any, NoReturn, cast

import torch
from transformers import AttentionInterface, PreTrainedModel

from cubind._models.transformers.latent import keep_latent
from cubind._models.transformers.refusal import refuse
from cubind._models.transformers.rules import is_ours, watch_positions


@functools.cache
def watch() -> None:
    """Transformers has no hook for this, so three methods are wrapped. For other names they do as before."""
    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init
    change = PreTrainedModel.set_attn_implementation

    @functools.wraps(choose)
    def choosing(model: Any, *arguments: Any, **more: Any) -> Any:
        if is_ours(name := choose(model, *arguments, **more)):
            # Some models look their layers' class up by this name while they are built.
            for variable, table in _globals_of(type(model)):
                if variable.endswith("ATTENTION_CLASSES") and isinstance(table, dict):
                    table[name] = functools.partial(_refuse, f"a {model.config.model_type} model")
        return name

    @functools.wraps(finish)
    def finishing(model: Any) -> None:
        if is_ours(model.config._attn_implementation):
            _take(model)
        finish(model)

    @functools.wraps(change)
    def changing(model: Any, attn_implementation: Any, *arguments: Any, **more: Any) -> None:
        for part in _given_our_name(model, model.config, attn_implementation):
            _take(part)
        change(model, attn_implementation, *arguments, **more)
        _reach_copies(model)

    PreTrainedModel.get_correct_attn_implementation = choosing
    PreTrainedModel.post_init = finishing
    PreTrainedModel.set_attn_implementation = changing


def _given_our_name(model: Any, config: Any, names: Any) -> Iterator[torch.nn.Module]:
    """`names` is one for every part of the model, or a dict by the key of each part's config."""
    by_part = names if isinstance(names, dict) else dict.fromkeys(("", *config.sub_configs), names)
    if is_ours(by_part.get("")):
        yield from (part for part in model.modules() if isinstance(part, PreTrainedModel) and part.config is config)
    for key in config.sub_configs:
        if key in by_part and (own := getattr(config, key)) is not None:
            yield from _given_our_name(model, own, by_part[key])


def _reach_copies(model: Any) -> None:
    """T5's two stacks have copies of its config, which Transformers 5.17 leaves with their old name."""
    name = model.config._attn_implementation
    for part in model.modules():
        is_copy = isinstance(part, PreTrainedModel) and type(part.config) is type(model.config)
        if is_copy and (is_ours(name) or is_ours(part.config._attn_implementation)):
            part.config._attn_implementation_internal = name


def _take(model: torch.nn.Module) -> None:
    kinds = {type(layer) for layer in model.modules() if not isinstance(layer, PreTrainedModel)}
    if any("Attention" in kind.__name__ for kind in kinds) and not any(
        isinstance(value, AttentionInterface) for kind in kinds for _, value in _globals_of(kind)
    ):
        _refuse(type(model).__name__)
    for kind in kinds:
        keep_latent(cast(Any, kind))
    watch_positions(model)


def _globals_of(kind: type) -> Iterator[tuple[str, Any]]:
    for name in {base.__module__ for base in kind.__mro__}:
        yield from list(getattr(sys.modules.get(name), "__dict__", {}).items())


def _refuse(model_name: str, /, *_: Any, **__: Any) -> NoReturn:
    refuse(
        f"{model_name}, whose layers compute attention by themselves and do not call Transformers' AttentionInterface,",
        'use attn_implementation="eager". If it is a part of a model, name only the other parts, as in '
        'attn_implementation={"text_config": "cubind"}',
    )
