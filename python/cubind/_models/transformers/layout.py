"""Where the tokens of a call lie: their padding, their documents and their place in the cache."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from cubind._models.transformers.pattern import Pattern
from cubind._models.transformers.refusal import refuse

_HOLDS_DOCUMENTS = "_cubind_holds_packed_documents"
_UNPACK = "give each document a row of the batch"


@dataclasses.dataclass(frozen=True)
class Layout:
    """Offsets count slots from the start of the padding mask, which also covers what a cache has dropped."""

    pattern: Pattern
    batch_size: int
    q_length: int
    kv_length: int
    device: Any
    q_offset: Any = 0
    """A static cache gives a tensor."""
    kv_offset: int = 0
    padding: torch.Tensor | None = None
    cache: Any = None
    is_cross: bool = False
    starts: torch.Tensor | None = None
    """bool [batch, q_length]: the tokens that start a document, other than a row's first. None is not packed."""
    document_count: int | None = None
    """Through all the rows, where they are known to be packed."""
    model_type: str = ""
    """For messages."""

    @property
    def end(self) -> Any:
        """Where the queries end among the keys."""
        return self.q_offset - self.kv_offset + self.q_length

    @property
    def is_self_attention(self) -> bool:
        if self.pattern.function is not None and self.cache is not None:
            return not self.is_cross
        return self.pattern.causal or (not self.is_cross and bool(self.end == self.kv_length))

    def real(self, slots: torch.Tensor) -> torch.Tensor:
        """bool [batch, len(slots)]: which are no padding."""
        if self.padding is None:
            return torch.ones(self.batch_size, len(slots), dtype=torch.bool, device=self.device)
        with_end = torch.nn.functional.pad(self.padding.bool(), (0, 1))
        return with_end[:, slots.clamp(max=self.padding.shape[1])]

    def check_cache(self) -> None:
        """A later call's mask does not say where the documents in the cache start."""
        if getattr(self.cache, _HOLDS_DOCUMENTS, False):
            if self.q_offset > 0:
                refuse("going on from a cache that holds packed documents", _UNPACK)
            delattr(self.cache, _HOLDS_DOCUMENTS)

    def packed_by_positions(self, position_ids: torch.Tensor | None) -> Layout:
        """A document starts wherever the positions return to their lowest, as in Transformers' FlashAttention.

        Positions that never rise mark nothing. Decision Transformer passes zeros, and adds its own.
        """
        if position_ids is None or position_ids.shape[1:] != (self.q_length,) or self.q_length < 2:
            return self
        if not self.pattern.causal and (self.padding is not None or not self.is_self_attention):
            return self
        real = self._real_queries()
        positions = position_ids.to(self.device)
        lowest = torch.where(real, positions, positions.max()).amin(1, keepdim=True)
        rises = (real & (positions > lowest)).any()
        return self.packed_at(real & (positions == lowest) & rises)

    def packed_by_ids(self, ids: torch.Tensor) -> Layout:
        return self.packed_at((ids.diff(prepend=ids[:, :1]) != 0).to(self.device))

    def packed_by_bounds(self, q_bounds: torch.Tensor, kv_bounds: torch.Tensor | None) -> Layout:
        """The bounds count tokens through all the rows."""
        bounds, total = q_bounds.tolist(), self.batch_size * self.q_length
        if not self.is_self_attention or (kv_bounds is not None and kv_bounds.tolist() != bounds):
            refuse("cu_seq_lens_q with keys that are not the queries' own tokens", _UNPACK)
        if bounds != sorted(bounds) or bounds[:1] != [0] or bounds[-1] != total:
            refuse(f"cu_seq_lens_q={bounds!s:.80}", f"it must rise from 0 to the batch's {total} tokens")
        starts = torch.zeros(total + 1, dtype=torch.bool, device=self.device)
        starts[bounds] = True
        return self.packed_at(starts[:-1].view(self.batch_size, self.q_length))

    def packed_at(self, starts: torch.Tensor) -> Layout:
        real = self._real_queries()
        starts = starts & (real.cumsum(1) - real.long() > 0)
        if self.starts is not None:
            starts = starts | self.starts
        if starts.is_cuda and torch.cuda.is_current_stream_capturing():
            # A CUDA graph cannot look at the values, and is replayed with others.
            is_first_call = isinstance(self.q_offset, int) and self.q_offset == 0
            return dataclasses.replace(self, starts=starts) if is_first_call else self
        if not (count := int(starts.sum())):
            return self
        if self.q_offset > 0:
            refuse("packed documents after the tokens in a cache", _UNPACK)
        if self.cache is not None:
            setattr(self.cache, _HOLDS_DOCUMENTS, True)
        return dataclasses.replace(self, starts=starts, document_count=self.batch_size + count)

    def groups(self, slots: torch.Tensor) -> torch.Tensor:
        """int32 [batch, len(slots)], from 0 up: equal for the slots of one chunk of one document."""
        pattern = self.pattern
        first = torch.zeros(self.batch_size, len(slots), dtype=torch.long, device=self.device)
        own = slots.clamp(max=self.q_length - 1)  # With documents, any later slots are the empty ones of a cache.
        if self.starts is not None:
            first = (self.starts * torch.arange(self.q_length, device=self.device)).cummax(1).values[:, own]
        if pattern.chunk_size is None or pattern.left_padding is None:
            return first.int()
        origin = torch.maximum(first, pattern.left_padding[:, None])
        into_chunk = 0 if pattern.places is None else pattern.places.gather(1, first) % pattern.chunk_size
        return (first + (slots - origin + into_chunk).clamp(min=0) // pattern.chunk_size).int()

    def _real_queries(self) -> torch.Tensor:
        return self.real(torch.arange(self.q_length, device=self.device) + self.q_offset)
