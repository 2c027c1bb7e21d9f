"""What each tracer makes of an operation, and what it refuses."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional

import cubind as cb

SCORES = np.linspace(-2.3, 2.6, 12, dtype=np.float32)
TABLE = np.random.default_rng(0).standard_normal((12, 5), np.float32)


def values(xp, function):
    """With one key, lse is the function's value."""
    q, k = xp.asarray(SCORES)[None, :, None, None], xp.ones((1, 1, 1, 1), dtype=xp.float32)
    return lambda scale=1.0: cb.attention(
        q * scale, k, k, score_mod=lambda s, b, h, i, j: function(s, i), return_lse=True
    )[1][0, 0]


def in_torch(t):
    return [
        lambda s, i: functional.gelu(s) + functional.gelu(s, approximate="tanh") + functional.silu(s),
        lambda s, i: functional.relu(s) + functional.leaky_relu(s, 0.2) + functional.softplus(s, beta=2),
        lambda s, i: functional.logsigmoid(s) + torch.erfc(s) + torch.special.expit(s) + s.abs().rsqrt(),
        lambda s, i: torch.div(i - 7, 3, rounding_mode="trunc") + torch.div(i - 7, -3, rounding_mode="floor") * s,
        lambda s, i: torch.fmod(i - 7, 3) + s % 0.7 + s.detach() // 0.7 + torch.fmod(s, 0.7) + s.trunc() + s.sign(),
        lambda s, i: 2**i + i**2 + 2.0**s + s**-2 + (3 - s) / (i + 1) + 7 // (i + 1) + (1 << i),
        lambda s, i: s.where(i > 3, -s) + s.masked_fill(i == 2, 5) + s.clamp_min(0) + s.clamp(max=t[0, 0]),
        lambda s, i: (s * 3).int() + (i * 50).to(torch.int8) + (i * 50).to(torch.uint8) + i.bool() + i.to(s.dtype),
        lambda s, i: (
            torch.logical_and(i, s > 0) + torch.logical_not(i) * s + s.isfinite() + (s * s.detach()).type_as(s)
        ),
        lambda s, i: (
            torch.full_like(s, 2) + s.new_zeros(()) + torch.tensor(3.0, device=s.device) - torch.finfo(s.dtype).eps
        ),
        lambda s, i: t[i].sum() + t[i].mean(0) + t[i, 1:4].amax(-1) + t[i][::2].min() + t[..., 2][i] + t[i, -1],
        lambda s, i: torch.dot(t[i], t[0]) + t[i] @ (t[11 - i] * s) + (t[i] > s).any() + (t[i] > s[None]).all(dim=-1),
        lambda s, i: (i * 37.3).bfloat16().float() + (s * 37.3).half().float() + t[i.long() * 2**40 % 11, 0],
        lambda s, i: (i.long() * 2654435761 - 2**62) * 5 % 7 + ((s * 2**40).long() >> 38) + (-i.long() << 35).bool(),
        lambda s, i: (
            ~i.to(torch.uint8) + (i.to(torch.uint8) - 5) // 2 + i.to(torch.int8) * 50 + (i.to(torch.int16) << 13)
        ),
        lambda s, i: torch.stack([s, s * s, t[i, 0]])[i % 3] + torch.max(s, t[i, 1]) + (t[:, 0] * s)[-i] + t[0, 0] ** i,
    ]


def in_jax(t):
    return [
        lambda s, i: jax.nn.gelu(s) + jax.nn.gelu(s, False) + jax.nn.silu(s) + jax.nn.relu(s) + jax.nn.softplus(s),
        lambda s, i: jax.lax.div(i - 7, 3) + jax.lax.rem(i - 7, 3) * s + s % 0.7 + jax.lax.round(i / 2) + (i - 7) // -3,
        lambda s, i: (
            (i * 50).astype("int8") + jax.lax.shift_right_logical(-i, 28) + s * jax.lax.stop_gradient(s) + i**2
        ),
        lambda s, i: t[i].sum() + t[i, 1:4].max() + t[i][::2].min() + t[:, 2][i] + t[i, -1] + jnp.dot(t[i], t[0] * s),
        lambda s, i: t[3 * i - 20, i - 9] + jnp.take(t[0], i - 3, fill_value=9) + t.at[i + 5, 0].get(mode="clip") * s,
        lambda s, i: jnp.exp2(-jnp.arange(12.0))[i] * s + jnp.array([1, 5, 2])[i % 3] + jnp.stack([s, -s])[i % 2],
        lambda s, i: s + (i.astype("uint8") - 5) // 2 + jax.lax.shift_right_logical(-i.astype("int8"), np.int8(2)),
        lambda s, i: (t[i] > s).any() + jnp.sort(t, 0)[i, 0] * s + jax.lax.dynamic_slice(t, (i, i), (1, 2)).prod(),
    ]


