"""Trains a small layer of DeepSeek-V3.2's sparse attention in JAX, with the indexer that chooses its keys.

As in that model's recipe, the indexer learns to imitate attention: first over all keys, and then over its own choice.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cubind as cb

TOKENS, TOP_K, TOPICS, WIDTH = 64, 4, 16, 32
HEADS, LATENT, ROTARY, HEAD = 4, 48, 16, 16  # The real model has 128, 512, 64 and 128.
INDEX_HEADS, INDEX_DIM = 4, 16  # And 64 and 128.

SHAPES = {
    "embed": (2 * TOPICS, WIDTH),
    "q": (WIDTH, HEADS, HEAD + ROTARY),
    "kv": (WIDTH, LATENT + ROTARY),
    "k_up": (LATENT, HEADS, HEAD),
    "v_up": (LATENT, HEADS, HEAD),
    "out": (HEADS * HEAD, TOPICS),
    "index_q": (WIDTH, INDEX_HEADS, INDEX_DIM),
    "index_k": (WIDTH, INDEX_DIM),
    "index_weights": (WIDTH, INDEX_HEADS),
}


def rotate(x):
    """Rotary embedding of [batch, tokens, heads, ROTARY]."""
    angles = np.arange(TOKENS)[:, None, None] * 1e4 ** -np.linspace(0, 1, ROTARY // 2, endpoint=False)
    low, high = jnp.split(x, 2, -1)
    return jnp.concatenate(
        [low * np.cos(angles) - high * np.sin(angles), high * np.cos(angles) + low * np.sin(angles)], -1
    )


def layer(w, x, top_k):
    """Gives its output, and the indexer's loss. Neither loss reaches the other's weights."""
    project = functools.partial(jnp.tensordot, axes=1)
    fixed = jax.lax.stop_gradient(x)
    index_q, index_k = (project(fixed, w[name]).astype(jnp.bfloat16) for name in ("index_q", "index_k"))
    indexer = index_q, index_k, project(fixed, w["index_weights"]) * (INDEX_HEADS * INDEX_DIM) ** -0.5
    causal_ends = jnp.broadcast_to(jnp.arange(1, TOKENS + 1), x.shape[:2])
    indices = cb.index_top_k(*jax.lax.stop_gradient(indexer), top_k, ends=causal_ends)

    # All heads share one latent for each token, as key and as value. Its up-projections move to q and to the result.
    q, kv = project(x, w["q"]), project(x, w["kv"])[:, :, None]
    q = jnp.concatenate([jnp.einsum("bthd,lhd->bthl", q[..., :HEAD], w["k_up"]), rotate(q[..., HEAD:])], -1)
    kv = jnp.concatenate([kv[..., :LATENT], rotate(kv[..., LATENT:])], -1)
    q, kv = q.astype(jnp.bfloat16), kv.astype(jnp.bfloat16)
    mixed, attended = cb.gather_attention(
        q, kv, None, indices[:, :, None], v_dim=LATENT, scale=(HEAD + ROTARY) ** -0.5, return_weights=True
    )
    out = jnp.einsum("bthl,lhd->bthd", mixed, w["v_up"]).reshape(*x.shape[:2], -1) @ w["out"]

    guessed = jax.nn.log_softmax(cb.index_scores(*indexer, indices))
    return out, -(attended / HEADS * jnp.where(indices >= 0, guessed, 0)).sum(-1).mean()


def batch(rng, size=16):
    """One early token names the text's topic, and the rest are noise. The second half must recall it."""
    tokens, topics = rng.integers(TOPICS, size=(size, TOKENS), dtype=np.int32), rng.integers(TOPICS, size=size)
    tokens[np.arange(size), rng.integers(TOKENS // 2, size=size)] = TOPICS + topics
    return tokens, topics.astype(np.int32)


optimizer, rng = optax.adam(optax.cosine_decay_schedule(1.5e-2, 161)), np.random.default_rng(0)


@functools.partial(jax.jit, static_argnames="top_k")
def step(weights, state, tokens, topics, top_k):
    def loss_of(weights):
        logits, index_loss = layer(weights, weights["embed"][tokens], top_k)
        log_probabilities = jax.nn.log_softmax(logits[:, TOKENS // 2 :]).mean(1)
        loss = -log_probabilities[jnp.arange(len(topics)), topics].mean()
        return loss + index_loss, loss

    gradients, loss = jax.grad(loss_of, has_aux=True)(weights)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(weights, updates), state, loss


weights = {name: rng.standard_normal(shape, np.float32) * shape[0] ** -0.5 for name, shape in SHAPES.items()}
weights["embed"] = rng.standard_normal(SHAPES["embed"], np.float32)
state, history = jax.jit(optimizer.init)(weights), []
for at in range(161):
    top_k = TOKENS if at < 100 else TOP_K
    weights, state, loss = step(weights, state, *batch(rng), top_k=top_k)
    history.append(loss)
    if at % 20 == 0:
        print(f"step {at}, {top_k} keys: loss {loss:.3f}")
assert np.median(history[-20:]) < np.log(TOPICS) / 3  # Keys chosen by chance would mostly miss the topic.
