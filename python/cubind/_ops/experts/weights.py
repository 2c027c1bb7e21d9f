"""The experts' weights, as the ops take them: in the type of x, or in blockwise fp8."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from cubind._adapters import frameworks
from cubind._adapters.adapter import Adapter
from cubind._base.errors import InvalidArgument, Unsupported
from cubind._base.spec import Array, Spec
from cubind._op.library import spelling
from cubind._ops.fp8 import casts
from cubind._ops.fp8.casts import Fp8
from cubind._ops.operand_types import WIDE_TYPES, check_arrays, type_of


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How one call of a layer brings its weights to its ops."""

    adapter: Adapter
    dtype: str
    is_fp8: bool
    backend: str | None

    def operands(self, name: str, w: Array | Fp8, transposed: bool = False) -> dict[str, Array]:
        """Only fp8 is transposed, since its products cannot read weights the other way."""
        if isinstance(w, Fp8):
            frozen = casts.transposed(w, self.backend) if transposed else w
            return {name: frozen.data, f"{name}_scales": frozen.scales}
        if self.is_fp8:
            options = {"direction": "transposed" if transposed else "rowwise", "block_2d": True, "shows_infinity": True}
            data, scales = casts.QUANTIZE({"x": w}, options, self.backend)
            return {name: data, f"{name}_scales": scales}
        if type_of(w) == self.dtype:
            return {name: w}
        return {
            name: Spec(w.shape, self.dtype) if self.adapter is frameworks.PLANNER else frameworks.cast(w, self.dtype)
        }

    def gradient_type(self, w: Array | Fp8) -> str | None:
        """None if no gradient of w can be asked for."""
        return type_of(w) if not isinstance(w, Fp8) and self.adapter.may_differentiate([w]) else None


def data_of(w: Array | Fp8) -> Array:
    return w.data if isinstance(w, Fp8) else w


def recipe_for(
    op: str, arrays: Mapping[str, Array], weights: Mapping[str, Array | Fp8], format: Any, backend: str | None
) -> Recipe:
    """Checks what a cast of the weights would report under another name. `arrays` has x."""
    operands = {**arrays, **{name: data_of(w) for name, w in weights.items()}}
    adapter = frameworks.adapter_for(op, operands)
    check_arrays(op, operands)
    if format is not None and spelling(format) != "e4m3":
        raise InvalidArgument(f'{op}: format is {format!r}; pass "e4m3", or None for the type of x')
    if type_of(arrays["x"]) not in ("bfloat16", "float16"):
        raise InvalidArgument(f"{op}: x is {type_of(arrays['x'])}; cast it to bfloat16 or float16")
    if arrays["x"].ndim != 2:
        raise InvalidArgument(f"{op}: x is {list(arrays['x'].shape)}; reshape it to one row for each token")
    for name, w in weights.items():
        if operands[name].ndim != 3:
            raise InvalidArgument(f"{op}: {name} is {list(operands[name].shape)}; pass a matrix for each expert")
        if isinstance(w, Fp8) and not w.block_2d:
            raise InvalidArgument(f"{op}: {name} has scales for rows; quantize the weights with block_2d=True")
        if not isinstance(w, Fp8) and type_of(w) not in WIDE_TYPES:
            raise InvalidArgument(
                f"{op}: {name} is {type_of(w)}; cast it to one of {', '.join(WIDE_TYPES)}, or pass an Fp8"
            )
    is_fp8 = format is not None or any(isinstance(w, Fp8) for w in weights.values())
    return Recipe(adapter, type_of(arrays["x"]), is_fp8, backend)


@contextmanager
def errors_of(op: str) -> Iterator[None]:
    """Words an error for the caller, who knows of no other op."""
    try:
        yield
    except (InvalidArgument, Unsupported) as error:
        raise type(error)(re.sub(r"^(grouped|fp8)\.\w+", op, str(error))) from None
