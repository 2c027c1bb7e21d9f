"""Compares arrays on the host element by element: one global measure can hide a bad tile."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import ml_dtypes
import numpy as np

from cubind._spec import Array

_RTOL = {"float64": 1e-9, "complex128": 1e-9, "float32": 1e-4, "complex64": 1e-4, "float16": 2**-8, "bfloat16": 2**-5}
_FP8_INPUT_RTOL = 1e-3
"""Tensor cores add products of fp8 with fewer bits than fp32 has."""
_SAMPLE = 1 << 20


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """An element is right if |got - want| <= atol + rtol * |want|. None takes the default of docs/debugging.md."""

    rtol: float | None = None
    atol: float | None = None
    floor: float = 0.0
    """The least default rtol, since a result is no more precise than what it was computed from."""

    def after(self, dtypes: Iterable[np.dtype[np.generic]]) -> Tolerance:
        """For a computation that reads or writes arrays of these types."""
        rtols = [_FP8_INPUT_RTOL if _is_fp8(dtype) else _RTOL.get(dtype.name, 0.0) for dtype in dtypes]
        return dataclasses.replace(self, floor=max([self.floor, *rtols]))


def excess(got: Array, want: Array, tolerance: Tolerance) -> Array:
    """Each element's error over its limit, so above 1 is wrong. It is inf where NaN or Inf do not match."""
    if got.dtype == want.dtype and not differing_bits(got, want).any():
        return np.zeros(got.shape, np.float32)
    is_exact = got.dtype.kind in "biu"
    is_stepped = _is_fp8(got.dtype) and tolerance.rtol is None and tolerance.atol is None
    with np.errstate(all="ignore"):
        got_wide, want_wide = np.atleast_1d(widen(got), widen(want))
        error, size = abs(got_wide - want_wide), np.nan_to_num(abs(want_wide), posinf=0)
        if is_stepped:
            info = ml_dtypes.finfo(got.dtype)
            limit = np.maximum(float(info.eps) * np.minimum(size, abs(got_wide)), float(info.smallest_subnormal))
        else:
            default = 0.0 if is_exact else max(tolerance.floor, _RTOL.get(got.dtype.name, 0.0))
            rtol = default if tolerance.rtol is None else tolerance.rtol
            atol = tolerance.atol
            if atol is None:
                atol = 0.0 if is_exact or rtol == 0 else rtol * _typical(size) + _underflow(got.dtype)
            limit = atol + rtol * size
        same = (
            np.atleast_1d(got == want)
            if is_exact
            else (got_wide == want_wide) | (np.isnan(got_wide) & np.isnan(want_wide))
        )
        ratio = np.where(same, 0, np.nan_to_num(error / limit, nan=np.inf, posinf=np.inf)).astype(np.float32)
    # Rounding tips an fp8 value over to its neighbour now and then, but only a fault tips many.
    if is_stepped and np.count_nonzero(ratio) > 1 + ratio.size // 100:
        ratio[~same] = np.maximum(ratio[~same], 2)
    return ratio.reshape(got.shape)


def excesses(results: Sequence[Array], expected: Sequence[Array], tolerance: Tolerance) -> list[Array]:
    """`excess` for all the outputs of one call."""
    ratios = [excess(got, want, tolerance) for got, want in zip(results, expected, strict=True)]
    for at in range(len(results) - 1):
        if not _is_fp8(results[at].dtype) or results[at + 1].dtype != ml_dtypes.float8_e8m0fnu:
            continue
        # MXFP8 data is followed by its scales. Where one of those tipped over, its block is doubled or halved.
        tipped = np.count_nonzero(ratios[at + 1])
        if (
            tipped
            and ratios[at + 1].max() <= 1
            and np.count_nonzero(ratios[at]) <= 32 * tipped + ratios[at].size // 100
        ):
            got, want = widen(results[at]), widen(expected[at])
            info = ml_dtypes.finfo(results[at].dtype)
            for factor in (1, 2, 0.5):
                step = np.maximum(float(info.eps) * abs(factor * want), float(info.smallest_subnormal))
                near = abs(got - factor * want) <= step
                ratios[at][near] = np.minimum(ratios[at][near], 1)
    return ratios


def differing_bits(first: Array, second: Array) -> Array:
    """By element, for two arrays of one spec."""
    return (words_of(first) != words_of(second)).any(-1)


def words_of(array: Array) -> Array:
    """The bits of each element as unsigned integers, along one more axis."""
    width = min(array.itemsize, 8)
    return np.ascontiguousarray(array).reshape(-1).view(f"u{width}").reshape(*array.shape, array.itemsize // width)


def widen(array: Array) -> Array:
    """In a type that NumPy computes in, and that holds the values."""
    with np.errstate(invalid="ignore"):
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float32 if array.itemsize <= 2 else float)


def _is_fp8(dtype: np.dtype[np.generic]) -> bool:
    return dtype.name.startswith("float8")


def _underflow(dtype: np.dtype[np.generic]) -> float:
    """What is lost below the normal numbers, which a GPU may flush to zero except in fp16."""
    info = ml_dtypes.finfo(dtype)
    return float(info.smallest_subnormal if dtype == np.float16 else info.smallest_normal)


def _typical(size: Array) -> Array:
    """About the deviation of each row or, if that is more, of the array: a sum's error follows that of its terms.

    Quartiles, because a few huge values, such as masked logits, must not excuse all the rest.
    """
    quarter = size.shape[-1] // 4
    rows = np.partition(size, quarter, axis=-1)[..., quarter : quarter + 1]
    nonzero = size[size > 0]
    overall = float(np.quantile(nonzero[:: 1 + 2 * (nonzero.size // _SAMPLE)], 0.25)) if nonzero.size else 0.0
    return 3 * np.maximum(rows, overall)
