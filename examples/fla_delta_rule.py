"""The gated delta rule of Flash Linear Attention as a JAX op. It needs a GPU, cubind[from-torch] and fla-core."""

import jax
import jax.numpy as jnp

import cubind as cb

chunk_gated_delta_rule = cb.from_torch("fla.ops.gated_delta_rule:chunk_gated_delta_rule")


def recorded(q, k, v, log_decay, beta):
    out, _ = chunk_gated_delta_rule(q, k, v, log_decay, beta)
    return out


def expected(*inputs):
    def step(state, token):
        q, k, v, log_decay, beta = token
        state *= jnp.exp(log_decay)[..., None, None]
        state += jnp.einsum("bhk,bhv->bhkv", k, beta[..., None] * (v - jnp.einsum("bhk,bhkv->bhv", k, state)))
        return state, jnp.einsum("bhk,bhkv->bhv", q, state) / 8

    tokens = [x.swapaxes(0, 1).astype(jnp.float32) for x in inputs]
    return jax.lax.scan(step, jnp.zeros((1, 4, 64, 64)), tokens)[1].swapaxes(0, 1)


q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 256, 4, 64), jnp.bfloat16) / 8
decay, beta = jax.random.uniform(jax.random.key(1), (2, 1, 256, 4), minval=0.8)


def run(rule):
    return rule(q, k, v, jnp.log(decay), beta.astype(jnp.bfloat16)).astype(jnp.float32)


if __name__ == "__main__":
    got, want = jax.jit(lambda: (run(recorded), run(expected)))()
    error = jnp.linalg.norm(got - want) / jnp.linalg.norm(want)
    print(f"the result differs from a scan's by {error:.2%}")
    assert error < 0.02
