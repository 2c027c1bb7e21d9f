"""Kernels with each feature of Triton's launch. Inputs are small integers, so that every result is exact."""

import dataclasses
from collections.abc import Callable

import ml_dtypes
import numpy as np
import triton
import triton.language as tl

import cubind as cb


@triton.jit
def axpy(x, y, out, n, factor, negate, BLOCK: tl.constexpr = 512):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    result = tl.load(x + at, mask=at < n) * factor
    if y is not None:
        result += tl.load(y + at, mask=at < n)
    tl.store(out + at, tl.where(negate, -result, result), mask=at < n)


@triton.heuristics({"WIDE": lambda args: args["out"].dtype.itemsize == 4, "N": lambda args: args["out"].shape[0]})
@triton.jit(do_not_specialize=["one"])
def mixed(pair, out, one, large: tl.int64, half: tl.float16, WIDE: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    known = WIDE + tl.target_info.cuda_capability_geq(8, 0)
    tl.store(out + at, tl.load(pair[0] + at) * pair[1][0] + pair[1][1] + one + (large >> 40) + half + known)


@triton.jit
def product(a, b, out, K: tl.constexpr):
    total = tl.zeros((64, 64), tl.float32)
    at = tl.arange(0, 64)
    rows = tl.program_id(0) * 64 + at
    for k in range(0, K, 64):
        left, right = (
            tl.load(a + rows[:, None] * K + k + at[None, :]),
            tl.load(b + (k + at[:, None]) * 64 + at[None, :]),
        )
        total = tl.dot(left, right, total)
    tl.store(out + rows[:, None] * 64 + at[None, :], total)


@triton.jit
def double_tiles(source, target):
    at = [tl.program_id(0) * source.block_shape[0], tl.program_id(1) * source.block_shape[1]]
    target.store(at, source.load(at) * 2)


@triton.jit
def double_tiles_of(x, out, rows, columns):
    source = tl.make_tensor_descriptor(x, [rows, columns], [columns, 1], [16, 32])
    target = tl.make_tensor_descriptor(out, [rows, columns], [columns, 1], [16, 32])
    double_tiles(source, target)


@dataclasses.dataclass
class Case:
    kernel: object
    grid: object
    inputs: list
    expected: np.ndarray
    args: Callable
    """Takes a function that makes a descriptor, the inputs and the output."""
    constants: dict = dataclasses.field(default_factory=dict)

    def op(self):
        @cb.op(outputs=lambda *_: cb.Spec(self.expected.shape, self.expected.dtype))
        def launched(plan, *buffers):
            args = self.args(lambda buffer, box: cb.TensorMap(buffer, box=box), *buffers)
            cb.triton.launch(plan, self.kernel, grid=self.grid, args=args, constants=self.constants)

        return launched


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def axpy_case(n, dtype, with_y):
    x, y = integers(n, dtype=dtype), integers(n + 1, dtype=dtype)[1:].copy()
    expected = (-(x * 2.5 + y) if with_y else x * 2.5).astype(dtype)

    def args(_, x, y, out):
        return x, y if with_y else None, out, n, 2.5, with_y

    return Case(axpy, lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),), [x, y], expected, args)


def product_case(**constants):
    a, b = (integers(*shape, dtype=ml_dtypes.bfloat16) for shape in [(128, 256), (256, 64)])
    expected = a.astype(np.float32) @ b.astype(np.float32)
    return Case(product, (2,), [a, b], expected, lambda _, *arrays: arrays, {"K": 256, **constants})


row, tiles = integers(64), integers(40, 72)
CASES = {
    "multiple_of_16": axpy_case(1040, ml_dtypes.bfloat16, True),
    "odd_size_and_none": axpy_case(1001, np.float32, False),
    "size_of_1": axpy_case(1, np.float32, True),
    "tuples_annotations_and_heuristics": Case(
        mixed, (1,), [row], row * 3 + 9.5, lambda _, x, out: ((x, (3, 1)), out, 1, 5 << 40, 0.5)
    ),
    "pipelined_product": product_case(num_stages=2),
    "cluster": product_case(num_ctas=2),
    "host_descriptors": Case(
        double_tiles, (3, 3), [tiles], 2 * tiles, lambda describe, *arrays: [describe(x, [16, 32]) for x in arrays]
    ),
    "device_descriptors": Case(double_tiles_of, (3, 3), [tiles], 2 * tiles, lambda _, x, out: (x, out, 40, 72)),
}
