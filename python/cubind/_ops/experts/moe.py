"""A layer of experts. The contract is in docs/guides/experts.md."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array
from cubind._op.entry import entry_with
from cubind._op.library import LibraryOp
from cubind._ops.experts.weights import data_of, errors_of, recipe_for
from cubind._ops.fp8.casts import Fp8
from cubind._ops.operand_types import to_group_sizes, type_of

_WHY_NO_GRADIENT = "moe has no second derivative"
_FORWARD = LibraryOp("moe", _WHY_NO_GRADIENT)
_BACKWARD = LibraryOp("moe.backward", _WHY_NO_GRADIENT)


@entry_with(autocast=("x",))
def moe(
    x: Array,
    w_in: Array | Fp8,
    w_out: Array | Fp8,
    experts: Array,
    weights: Array,
    activation: str | None = "silu",
    format: str | None = None,
    *,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Array:
    """Sends each token through its gated experts, and gives their weighted sum: [t, d] in the type of x.

    It has gradients for x, `weights` and wide w_in and w_out. Results and gradients have the same bits on every run.

    Args:
        x: [t, d]; bfloat16 or float16.
        w_in: [e, 2h, d], with the gate's rows first, in either of those types or in float32. An `Fp8` with `block_2d`
            is frozen, and implies "e4m3".
        w_out: [e, d, h], likewise.
        experts: [t, top_k] integers, which stay on the device. One outside 0..e-1 adds nothing.
        weights: [t, top_k], the factor of each expert's result; float32, bfloat16 or float16.
        activation: of the gate: "silu", "gelu" (with tanh), "quick_gelu", "relu", "squared_relu" or "none".
        format: "e4m3" multiplies in blockwise fp8, in the gradients too. None multiplies in the type of x.
        backend: "tuned", "portable" or "cpu". A backend that is named never falls back.
        config: knobs of the tuned backend.
    """
    activation = "none" if activation is None else activation  # As for the casts.
    arrays = {"x": x, "experts": experts, "weights": weights}
    recipe = recipe_for("moe", arrays, {"w_in": w_in, "w_out": w_out}, format, backend)
    for name in ("experts", "weights"):
        if arrays[name].ndim != 2:
            raise InvalidArgument(f"moe: {name} is {list(arrays[name].shape)}; it must be [t, top_k]")

    def operands(x: Array, w_in: Any, w_out: Any, experts: Array, weights: Array, backward: bool = False) -> Any:
        matrices = recipe.operands("w_in", w_in, backward) | recipe.operands("w_out", w_out, backward)
        return {"x": x, **matrices, "experts": experts, "weights": weights}

    def infer(*inputs: Any) -> Array:
        return _FORWARD(operands(*inputs), {"activation": activation}, backend, config)[0]

    def forward(*inputs: Any) -> tuple[Array, tuple[Any, ...]]:
        y, hidden = _FORWARD(operands(*inputs), {"activation": activation, "return_hidden": True}, backend, config)
        return y, (hidden, *inputs)

    def backward(residuals: tuple[Any, ...], d_y: Array, needed: Sequence[bool]) -> tuple[Array | None, ...]:
        hidden, x, w_in, w_out, experts, weights = residuals
        # An Fp8 has two entries in `needed`, so that of w_out is counted from the end.
        matrices = {"d_w_in": (w_in, needed[1]), "d_w_out": (w_out, needed[-3])}
        wanted = {
            name: type_of(w) if asked and not isinstance(w, Fp8) else None for name, (w, asked) in matrices.items()
        }
        taken = operands(x, w_in, w_out, experts, weights, backward=True) | {"hidden": hidden, "d_y": d_y}
        dx, d_weights, *others = _BACKWARD(taken, {"activation": activation, **wanted}, backend, config)
        return dx, *[others.pop(0) if dtype else None for dtype in wanted.values()], None, d_weights

    inputs = {"x": x, "w_in": w_in, "w_out": w_out, "experts": to_group_sizes(experts), "weights": weights}
    tokens = (x.shape[0], 1, (0, None, None, 0, 0, 0))
    groups = (data_of(w_in).shape[0], 1, (None, 0, 0, None, None, None))
    layer = recipe.adapter.with_gradient(infer, forward, backward, selective=True)
    with errors_of("moe"):
        return recipe.adapter.on_cuts("moe", layer, inputs, x.shape, [tokens, groups], {"experts": 1})
