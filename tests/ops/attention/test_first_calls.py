"""Attention on newly written inputs, in each state of the card."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from tests.ops.first_calls import BACKENDS, check_first_call, normal

pytestmark = pytest.mark.gpu


def attention(q_len, kv_len, dim=128, block=None, gradients=True, **options):
    if block is not None:
        rows = np.arange(-(-q_len // block), dtype=np.int32)[None, None]
        options["mask"] = cb.BlockMask(jnp.asarray(rows[..., None] % (kv_len // block)), jnp.ones_like(rows), block)
    arrays = [normal(1, length, 5, dim, seed=seed) for seed, length in enumerate((q_len, kv_len, kv_len))]
    return functools.partial(cb.attention, **options), arrays, gradients


def lists(length=20000):
    def build(ids, backend):
        mask = cb.BlockMask.from_function(lambda b, h, i, j: ids[i] == ids[j], length, length, like=ids)
        return mask.indices, mask.counts

    return build, [jnp.arange(length) // 700], False


CASES = {
    "attention.lists": lists,
    "attention": lambda: attention(40000, 77, gradients=False),
    "attention-128-keys": lambda: attention(20000, 128),
    "attention-dim-64": lambda: attention(20000, 77, 64),
    "attention-dim-256": lambda: attention(10000, 77, 256, gradients=False),
    "attention.backward-dim-256": lambda: attention(77, 10000, 256),
    "attention.backward": lambda: attention(77, 20000),
    "attention.backward-blocks-of-64": lambda: attention(20480, 1024, block=64),
    "attention.backward-deterministic": lambda: attention(20480, 1024, block=128, deterministic=True),
}


@pytest.mark.parametrize("gpu_backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_every_state_of_the_card_gives_the_right_result(name, gpu_backend, monkeypatch):
    monkeypatch.setenv("CUBIND_BACKEND", gpu_backend)  # A builder of masks has no such argument.
    check_first_call(CASES, name, gpu_backend)


def test_every_state_of_the_card_at_dim_512():
    check_first_call({"attention": lambda: attention(5000, 77, 512)}, "attention", "tuned")


@pytest.mark.parametrize("keys", [77, 128])
def test_cross_attention_straight_after_q_is_written(keys):
    import torch

    torch.manual_seed(0)
    for _ in range(10):
        q, k, v = (torch.randn(1, n, 5, 128, device="cuda", dtype=torch.bfloat16) for n in (40000, keys, keys))
        out = cb.attention(q, k, v)
        expected = torch.nn.functional.scaled_dot_product_attention(*(x.float().transpose(1, 2) for x in (q, k, v)))
        torch.testing.assert_close(out.float(), expected.transpose(1, 2), rtol=0, atol=0.03)
