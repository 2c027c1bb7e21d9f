"""A call's functions, bias and dropout, as operands and attributes of the attention ops."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from cubind._adapters import frameworks
from cubind._adapters.adapter import Adapter
from cubind._base.arrays import framework_of
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array, Spec, is_shaped, to_dtype
from cubind._calls import handles
from cubind._ops.attention.block_mask import BlockMask, FunctionMask
from cubind._ops.attention.functions.function import ARGUMENTS, Function
from cubind._ops.attention.functions.lists import block_lists
from cubind._ops.attention.functions.tracing import traced, traced_early
from cubind._ops.attention.mask_builders import arange, positions

_QUERIES_BETWEEN = "v1;array int 0;array int 0;query;load 0;load 1;le 1 0;lt 0 2;and 3 4"
KEYWORDS = ("score_mod", "mask_mod", "bias", "dropout", "seed")


def trace_keywords(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """In PyTorch, a repeated call is known by its arguments, and launched on them. So a function, which is the same
    object whatever its closure now holds, becomes its trace, and a missing seed is drawn."""
    q = args[0] if args else kwargs.get("q")
    kwargs = {name: traced_early("attention", name, x, q) if name in ARGUMENTS else x for name, x in kwargs.items()}
    if not handles.is_compiling() and framework_of(q) == "torch" and _drops(kwargs.get("dropout")):
        kwargs["seed"] = _to_seed("attention", kwargs.get("seed"), q)
    return kwargs


@frameworks.container(
    arrays=("score_mod", "mask_mod", "bias", "seed", "whole_blocks", "origin"), static=("dropout", "shares_dropout")
)
@dataclasses.dataclass(frozen=True, eq=False)
class Mods:
    score_mod: Function | None = None
    mask_mod: Function | None = None
    bias: Array | None = None
    dropout: float | None = None
    seed: Array | None = None
    whole_blocks: Array | None = None
    """Where all of `mask_mod` and of a bias of bools is true."""
    origin: Array | None = None
    """The positions of the first query and the first key."""
    shares_dropout: bool = False
    """All batch entries and heads drop the same pairs, as Flax's layers ask by default."""

    @classmethod
    def of(cls, op: str, q: Array, score_mod: Any, mask_mod: Any, bias: Any, dropout: Any, seed: Any) -> Mods:
        dropout = dropout if _drops(dropout) else None
        return cls(
            None if score_mod is None else traced(op, "score_mod", score_mod, q),
            None if mask_mod is None else traced(op, "mask_mod", mask_mod, q),
            None if bias is None else _to_bias(op, bias),
            dropout,
            None if dropout is None else _to_seed(op, seed, q),
        )

    def __bool__(self) -> bool:
        return any(each is not None for each in (self.score_mod, self.mask_mod, self.bias, self.dropout))

    @property
    def token_mask(self) -> Array | None:
        return self.bias if self.bias is not None and to_dtype(self.bias.dtype) == np.bool_ else None

    def attributes(self) -> dict[str, Any]:
        return {role: function.text for role, function in self._functions().items()} | {
            "dropout": self.dropout,
            "shares_dropout": (self.dropout is not None and self.shares_dropout) or None,
        }

    def operands(self) -> dict[str, Array]:
        named = {name: getattr(self, name) for name in ("bias", "seed", "whole_blocks", "origin")}
        for role, function in self._functions().items():
            named |= function.operands(role)
        return {name: array for name, array in named.items() if array is not None}

    def learned(self) -> tuple[str, ...]:
        """The operands that may have a gradient, in the order of the bits of the attribute `gradients`."""
        return ("bias", *(self.score_mod.operands("score_mod") if self.score_mod else ())) if self else ()

    def gradient(self, sums: dict[str, Array]) -> Mods:
        """The gradients of some operands, by name, in this form and with their dtypes."""
        own = {name: frameworks.cast(total, self.operands()[name].dtype) for name, total in sums.items()}
        score_mod = self.score_mod and Function(tuple(map(own.get, self.learned()[1:])), self.score_mod.text)
        return Mods(score_mod, bias=own.get("bias"), dropout=self.dropout, shares_dropout=self.shares_dropout)

    def shard_ids(self, adapter: Adapter, batch: Any | None, heads: Any, model: Array = None) -> dict[str, Array]:
        """These are cut along with q, so b and h count in the whole arrays. JAX may shard any call."""
        if adapter is not frameworks.loaded.get("jax") and adapter.shard_count(model) == 1:
            return {}
        return {
            name: arange(adapter.xp, model, size)
            for name, leaf, size in (("batch_ids", "batch", batch), ("head_ids", "head", heads))
            if size is not None and (self.dropout or any(each.reads(leaf) for each in self._functions().values()))
        }

    def sequence_places(self, adapter: Adapter, q: Array, lengths: Any, offsets: Any) -> dict[str, Array]:
        """With varlen, a function's b is the sequence, and its positions count within that."""
        if not self._functions():
            return {}
        (sequences, of_q), (_, of_kv) = (_places(adapter, q, *side) for side in zip(lengths, offsets, strict=True))
        return {"q_sequences": sequences, "q_positions": of_q, "kv_positions": of_kv}

    def with_mask(self, op: str, mask: BlockMask | None, sizes: Any) -> Mods:
        """Takes over the function that a mask carries. `sizes` are batch, heads, q_len and kv_len."""
        if not isinstance(mask, FunctionMask):
            return self
        mask.check_fits(op, *sizes)
        function = mask._function if self.mask_mod is None else mask._function.both(self.mask_mod)
        is_all = self.mask_mod is None and self.token_mask is None
        return dataclasses.replace(self, mask_mod=function, whole_blocks=mask._whole if is_all else None)

    def with_lists(self, adapter: Adapter, q: Array, sizes: Any) -> tuple[Mods, BlockMask | None]:
        """For a call without a mask, so that it skips the blocks in which nothing is visible."""
        function, bias = self.mask_mod, self.token_mask
        if bias is not None and (adapter.shard_count(q) > 1 or not broadcasts(bias.shape, sizes)):
            bias = None  # Lists are not sharded, so they would gather it. The op refuses a wrong shape.
        if adapter is frameworks.PLANNER or (function is None and bias is None):
            return self, None
        extent = list(sizes)
        for axis, leaf in enumerate(("batch", "head")):
            if not (function and function.reads(leaf)) and (bias is None or bias.shape[axis] == 1):
                extent[axis] = 1
        indices, counts, whole = block_lists(function, {"bias": bias, "origin": self.origin}, extent, q)
        mods = dataclasses.replace(self, whole_blocks=whole if bias is self.token_mask else None)
        return mods, BlockMask(indices, counts)

    def only_queries(self, first: Array, end: Array) -> Mods:
        """Hides every key from the rows that only pad a call, so that no function's value there reaches a result."""
        between = Function((first, end), _QUERIES_BETWEEN)
        return dataclasses.replace(self, mask_mod=self.mask_mod.both(between) if self.mask_mod else between)

    def _functions(self) -> dict[str, Function]:
        return {role: getattr(self, role) for role in ARGUMENTS if getattr(self, role) is not None}


