"""Whole training steps with only attention replaced: two layers in JAX, and an eager Llama of Transformers."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import cubind as cb
from cubind._bench.case import OURS, Case, Contestant, Options
from cubind._bench.jax_replay import program_replay, random_array
from cubind._tools.timer import Replay


@dataclasses.dataclass(frozen=True)
class Model:
    batch: int
    length: int
    width: int
    heads: int
    kv_heads: int
    dim: int
    hidden: int
    layers: int


IN_JAX = {
    "llama-8b": Model(2, 8192, 4096, 32, 8, 128, 14336, 2),
    "gemma-9b": Model(2, 8192, 3584, 16, 8, 256, 14336, 2),
}
IN_TRANSFORMERS = {
    "llama-4x4096": Model(4, 4096, 2048, 16, 4, 128, 8192, 8),
    "llama-2x512": Model(2, 512, 2048, 16, 4, 128, 8192, 8),
}
_TINY = Model(2, 32, 64, 4, 2, 16, 96, 1)
_VOCABULARY = 8000


def cases(options: Options) -> Iterator[Case]:
    for name, model in IN_JAX.items():
        build = functools.partial(_in_jax, _TINY if options.tiny else model)
        contestants = [
            Contestant(OURS, functools.partial(build, our_attention, wide_product), ours=True),
            Contestant("cuDNN", functools.partial(build, stock_attention, wide_product)),
            Contestant(
                f"{OURS}, with mxfp8.linear", functools.partial(build, our_attention, cb.mxfp8.linear), ours=True
            ),
            Contestant(f"{OURS}, with fp8.linear", functools.partial(build, our_attention, cb.fp8.linear), ours=True),
        ]
        yield Case(f"jax-{name}", contestants, rounds=5)
    for name, model in IN_TRANSFORMERS.items():
        step = functools.partial(_in_transformers, _TINY if options.tiny else model)
        contestants = [Contestant(who, functools.partial(step, who), ours=who == OURS) for who in (OURS, "sdpa")]
        yield Case(f"transformers-{name}", contestants, rounds=9, on_host=True)


def our_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
    return cb.attention(q, k, v, causal=True)


def stock_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    on_gpu = jax.default_backend() != "cpu"
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn" if on_gpu else "xla")


def wide_product(x: jax.Array, w: jax.Array) -> jax.Array:
    return x @ w.T


def _normalized(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def _rotated(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    first, second = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def loss(model: Model, attend: Callable[..., Any], linear: Callable[..., Any], weights: Any, x: jax.Array) -> jax.Array:
    for fused, out, up, down in weights:
        heads = linear(_normalized(x), fused).reshape(*x.shape[:2], -1, model.dim)
        q, k, v = jnp.split(heads, [model.heads, model.heads + model.kv_heads], 2)
        x += linear(attend(_rotated(q), _rotated(k), v).reshape(*x.shape[:2], -1), out)
        gate, value = jnp.split(linear(_normalized(x), up), 2, -1)
        x += linear(jax.nn.silu(gate) * value, down)
    return jnp.square(x.astype(jnp.float32)).mean()


@functools.lru_cache(maxsize=1)
def weights_and_tokens(model: Model) -> tuple[list[list[jax.Array]], jax.Array]:
    shapes = (
        ((model.heads + 2 * model.kv_heads) * model.dim, model.width),
        (model.width, model.heads * model.dim),
        (2 * model.hidden, model.width),
        (model.width, model.hidden),
    )
    weights = [
        [0.02 * random_array(4 * layer + at + 1, shape) for at, shape in enumerate(shapes)]
        for layer in range(model.layers)
    ]
    return weights, random_array(0, (model.batch, model.length, model.width))


def _in_jax(model: Model, attend: Callable[..., Any], linear: Callable[..., Any]) -> Replay:
    gradient = jax.grad(functools.partial(loss, model, attend, linear))
    arguments = weights_and_tokens(model)
    return program_replay(jax.jit(lambda pair: gradient(*pair)).lower(arguments).compile(), arguments)


@functools.lru_cache(maxsize=1)
def _llama(model: Model) -> tuple[Any, Any]:
    """The model, and a batch of tokens."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    cb.transformers.register(OURS)
    config = LlamaConfig(
        hidden_size=model.width,
        intermediate_size=model.hidden,
        num_hidden_layers=model.layers,
        num_attention_heads=model.heads,
        num_key_value_heads=model.kv_heads,
        head_dim=model.dim,
        vocab_size=_VOCABULARY,
    )
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return LlamaForCausalLM(config).bfloat16(), torch.randint(_VOCABULARY, (model.batch, model.length))


def _in_transformers(model: Model, attention: str) -> Replay:
    import torch

    llama, tokens = _llama(model)

    def step() -> None:
        llama.config._attn_implementation = attention
        llama(tokens, labels=tokens, use_cache=False).loss.backward()

    return Replay(step, torch.cuda.synchronize if tokens.is_cuda else torch.cpu.synchronize)
