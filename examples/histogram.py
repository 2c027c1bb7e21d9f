"""A kernel that accumulates into its output, which a fill zeroes first on every call."""

import jax
import jax.numpy as jnp

import cubind as cb

module = cb.Module(r"""
__global__ void count(const int* x, int* counts, long long n, int bins) {
  for (long long i = blockIdx.x * 256ll + threadIdx.x; i < n; i += gridDim.x * 256ll) {
    if (0 <= x[i] && x[i] < bins) atomicAdd(&counts[x[i]], 1);
  }
}""")


@cb.op(
    outputs=lambda x, *, bins: cb.Spec(bins, "int32"),
    reference=lambda x, *, bins: (x.reshape(-1, 1) == jnp.arange(bins)).sum(0),
)
def histogram(plan, x, counts, *, bins):
    plan.fill(counts, 0)
    plan.launch(module["count"], grid=4 * plan.sm_count, block=256, args=(x, counts, x.size, bins))


@jax.jit
def count_digits(x):
    return histogram(x, bins=10)


x = jnp.arange(100_000) % 10
for _ in range(3):
    assert (count_digits(x) == 10_000).all()
print(count_digits(x))
