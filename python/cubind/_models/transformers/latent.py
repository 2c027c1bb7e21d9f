"""Models whose indexer lists each query's keys, most of them over a latent cache."""

import functools
from typing import Any, cast

import torch
from transformers import __version__, masking_utils

from cubind._models.fp8_layers import is_plain_linear, wide_weight
from cubind._models.transformers.refusal import WAY_OUT, refuse
from cubind._models.transformers.rules import is_ours
from cubind._ops.attention.gather import gather_attention

# Their lists hold all that their masks say. Those of other models are not known to.
_LAYERS = (
    "AXK2Attention",
    "DeepseekV32Attention",
    "Dots3NoteTextAttention",
    "Glm5NextTextAttention",
    "GlmMoeDsaAttention",
    "HYV4Attention",
    "HYV4VLAttention",
    "MistralLarge4TextAttention",
    "Qwen4ExpTextAttention",
    "Qwen4MoeTextAttention",
    "Qwen4TextAttention",
)


@functools.cache
def keep_latent(kind: Any) -> None:
    """A layer of this class then passes its latents as one head of keys, and no values.

    Expanded, each head would gather keys of its own. That remains the way if the projection is more than its weight.
    """
    if kind.__name__ not in _LAYERS or not hasattr(kind, "expand_kv"):
        return
    if not hasattr(masking_utils, "build_attention_mask_from_topk"):  # Until then, lists also held hidden keys.
        refuse(f"{kind.__name__} of Transformers {__version__}", f"upgrade to 5.27, or {WAY_OUT}")
    expand = kind.expand_kv

    @functools.wraps(expand)
    def expanding(layer: Any, latent: torch.Tensor, rotary: torch.Tensor) -> Any:
        up = layer.kv_b_proj
        is_plain = is_plain_linear(up) and not (up._forward_hooks or up._forward_pre_hooks or "forward" in vars(up))
        # In the other models, a layer with no indexer takes the lists of an earlier one.
        has_lists = kind.__name__ != "Dots3NoteTextAttention" or layer.indexer is not None
        if is_plain and has_lists and is_ours(layer.config._attn_implementation):
            return torch.cat([latent, rotary], -1), None
        return expand(layer, latent, rotary)

    kind.expand_kv = expanding


def attend_to_lists(
    layer: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor | None,
    indices: torch.Tensor,
    **options: Any,
) -> torch.Tensor:
    """Takes [batch, heads, length, dim], and gives [batch, length, heads, dim]."""
    if type(layer).__name__ not in _LAYERS:
        refuse(f"indices in {type(layer).__name__}")
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
    q, k = query.transpose(1, 2).to(dtype), key.transpose(1, 2).to(dtype)
    attend: Any = functools.partial(gather_attention, indices=indices[:, :, None], **options)
    if value is not None:
        return cast(torch.Tensor, attend(q, k, value.transpose(1, 2).to(dtype)))
    plain = layer.qk_nope_head_dim
    up = wide_weight(layer.kv_b_proj, dtype).unflatten(0, (q.shape[2], -1))
    q = torch.cat([torch.einsum("bthd,hdl->bthl", q[..., :plain], up[:, :plain]), q[..., plain:]], -1)
    return torch.einsum("bthl,hdl->bthd", attend(q, k, None, v_dim=up.shape[-1]), up[:, plain:]).contiguous()
