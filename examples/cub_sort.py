"""A sort by CUB's device API. The Plan calls a host function, which nvcc compiles."""

import jax
import jax.numpy as jnp

import cubind as cb

module = cb.Module(r"""
#include <cub/device/device_radix_sort.cuh>

template <class T>
cudaError_t sort(const T* keys, T* out, int n, void* workspace, size_t bytes, cudaStream_t stream) {
  return cub::DeviceRadixSort::SortKeys(workspace, bytes, keys, out, n, 0, 8 * sizeof(T), stream);
}""")


@cb.op(outputs=lambda keys: keys, reference=jnp.sort, signature="n -> n")
def sort(plan, keys, out):
    # CUB needs a second copy of the keys and a little more, and returns an error if it gets less.
    workspace = plan.scratch(keys.size * (keys.dtype.itemsize + 1) + 2**20, "uint8")
    plan.call(module[f"sort<{keys.cpp_type}>"], args=(keys, out, keys.size, workspace, workspace.size))


x = jax.random.normal(jax.random.key(0), (100_000,))
y = jax.jit(sort)(x)
assert (y == jnp.sort(x)).all()
print(y.shape)
