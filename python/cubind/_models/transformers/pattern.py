"""Reads the mask that a model describes.

Transformers describes a mask as a function of indices, which it composes from a few of its own. Those are recognized
by their code, and become attention's fixed rules. Any other is traced.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils


@dataclasses.dataclass
class Pattern:
    causal: bool = False
    left: int | None = None
    right: int | None = None
    chunk_size: int | None = None
    left_padding: torch.Tensor | None = None
    """[batch]: where the first chunk starts."""
    documents: torch.Tensor | None = None
    """[batch, length]: each token's document, where Transformers has found packed ones."""
    places: torch.Tensor | None = None
    """[batch, length]: each token's place in its document, from which chunks then count."""
    function: Callable[..., Any] | None = None
    """The whole description, if the other fields cannot say it. It then applies on top of them."""

    @property
    def hides_nothing(self) -> bool:
        return not self.causal and all(x is None for x in (self.left, self.chunk_size, self.documents, self.function))


def read(function: Callable[..., Any]) -> Pattern:
    pattern = Pattern()
    if not _add(function, pattern):
        pattern.function = function
        if not pattern.causal:  # Only the function knows where the diagonal is.
            pattern.left = pattern.right = None
    return pattern


def _add(function: Callable[..., Any], pattern: Pattern) -> bool:
    """Adds what the function says to the pattern. False if it may hide more than that."""
    name = getattr(function, "__qualname__", type(function).__name__).partition(".<locals>")[0]
    is_theirs = getattr(function, "__module__", None) == masking_utils.__name__
    held = inspect.getclosurevars(function).nonlocals if is_theirs else {}
    match name if is_theirs else None:
        case "and_masks":
            added = [_add(part, pattern) for part in held["mask_functions"]]
            return all(added)
        case "bidirectional_mask_function":
            pass
        case "causal_mask_function":
            pattern.causal = True
        case "sliding_window_overlay" if pattern.left is None:
            pattern.left = held["sliding_window"] - 1
        case "sliding_window_bidirectional_overlay" if pattern.left is None:
            pattern.left = pattern.right = held["sliding_window"]
        case "chunked_overlay" if pattern.chunk_size is None:
            pattern.chunk_size, pattern.left_padding = held["chunk_size"], held["left_padding"]
        case "packed_sequence_mask_function" if pattern.documents is None:
            pattern.documents = held["packed_sequence_mask"]
        case "remap_positions_for_packed_sequence":
            # Within a document these positions rise by one, so distances stay as they are. Only chunks move.
            pattern.places = held["position_ids"]
            return _add(held["mask_function"], pattern)
        case _:
            return False
    return True
