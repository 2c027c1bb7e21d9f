"""Turns the mask that a model describes into attention's rules, with no matrix of tokens."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, cast

import torch
from transformers import masking_utils

from cubind._adapters.torch import private
from cubind._base.containers import map_leaves
from cubind._base.errors import Unsupported
from cubind._models.transformers.layout import Layout
from cubind._models.transformers.pattern import read
from cubind._models.transformers.refusal import OP, WAY_OUT, refuse
from cubind._ops.attention.block_mask import BlockMask

_noted = threading.local()


class _NoTensor(Unsupported, AttributeError):
    """`hasattr` must still work on the rules."""


@dataclasses.dataclass(frozen=True)
class Rules:
    """What a model carries to its layers in place of a mask.

    It is never None, so a model that would apply a mask by itself fails, rather than attending to every key.
    """

    kv_length: int
    options: dict[str, Any]
    layout: Layout
    is_whole: bool
    """Each row is one text with no padding, and the queries are all of it or its last token."""
    knows_positions: bool
    packed_by: dict[tuple[int, ...], tuple["Rules", Any]] = dataclasses.field(default_factory=dict)
    """Spares later layers the work of `with_documents_of`."""
    broadcast_to: dict[int, "Rules"] = dataclasses.field(default_factory=dict)
    """Likewise for `for_queries`."""
    texts: list[Any] = dataclasses.field(default_factory=list)
    """For `attend_by_text`."""
    masks: dict[torch.device, BlockMask] = dataclasses.field(default_factory=dict)
    """And for `function_mask`."""
    ndim: int = 4
    """Tells Transformers that this is no padding mask."""

    def options_on(self, device: torch.device) -> dict[str, Any]:
        """A model's layers may be on several devices."""
        return dict(map_leaves(lambda x: x.to(device) if isinstance(x, torch.Tensor) else x, self.options))

    def function_mask(self, query: torch.Tensor) -> BlockMask:
        if query.device not in self.masks:
            self.masks[query.device] = _function_mask(self.layout).to(query.device)
        return self.masks[query.device]

    def for_queries(self, count: int) -> "Rules":
        """A mask of padding alone may be made for one query, and left to broadcast."""
        if count == 1 or self.layout.q_length != 1 or not self.layout.pattern.hides_nothing:
            return self
        return cast(Rules, _broadcast(self, count))

    def with_documents_of(self, keywords: Mapping[str, Any]) -> "Rules":
        """Some marks of packed documents reach only the layers."""
        positions = None if self.knows_positions else keywords.get("position_ids")
        bounds, ids = keywords.get("cu_seq_lens_q"), keywords.get("seq_idx")
        if (count := self.layout.document_count) is not None and (bounds is None or len(bounds) == count + 1):
            return self
        if bounds is None and (self.layout.q_length < 2 or (positions is None and ids is None)):
            return self
        return cast(Rules, _repacked(self, positions, ids, bounds, keywords.get("cu_seq_lens_k")))

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoTensor(f"{OP}: {_computing(self, f'mask.{name}')} is not supported; {WAY_OUT}")

    def __getitem__(self, index: Any) -> "Rules":
        """Gemma 4 keeps only the last queries for the layers that share an earlier one's keys."""
        every = slice(None)
        match index:
            case (slice() as rows, slice() as heads, slice(stop=None, step=None) as queries, slice() as keys):
                if rows == heads == keys == every:
                    return cast(Rules, _last_queries(self, queries))
        refuse(_computing(self, "a slice"))

    def _compute(self, *_: Any) -> NoReturn:
        refuse(_computing(self, "arithmetic"))

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __invert__ = __lt__ = __gt__ = _compute

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> NoReturn:
        rules = next(x for x in private.pytree.tree_leaves((arguments, keywords)) if isinstance(x, Rules))
        refuse(_computing(rules, function.__name__))


def _computing(rules: Rules, how: str) -> str:
    layout = vars(rules).get("layout")  # A copy is asked for its attributes before it has any.
    return f"a {layout.model_type if layout else ''} model that computes with its mask ({how})"


def make_rules(*, attention_mask: Any = None, **description: Any) -> Rules:
    """With a static cache, `generate` makes the rules first, and the model then asks again."""
    return attention_mask if isinstance(attention_mask, Rules) else _described(attention_mask, **description)


def is_ours(name: Any) -> bool:
    return masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping.get(name) is make_rules


@functools.cache
def watch_mask_arguments() -> None:
    """Transformers looks for packed documents only with no cache and no padding mask, and by default a model makes a
    cache. It does not hand `position_ids` on to `make_rules`, so they are noted on the way."""
    preprocess = masking_utils._preprocess_mask_arguments

    def noting(config: Any, inputs_embeds: Any, attention_mask: Any, *rest: Any, **more: Any) -> Any:
        result = preprocess(config, inputs_embeds, attention_mask, *rest, **more)
        if not result[0] and not isinstance(attention_mask, Rules) and is_ours(config._attn_implementation):
            _note(*rest, **more)
        return result

    masking_utils._preprocess_mask_arguments = noting


def watch_positions(model: torch.nn.Module) -> None:
    """Some encoders, such as ModernBERT, pass `position_ids` neither to their masks nor to their layers."""
    is_encoder = not any(getattr(layer, "is_causal", False) for layer in model.modules())
    if is_encoder and _entering not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_entering, with_kwargs=True)
        model.register_forward_hook(_leaving, always_call=True)


