"""Trains a small transformer with experts twice from the same start, in bf16 and in blockwise fp8, and compares losses.

Its layers are those of Qwen3: rotary attention with normalized queries and keys, and gated experts. It predicts the
bytes of a file that you name, or else of the sources of Python's standard library. A small change to the start can move
a run's loss by 1%, so it averages several seeds. It fails if the mean losses on held-out text are more than 1% apart.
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

WIDTH, HEADS, HIDDEN, EXPERTS, TOP_K, LENGTH = 512, 8, 256, 8, 2, 128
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
    return {"bytes": normal(256, WIDTH), "head": normal(256, WIDTH), "layers": layer}


def normalized(x):
    return (x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)).astype(jnp.bfloat16)


def rotated(heads):
    """Normalizes [batch, LENGTH, HEADS, dim], and turns each pair of elements by an angle that grows with its place."""
    first, second = jnp.split(normalized(heads.astype(jnp.float32)), 2, axis=-1)
    angles = jnp.arange(LENGTH)[:, None, None] * 1e4 ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(heads.dtype)


def losses(weights, lines, fp8):
    """The cross entropy, and the penalty that keeps the experts equally busy."""

    def linear(x, w):
        return cb.fp8.linear(x, w) if fp8 else x @ w.astype(x.dtype).T

    def layer(x, own):
        q, k, v = jnp.unstack(linear(normalized(x), own["qkv"]).reshape(-1, LENGTH, 3, HEADS, WIDTH // HEADS), axis=2)
        attended = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += linear(attended.reshape(x.shape), own["out"])
        tokens = normalized(x)
        shares = jax.nn.softmax(tokens.astype(jnp.float32) @ own["router"].T)
        p, experts = jax.lax.top_k(shares, TOP_K)
        x += cb.moe(tokens, own["w_in"], own["w_out"], experts, p, format="e4m3" if fp8 else None)
        return x, EXPERTS * jax.nn.one_hot(experts, EXPERTS).mean((0, 1)) @ shares.mean(0)

    x = jax.nn.one_hot(lines[:, :-1].reshape(-1), 256) @ weights["bytes"]  # A lookup's gradient has no fixed order.
    x, imbalance = jax.lax.scan(layer, x, weights["layers"])
    logits = (normalized(x) @ weights["head"].astype(jnp.bfloat16).T).astype(jnp.float32)
    targets = lines[:, 1:].reshape(-1).astype(jnp.int32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean(), 0.01 * imbalance.mean()


def train(weights, training, held_out, fp8):
    """Gives the loss on the held-out text."""
    rate = optax.warmup_cosine_decay_schedule(0, 1e-3, len(training) // 10, len(training))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95, weight_decay=0.1))

    def step(state, lines):
        weights, moments = state
        gradients = jax.grad(lambda weights: sum(losses(weights, lines, fp8)))(weights)
        updates, moments = optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), None

    (weights, _), _ = jax.lax.scan(step, (weights, optimizer.init(weights)), training)
    return jax.lax.map(lambda lines: losses(weights, lines, fp8)[0], held_out).mean()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", help="any file of a few MB")
    for name, default in {"steps": 1000, "batch": 64, "layers": 4, "seeds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args(arguments)
    text = read_text(options.text)

    def inputs(seed):
        rng = np.random.default_rng(seed)
        return initial_weights(options.layers, rng), *batches(text, options.steps, options.batch, rng)

    with ThreadPoolExecutor() as pool:
        lowered = [jax.jit(train, static_argnums=3).lower(*inputs(0), fp8) for fp8 in (False, True)]
        programs = list(pool.map(lambda program: program.compile(), lowered))

    def report(name, bf16, fp8):
        print(f"{name:>4} {bf16:7.4f} {fp8:7.4f} {fp8 / bf16 - 1:+7.2%}", flush=True)

    print("seed    bf16     fp8")
    results = []
    for seed in range(options.seeds):
        results.append([float(program(*inputs(seed))) for program in programs])
        report(seed, *results[-1])
    bf16, fp8 = np.mean(results, axis=0)
    report("mean", bf16, fp8)
    if not abs(fp8 / bf16 - 1) <= 0.01:
        raise SystemExit("the losses are more than 1% apart")
    return bf16, fp8


if __name__ == "__main__":
    main()