def _drops(dropout: Any) -> bool:
    """True too for what is no number, which the op refuses."""
    return not (dropout is None or (isinstance(dropout, int | float | np.number) and dropout == 0))


def broadcasts(shape: Any, sizes: Any) -> bool:
    return all(own in (1, size) for own, size in zip(shape, sizes, strict=True))


def _to_bias(op: str, bias: Any) -> Array:
    if not is_shaped(bias) or len(bias.shape) > 4:
        shown = f"has shape {tuple(bias.shape)}" if is_shaped(bias) else f"is {bias!r:.80}"
        raise InvalidArgument(f"{op}: bias {shown}; pass an array that broadcasts to [batch, heads, q_len, kv_len]")
    missing = 4 - len(bias.shape)
    if isinstance(bias, Spec):
        return Spec((1,) * missing + bias.shape, bias.dtype)
    if to_dtype(bias.dtype).name == "float64":
        bias = frameworks.cast(bias, "float32")
    if framework_of(bias) == "torch" and not bias.requires_grad and 0 in bias.stride():
        bias = bias[tuple(slice(1 if stride == 0 else None) for stride in bias.stride())]  # It would be copied whole.
    return bias[(None,) * missing] if missing else bias


def _to_seed(op: str, seed: Any, q: Array) -> Array:
    if isinstance(seed, Spec) or isinstance(q, Spec):
        return Spec((), "int32")
    adapter = frameworks.adapter_of(q)
    if isinstance(seed, int | np.integer) and not isinstance(seed, bool):
        return adapter.filled_beside((), (int(seed) + 2**31) % 2**32 - 2**31, q)
    seed = adapter.to_seed(seed, q)
    if not is_shaped(seed) or seed.shape != () or to_dtype(seed.dtype).kind not in "iu":
        raise InvalidArgument(
            f"{op}: seed is {seed!r:.80}; dropout needs an integer, an integer scalar or a JAX key, new at each step"
        )
    return seed if to_dtype(seed.dtype).name == "int32" else frameworks.cast(seed, "int32")


def _places(adapter: Adapter, q: Array, length: Any, offsets: Array) -> tuple[Array, Array]:
    """Each token's sequence, and its position there. Offsets are ordered as the op orders them."""
    if adapter is frameworks.PLANNER or len(offsets.shape) != 1 or offsets.shape[0] == 0:
        place = Spec((length,), "int32") if adapter is frameworks.PLANNER else adapter.filled_beside((length,), 0, q)
        return place, place
    xp = adapter.xp
    offsets = xp.clip(adapter.constant_beside(offsets, q), 0, length)
    offsets = xp.cummax(offsets, 0).values if hasattr(xp, "cummax") else xp.maximum.accumulate(offsets)
    tokens = positions(xp, offsets, length)
    sequences = frameworks.cast((xp.searchsorted(offsets, tokens, side="right") - 1).clip(0, None), "int32")
    return sequences, tokens - offsets[sequences]
