"""Each device runs the kernel on its own rows. XLA_FLAGS=--xla_force_host_platform_device_count=8 gives a CPU eight."""

import jax
import jax.numpy as jnp

import cubind as cb

module = cb.Module(r"""
__global__ void weigh(const float* x, const float* w, float* out, long long size, int n) {
  long long i = blockIdx.x * 256ll + threadIdx.x;
  if (i < size) out[i] = x[i] * w[i % n];
}""")


@cb.op(outputs=lambda x, w: x, reference=lambda x, w: x * w, signature="... n, n -> ... n")
def weighted(plan, x, w, out):
    plan.launch(module["weigh"], grid=cb.ceil_div(x.size, 256), block=256, args=(x, w, out, x.size, w.size))


mesh = jax.make_mesh((jax.device_count(),), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
x = jax.device_put(jnp.ones((8 * mesh.size, 128)), jax.NamedSharding(mesh, jax.P("rows")))
w = jnp.arange(128.0)

compiled = jax.jit(weighted).lower(x, w).compile()
assert "all-gather" not in compiled.as_text()
y = compiled(x, w)
assert (y == w).all()
print(y.sharding)

by_hand = jax.shard_map(weighted, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows"))
assert (jax.jit(by_hand)(x, w) == y).all()
