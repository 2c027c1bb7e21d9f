"""Trains one small Flax model twice from the same start, with bf16 products and with MXFP8 ones."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import cubind as cb

DIGITS, WIDTH, BATCH, STEPS = 32, 128, 128, 300


class Linear(nn.Module):
    """The weights stay in float32. Each step quantizes them anew."""

    features: int
    mxfp8: bool

    @nn.compact
    def __call__(self, x):
        w = self.param("w", nn.initializers.lecun_normal(in_axis=1, out_axis=0), (self.features, x.shape[-1]))
        x = x.astype(jnp.bfloat16)
        return cb.mxfp8.linear(x, w) if self.mxfp8 else x @ w.astype(jnp.bfloat16).T


class Adder(nn.Module):
    """Learns to add two digits modulo DIGITS."""

    mxfp8: bool

    @nn.compact
    def __call__(self, digits):
        x = nn.Embed(DIGITS, WIDTH // 2)(digits).reshape(-1, WIDTH)
        hidden = nn.gelu(Linear(WIDTH, self.mxfp8)(nn.RMSNorm()(x)))
        return Linear(DIGITS, self.mxfp8)(hidden).astype(jnp.float32)


def train(mxfp8, digits, sums):
    """The loss of each step."""
    model, optimizer = Adder(mxfp8), optax.adam(3e-3)

    def loss_of(params, digits, sums):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, digits), sums).mean()

    def step(state, batch):
        params, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(params, *batch)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(params, updates), moments), loss

    params = model.init(jax.random.key(0), digits[0])
    return jax.lax.scan(step, (params, optimizer.init(params)), (digits, sums))[1]


rng = np.random.default_rng(0)
digits = rng.integers(0, DIGITS, (STEPS, BATCH, 2))
# A tenth of the sums are off by one, so the loss has a floor above 0.
sums = (digits.sum(-1) + (rng.random((STEPS, BATCH)) < 0.1)) % DIGITS
in_bf16, in_mxfp8 = (
    np.asarray(jax.jit(train, static_argnums=0)(mxfp8, digits, sums)).reshape(10, -1).mean(1) for mxfp8 in (False, True)
)

print("steps   bf16  MXFP8")
for at, losses in enumerate(zip(in_bf16, in_mxfp8, strict=True), 1):
    print(f"{at * STEPS // 10:5} {losses[0]:6.3f} {losses[1]:6.3f}")
assert in_mxfp8[-1] < in_mxfp8[0] / 4
np.testing.assert_allclose(in_mxfp8, in_bf16, rtol=0.1)
