"""Launches of Triton kernels. Compiling one needs the `triton` extra. See docs/guides/other-kernels.md."""

from cubind._sources.triton.ops import configs, launch

__all__ = ["configs", "launch"]
