"""A Plan's buffers are row-major, so a launcher that wants another layout gets a transposed copy."""

import math
from collections.abc import Sequence

from cubind._base.spec import ceil_div
from cubind._kernels.arguments import Buffer, Scalar
from cubind._kernels.builder import PlanBuilder
from cubind._kernels.module import Module

_module = Module(r"""
template <int kBytes>
struct alignas(kBytes < 8 ? kBytes : 8) Item { char bytes[kBytes]; };

template <int kRank>
struct Walk { int sizes_then_strides[2 * kRank]; };

template <int kBytes, int kRank>
__global__ void gather(const void* from, void* to, Walk<kRank> walk, long long count) {
  const long long at = blockIdx.x * 256LL + threadIdx.x;
  if (at >= count) return;
  int rest = at, offset = 0;
  for (int axis = kRank - 1; axis >= 0; --axis) {
    offset += rest % walk.sizes_then_strides[axis] * walk.sizes_then_strides[kRank + axis];
    rest /= walk.sizes_then_strides[axis];
  }
  static_cast<Item<kBytes>*>(to)[at] = static_cast<const Item<kBytes>*>(from)[offset];
}""")


def is_row_major(buffer: Buffer, order: Sequence[int]) -> bool:
    """True if that order of the axes moves no element."""
    longer = [axis for axis in order if not isinstance(buffer.shape[axis], int) or buffer.shape[axis] != 1]
    return longer == sorted(longer)


def transpose(plan: PlanBuilder, to: Buffer, source: Buffer, axes: Sequence[int]) -> None:
    """Adds a step like `to = numpy.transpose(source, axes)`."""
    plan.require(to.size < 2**31, f"{source} is too large to transpose; give it a row-major layout")
    strides = [math.prod(source.shape[axis + 1 :]) for axis in axes]
    walk = tuple(Scalar(size, "int32") for size in (*to.shape, *strides))
    kernel = _module[f"gather<{to.dtype.itemsize}, {to.ndim}>"]
    plan.launch(kernel, grid=ceil_div(to.size, 256), block=256, args=(source, to, walk, to.size))
