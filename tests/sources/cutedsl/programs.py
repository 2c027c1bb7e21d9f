"""Ops on CuTe DSL, each with inputs and a reference. CI lowers the programs that the card runs."""

import jax
import numpy as np
import pytest

import cubind as cb
from cubind._sources.cutedsl.cache import is_installed
from cubind.cutedsl import TensorSpec

needs_dsl = pytest.mark.skipif(not is_installed(), reason="needs the cutedsl extra")
WITHOUT_TORCH = "\n    import sys; sys.modules['torch'] = None"
"""Starts a program. The DSL needs no PyTorch, but spends most of such a process's time importing it if it can."""


def like(x, **_):
    return x


scale = cb.cutedsl.op(
    "tests.sources.cutedsl.launchers:scale",
    outputs=like,
    reference=lambda x, factor: x * factor,
    signature="... n -> ... n",
)
scale.defvjp(lambda x, factor: (scale(x, factor=factor), None), lambda _, dy, factor: (scale(dy, factor=factor),))
triple = cb.cutedsl.op("tests.sources.cutedsl.launchers:triple_in_place", outputs=like, aliases={0: 0})
sum_rows = cb.cutedsl.op(
    "tests.sources.cutedsl.launchers:sum_rows", outputs=lambda x: cb.Spec(x.shape[1:], x.dtype), use_static_tensors=True
)
transpose = cb.cutedsl.op(
    "tests.sources.cutedsl.launchers:scale",
    outputs=lambda x, factor: cb.Spec(x.shape[::-1], x.dtype),
    input_spec=TensorSpec(mode=(1, 0)),
)
relayout = cb.cutedsl.op(
    "tests.sources.cutedsl.launchers:copy_memory",
    outputs=like,
    input_spec=TensorSpec(layout=(0, 2, 1)),
    output_spec=TensorSpec(layout=(1, 0, 2)),
)
repeated = cb.cutedsl.op(
    "tests.sources.cutedsl.launchers:double_repeatedly",
    outputs=like,
    reference=lambda x: 2 * x,
    knobs={"times": (8, 1)},
)


def relayout_reference(x):
    first, second, third = x.shape
    return x.transpose(1, 2, 0).reshape(third, first, second).transpose(1, 2, 0)


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return lambda seed: (np.random.default_rng(seed).integers(-99, 99, shape).astype(np.float32),)


SMALL = {
    "scale": (lambda x: scale(x, factor=2.0), lambda x: x * 2, whole_numbers(1000)),
    "gradient": (jax.grad(lambda x: (scale(x, factor=2.0) * x).sum()), lambda x: x * 4, whole_numbers(1000)),
    "alias": (lambda x: triple(x) + x, lambda x: x * 4, whole_numbers(1000)),
    "prologue": (sum_rows, lambda x: x.sum(0), whole_numbers(300, 64)),
    "mode": (lambda x: transpose(x, factor=1.0), lambda x: x.T, whole_numbers(24, 40)),
    "layout": (relayout, relayout_reference, whole_numbers(3, 5, 7)),
}


def stacked(inputs):
    return [np.stack(arrays) for arrays in zip(inputs(0), inputs(1), strict=True)]
