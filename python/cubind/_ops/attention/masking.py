"""Fits a mask to a call: checks what it was built for, and joins its rule to the call's own.

The kernels apply a window to every block. So a mask with global blocks becomes two calls, merged by their lse.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from cubind._adapters.adapter import Adapter
from cubind._adapters.frameworks import cast
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array, Spec
from cubind._calls import watching
from cubind._ops.attention.block_mask import BlockMask, FunctionMask
from cubind._ops.attention.mask_builders import positions
from cubind._ops.attention.mask_rule import Rule, named_alignment
from cubind._ops.attention.merging import merge
from cubind._ops.operand_types import to_int32

Window = tuple[Any, Any]
_BARE = "cubind.BlockMask(mask.indices, mask.counts, mask.block_size) is its blocks alone"


@dataclasses.dataclass(frozen=True)
class Part:
    """The arguments of one call. Its mask is bare lists, of int32."""

    mask: BlockMask | None
    causal: Any
    window: Window
    align: str | None

    def attributes(self) -> dict[str, Any]:
        left, right = self.window
        return {"block_size": self.mask and self.mask.block_size, "window_left": left, "window_right": right}


def rank_of(array: Any) -> int:
    return len(getattr(array, "shape", ()))


def segment_id_pair(op: str, segment_ids: Any) -> tuple[Any, Any]:
    if isinstance(segment_ids, tuple | list):
        return _pair(f"{op}: segment_ids", segment_ids, "one array, or a pair for q and kv")
    return segment_ids, segment_ids


def window_sides(op: str, window: Any) -> tuple[Any, Any]:
    return (None, None) if window is None else _pair(f"{op}: window", window, "(left, right)")


def _pair(name: str, value: Any, expected: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        raise InvalidArgument(f"{name} is {value!r:.80}; pass {expected}")
    if len(value) != 2:
        raise InvalidArgument(f"{name} has length {len(value)}; pass {expected}")
    return value[0], value[1]


def check_flags(op: str, **flags: Any) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool | np.bool_):
            raise InvalidArgument(f"{op}: {name} is {flag!r:.80}; pass True or False, and mark it static under jax.jit")


def mask_operands(mask: BlockMask | None) -> dict[str, Array]:
    return {name: mask and getattr(mask, name) for name in ("indices", "counts", "kv_block_sizes")}


def check_mask(op: str, mask: Any, takes_functions: bool = False) -> None:
    if isinstance(mask, FunctionMask) and not takes_functions:
        raise InvalidArgument(f"{op}: mask carries a function, which this op cannot apply; {_BARE}")
    if mask is not None and not isinstance(mask, BlockMask):
        raise InvalidArgument(
            f"{op}: mask is a {type(mask).__module__}.{type(mask).__name__}; pass a cubind.BlockMask, which "
            "BlockMask.from_dense makes from a boolean block map, and BlockMask.from_flex from FlexAttention's mask"
        )


def parts_of(
    op: str, adapter: Adapter, model: Array, call: Part, lengths: tuple[Any, Any] | None, kv_lengths: Array | None
) -> list[Part]:
    """One part, or two that share no key. `lengths` are q_len and kv_len, or None if the op will refuse q or k."""
    align = named_alignment(op, call.causal, call.align)
    mask = call.mask
    if mask is None or lengths is None:
        return [dataclasses.replace(call, align=align)]
    if mask._kv_blocks is not None or mask._rule is not None:
        watching.note_sizes_read()
    _check_blocks(op, mask, lengths[1], kv_lengths is not None)
    indices, counts, sizes = (adapter.constant_beside(to_int32(x), model) for x in mask_operands(mask).values())
    lists = BlockMask(indices, counts, mask.block_size, sizes)
    if mask._rule is None:
        return [Part(lists, call.causal, call.window, align)]

    rule = Rule.from_text(mask._rule)
    align = _alignment(op, mask, rule, call.causal, align)
    has_values = not isinstance(indices, Spec) and _are_lists(lists)
    if _check_lengths(op, mask, rule, align, *lengths, kv_lengths) and has_values:
        ends = adapter.constant_beside(kv_lengths, model)
        lists = _follow_lengths(adapter.xp, lists, mask._kv_len, rule, align, *lengths, ends)

    causal = rule.causal if call.causal is None or call.causal is False or call.causal is np.False_ else call.causal
    window = _narrower(call.window[0], rule.left), _narrower(call.window[1], rule.right)
    if not (rule.global_blocks and rule.has_window) or window == call.window:
        return [Part(lists, causal, window, align)]
    near = far = lists
    if has_values:
        is_global = lists.indices < rule.global_blocks
        near = dataclasses.replace(lists, indices=adapter.xp.where(is_global, -1, lists.indices))
        far = dataclasses.replace(lists, indices=adapter.xp.where(is_global, lists.indices, -1))
    return [Part(near, causal, window, align), Part(far, causal, call.window, align)]


def attend_in_parts(
    attend: Callable[..., Any], parts: list[Part], sinks: Array | None, return_lse: bool, heads_first: bool
) -> Any:
    """`attend(part, sinks, needs_lse)` gives out, and then lse if it is needed. The sinks count in one part only."""
    outputs = attend(parts[0], sinks, len(parts) > 1 or return_lse)
    if len(parts) > 1:
        others = attend(parts[1], None, True)
        if not isinstance(outputs[0], Spec):  # Under `.plan` there is nothing to merge.
            outputs = merge(outputs, others, heads_first)
    return tuple(outputs) if return_lse else outputs[0]


def _are_lists(mask: BlockMask) -> bool:
    return getattr(mask.indices, "ndim", 0) == 4 and tuple(getattr(mask.counts, "shape", ())) == mask.indices.shape[:3]


def _is_comparable(size: Any) -> bool:
    """torch.compile guards a comparison of a symbolic size, but an exported JAX program could not."""
    return isinstance(size, int) or type(size).__module__ == "torch"


def _check_blocks(op: str, mask: BlockMask, kv_len: Any, has_lengths: bool) -> None:
    """Lists for another length are sound data, so the op itself would leave keys unseen and say nothing."""
    built = mask._kv_blocks
    if built is None:
        return

    def refuse(reason: str) -> NoReturn:
        raise InvalidArgument(
            f"{op}: mask was built for {built} KV blocks of {mask.block_size}, but kv_len is {kv_len}, {reason}"
        )

    if not _is_comparable(kv_len):
        if not has_lengths:
            refuse("which is symbolic; fix that size, or make the mask from the traced arrays")
        return
    needed = (kv_len + mask.block_size - 1) // mask.block_size
    # With kv_lengths, a mask may be built for the filled part of a cache.
    if built > needed if has_lengths else built != needed:
        refuse(f"which makes {needed}; build it for these keys, as with sliding_window(..., kv_len={kv_len})")


def _alignment(op: str, mask: BlockMask, rule: Rule, causal: Any, named: str | None) -> str:
    # With equal lengths, the same lists serve both alignments.
    serves_both = rule.align is None or mask._q_len == mask._kv_len
    if named is None:
        return "top_left" if rule.align is None or (serves_both and causal is True) else rule.align
    if named != rule.align and not serves_both:
        raise InvalidArgument(
            f'{op}: mask was built for "{rule.align}", but the call is aligned "{named}"; build it for that alignment'
        )
    return named


def _check_lengths(
    op: str, mask: BlockMask, rule: Rule, align: str, q_len: Any, kv_len: Any, kv_lengths: Array | None
) -> bool:
    """True if only the values of `kv_lengths` tell whether the lists fit."""
    if not (_is_comparable(q_len) and _is_comparable(kv_len)):
        raise InvalidArgument(
            f"{op}: mask has a rule for fixed lengths, but q_len is {q_len} and kv_len is {kv_len}; with symbolic "
            "lengths, pass causal and window in place of the mask"
        )
    moves = align == "bottom_right"
    if kv_lengths is not None and moves and not rule.lists_all:
        raise InvalidArgument(f"{op}: mask was built for one diagonal, and kv_lengths would move it; {_BARE}")
    assert mask._q_len is not None
    assert mask._kv_len is not None
    if kv_lengths is None:
        fits = q_len <= mask._q_len and kv_len <= mask._kv_len
        fits = fits and (not moves or kv_len - q_len == mask._kv_len - mask._q_len)
    else:
        fits = q_len == mask._q_len if moves else q_len <= mask._q_len
    if not fits:
        raise InvalidArgument(
            f"{op}: mask was built for q_len={mask._q_len} and kv_len={mask._kv_len}, but the call has q_len={q_len} "
            f"and kv_len={kv_len}; build it for these lengths"
        )
    return kv_lengths is not None and rule.lists_all and bool(moves or kv_len > mask._kv_len)


def _follow_lengths(
    xp: Any, lists: BlockMask, built: Any, rule: Rule, align: str, q_len: Any, kv_len: Any, kv_lengths: Array
) -> BlockMask:
    """A batch entry of another length than the mask was built for takes the lists that the rule gives for its own."""
    if getattr(kv_lengths, "ndim", 0) != 1 or lists.counts.shape[0] not in (1, kv_lengths.shape[0]):
        return lists
    block, indices, counts = int(lists.block_size), lists.indices, lists.counts[..., None]
    ends = cast(kv_lengths, "int32").clip(0, kv_len)[:, None, None, None]
    moves = align == "bottom_right"
    fits = ends == built if moves else ends <= built
    own = xp.where(fits & (positions(xp, indices) < counts), indices, -1)

    right = 0 if rule.causal else rule.right
    width = kv_blocks = (kv_len + block - 1) // block
    if rule.left is not None and right is not None:
        width = min(width, (rule.left + right + block - 1) // block + 2)
    slots = positions(xp, indices, min(rule.global_blocks + width, kv_blocks))
    diagonals = positions(xp, indices, indices.shape[2]).mT * block + (ends - q_len if moves else 0)
    first = 0 if rule.left is None else ((diagonals - rule.left) // block - rule.global_blocks).clip(0, None)
    anew = xp.where(fits, -1, xp.where(slots < rule.global_blocks, slots, slots + first))
    both = xp.concatenate([own, xp.broadcast_to(anew, (*own.shape[:3], slots.shape[-1]))], axis=-1)
    return BlockMask(both, xp.full_like(both[..., 0], both.shape[-1]), block, lists.kv_block_sizes)


def _narrower(given: Any, carried: int | None) -> Any:
    """A side that is no integer stays, for the op to refuse."""
    if given is None:
        return carried
    return min(given, carried) if carried is not None and isinstance(given, int | np.integer) else given
