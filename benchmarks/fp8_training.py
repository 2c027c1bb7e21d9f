"""Trains a small transformer with experts twice from the same start, in bf16 and in blockwise fp8, and compares losses.

It predicts the bytes of a text: a file that you name, or else the sources of Python's standard library. It fails if the
losses on held-out text end more than 1% apart.
"""

import argparse
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cubind as cb

WIDTH, HEADS, HIDDEN, EXPERTS, TOP_K, LENGTH = 256, 4, 256, 8, 2, 128
HELD_OUT_BATCHES = 16


def read_text(path):
    if path:
        return np.fromfile(path, np.uint8)
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return np.frombuffer(b"".join(source.read_bytes() for source in sources), np.uint8)


def batches(text, steps, batch, rng):
    """For training and for the final loss. The two share no byte."""
    lines = rng.permutation(text[: len(text) - len(text) % (LENGTH + 1)].reshape(-1, LENGTH + 1))
    held_out, rest = np.split(lines, [HELD_OUT_BATCHES * batch])
    if len(rest) < batch:
        raise SystemExit(f"the text has {len(text)} bytes; name one of {(HELD_OUT_BATCHES + 1) * batch * (LENGTH + 1)}")
    return np.resize(rest, (steps, batch, LENGTH + 1)), held_out.reshape(-1, batch, LENGTH + 1)


def initial_weights(layers, rng):
    """In float32. Each step casts them anew."""

    def normal(*shape):
        return 0.02 * rng.standard_normal(shape, np.float32)

    layer = {
        "qkv": normal(layers, 3 * WIDTH, WIDTH),
        "out": normal(layers, WIDTH, WIDTH),
        "router": normal(layers, EXPERTS, WIDTH),
        "w_in": normal(layers, EXPERTS, 2 * HIDDEN, WIDTH),
        "w_out": normal(layers, EXPERTS, WIDTH, HIDDEN),
    }
    return {"bytes": normal(256, WIDTH), "places": normal(LENGTH, WIDTH), "head": normal(256, WIDTH), "layers": layer}


def normalized(x):
    return (x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)).astype(jnp.bfloat16)


def losses(weights, lines, fp8):
    """The cross entropy, and the penalty that keeps the experts equally busy."""

    def linear(x, w):
        return cb.fp8.linear(x, w) if fp8 else x @ w.astype(x.dtype).T

    def layer(x, own):
        q, k, v = jnp.unstack(linear(normalized(x), own["qkv"]).reshape(-1, LENGTH, 3, HEADS, WIDTH // HEADS), axis=2)
        x += linear(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), own["out"])
        tokens = normalized(x)
        shares = jax.nn.softmax(tokens.astype(jnp.float32) @ own["router"].T)
        p, experts = jax.lax.top_k(shares, TOP_K)
        x += cb.moe(tokens, own["w_in"], own["w_out"], experts, p, format="e4m3" if fp8 else None)
        return x, EXPERTS * jax.nn.one_hot(experts, EXPERTS).mean((0, 1)) @ shares.mean(0)

    x = (weights["bytes"][lines[:, :-1]] + weights["places"]).reshape(-1, WIDTH)
    x, imbalance = jax.lax.scan(layer, x, weights["layers"])
    logits = (normalized(x) @ weights["head"].astype(jnp.bfloat16).T).astype(jnp.float32)
    targets = lines[:, 1:].reshape(-1).astype(jnp.int32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean(), 0.01 * imbalance.mean()


def train(weights, training, held_out, fp8):
    """The loss of each step, and then that of the held-out text."""
    rate = optax.warmup_cosine_decay_schedule(0, 2e-3, len(training) // 10, len(training))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95, weight_decay=0.1))

    def objective(weights, lines):
        loss, penalty = losses(weights, lines, fp8)
        return loss + penalty, loss

    def step(state, lines):
        weights, moments = state
        gradients, loss = jax.grad(objective, has_aux=True)(weights, lines)
        updates, moments = optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), loss

    (weights, _), history = jax.lax.scan(step, (weights, optimizer.init(weights)), training)
    return history, jax.lax.map(lambda lines: losses(weights, lines, fp8)[0], held_out).mean()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", help="any file of a few MB")
    for name, default in {"steps": 1000, "batch": 64, "layers": 4, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args(arguments)
    rng = np.random.default_rng(options.seed)
    inputs = initial_weights(options.layers, rng), *batches(read_text(options.text), options.steps, options.batch, rng)
    with ThreadPoolExecutor() as pool:  # The two programs compile side by side.
        runs = list(pool.map(lambda fp8: jax.device_get(jax.jit(train, static_argnums=3)(*inputs, fp8)), (False, True)))
    (bf16_history, bf16), (fp8_history, fp8) = runs

    print("   steps    bf16     fp8")
    for steps in np.array_split(np.arange(options.steps), min(options.steps, 10)):
        print(f"{steps[-1] + 1:8} {bf16_history[steps].mean():7.4f} {fp8_history[steps].mean():7.4f}")
    print(f"held out {bf16:7.4f} {fp8:7.4f}  {fp8 / bf16 - 1:+.2%}")
    if not abs(fp8 / bf16 - 1) <= 0.01:
        raise SystemExit("the losses are more than 1% apart")
    return bf16, fp8


if __name__ == "__main__":
    main()
