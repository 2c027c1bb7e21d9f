"""A linear layer made of blockwise fp8's casts and products. The contract is in docs/guides/fp8.md."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from cubind._adapters import frameworks
from cubind._adapters.adapter import Adapter
from cubind._base.errors import InvalidArgument
from cubind._base.spec import Array, Dim, to_dtype
from cubind._op.entry import entry, entry_with
from cubind._op.library import LibraryOp, spelling
from cubind._ops.fp8 import casts, products
from cubind._ops.fp8.casts import BLOCK, Fp8
from cubind._ops.linear import Layer

_ACTIVATION_GRADIENT = LibraryOp("fp8.activation_gradient", "fp8.linear has only a first derivative")


@entry_with(autocast=("x",))
def linear(
    x: Array,
    w: Array | Fp8,
    *,
    activation: str | None = None,
    gated: bool = False,
    norm: str | None = None,
    gamma: Array | None = None,
    beta: Array | None = None,
    epsilon: float = 1e-6,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Array:
    """x times the transpose of w, in the type of x, with a gradient.

    Each of the three products quantizes its operands along its own contraction: w in blocks of 128 x 128, and x and the
    cotangent in 1 x 128. The backward pass keeps only the transposed fp8 forms of x and w, and x itself if an
    activation or a norm is fused. A NaN or Inf in any operand gives NaN in the results that it is summed into.

    Args:
        x: [..., k]; bfloat16, float16 or float32.
        w: [n, k], in any of those types, or an Fp8. That is frozen, and still gives x a gradient.
        activation: multiplies f(x) instead, which the cast computes as `quantize` does.
        gated: takes x [..., 2 * k] for [u | v], and multiplies f(u) * v.
        norm: "rms" or "layer" multiplies the norm of x instead, which the cast computes as `quantize_norm` does.
        gamma: [k], the norm's factors. It has a gradient.
        beta: [k], which the norm adds last. It has a gradient.
        epsilon: of the norm.
        backend: "tuned", "portable" or "cpu". A backend that is named never falls back.
        config: knobs of the tuned matmul.
    """
    if isinstance(x, Fp8):
        raise InvalidArgument("fp8.linear: x is an Fp8; pass the wide array with its activation or norm, or use matmul")
    if norm is None:
        if gamma is not None or beta is not None:
            raise InvalidArgument('fp8.linear: gamma or beta is given, but no norm; pass norm="rms" or "layer"')
        if not gated and (activation is None or spelling(activation) == "none"):
            return _Fp8Layer(backend, config)(x, w)
        return _ActivatedLayer(backend, config, activation, gated)(x, w)
    if spelling(norm) not in ("rms", "layer"):
        raise InvalidArgument(f'fp8.linear: norm is {norm!r}; pass "rms" or "layer"')
    if activation is not None or gated:
        raise InvalidArgument(
            f"fp8.linear: norm is {norm!r}, with activation={activation!r} and gated={gated}; fuse one of them"
        )
    if gamma is None:
        raise InvalidArgument("fp8.linear: gamma is missing; a norm takes one factor for each column")
    parameters = {"gamma": gamma} if beta is None else {"gamma": gamma, "beta": beta}
    return _NormalizedLayer(backend, config, spelling(norm), epsilon)(x, w, **parameters)


@entry
def _cast(
    x: Array, *parameters: Array, rows: bool, columns: bool, backend: str | None, **attributes: Any
) -> tuple[Any, Any, tuple[Array, ...]]:
    """The two forms and any statistics. With parameters it is a norm. Transposed tokens are padded with zeros."""
    direction = "both" if rows and columns else "rowwise" if rows else "transposed"
    block_2d = attributes.get("block_2d", False)
    op = casts.QUANTIZE_NORM if parameters else casts.QUANTIZE
    operands = dict(zip(("x", "gamma", "beta"), (x, *parameters), strict=False))
    outputs = op(
        operands, {"direction": direction, "shows_infinity": True, "pads": not block_2d, **attributes}, backend
    )
    forms = casts.quantized_outputs(outputs, direction, block_2d)
    if rows and columns:
        return forms[0], forms[1], tuple(outputs[4:])
    return forms if rows else None, forms if columns else None, tuple(outputs[2:])


def _cast_input(x: Array, *parameters: Array, columns: bool, **options: Any) -> tuple[Any, Any, tuple[Array, ...]]:
    """The gradient of w is faster where the transposed blocks of x share a scale."""
    return _cast(x, *parameters, rows=True, columns=columns, shares_scales=columns or None, **options)


@entry
def activation_gradient(g: Array, x: Array, activation: str | None, gated: bool, backend: str | None) -> Array:
    return _ACTIVATION_GRADIENT({"g": g, "x": x}, {"activation": activation, "gated": gated}, backend)[0]


class _Fp8Layer(Layer):
    name = "fp8.linear"
    frozen_type = Fp8
    products: ClassVar[Any] = products

    def cast(self, array: Array, rows: bool, columns: bool, is_weight: bool = False) -> tuple[Any, Any]:
        return _cast(array, rows=rows, columns=columns, backend=self.backend, block_2d=is_weight)[:2]

    def cast_input(self, x: Array, parameters: tuple[Array, ...], columns: bool) -> tuple[Any, Any, Any]:
        return *_cast_input(x, columns=columns, backend=self.backend)[:2], None

    def frozen_gradient(self, g: Array, w: Any) -> Array:
        return self.product(self.cast(g, True, False)[0], casts.transposed(w, self.backend), to_dtype(g.dtype))

    def units(self, w: Any) -> tuple[int, int | None]:
        return (BLOCK if w.block_2d else 1, BLOCK) if isinstance(w, Fp8) else (1, 1)


class KernelLayer(_Fp8Layer):
    """For weights of [k, n], as Flax's kernels are. Their two forms, and their gradient's operands, swap roles."""

    name = "flax.dot_general"

    def multiply(self, x: Array, kernel: Array) -> Array:
        """Of wide matrices that fit each other, and whose types show no shards."""
        return self._differentiable(frameworks.load("jax"), x, kernel, ())

    def cast(self, array: Array, rows: bool, columns: bool, is_weight: bool = False) -> tuple[Any, Any]:
        return super().cast(array, columns, rows, True)[::-1] if is_weight else super().cast(array, rows, columns)

    def weight_gradient(self, g: Any, x: Any, dtype: Any, over_shards: bool) -> Array:
        return self.product(x, g, dtype, over_shards)


@dataclasses.dataclass
class _ActivatedLayer(_Fp8Layer):
    only_casts_input = False

    activation: str | None
    gated: bool

    def cast_input(self, x: Array, parameters: tuple[Array, ...], columns: bool) -> tuple[Any, Any, Any]:
        forms = _cast_input(x, columns=columns, backend=self.backend, activation=self.activation, gated=self.gated)
        return forms[0], forms[1], x

    def input_gradients(self, adapter: Adapter, d: Array, kept: Any) -> tuple[Array, ...]:
        return (activation_gradient(d, kept, self.activation, self.gated, self.backend),)

    def input_width(self, k: Dim) -> Dim:
        return 2 * k if self.gated else k

    def units(self, w: Any) -> tuple[int, int | None]:
        of_n, of_k = super().units(w)
        return of_n, None if self.gated else of_k


@dataclasses.dataclass
class _NormalizedLayer(_Fp8Layer):
    only_casts_input = False

    kind: str
    epsilon: float

    def cast_input(self, x: Array, parameters: tuple[Array, ...], columns: bool) -> tuple[Any, Any, Any]:
        form = {"kind": self.kind, "epsilon": self.epsilon, "return_stats": True}
        x_rows, x_columns, stats = _cast_input(x, *parameters, columns=columns, backend=self.backend, **form)
        return x_rows, x_columns, (x, parameters, stats)

    def input_gradients(self, adapter: Adapter, d: Array, kept: Any) -> tuple[Array, ...]:
        x, parameters, stats = kept
        rstd = stats[-1][:, None]
        unit = (x - stats[0][:, None] if self.kind == "layer" else x) * rstd
        d = adapter.cast(d, "float32")
        scaled = d * parameters[0]
        dx = scaled - unit * (scaled * unit).mean(axis=1, keepdims=True)
        if self.kind == "layer":
            dx = dx - scaled.mean(axis=1, keepdims=True)
        sums = [term.sum(axis=0) for term in (d * unit, d)[: len(parameters)]]
        pairs = zip((dx * rstd, *sums), (x, *parameters), strict=True)
        return tuple(adapter.cast(gradient, primal.dtype) for gradient, primal in pairs)

    def units(self, w: Any) -> tuple[int, int | None]:
        return super().units(w)[0], None