@pytest.mark.parametrize("number", range(len(in_torch(None))))
def test_pytorchs_operations(number):
    table, scale = torch.tensor(TABLE, requires_grad=True), torch.ones(12, 1, 1, requires_grad=True)
    function = in_torch(table)[number]
    ours = values(torch, function)(scale)
    scores = torch.tensor(SCORES) * scale.flatten()
    theirs = torch.stack([function(score, torch.tensor(i)) + 0 * score for i, score in enumerate(scores)])
    for result, expected in zip(
        *((x, *torch.autograd.grad(x.sum(), (scale, table), materialize_grads=True)) for x in (ours, theirs)),
        strict=True,
    ):
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("number", range(len(in_jax(None))))
def test_jaxs_operations(number):
    def ours(scale, table):
        return values(jnp, in_jax(table)[number])(scale[:, None, None])

    def theirs(scale, table):
        return jax.vmap(in_jax(table)[number])(SCORES * scale, jnp.arange(12))

    def both(*inputs):
        return [(f(*inputs), jax.grad(lambda x, f=f: f(x, inputs[1]).sum())(inputs[0])) for f in (ours, theirs)]

    np.testing.assert_allclose(*jax.jit(both)(np.ones(12, np.float32), TABLE), rtol=1e-4, atol=1e-4)


def test_jax_with_64_bits():
    def function(s, i):
        return s + (times[i] * 3 - 2**40) % 11 + jnp.where(i > 3, 1.0, 0.5) + jnp.asarray(TABLE)[times[i] % 5, i % 5]

    with jax.enable_x64():
        times = 1_700_000_000_000 + 400 * jnp.arange(12)
        np.testing.assert_allclose(values(jnp, function)(), function(SCORES, jnp.arange(12)), rtol=1e-5)


def test_numpys_operations():
    def function(s, i):
        return np.where(i % 2 == 0, np.tanh(s), np.maximum(s, 0.5)) * np.float32(2) + np.clip(i, 2, 5) - abs(s)

    np.testing.assert_allclose(values(np, function)(), function(SCORES, np.arange(12)), rtol=1e-5)


class Straight(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


straight = jax.custom_jvp(lambda x: jnp.round(x))
straight.defjvps(lambda tangent, *_: tangent)


@pytest.mark.parametrize(
    ("xp", "function", "message"),
    [
        (torch, lambda s, i: s if i > 0 else -s, "use where"),
        (jnp, lambda s, i: s if i > 0 else -s, "use where"),
        (torch, lambda s, i: torch.lgamma(s), "it calls lgamma"),
        (jnp, lambda s, i: jax.lax.lgamma(s), "it uses lgamma"),
        (torch, lambda s, i: s.add_(1), "it calls add_"),
        (torch, lambda s, i: torch.add(s, i, alpha=2), "it calls add with arguments"),
        (torch, lambda s, i: math.exp(s), "not math's"),
        (torch, lambda s, i: s + i * 2**31, "in int32, which cannot hold that"),
        (torch, lambda s, i: s + torch.ones(3, dtype=torch.float64)[i], "computes in float64"),
        (torch, lambda s, i: s & 1, "bitwise operation to a float"),
        (torch, lambda s, i: torch.ones(3)[s], "indexes with a float"),
        (torch, lambda s, i: torch.ones(3)[i, i], "too many indices"),
        (torch, lambda s, i: torch.ones((1,) * 5)[i, i, i, i, i], "an array of 5 axes"),
        (torch, lambda s, i: (torch.ones(5000) * s).sum(), "reduces 5000 elements"),
        (jnp, lambda s, i: s + i.astype("uint32") // 2, "computes in uint32"),
        (np, lambda s, i: TABLE[i, 0], "indexes a NumPy array"),
        (jnp, lambda s, i: straight(s), "custom_jvp_call"),
    ],
)
def test_an_error_names_the_cause_and_the_line(xp, function, message):
    line = f"test_tracing.py:{function.__code__.co_firstlineno}"
    with pytest.raises(cb.Error, match=f"attention: score_mod cannot be traced at .*{line}.*{message}"):
        values(xp, function)()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s, i: Straight.apply(s), "autograd.Function"),
        (lambda s, i: None, "it returns None"),
        (lambda s, i: torch.ones(3, 2)[i], r"it returns an array of shape \(2,\)"),
        (lambda s, i: sum(s * at for at in range(1400)), "more than 4096 scalar operations"),
        (lambda s, i: sum(torch.ones(3)[i] for _ in range(17)), "reads 17 arrays"),
        (lambda s, i: torch.ones(0)[i], "must have from 1 to"),
    ],
)
def test_other_refusals(function, message):
    with pytest.raises(cb.Error, match=message):
        values(torch, function)()
