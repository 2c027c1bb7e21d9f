"""The blocks in which a mask function shows any key, and those in which it shows all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cubind._adapters import frameworks
from cubind._base.arrays import framework_of
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array
from cubind._op.entry import entry
from cubind._op.library import LibraryOp
from cubind._ops.attention.functions.function import Function
from cubind._ops.attention.functions.tracing import traced
from cubind._ops.attention.mask_builders import check_block_size, check_count

_OP = LibraryOp("attention.lists")
_BUILDER = "BlockMask.from_function"


def block_lists(
    function: Function | None, others: dict[str, Any], sizes: Sequence[Any], model: Array, **attributes: Any
) -> list[Array]:
    """indices, counts and whole_blocks, on the device of `model`. `sizes` are batch, heads, q_len and kv_len."""
    adapter = frameworks.adapter_of(model)
    operands = {"extent": adapter.filled_beside((*sizes, 0), 0, model), **others}
    if function is not None:
        operands |= {name: adapter.stop_gradient(x) for name, x in function.operands("mask_mod").items()}
    return _OP(operands, {"mask_mod": function and function.text, **attributes})


@entry
def from_function(
    mask_mod: Any, sizes: dict[str, Any], block_size: int, max_count: int | None, like: Array
) -> tuple[Array, Array, Array, Function, bool]:
    """Also gives the function with arrays of its own, and whether a list may be cut short."""
    if framework_of(like) is None:
        raise InvalidArgument(f"{_BUILDER}: like is {like!r:.80}; pass any array of the framework and device to use")
    check_block_size(_BUILDER, block_size)
    counted = [check_count(_BUILDER, name, size) for name, size in sizes.items()]
    if max_count is not None:
        max_count = check_count(_BUILDER, "max_count", max_count)
    adapter = frameworks.adapter_of(like)
    function = traced(_BUILDER, "mask_mod", mask_mod, like).with_own_arrays()
    indices, counts, whole = block_lists(function, {}, counted, like, block_size=block_size, max_count=max_count)
    may_overflow = max_count is not None and max_count * block_size < counted[-1] and 0 not in counted
    if may_overflow and not adapter.is_capturing():
        may_overflow = False
        if (longest := int(counts.max())) > indices.shape[-1]:
            raise InvalidArgument(f"{_BUILDER}: max_count is {max_count}, but a list has {longest} blocks; raise it")
    return indices, counts, whole, function, may_overflow
