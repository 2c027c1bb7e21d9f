"""A linear layer made of MXFP8 casts and products. The contract is in docs/guides/mxfp8-matmul.md."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array, to_dtype
from cubind._op.entry import entry_with
from cubind._op.library import spelling
from cubind._ops.linear import Layer
from cubind._ops.mxfp8 import products
from cubind._ops.mxfp8.casts import Mxfp8, dequantize, quantize

_BLOCK = 32
_PADDED_SIDE = 128


@entry_with(autocast=("x",))
def linear(x: Array, w: Array | Mxfp8, *, backend: str | None = None, config: Mapping[str, int] | None = None) -> Array:
    """x times the transpose of w, in the type of x, with a gradient.

    Each of the three products quantizes its operands to E4M3 along its own contraction. The backward pass keeps only
    the colwise forms of x and w.

    Args:
        x: [..., k]; bfloat16, float16 or float32.
        w: [n, k], in any of those types, or any rowwise Mxfp8. That is frozen, and still gives x a gradient.
        backend: "tuned", "portable" or "cpu". A backend that is named never falls back.
        config: knobs of the tuned matmul.
    """
    if isinstance(w, Mxfp8) and spelling(w.direction) == "colwise":
        raise InvalidArgument("mxfp8.linear: w is colwise; quantize it rowwise")
    return _Mxfp8Layer(backend, config)(x, w)


class _Mxfp8Layer(Layer):
    name = "mxfp8.linear"
    frozen_type = Mxfp8
    products: ClassVar[Any] = products

    def cast(self, array: Array, rows: bool, columns: bool, is_weight: bool = False) -> tuple[Any, Any]:
        if rows and columns:
            return quantize(array, "both", backend=self.backend)
        q = quantize(array, "rowwise" if rows else "colwise", backend=self.backend)
        return (q, None) if rows else (None, q)

    def frozen_gradient(self, g: Array, w: Any) -> Array:
        """Its blocks lie across this sum. Casting it anew would round it twice, and the product is no faster."""
        return g @ dequantize(w, to_dtype(g.dtype), backend=self.backend)

    def units(self, w: Any) -> tuple[int, int | None]:
        if not isinstance(w, Mxfp8):
            return 1, 1
        return (1, _BLOCK) if spelling(w.scale_layout, "plain") == "plain" else (_PADDED_SIDE, None)
