"""`cubind.attention` in Flax's attention layers. See docs/guides/flax.md."""

from cubind._models.flax import attention_fn

__all__ = ["attention_fn"]