def _entering(model: Any, arguments: Any, keywords: Mapping[str, Any]) -> None:
    if is_ours(model.config._attn_implementation):
        _note_positions(keywords.get("position_ids"))


def _leaving(model: Any, arguments: Any, result: Any) -> None:
    if is_ours(model.config._attn_implementation):
        _note_positions(None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _note_positions(position_ids: Any) -> None:
    _noted.positions = position_ids


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _note(
    cache: Any = None, position_ids: Any = None, layer_idx: Any = None, encoder_hidden_states: Any = None, **_: Any
) -> None:
    _noted.arguments = (cache, position_ids, encoder_hidden_states is not None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _described(
    padding: torch.Tensor | None,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    device: Any = "cpu",
    config: Any = None,
    **_: Any,
) -> Rules:
    cache, positions, is_cross = vars(_noted).pop("arguments", (None, None, False))
    positions = getattr(_noted, "positions", None) if positions is None else positions
    if padding is not None and padding.ndim != 2:
        refuse(f"an attention_mask of shape {tuple(padding.shape)}", "pass a padding mask, [batch, length]")
    pattern = read(mask_function)
    q_offset = q_offset + 0  # A static cache adds to its own tensor in place.
    layout = Layout(pattern, batch_size, q_length, kv_length, device, q_offset, kv_offset, padding, cache, is_cross)
    layout = dataclasses.replace(layout, model_type=getattr(config, "model_type", ""))
    layout.check_cache()
    layout = (
        layout.packed_by_positions(positions) if pattern.documents is None else layout.packed_by_ids(pattern.documents)
    )
    return rules_of(layout, knows_positions=positions is not None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _repacked(rules: Rules, *marks: Any) -> Rules:
    if (key := tuple(map(id, marks))) not in rules.packed_by:
        positions, ids, q_bounds, kv_bounds = marks
        layout = rules.layout
        if q_bounds is not None:
            layout = layout.packed_by_bounds(q_bounds, kv_bounds)
        elif ids is not None and layout.is_self_attention:
            layout = layout.packed_by_ids(ids)
        else:
            layout = layout.packed_by_positions(positions)
        rules.packed_by[key] = (rules_of(layout, knows_positions=True), marks)  # Holding them keeps their ids apart.
    return rules.packed_by[key][0]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _broadcast(rules: Rules, count: int) -> Rules:
    if count not in rules.broadcast_to:
        layout = dataclasses.replace(rules.layout, q_length=count, is_cross=True)
        rules.broadcast_to[count] = rules_of(layout, knows_positions=True)
    return rules.broadcast_to[count]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _last_queries(rules: Rules, kept: slice) -> Rules:
    layout = rules.layout
    if not (dropped := kept.indices(layout.q_length)[0]):
        return rules
    if layout.starts is not None:
        refuse(f"logits_to_keep with packed documents in a {layout.model_type} model", "pass logits_to_keep=0")
    layout = dataclasses.replace(layout, q_length=layout.q_length - dropped, q_offset=layout.q_offset + dropped)
    return rules_of(layout, knows_positions=True)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _function_mask(layout: Layout) -> BlockMask:
    """The offsets are arrays, so that a step of decoding compiles nothing."""
    function = cast(Callable[..., Any], layout.pattern.function)
    q_offset, kv_offset = (
        torch.as_tensor(x, dtype=torch.int32, device=layout.device) for x in (layout.q_offset, layout.kv_offset)
    )
    return BlockMask.from_function(
        # Transformers makes one mask for all heads, as that of head 0.
        lambda b, h, i, j: function(b, h.new_zeros(()), i + q_offset, j + kv_offset),
        layout.q_length,
        layout.kv_length,
        batch=layout.batch_size,
        like=q_offset,
    )


def rules_of(layout: Layout, *, knows_positions: bool) -> Rules:
    pattern, end, kv_length = layout.pattern, layout.end, layout.kv_length
    options: dict[str, Any] = {}
    if pattern.causal:
        if isinstance(end, int) and end > kv_length:
            refuse(f"a causal mask whose queries end at {end}, past its {kv_length} keys,")
        options["causal"] = "bottom_right"
        if not isinstance(end, int) or end < kv_length:
            options["kv_lengths"] = torch.zeros(layout.batch_size, dtype=torch.int32, device=layout.device).add_(end)
    if pattern.left is not None:
        if not pattern.causal and end != layout.q_length:
            refuse("a sliding window that is not causal, with a cache,")
        options["window"] = (pattern.left, pattern.right)
        if not pattern.causal:
            options["align"] = "top_left"

    keys = torch.arange(kv_length, device=layout.device)
    hidden = None
    if layout.padding is not None:
        hidden = ~layout.real(keys + layout.kv_offset)
        if not (hidden & (keys < end) if pattern.causal else hidden).any():
            hidden = None
    if pattern.chunk_size is not None or layout.starts is not None or hidden is not None:
        q_ids = layout.groups(torch.arange(layout.q_length, device=layout.device) + layout.q_offset)
        kv_ids = layout.groups(keys + layout.kv_offset)
        options["segment_ids"] = (q_ids, kv_ids if hidden is None else kv_ids.masked_fill(hidden, -1))

    is_cut = layout.kv_offset > 0 or "kv_lengths" in options or (pattern.causal and 1 < layout.q_length < kv_length)
    is_whole = hidden is None and layout.starts is None and not is_cut
    return Rules(kv_length, options, layout, is_whole, knows_positions)
