"""The KV blocks that each query block sees."""

from __future__ import annotations

import dataclasses
import importlib
import types
from collections.abc import Callable
from typing import Any

from cubind._adapters.frameworks import container, to_host
from cubind._base.arrays import framework_of
from cubind._base.containers import get_state, map_leaves, set_state
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array
from cubind._calls import watching
from cubind._ops.attention import mask_builders, mask_report
from cubind._ops.attention.functions import lists
from cubind._ops.attention.functions.function import Function
from cubind._ops.attention.functions.tracing import traced_early
from cubind._ops.attention.mask_builders import Lists, check_block_size, check_count
from cubind._ops.attention.mask_rule import Rule
from cubind._ops.operand_types import to_int32


@container(
    arrays=("indices", "counts", "kv_block_sizes"), static=("block_size", "_kv_blocks", "_rule", "_q_len", "_kv_len")
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BlockMask:
    """Lists of KV blocks, as device data: a new mask of the same shape compiles nothing. It is a pytree.

    The builders list blocks in rising order. `from_dense` and `from_scores` run in their input's framework. The density
    that `print` shows is the share of blocks that are listed.

    Attributes:
        indices: Integers [batch, heads, ceil(q_len / block_size), max_count]: the KV blocks that each query block sees,
            in any order. Batch or heads may be 1, and heads may be kv_heads. An index out of range is skipped, and a
            duplicate counts each time.
        counts: Integers, the same without the last axis: how much of each list counts. It is clamped to the list.
            The rest of a list may hold anything.
        block_size: 64 or 128 tokens.
        kv_block_sizes: Integers [kv_blocks] or [batch, kv_blocks]: the real tokens at the start of each KV block.
    """

    indices: Array
    counts: Array
    block_size: int = 128
    kv_block_sizes: Array | None = None
    # What a builder made the lists for. As fields they outlast `dataclasses.replace`.
    _: dataclasses.KW_ONLY
    _kv_blocks: int | None = None
    _rule: str | None = None
    _q_len: int | None = None
    _kv_len: int | None = None

    def __post_init__(self) -> None:
        check_block_size("BlockMask", self.block_size)

    @classmethod
    def from_dense(cls, blocks: Array, block_size: int = 128, kv_block_sizes: Array | None = None) -> BlockMask:
        """From a boolean map of blocks, [batch, heads, q_blocks, kv_blocks], whose leading axes may be left out."""
        return cls._from_lists(mask_builders.from_dense(blocks), block_size, kv_block_sizes)

    @classmethod
    def from_scores(
        cls, scores: Array, top_k: int, block_size: int = 128, kv_block_sizes: Array | None = None
    ) -> BlockMask:
        """Lists each query block's `top_k` best KV blocks. `scores` is shaped like the map of `from_dense`.

        A tie goes to the earlier block. A block that scores -inf or NaN is never listed.
        """
        return cls._from_lists(mask_builders.from_scores(scores, top_k), block_size, kv_block_sizes)

    @classmethod
    def sliding_window(
        cls,
        q_len: int,
        window: tuple[int | None, int | None],
        block_size: int = 128,
        *,
        kv_len: int | None = None,
        global_blocks: int = 0,
        causal: bool | str = False,
        align: str | None = None,
    ) -> BlockMask:
        """Each query sees its window, to the token, and the first `global_blocks` KV blocks. It gives NumPy arrays.

        `window`, `causal` and `align` mean what they do in `attention`, and the mask carries them there. `causal` holds
        in the global blocks too. `kv_len` is `q_len` unless given.
        """
        built = mask_builders.sliding_window(q_len, kv_len, window, block_size, global_blocks, causal, align)
        return cls._from_lists(built[0], block_size)._with_rule(*built[1:])

    @classmethod
    def from_function(
        cls,
        mask_mod: Callable[..., Any],
        q_len: int,
        kv_len: int,
        *,
        batch: int = 1,
        heads: int = 1,
        block_size: int = 128,
        max_count: int | None = None,
        like: Array,
    ) -> BlockMask:
        """Lists exactly the blocks in which `mask_mod(b, h, q_idx, kv_idx)` shows a key, with no matrix of tokens.

        The mask carries the function and a copy of its arrays, so `attention` applies it to the token.

        Args:
            batch: That of the call, if the function reads b.
            heads: The query heads of the call, if the function reads h.
            max_count: The room in each list, by default for all KV blocks. A longer list raises. While tracing or
                capturing that cannot be known, so `attention` then gives NaN.
            like: Any array of the framework and the device to use.
        """
        function = traced_early("BlockMask.from_function", "mask_mod", mask_mod, like)
        sizes = {"batch": batch, "heads": heads, "q_len": q_len, "kv_len": kv_len}
        indices, counts, whole, carried, may_overflow = lists.from_function(
            function, sizes, block_size, max_count, like
        )
        return FunctionMask.of((indices, counts), whole, carried, block_size, (q_len, kv_len), may_overflow)

    @classmethod
    def from_flex(cls, mask: Any, *, allow_partial: bool = False) -> BlockMask:
        """From FlexAttention's BlockMask. One on the CPU gives NumPy arrays, and one on a GPU gives tensors there.

        If it has partial blocks, the result carries its `mask_mod`, as that of `from_function` does. `allow_partial`
        first evaluates that on those blocks, and carries a causal rule or a window in its place if one does the same.
        """
        listed, block_size, has_partial = mask_builders.from_flex(mask)
        if not has_partial:
            return cls._from_lists(listed, block_size)
        from cubind._ops.attention import flex  # It imports PyTorch.

        if allow_partial and (rule := flex.rule_of(mask)) is not None:
            return cls._from_lists(listed, block_size)._with_rule(rule, mask.seq_lengths)
        return FunctionMask.of(listed[:2], *flex.function_of(mask), block_size, mask.seq_lengths)

    def to(self, device: Any) -> BlockMask:
        """The same mask in int32 on a device: PyTorch's or its name for tensors, or JAX's device or sharding."""
        if type(device).__module__.startswith("jax"):
            jax = importlib.import_module("jax")

            def move(array: Array) -> Array:
                return jax.device_put(to_host(array) if framework_of(array) == "torch" else array, device)

        elif isinstance(device, str | int) or type(device).__name__ == "device":
            torch = importlib.import_module("torch")

            def move(array: Array) -> Array:
                return (array if isinstance(array, torch.Tensor) else torch.from_numpy(to_host(array))).to(device)

        else:
            raise InvalidArgument(
                f'BlockMask.to: device is {device!r:.80}; pass one such as "cuda", tensor.device or jax.devices()[0]'
            )
        listed = {name: to_int32(getattr(self, name)) for name in ("indices", "counts", "kv_block_sizes")}
        moved: BlockMask = map_leaves(lambda x: None if x is None else move(x), dataclasses.replace(self, **listed))
        return moved

    def validate(self, kv_len: int | None = None) -> None:
        """Raises InvalidArgument, naming indices out of range, bad counts and duplicates. It waits for the device.

        Without `kv_len`, the range comes from `kv_block_sizes` or the builder, or else the mask is taken as square.
        """
        self._on_host("BlockMask.validate", kv_len).validate()

    def plot(self, batch: int = 0, head: int = 0, *, kv_len: int | None = None, ax: Any = None) -> Any:
        """Draws one head's blocks with matplotlib, on `ax` or in a new figure, and returns the axes."""
        return self._on_host("BlockMask.plot", kv_len).plot(batch, head, ax)

    def __setstate__(self, state: dict[str, Any]) -> None:
        set_state(self, state)
        if isinstance(text := vars(self).get("_function"), str):
            arrays = [vars(self).pop(f"_array{at}") for at in range(text.count(";array "))]
            vars(self)["_function"] = Function(tuple(arrays), text)
            object.__setattr__(self, "__class__", FunctionMask)

    def __repr__(self) -> str:
        try:
            density = f", density={self._on_host('BlockMask', None).density():.3g}"
        except ValueError:  # It is traced or malformed, or JAX has put placeholders in it.
            density = ""
        shape = getattr(self.indices, "shape", None)
        lists = f"indices={self.indices!r:.60}" if shape is None else f"shape={tuple(shape)}"
        padding = "" if self.kv_block_sizes is None else ", with kv_block_sizes"
        return f"BlockMask({lists}, block_size={self.block_size}{density}{padding})"

    @classmethod
    def _from_lists(cls, listed: Lists, block_size: int, kv_block_sizes: Array | None = None) -> BlockMask:
        indices, counts, kv_blocks = listed
        built = kv_blocks if isinstance(kv_blocks, int) else None
        return BlockMask(indices, counts, block_size, kv_block_sizes, _kv_blocks=built)

    def _with_rule(self, rule: Rule | None, lengths: tuple[int, int]) -> BlockMask:
        if rule is None or not (rule.causal or rule.has_window):
            return self
        return dataclasses.replace(self, _rule=rule.to_text(), _q_len=int(lengths[0]), _kv_len=int(lengths[1]))

    def _on_host(self, op: str, kv_len: int | None) -> mask_report.HostMask:
        kv_blocks: int | None = self._kv_blocks
        if kv_len is not None:
            kv_blocks = -(-check_count(op, "kv_len", kv_len) // self.block_size)
        return mask_report.HostMask(op, self.indices, self.counts, self.block_size, self.kv_block_sizes, kv_blocks)


@container(
    arrays=("indices", "counts", "kv_block_sizes", "_whole", "_function"),
    static=("block_size", "_kv_blocks", "_q_len", "_kv_len", "_overflow"),
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FunctionMask(BlockMask):
    """Lists with the function that cuts their blocks. It is a class of its own since stored masks have three arrays."""

    _whole: Array
    """A bit for each block, set if the function is true in all of it."""
    _function: Function
    _overflow: str
    """"possible" if a count above the room in the lists may mean that one was cut short."""

    @classmethod
    def of(
        cls,
        listed: tuple[Array, Array],
        whole: Array,
        function: Function,
        block_size: int,
        lengths: tuple[int, int],
        may_overflow: bool = False,
    ) -> FunctionMask:
        return cls(
            *listed,
            block_size,
            _kv_blocks=-(-lengths[1] // block_size),
            _q_len=lengths[0],
            _kv_len=lengths[1],
            _whole=whole,
            _function=function,
            _overflow="possible" if may_overflow else "none",
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names only the public class, and has each of the function's arrays as a field."""
        arrays = {f"_array{at}": array for at, array in enumerate(self._function.arrays)}
        flat = types.SimpleNamespace(**vars(self) | arrays | {"_function": self._function.text})
        return BlockMask, (None, None), get_state(flat)

    def check_fits(self, op: str, batch: Any, heads: Any, q_len: Any, kv_len: Any) -> None:
        """Lists for other arguments of the function are sound data, so the op itself would say nothing."""
        watching.note_sizes_read()
        sizes = {"q_len": (self._q_len, q_len), "kv_len": (self._kv_len, kv_len)}
        for axis, (leaf, name, size) in enumerate((("batch", "batch", batch), ("head", "heads", heads))):
            if self._function.reads(leaf):
                sizes[name] = self.indices.shape[axis], size
        for name, (built, size) in sizes.items():
            if built != size:
                raise InvalidArgument(
                    f"{op}: mask has a function, and was built for {name}={built}, but the call has {name}={size}; "
                    "build it for that, or pass the function as mask_mod"
                )
