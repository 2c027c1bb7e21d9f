"""The function that diffusers dispatches attention to."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from diffusers.models.attention_dispatch import SeqAllToAllDim
from torch.nn.attention import flex_attention

from cubind._adapters.torch import private
from cubind._base.errors import Unsupported
from cubind._ops.attention.block_mask import BlockMask
from cubind._ops.attention.sparse import attention

_TOKENS, _HEADS = 1, 2


def attend(
    block_mask: Any,
    settings: Mapping[str, Any],
    /,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Any:
    """Takes and gives [batch, length, heads, dim]. The lse is [batch, length, heads], as other backends give it."""
    group = _group_of(_parallel_config, block_mask, is_causal, key.shape[_HEADS])
    if group is not None:
        if isinstance(attn_mask, torch.Tensor) and attn_mask.shape[-1] == key.shape[_TOKENS]:
            attn_mask = private.all_gather(attn_mask, attn_mask.ndim - 1, group)
        query, key, value = (SeqAllToAllDim.apply(group, x, _HEADS, _TOKENS) for x in (query, key, value))
    options = {**_masking(block_mask, attn_mask, query, key), **settings}
    if dropout_p:
        options["dropout"] = dropout_p
    causal = "top_left" if is_causal else False
    result = attention(query, key, value, causal=causal, scale=scale, return_lse=return_lse, **options)
    outputs = [result[0], result[1].transpose(1, 2)[..., None]] if return_lse else [result]
    if group is not None:
        outputs = [SeqAllToAllDim.apply(group, x, _TOKENS, _HEADS) for x in outputs]
    return (outputs[0], outputs[1][..., 0]) if return_lse else outputs[0]


def _masking(block_mask: Any, attn_mask: Any, query: torch.Tensor, key: torch.Tensor) -> dict[str, Any]:
    (batch, q_len), kv_len = query.shape[:2], key.shape[_TOKENS]
    if callable(block_mask):
        mask = block_mask(query, key)
    else:
        mask = block_mask if block_mask is not None and q_len == kv_len else None
    if attn_mask is None:
        return {"mask": mask}
    if isinstance(attn_mask, BlockMask | flex_attention.BlockMask):
        if mask is not None:
            _refuse("a block_mask beside the model's own block mask", "leave it out for that model")
        return {"mask": attn_mask if isinstance(attn_mask, BlockMask) else BlockMask.from_flex(attn_mask)}
    if attn_mask.shape == (batch, kv_len):
        attn_mask = attn_mask[:, None, None]
    if attn_mask.dtype != torch.bool or attn_mask.shape != (batch, 1, 1, kv_len):
        return {"mask": mask, "bias": attn_mask}
    # As segments, padding needs no mask function.
    return {"mask": mask, "segment_ids": (attn_mask.new_ones(batch, q_len), attn_mask[:, 0, 0])}


def _group_of(config: Any, block_mask: Any, is_causal: bool, kv_heads: int) -> Any:
    """The ranks that trade their tokens for heads, if there is context parallelism."""
    context = None if config is None else config.context_parallel_config
    if context is None:
        return None
    if context.ring_degree > 1 or context.ulysses_anything:
        _refuse("ring_degree or ulysses_anything", "use ulysses_degree alone")
    if kv_heads % context.ulysses_degree != 0:
        _refuse(f"{kv_heads} KV heads with ulysses_degree={context.ulysses_degree}", "use a degree that divides them")
    # A model that joins text to the image does so on each rank, which changes the order of the tokens.
    if is_causal or isinstance(block_mask, BlockMask):
        _refuse("a causal rule or a fixed block_mask under context parallelism", "pass a function as block_mask")
    return context._ulysses_mesh.get_group()


def _refuse(what: str, way_out: str) -> NoReturn:
    raise Unsupported(f"diffusers: cubind's backend does not take {what}; {way_out}")
