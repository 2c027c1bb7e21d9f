"""An op whose gradient is a second kernel. The signature lets vmap fold into one launch."""

import jax
import jax.numpy as jnp

import cubind as cb

module = cb.Module(r"""
__global__ void forward(const float* x, float* out, long long n) {
  long long i = blockIdx.x * 256ll + threadIdx.x;
  if (i < n) out[i] = x[i] * x[i] * x[i];
}

__global__ void backward(const float* x, const float* g, float* dx, long long n) {
  long long i = blockIdx.x * 256ll + threadIdx.x;
  if (i < n) dx[i] = 3 * x[i] * x[i] * g[i];
}""")


@cb.op(outputs=lambda x: x, reference=lambda x: x**3, signature="... -> ...")
def cube(plan, x, out):
    plan.launch(module["forward"], grid=cb.ceil_div(x.size, 256), block=256, args=(x, out, x.size))


@cb.op(outputs=lambda x, g: x, reference=lambda x, g: 3 * x**2 * g, signature="..., ... -> ...")
def cube_backward(plan, x, g, dx):
    plan.launch(module["backward"], grid=cb.ceil_div(x.size, 256), block=256, args=(x, g, dx, x.size))


cube.defvjp(lambda x: (cube(x), x), lambda x, g: (cube_backward(x, g),))

slopes = jax.jit(jax.vmap(jax.grad(cube)))
x = jnp.arange(5.0)
assert (slopes(x) == 3 * x**2).all()
print(slopes(x))
