"""`cubind.attention` in the models of diffusers. See docs/guides/diffusers.md."""

from cubind._models.diffusers.registration import register

__all__ = ["register"]
