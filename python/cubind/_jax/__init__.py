"""The adapter for JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as xp

from cubind._jax.gradient import with_gradient
from cubind._jax.primitive import call
from cubind._jax.shapes import specs_of

__all__ = ["call", "register", "specs_of", "with_gradient", "xp"]


def register(cls: type, arrays: Sequence[str], static: Sequence[str], rebuild: Callable[..., Any]) -> None:
    def flatten(instance: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children = [(jax.tree_util.GetAttrKey(field), getattr(instance, field)) for field in arrays]
        return children, tuple(getattr(instance, field) for field in static)

    jax.tree_util.register_pytree_with_keys(cls, flatten, rebuild)
