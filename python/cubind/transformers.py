"""cubind's attention, experts and fp8 in the models of Hugging Face Transformers. See docs/guides/transformers.md."""

from cubind._models.transformers.registration import register
from cubind._models.transformers_conversion import convert

__all__ = ["convert", "register"]
