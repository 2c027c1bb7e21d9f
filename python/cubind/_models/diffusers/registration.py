"""Adds a backend to those that diffusers knows by name."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import Array
from cubind._ops.attention.block_mask import BlockMask

_serial = itertools.count(1)


def register(
    *,
    block_mask: BlockMask | Callable[[Array, Array], BlockMask | None] | None = None,
    deterministic: bool = False,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> str:
    """Makes `cubind.attention` an attention backend, and returns its name for `model.set_attention_backend`.

    With no arguments the name is "cubind". Any others get a new name, so they change no model that has an earlier one.

    Args:
        block_mask: A BlockMask for the calls that have as many keys as queries. Or a function of the query and the key,
            both [batch, length, heads, dim], that gives one; None leaves that call dense. It applies on top of the
            model's own mask.
        deterministic: As in `cubind.attention`, like backend and config.
    """
    if not (block_mask is None or isinstance(block_mask, BlockMask) or callable(block_mask)):
        raise InvalidArgument(
            f"diffusers.register: block_mask is a {type(block_mask).__module__}.{type(block_mask).__name__}; pass a "
            "cubind.BlockMask, or a function of the query and the key"
        )
    try:
        from diffusers.models import attention_dispatch

        from cubind._models.diffusers.forward import attend
    except ImportError as error:
        raise Unsupported(f"diffusers.register: {error}; install it with: pip install 'cubind[diffusers]'") from error

    is_plain = block_mask is None and not deterministic and backend is None and config is None
    name = "cubind" if is_plain else f"cubind_{next(_serial)}"
    member = _member_of(attention_dispatch.AttentionBackendName, name)
    settings = {"deterministic": deterministic, "backend": backend, "config": config}
    add = attention_dispatch._AttentionBackendRegistry.register(member, supports_context_parallel=True)
    add(functools.partial(attend, block_mask, settings))
    return name


def _member_of(names: Any, name: str) -> Any:
    """diffusers takes only members of its Enum, and has no way to add one."""
    key = name.upper()
    if key not in names.__members__:
        member = str.__new__(names, name)
        member._name_, member._value_, member.__objclass__ = key, name, names
        setattr(names, key, member)
        names._member_map_[key] = names._value2member_map_[name] = member
        names._member_names_.append(key)
    return names[key]
