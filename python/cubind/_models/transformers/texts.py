"""Applies a `block_mask` function to each text on its own, so that blocks count from the text's start."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cubind._models.transformers.layout import Layout
from cubind._models.transformers.refusal import refuse
from cubind._models.transformers.rules import Rules
from cubind._ops.attention.block_mask import BlockMask


@dataclasses.dataclass(frozen=True)
class Text:
    """A part of a call's tensors. In rows that share a Text, it lies at the same slots."""

    rows: slice
    queries: range
    keys: range
    """It starts below 0 where a cache has dropped keys."""
    has_gaps: bool


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_by_text(
    attend: functools.partial[torch.Tensor],
    make_mask: Callable[[torch.Tensor, torch.Tensor], Any],
    rules: Rules,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
) -> torch.Tensor:
    if not rules.texts:
        rules.texts.extend(_texts(rules.layout))
    options = rules.options_on(query.device)
    parts = [part for text in rules.texts for part in _with_masks(text, make_mask, rules.layout, query, key)]
    if all(mask is None for _, mask in parts):
        return attend(query, key, value, None, **options)

    if "window" in options and not rules.layout.is_self_attention:
        refuse("a block_mask in padded cross-attention with a sliding window", "return None for that layer")
    options.pop("kv_lengths", None)
    ids = options.pop("segment_ids", None)
    out = query.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]).transpose(1, 2)
    for text, mask in parts:
        rows, queries, keys = text.rows, _slice(text.queries), _slice(text.keys)
        own = dict(options)
        for name in ("bias", "sinks"):
            if (by_token := attend.keywords.get(name)) is not None and by_token.ndim == 4:
                cuts = zip(by_token.shape, (rows, slice(None), queries, keys), strict=True)
                own[name] = by_token[tuple(slice(None) if size == 1 else cut for size, cut in cuts)]
        if ids is not None and (rules.layout.pattern.chunk_size is not None or text.has_gaps):
            own["segment_ids"] = (ids[0][rows, queries].contiguous(), ids[1][rows, keys].contiguous())
        out[rows, :, queries] = attend(query[rows, :, queries], key[rows, :, keys], value[rows, :, keys], mask, **own)
    return out


def _with_masks(
    text: Text, make_mask: Callable[..., Any], layout: Layout, query: torch.Tensor, key: torch.Tensor
) -> Iterator[tuple[Text, Any]]:
    def masked(part: Text) -> tuple[Text, Any]:
        return part, make_mask(query[part.rows, :, _slice(part.queries)], key[part.rows, :, _slice(part.keys)])

    _, mask = masked(text)
    if mask is not None and text.keys.start < 0:
        refuse(
            f"a block_mask in a layer whose cache has dropped the text's first {-text.keys.start} keys",
            "return None for sliding-window layers, or use a DynamicCache(), which with no config keeps every key",
        )
    if mask is not None and text.has_gaps:
        refuse("a block_mask with padding inside a text", "pad on the left")
    # Blocks of queries count from the first query, so those before the text's next block get a call of their own.
    before = len(text.keys) - len(text.queries)
    head = -before % mask.block_size if isinstance(mask, BlockMask) and layout.pattern.causal else 0
    if 0 < head < len(text.queries):
        yield masked(dataclasses.replace(text, queries=text.queries[:head], keys=text.keys[: before + head]))
        yield masked(dataclasses.replace(text, queries=text.queries[head:]))
    else:
        yield text, mask


def _texts(layout: Layout) -> list[Text]:
    """Those that have queries. It waits for the device."""
    q_offset, is_self = int(layout.q_offset), layout.is_self_attention
    end = q_offset + layout.q_length if is_self else layout.kv_offset + layout.kv_length
    real = layout.real(torch.arange(end, device=layout.device)).cpu()
    starts = torch.zeros(layout.batch_size, 0) if layout.starts is None else layout.starts.cpu()

    def spans(row: int) -> Iterator[tuple[range, range, bool]]:
        for low, high in itertools.pairwise([0, *starts[row].nonzero()[:, 0].tolist(), end]):
            slots = real[row, low:high].nonzero()[:, 0] + low
            if len(slots):
                first, stop = int(slots[0]), int(slots[-1]) + 1
                queries = range(max(first - q_offset, 0), stop - q_offset) if is_self else range(layout.q_length)
                if queries:
                    yield queries, range(first - layout.kv_offset, stop - layout.kv_offset), len(slots) < stop - first

    by_row = [list(spans(row)) for row in range(layout.batch_size)]
    if by_row and by_row.count(by_row[0]) == len(by_row):
        return [Text(slice(None), *span) for span in by_row[0]]
    return [Text(slice(row, row + 1), *span) for row, own in enumerate(by_row) for span in own]


def _slice(slots: range) -> slice:
    return slice(max(slots.start, 0), max(slots.stop, 0))
