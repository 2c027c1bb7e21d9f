"""A linear layer with a matrix for each group of rows. The contract is in docs/guides/experts.md."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array
from cubind._op.entry import entry_with
from cubind._op.library import LibraryOp
from cubind._ops.experts.weights import data_of, errors_of, recipe_for
from cubind._ops.fp8.casts import BLOCK, Fp8
from cubind._ops.operand_types import to_group_sizes

_WHY_NO_GRADIENT = "grouped_linear has no second derivative"
MATMUL = LibraryOp("grouped.matmul", _WHY_NO_GRADIENT)
OUTER = LibraryOp("grouped.outer", _WHY_NO_GRADIENT)


@entry_with(autocast=("x",))
def grouped_linear(
    x: Array,
    w: Array | Fp8,
    group_sizes: Array,
    format: str | None = None,
    *,
    transposed: bool = False,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Array:
    """Each group of x's rows times the transpose of its own matrix, as [m, n] in the type of x, with a gradient.

    Args:
        x: [m, k]; bfloat16 or float16. The rows of each group follow those of the one before.
        w: [e, n, k], in either of those types or in float32. An `Fp8` with `block_2d` is frozen, and implies "e4m3".
        group_sizes: [e] integers, which stay on the device. A negative one counts as 0, and groups end at row m. Rows
            that are left over give zeros, and reach no gradient.
        format: "e4m3" multiplies in blockwise fp8, in the gradients too. None multiplies in the type of x.
        transposed: takes a wide w as [e, k, n], with no copy.
        backend: "tuned", "portable" or "cpu". A backend that is named never falls back.
        config: knobs of the tuned products.
    """
    recipe = recipe_for("grouped_linear", {"x": x, "group_sizes": group_sizes}, {"w": w}, format, backend)
    if transposed and isinstance(w, Fp8):
        raise InvalidArgument("grouped_linear: transposed is True, but w is an Fp8; quantize it as [e, n, k]")
    wants_dx, dw_type = recipe.adapter.may_differentiate([x]), recipe.gradient_type(w)

    def product(x: Array, w: Any, sizes: Array, backward: bool = False) -> Array:
        turned = backward != bool(transposed)
        operands = {"x": x, **recipe.operands("w", w, turned), "group_sizes": sizes}
        return MATMUL(operands, {"transposed": (turned and not recipe.is_fp8) or None}, backend, config)[0]

    def infer(x: Array, w: Any, sizes: Array) -> Array:
        return product(x, w, sizes)

    def forward(x: Array, w: Any, sizes: Array) -> tuple[Array, tuple[Any, ...]]:
        return product(x, w, sizes), (x if dw_type else None, w if wants_dx else None, sizes)

    def backward(residuals: tuple[Any, ...], d_y: Array) -> tuple[Array | None, ...]:
        x, w, sizes = residuals
        dx = product(d_y, w, sizes, backward=True) if wants_dx else None
        if dw_type is None:
            return dx, None, None
        options = {"dtype": dw_type, "fp8": recipe.is_fp8 or None}
        left, right = (x, d_y) if transposed else (d_y, x)
        return dx, OUTER({"d_y": left, "x": right, "group_sizes": sizes}, options, backend, config)[0], None

    n_axis, k_axis = (2, 1) if transposed else (1, 2)
    n, k = data_of(w).shape[n_axis], data_of(w).shape[k_axis]
    unit = BLOCK if recipe.is_fp8 else 1
    cuts = [(n, unit, (None, n_axis, None, 1)), (k, unit, (1, k_axis, None, None))]
    operands = {"x": x, "w": w, "group_sizes": to_group_sizes(group_sizes)}
    layer = recipe.adapter.with_gradient(infer, forward, backward)
    with errors_of("grouped_linear"):
        return recipe.adapter.on_cuts("grouped_linear", layer, operands, (x.shape[0], n), cuts)
