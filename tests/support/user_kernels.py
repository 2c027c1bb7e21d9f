"""Small kernels and ops, written as a user would, that the tests of the runtime share."""

import numpy as np

import cubind as cb

SOURCE = r"""
template <class T> __global__ void scale(const T* x, T* out, long long n, float factor) {
  long long i = blockIdx.x * 256ll + threadIdx.x;
  if (i < n) out[i] = x[i] * factor;
}

extern "C" __global__ void add_one(const float* x, float* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] + 1.0f;
}

extern "C" __global__ void reverse(const float* x, float* out, int n) {
  extern __shared__ float staged[];
  for (int i = threadIdx.x; i < n; i += blockDim.x) staged[i] = x[i];
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) out[i] = staged[n - 1 - i];
}
"""
module = cb.Module(SOURCE)


@cb.op(outputs=lambda x, *, factor: x, reference=lambda x, *, factor: x * factor)
def scaled(plan, x, out, *, factor):
    plan.launch(module["scale<float>"], grid=cb.ceil_div(x.size, 256), block=256, args=(x, out, x.size, factor))


@cb.op(outputs=lambda x: x, reference=lambda x: x[::-1])
def reversed_in_smem(plan, x, out):
    plan.launch(module["reverse"], grid=1, block=256, smem_bytes=4 * x.size, args=(x, out, x.size))


def add_one_from(kernels):
    """An op with no reference, so that only the module's add_one can give its result."""

    @cb.op(outputs=lambda x: x)
    def add_one(plan, x, out):
        plan.launch(kernels["add_one"], grid=cb.ceil_div(x.size, 128), block=128, args=(x, out, x.size))

    return add_one


def lower_for_gpu(function, *arrays):
    """`lower`, with a new trace each time. The default argument is float32[300]."""
    from tests.support.lowering import lower  # Not at the top, since some processes must have no framework.

    arrays = arrays or [np.zeros(300, np.float32)]
    return lower(lambda *given: function(*given), *arrays)
