"""cubind as an implementation of attention and of experts in Hugging Face Transformers."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import Array
from cubind._ops.attention.block_mask import BlockMask


def register(
    name: str = "cubind",
    *,
    block_mask: Callable[[Any, Array, Array], BlockMask | None] | None = None,
    deterministic: bool = False,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> str:
    """Makes `attn_implementation=name` mean `cubind.attention`, and `experts_implementation=name` mean `cubind.moe`.

    With either, `from_pretrained` runs a fine-grained fp8 checkpoint on `cubind.fp8`. A model that asks for attention
    weights raises `cubind.Unsupported`, as does one that would never call cubind. It returns the name.

    Args:
        name: Registering one again replaces its settings.
        block_mask: A function of the attention module, the query and the key, both [batch, heads, length, dim]. The
            keys of each row are one text from its start, with no padding and no empty slots of a cache. In
            self-attention the queries are its last tokens; if causal, they start a block or lie within one. The
            BlockMask that it returns applies on top of the model's own mask; None leaves that call dense.
        deterministic: As in `cubind.attention`, like backend and config. A model may also ask for it.
    """
    # Transformers takes a name with any of these words for one of its own kinds, and one with a slash for a download.
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name) or re.search("eager|flash|flex|paged|sdpa", name):
        raise InvalidArgument(
            f"transformers.register: name is {name!r:.80}; pass letters, digits, - and _, without eager, flash, flex, "
            "paged or sdpa in them"
        )
    if block_mask is not None and not callable(block_mask):
        raise InvalidArgument(
            f"transformers.register: block_mask is a {type(block_mask).__name__}; pass a function of the module, the "
            "query and the key, since lengths change from call to call"
        )
    try:
        from transformers import AttentionInterface, AttentionMaskInterface

        from cubind._models.transformers import checkpoints, experts, forward, models, rules
    except ImportError as error:
        raise Unsupported(
            f"transformers.register: {error}; install it with: pip install 'cubind[transformers]'"
        ) from error

    settings = {"deterministic": deterministic, "backend": backend, "config": config}
    AttentionInterface.register(name, functools.partial(forward.attend, block_mask, settings))
    AttentionMaskInterface.register(name, rules.make_rules)
    rules.watch_mask_arguments()
    models.watch()
    experts.register(name)
    checkpoints.watch()
    return name
