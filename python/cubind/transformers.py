"""cubind's attention, experts and fp8 in the models of Hugging Face Transformers. See docs/guides/transformers.md."""

from cubind._models.conversion import convert
from cubind._models.transformers.registration import register

__all__ = ["convert", "register"]
