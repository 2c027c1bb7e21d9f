"""`cubind.attention` and blockwise fp8 in Flax's layers. See docs/guides/flax.md."""

from cubind._models.flax.attention import attention_fn
from cubind._models.flax.conversion import to_fp8
from cubind._models.flax.product import dot_general

__all__ = ["attention_fn", "dot_general", "to_fp8"]
