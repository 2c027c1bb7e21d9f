"""A linear layer of casts and products, with its gradient, for either 8-bit format."""

from __future__ import annotations

import abc
import dataclasses
import math
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any, ClassVar

from cubind._adapters import frameworks
from cubind._adapters.adapter import Adapter
from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import Array, Dim, Spec, to_dtype
from cubind._calls import watching
from cubind._ops.operand_types import WIDE_TYPES, check_arrays, type_of

_MOST_DECODED_TOKENS = 512
"""With more, a cast of its own costs nothing more, and XLA can share it among layers."""


@dataclasses.dataclass
class Layer(abc.ABC):
    """A format says how it casts and multiplies. A matrix has two forms: with blocks in its rows or columns."""

    name: ClassVar[str]
    frozen_type: ClassVar[type]
    products: ClassVar[ModuleType]
    only_casts_input: ClassVar[bool] = True

    backend: str | None
    config: Mapping[str, int] | None

    @abc.abstractmethod
    def cast(self, array: Array, rows: bool, columns: bool, is_weight: bool = False) -> tuple[Any, Any]:
        """The two forms. One that is not asked for is None."""

    @abc.abstractmethod
    def frozen_gradient(self, g: Array, w: Any) -> Array:
        """g times w, in g's type."""

    @abc.abstractmethod
    def units(self, w: Any) -> tuple[int, int | None]:
        """What a shard of w holds a multiple of, along n and k. None keeps k whole."""

    def product(self, a: Any, b: Any, dtype: Any, over_shards: bool = False) -> Array:
        """`over_shards` says that what it sums over may be sharded."""
        multiply = self.products.matmul_over_shards if over_shards else self.products.matmul
        return multiply(a, b, dtype, backend=self.backend, config=self.config)

    def cast_and_multiply(self, x: Array, w: Any, is_whole_call: bool = False) -> Array:
        """The product of x's rows and w, as one op. If that is the whole call, C++ learns to repeat the layer's."""
        multiply = self.products.cast_and_matmul
        if is_whole_call:
            watching.note_sizes_read()
            multiply = multiply.__wrapped__
        return multiply(x, w, to_dtype(x.dtype), backend=self.backend, config=self.config)

    def weight_gradient(self, g: Any, x: Any, dtype: Any, over_shards: bool) -> Array:
        return self.product(g, x, dtype, over_shards)

    def infer(self, x: Array, w: Any, *parameters: Array) -> Array:
        if self._is_decoding(x):
            return self.cast_and_multiply(x, w)
        return self.product(self.cast_input(x, parameters, False)[0], w, to_dtype(x.dtype))

    def cast_input(self, x: Array, parameters: tuple[Array, ...], columns: bool) -> tuple[Any, Any, Any]:
        """The two forms, and what `input_gradients` needs. A subclass may compute more before it casts."""
        return *self.cast(x, True, columns), None

    def input_gradients(self, adapter: Adapter, d: Array, kept: Any) -> tuple[Array, ...]:
        """Those of x and the parameters, from that of what was cast."""
        return (d,)

    def input_width(self, k: Dim) -> Dim:
        return k

    def __call__(self, x: Array, w: Any, **parameters: Array) -> Array:
        is_frozen = isinstance(w, self.frozen_type)
        if not is_frozen and hasattr(w, "scales"):
            raise InvalidArgument(
                f"{self.name}: w is an {type(w).__name__}; pass it to its own format's linear, or dequantize it"
            )
        operands = {"x": x, "w": w.data if is_frozen else w, **parameters}
        adapter = frameworks.adapter_for(self.name, operands)
        self._check(x, w, operands)

        def layer(x: Array, w: Any, *parameters: Array) -> Array:
            if x.ndim > 1 and is_frozen and self._is_decoding(x) and not adapter.may_differentiate([x, w.data]):
                return self.cast_and_multiply(x, w, is_whole_call=True)
            tokens = _reshaped(adapter.ready_to_flatten(x), (math.prod(x.shape[:-1]), x.shape[-1]))
            y = self._differentiable(adapter, tokens, w, parameters)
            return _reshaped(y, (*x.shape[:-1], y.shape[1]))

        try:
            return adapter.on_shards(self.name, layer, (x, w, *parameters.values()), self.units(w))
        except (InvalidArgument, Unsupported) as error:
            # The caller passed w, and knows of no other op.
            message = re.sub(r"^(mx)?fp8\.\w+: ", "", str(error))
            message = re.sub(r"\bb[._](?=data|scale|direction|block)", "w.", message)
            raise type(error)(f"{self.name}: {message}") from None

    def _is_decoding(self, x: Array) -> bool:
        tokens = math.prod(x.shape[:-1])
        return self.only_casts_input and isinstance(tokens, int) and tokens <= _MOST_DECODED_TOKENS

    def _differentiable(self, adapter: Adapter, x: Array, w: Any, parameters: tuple[Array, ...]) -> Array:
        is_frozen = isinstance(w, self.frozen_type)
        wants_dx = adapter.may_differentiate([x, *parameters])
        wants_dw = not is_frozen and adapter.may_differentiate([w])
        x_type, w_type = to_dtype(x.dtype), None if is_frozen else to_dtype(w.dtype)
        over_shards = adapter.shard_count(x) > 1

        def infer(x: Array, w: Any, *parameters: Array) -> Array:
            return self.infer(x, w if is_frozen else self.cast(w, True, False, True)[0], *parameters)

        def forward(x: Array, w: Any, *parameters: Array) -> tuple[Array, tuple[Any, Any, Any]]:
            x_rows, x_columns, kept = self.cast_input(x, parameters, wants_dw)
            w_rows, w_columns = (w, w) if is_frozen else self.cast(w, True, wants_dx, True)
            return self.product(x_rows, w_rows, x_type), (x_columns, w_columns, kept if wants_dx else None)

        def backward(residuals: tuple[Any, Any, Any], g: Array) -> tuple[Array | None, ...]:
            x_columns, w_columns, kept = residuals
            if is_frozen:
                d, dw = self.frozen_gradient(g, w_columns) if wants_dx else None, None
            else:
                g_rows, g_columns = self.cast(g, wants_dx, wants_dw)
                d = self.product(g_rows, w_columns, x_type) if wants_dx else None
                dw = self.weight_gradient(g_columns, x_columns, w_type, over_shards) if wants_dw else None
            dx, *others = [None] * count if d is None else self.input_gradients(adapter, d, kept)
            return dx, dw, *others

        count = 1 + len(parameters)
        return adapter.with_gradient(infer, forward, backward)(x, w, *parameters)

    def _check(self, x: Array, w: Any, operands: Mapping[str, Array]) -> None:
        """The ops that it is made of would report these under their own names for the operands."""
        check_arrays(self.name, operands)
        for name, array in (("x", x), ("w", w)):
            if not isinstance(array, self.frozen_type) and type_of(array) not in WIDE_TYPES:
                raise InvalidArgument(
                    f"{self.name}: {name} is {array.dtype}; convert it to one of {', '.join(WIDE_TYPES)}"
                )
        weights = operands["w"]
        if x.ndim < 1 or weights.ndim != 2 or x.shape[-1] != self.input_width(weights.shape[1]):
            raise InvalidArgument(
                f"{self.name}: x is {list(x.shape)} and w is {list(weights.shape)}; "
                f"pass x [..., {'k' if self.input_width(1) == 1 else '2 * k'}] and w [n, k]"
            )


def _reshaped(array: Array, shape: tuple[Dim, ...]) -> Array:
    """To or from two dimensions. Under `.plan`, the array may be a Spec."""
    if array.ndim == len(shape):
        return array
    return Spec(shape, array.dtype) if isinstance(array, Spec) else array.reshape(shape)
