"""`cubind.attention` in the models of Hugging Face Transformers. See docs/guides/transformers.md."""

from cubind._models.transformers.registration import register

__all__ = ["register"]
