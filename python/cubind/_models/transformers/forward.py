"""The function that a model's attention layers call."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from cubind._models.transformers.latent import attend_to_lists
from cubind._models.transformers.layout import Layout
from cubind._models.transformers.pattern import Pattern
from cubind._models.transformers.refusal import refuse
from cubind._models.transformers.rules import Rules, rules_of
from cubind._models.transformers.texts import attend_by_text
from cubind._op.library import given
from cubind._ops.attention.sparse import attention

# Layers also forward the model's own keywords, such as use_cache, so an unknown one cannot be an error.
_REFUSED = ("alibi", "head_mask", "block_indices")
# These say that they are causal, which eager attention never reads, and then attend to an image with no mask.
_NOT_CAUSAL = ("BridgeTowerSelfAttention",)


def attend(
    block_mask: Callable[..., Any] | None,
    settings: Mapping[str, Any],
    module: torch.nn.Module,
    /,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **more: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, length, dim], and gives [batch, length, heads, dim] and no weights."""
    if more.get("output_attentions"):
        refuse("output_attentions", 'use attn_implementation="eager"')
    if more.get("write_index") is not None or more.get("block_table") is not None:
        refuse("the paged cache of continuous batching")
    for name in _REFUSED:
        if more.get(name) is not None:
            refuse(name)
    sinks = more.get("sinks") if more.get("s_aux") is None else more["s_aux"]
    scores: dict[str, Any] = {"scale": scaling, "sinks": None if sinks is None else sinks.float()}
    if more.get("indices") is not None:
        if dropout or block_mask or more.get("position_bias") is not None:
            refuse("dropout, a bias or a block_mask beside an indexer", "leave them out")
        return attend_to_lists(module, query, key, value, more["indices"], **scores, backend=settings["backend"]), None
    if len(query) < len(key):  # Learned queries serve every row.
        query = query.expand(len(key), -1, -1, -1)
    is_token_mask = isinstance(attention_mask, torch.Tensor) and attention_mask.ndim == 4
    rules = None if is_token_mask else _rules(module, attention_mask, query, key.shape[2], more)
    bias = _bias(more.get("position_bias"), attention_mask[..., : key.shape[2]] if is_token_mask else None)
    if torch.is_autocast_enabled(kind := query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(kind)) for x in (query, key, value))
    run: Any = functools.partial(
        _heads_first if sinks is None or sinks.ndim == 1 else _with_sinks_by_query,
        **scores,
        softcap=more.get("softcap"),
        **given({"bias": bias, "dropout": dropout or None}),
        **{**settings, "deterministic": settings["deterministic"] or bool(more.get("deterministic"))},
    )
    if rules is not None and rules.layout.pattern.function is not None:
        own = block_mask(module, query, key) if block_mask else None
        if own is not None:
            refuse("a block_mask in a layer with a mask function of the model's", "return None for that layer")
        out = run(query, key, value, rules.function_mask(query), **rules.options_on(query.device))
    elif block_mask and rules is not None and not rules.is_whole:
        out = attend_by_text(run, functools.partial(block_mask, module), rules, query, key, value)
    else:
        if rules is not None:
            options = rules.options_on(query.device)
        else:
            options = (
                {"causal": "top_left"} if not is_token_mask and _is_causal(module, more) and query.shape[2] > 1 else {}
            )
        out = run(query, key, value, block_mask(module, query, key) if block_mask else None, **options)
    return out.transpose(1, 2).contiguous(), None


def _bias(position_bias: torch.Tensor | None, mask: torch.Tensor | None) -> torch.Tensor | None:
    """A mask of floats is additive, and hides keys with their type's lowest value."""
    if position_bias is None or mask is None:
        return mask if position_bias is None else position_bias
    return position_bias + mask if mask.is_floating_point() else torch.where(mask, position_bias, -torch.inf)


def _heads_first(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any) -> Any:
    """Its result has the tokens first in memory, as the layer will read it."""
    if query.stride(1) <= query.stride(2) and not torch.compiler.is_compiling():
        return attention(query, key, value, mask, layout="bhsd", **options)  # That lies as the query does.
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    result = attention(query, key, value, mask, **options)
    return (result[0].transpose(1, 2), result[1]) if options.get("return_lse") else result.transpose(1, 2)


def _with_sinks_by_query(*arrays: Any, sinks: torch.Tensor, **options: Any) -> Any:
    """`sinks` is [batch, heads, q_len, 1]. The keys keep what share of the softmax it leaves them."""
    out, lse = _heads_first(*arrays, **options, return_lse=True)
    return (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)


def _rules(
    module: torch.nn.Module, mask: Any, query: torch.Tensor, kv_length: int, more: dict[str, Any]
) -> Rules | None:
    if mask is None:
        # With no mask eager attention has no window, and bidirectional layers count on that.
        if more.get("sliding_window") is not None and _is_causal(module, more):
            refuse("sliding_window in a causal model that makes no mask")
        if more.get("cu_seq_lens_q") is None:
            return None
        layout = Layout(Pattern(_is_causal(module, more)), len(query), query.shape[2], kv_length, query.device)
        mask = rules_of(layout, knows_positions=True)
    elif not isinstance(mask, Rules):
        refuse(
            f"an attention_mask of shape {tuple(getattr(mask, 'shape', ()))}",
            "pass a padding mask, [batch, length], or a token mask, [batch, 1 or heads, q_len, kv_len]",
        )
    rules: Rules = mask.for_queries(query.shape[2]).with_documents_of(more)
    made, needed = (rules.layout.q_length, rules.kv_length), (query.shape[2], kv_length)
    if made != needed and (rules.options or rules.layout.pattern.function is not None):
        refuse(
            f"a {rules.layout.model_type} model that makes one mask for layers of other lengths ({made[0]} queries and "
            f"{made[1]} keys, for {needed[0]} and {needed[1]})"
        )
    return rules


def _is_causal(module: torch.nn.Module, more: dict[str, Any]) -> bool:
    """For a model that makes no mask. Where nothing says so, it is not, as in eager attention."""
    if type(module).__name__ in _NOT_CAUSAL:
        return False
    return bool(getattr(module, "is_causal", False) if more.get("is_causal") is None else more["is_causal"])
