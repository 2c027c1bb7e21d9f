"""`cubind.attention` as the `attention_fn` of Flax's attention layers, linen and nnx."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from cubind._adapters import frameworks
from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import Array
from cubind._ops.attention.block_mask import BlockMask
from cubind._ops.attention.functions.function import ARGUMENTS
from cubind._ops.attention.functions.tracing import traced
from cubind._ops.attention.mask_rule import Rule
from cubind._ops.attention.masking import check_mask
from cubind._ops.attention.mods import KEYWORDS, Mods
from cubind._ops.attention.sparse import attend_with, attention

_OP = "flax.attention_fn"
_RULES = ("causal", "window", "align", "kv_lengths", "segment_ids", "score_mod", "mask_mod")
_OPTIONS = (*_RULES, "scale", "softcap", "sinks", "backend", "config")


def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: BlockMask | Array | None = None,
    *,
    block_mask: BlockMask | Callable[[Array, Array], BlockMask | None] | None = None,
    deterministic_gradients: bool = False,
    # Linen passes only the arguments that are named here, and drops the rest in silence.
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    is_causal: bool = False,
    **options: Any,
) -> Array:
    """Takes the place of Flax's `dot_product_attention`. Set its own options with `functools.partial`.

    Sown weights and custom einsums raise `cubind.Unsupported`. Dropout draws other bits than Flax's own does.

    Args:
        query: [batch..., q_len, heads, dim]. The batch dimensions count as one for the block mask and the options.
        bias: It broadcasts to [batch..., heads, q_len, kv_len].
        mask: From the layer's call: a BlockMask, or a mask that broadcasts like the bias. A mask of keys,
            [batch..., 1, 1, kv_len], is the fastest.
        block_mask: A BlockMask, or a function that makes one from the query and the key. Under a mask of keys it gets
            them with any left padding moved to the end of the keys, and of as many queries.
        deterministic_gradients: The `deterministic` of `cubind.attention`. Flax uses that name for dropout.
        options: causal, window, align, kv_lengths, segment_ids, score_mod, mask_mod, scale, softcap, sinks, backend
            and config, as in `cubind.attention`.
    """
    known = ", ".join(("block_mask", "deterministic_gradients", *_OPTIONS))
    refused = {
        "sow_weights": (module is not None, "the weights are never formed"),
        "qk_attn_weights_einsum": (qk_attn_weights_einsum is not None, "the products are inside the kernel"),
        "attn_weights_value_einsum": (attn_weights_value_einsum is not None, "the products are inside the kernel"),
    } | {name: (True, f"its options are {known}") for name in options if name not in _OPTIONS}
    for name, (is_asked, reason) in refused.items():
        if is_asked:
            raise Unsupported(f"{_OP}: {name} is not supported; {reason}")
    batch = query.shape[:-3]
    if any(x.ndim < 3 or x.shape[:-3] != batch for x in (query, key, value)):
        raise InvalidArgument(
            f"{_OP}: query is {query.shape}, key {key.shape} and value {value.shape}; each must be "
            "[batch..., length, heads, dim], with the same batch"
        )

    jnp = frameworks.load("jax").xp
    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    q, k, v = (jnp.asarray(x, dtype).reshape(math.prod(batch), *x.shape[-3:]) for x in (query, key, value))
    q_len, kv_len = q.shape[1], k.shape[1]
    if is_causal:
        if options.get("causal") == "bottom_right" and (q_len != kv_len or options.get("kv_lengths") is not None):
            raise InvalidArgument(f'{_OP}: is_causal=True means "top_left", but causal is "bottom_right"; pass one')
        options["causal"] = options.get("causal") or "top_left"
    sizes = q.shape[2], q_len, kv_len
    if bias is not None:
        options["bias"] = _by_pair(jnp, "bias", jnp.asarray(bias, jnp.result_type(bias, dtype)), batch, sizes)
    if dropout_rate > 0 and not deterministic:
        options |= {"dropout": dropout_rate, "seed": dropout_rng}
    visible = None
    if isinstance(mask, BlockMask):
        if block_mask is not None:
            raise InvalidArgument(f"{_OP}: mask is a BlockMask and block_mask is set too; pass one of them")
        block_mask = mask
    elif mask is not None and any(size != 1 for size in jnp.shape(mask)[-3:-1]):
        pairs = _by_pair(jnp, "mask", jnp.asarray(mask).astype(bool), batch, sizes)
        options["bias"] = pairs if bias is None else jnp.where(pairs, options["bias"], -jnp.inf)
    elif mask is not None:
        keys = _by_pair(jnp, "mask", jnp.asarray(mask).astype(bool), batch, (1, 1, kv_len))
        visible = jnp.broadcast_to(keys[:, 0, 0], (len(q), kv_len))
        if options.get("segment_ids") is not None:
            raise InvalidArgument(
                f"{_OP}: a mask of keys and segment_ids are both set; give hidden keys an id of their own"
            )
        options["segment_ids"] = (jnp.ones((len(visible), q_len), jnp.int32), visible.astype(jnp.int32))
        if q_len == 1 < kv_len:
            _check_decoding(q, options)
        # nnx never passes is_causal while it decodes.
        has_diagonal = options.get("causal") or options.get("window") or isinstance(block_mask, BlockMask)
        if q_len == 1 and not is_causal and has_diagonal:
            options.pop("align", None)
            options |= _at_last_visible_key(jnp, visible, options.get("kv_lengths"))
    attend: Any = functools.partial(_attention, broadcast_dropout, deterministic=deterministic_gradients, **options)
    if callable(block_mask) and visible is not None and visible.size:
        out = _attend_from_first_key(jnp, attend, block_mask, q, k, v, visible)
    else:
        out = attend(q, k, v, block_mask(q, k) if callable(block_mask) else block_mask)
    return out.reshape(*batch, *out.shape[1:])


def _attention(broadcast_dropout: bool, q: Array, k: Array, v: Array, mask: BlockMask | None, **options: Any) -> Array:
    options = attention.__wrapped__.__kwdefaults__ | options  # type: ignore[attr-defined]
    mods = Mods.of(_OP, q, *(options.pop(name) for name in KEYWORDS))
    return attend_with(dataclasses.replace(mods, shares_dropout=broadcast_dropout), q, k, v, mask, **options)


def _check_decoding(q: Array, options: dict[str, Any]) -> None:
    for role in ARGUMENTS:
        if options.get(role) is not None and traced(_OP, role, options[role], q).reads("query"):
            raise Unsupported(
                f"{_OP}: {role} reads q_idx, which is 0 for a single query wherever that lies in the cache; while "
                "decoding, let it capture the position instead"
            )


def _by_pair(jnp: Any, name: str, array: Array, batch: tuple[int, ...], sizes: tuple[int, int, int]) -> Array:
    """With one batch axis. What it broadcasts along stays 1."""
    whole = (*batch, *sizes)
    shape = (1,) * (len(whole) - array.ndim) + array.shape
    if len(shape) > len(whole) or any(own not in (1, size) for own, size in zip(shape, whole, strict=True)):
        raise InvalidArgument(f"{_OP}: {name} has shape {array.shape}; it must fit {whole}")
    if all(size == 1 for size in shape[:-3]):
        return array.reshape(1, *shape[-3:])
    return jnp.broadcast_to(array, (*batch, *shape[-3:])).reshape(math.prod(batch), *shape[-3:])


def _at_last_visible_key(jnp: Any, visible: Array, lengths: Any) -> dict[str, Any]:
    """With decode=True, only the mask tells that the query is the last token in the cache."""
    slots = jnp.arange(1, visible.shape[1] + 1, dtype=jnp.int32)[None]
    ends = jnp.max(jnp.where(visible, slots, 0), axis=1, initial=0)
    if lengths is not None:
        # `attention` says what is wrong with any other.
        ends = jnp.minimum(ends, lengths) if getattr(lengths, "shape", None) == ends.shape else lengths
    return {"causal": "bottom_right", "kv_lengths": ends}


def _attend_from_first_key(
    jnp: Any,
    attend: functools.partial[Array],
    make_mask: Callable[[Array, Array], BlockMask | None],
    q: Array,
    k: Array,
    v: Array,
    visible: Array,
) -> Array:
    """A function cannot see the mask of keys. So left padding moves to the end, and blocks count from the text."""
    options, q_len, kv_len = attend.keywords, q.shape[1], k.shape[1]
    padding = jnp.argmax(visible, axis=1).astype(jnp.int32)[:, None]
    rows, slots = jnp.arange(len(visible))[:, None], jnp.arange(kv_len, dtype=jnp.int32)[None]
    ahead = (slots + padding) % kv_len
    moved_q, moved_k = q[rows, ahead] if q_len == kv_len else q, k[rows, ahead]
    if (blocks := make_mask(moved_q, moved_k)) is None:
        return attend(q, k, v, None)
    if q_len == 1 < kv_len:
        raise Unsupported(
            f"{_OP}: a function as block_mask is not supported while decoding, since it cannot tell how much of the "
            "cache is filled; let it return None for a single query, or pass a BlockMask that is made for this step"
        )
    check_mask(_OP, blocks, takes_functions=True)
    if moved := [name for name in ("bias", "score_mod", "mask_mod") if options.get(name) is not None]:
        raise Unsupported(
            f"{_OP}: under a mask of keys, a function as block_mask moves the tokens, which {moved[0]} would not "
            "follow; pass a BlockMask, which counts slots"
        )
    rule = Rule.from_text(blocks._rule) if blocks._rule else None
    has_diagonal = options.get("causal") or options.get("window") or rule
    if (q_len > 1 and options.get("kv_lengths") is not None) or (has_diagonal and q_len != kv_len):
        raise Unsupported(
            f"{_OP}: a function as block_mask cannot tell where the text starts under a mask of keys with kv_lengths, "
            f"or with causal or window for {q_len} queries and {kv_len} keys; pass a BlockMask, which counts slots"
        )
    q_ids, kv_ids = options["segment_ids"]
    if options.get("causal") or (rule and rule.causal):  # The padding's queries still see no key.
        q_ids = jnp.where(ahead < padding, 2, q_ids)
    out = attend(moved_q, moved_k, v[rows, ahead], blocks, segment_ids=(q_ids, kv_ids[rows, ahead]))
    return out[rows, (slots - padding) % kv_len] if q_len == kv_len else out
