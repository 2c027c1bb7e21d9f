"""A CUDA kernel as a JAX op. With no GPU, the reference runs in its place."""

import jax
import jax.numpy as jnp

import cubind as cb

module = cb.Module(r"""
template <class T> __global__ void scale(const T* x, T* out, long long n, float factor) {
  long long i = blockIdx.x * 256ll + threadIdx.x;
  if (i < n) out[i] = x[i] * factor;
}""")


@cb.op(outputs=lambda x, *, factor: x, reference=lambda x, *, factor: x * factor)
def scaled(plan, x, out, *, factor):
    plan.launch(module["scale<float>"], grid=cb.ceil_div(x.size, 256), block=256, args=(x, out, x.size, factor))


@jax.jit
def double(x):
    return scaled(x, factor=2.0)


x = jnp.arange(1000.0)
assert (double(x) == 2 * x).all()
print(double(x)[:4])
print(module["scale<float>"].compile("sm_90a").resources)
