"""Trains a small Flax transformer. Each layer chooses its blocks on the device, anew at every step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import cubind as cb

TOKENS, BLOCK, TOP_K, VOCABULARY, WIDTH = 256, 64, 2, 32, 64


def best_blocks(q, k):
    """Scores blocks by their mean query and key. A block always sees itself, and never a later one.

    The choice depends on all of a block's queries, later ones included, so generation would need another rule.
    """
    pooled_q, pooled_k = (x.reshape(len(x), -1, BLOCK, *x.shape[2:]).mean(2, jnp.float32) for x in (q, k))
    scores = jnp.einsum("bqhd,bkhd->bhqk", pooled_q, pooled_k)
    blocks = TOKENS // BLOCK
    scores = jnp.where(jnp.eye(blocks, dtype=bool), jnp.inf, jnp.where(jnp.tri(blocks, dtype=bool), scores, -jnp.inf))
    return cb.BlockMask.from_scores(scores, TOP_K, BLOCK)


class Transformer(nn.Module):
    layers: int = 1

    @nn.compact
    def __call__(self, tokens):
        attention_fn = functools.partial(cb.flax.attention_fn, block_mask=best_blocks, causal=True)
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        for _ in range(self.layers):
            x += nn.MultiHeadAttention(WIDTH // 64, dtype=jnp.bfloat16, attention_fn=attention_fn)(nn.RMSNorm()(x))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(nn.RMSNorm()(x))))
        return nn.Dense(VOCABULARY)(nn.RMSNorm()(x))


def batch(rng, size=4):
    """Every second token is its text's topic, and the rest are noise. So only attention can predict the topic."""
    tokens = rng.integers(VOCABULARY, size=(size, TOKENS + 1), dtype=np.int32)
    tokens[:, ::2] = tokens[:, :1]
    return tokens


model, optimizer, rng = Transformer(), optax.adam(1e-2), np.random.default_rng(0)


@jax.jit
def step(weights, state, tokens):
    def loss_of(weights):
        losses = optax.softmax_cross_entropy_with_integer_labels(model.apply(weights, tokens[:, :-1]), tokens[:, 1:])
        return losses[:, 1::2].mean()

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(weights, updates), state, loss


weights = jax.jit(model.init)(jax.random.key(0, impl="rbg"), batch(rng)[:, :-1])
state, history = jax.jit(optimizer.init)(weights), []
for at in range(81):
    weights, state, loss = step(weights, state, batch(rng))
    history.append(loss)
    if at % 20 == 0:
        print(f"step {at}: loss {loss:.3f}")
assert np.median(history[-20:]) < np.log(VOCABULARY) / 3  # A guess scores log(VOCABULARY).
