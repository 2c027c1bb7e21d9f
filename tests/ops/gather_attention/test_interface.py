"""The frameworks' transforms, the messages for bad input, and what the Plans need."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from cubind._bench.case import Options
from cubind._bench.suites import gather
from cubind._op.library import LibraryOp
from tests.ops.attention.plans import plan_of
from tests.ops.gather_attention.cases import random_case

SMALL = {"heads": (6, 2), "dims": (64, 64), "block_size": 1, "dtype": "float16", "scale": None, "q_len": 9}


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v": None}, "v is None; pass v, or v_dim"),
        ({"v": None, "v_dim": 9}, "v_dim must be at most the dim of k"),
        ({"v_dim": 4}, "v_dim is not the dim of v"),
        ({"block_size": 0}, "block_size"),
        ({"k": zeros(3, 5, 2, 8), "v": zeros(3, 5, 2, 8)}, "k must have the batch of q, or 1"),
        ({"q": zeros(2, 3, 5, 8)}, "heads must be a multiple of kv_heads"),
        ({"indices": zeros(2, 3, 4, 6, dtype="int32")}, "axis 2 of indices must be 1 or kv_heads"),
        ({"indices": zeros(2, 3, 6, dtype="int32")}, "indices"),
        ({"indices": zeros(2, 3, 1, 6)}, "indices"),
        ({"indices": zeros(2, 3, 1, 600, dtype="int32"), "block_size": 2**20}, "top_k x block_size must be below"),
        ({"causal": True}, "causal=True is ambiguous"),
        ({"return_weights": 1}, "return_weights is 1; pass True or False"),
    ],
)
def test_bad_input_is_named(changes, message):
    good = {"q": zeros(2, 3, 4, 8), "k": zeros(2, 5, 2, 8), "v": zeros(2, 5, 2, 8)}
    with pytest.raises(cb.InvalidArgument, match=f"gather_attention: .*{re.escape(message)}"):
        cb.gather_attention(**good | {"indices": zeros(2, 3, 1, 6, dtype="int32")} | changes)


def test_pytorch_has_the_gradients_and_keeps_them_from_the_weights(device):
    torch = pytest.importorskip("torch")
    case = random_case(0, **SMALL, has_v=False, sinks=True, d_lse=False, wild=True)
    given = {name: x if x is None else torch.tensor(x, device=device) for name, x in case.operands().items()}
    leaves = [given[name].requires_grad_() for name in ("q", "k", "sinks")]
    given["indices"] = given["indices"].long()
    for _ in range(2):
        out, weights = cb.gather_attention(**given, **case.options, return_weights=True)
        assert not weights.requires_grad
        gradients = torch.autograd.grad(out, leaves, torch.tensor(case.d_out, device=device))
        named = zip(("out", "weights", "dq", "dk", "d_sinks"), (out, weights, *gradients), strict=True)
        case.assert_accurate({name: x.detach().cpu().numpy() for name, x in named})


def test_vmap_with_keys_that_a_batch_shares(device):
    choices = SMALL | {"batch": 2, "shares_keys": True, "has_v": True, "sinks": True, "kv_len": 50, "top_k": 20}
    cases = [random_case(seed, **choices, list_heads=2, causal=False) for seed in range(3)]

    @jax.value_and_grad
    def loss(floats, indices):
        return jnp.sin(cb.gather_attention(*floats[:3], indices, sinks=floats[3]).astype(jnp.float32)).sum()

    inputs = [((case.q, case.k, case.v, case.sinks), case.indices) for case in cases]
    stacked = jax.tree.map(lambda *parts: np.stack(parts), *inputs)
    expected = jax.lax.map(lambda each: loss(*each), stacked)
    for actual, wanted in zip(*map(jax.tree.leaves, (jax.jit(jax.vmap(loss))(*stacked), expected)), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=4e-3, atol=4e-3)


def model_plans(tokens, is_latent, **attributes):
    def half(*shape):
        return cb.Spec((1, tokens, *shape), "bfloat16")

    if is_latent:
        operands = {"q": half(128, 576), "k": half(1, 576), "indices": cb.Spec((1, tokens, 1, 2048), "int32")}
        attributes["v_dim"] = 512
    else:
        operands = {"q": half(64, 192), "k": half(4, 192), "v": half(4, 128)}
        operands["indices"], attributes["block_size"] = cb.Spec((1, tokens, 4, 16), "int32"), 64
    forward = plan_of(LibraryOp("gather_attention"), operands, attributes, backend="tuned")
    operands |= forward.outputs | {"d_out": forward.outputs["out"]}
    return forward, plan_of(LibraryOp("gather_attention.backward"), operands, attributes, backend="tuned")


def bytes_of(plan):
    return sum(plan._core.scratch_bytes())


@pytest.mark.parametrize("is_latent", [True, False], ids=["latent", "nsa"])
def test_scratch_is_linear_in_the_tokens_and_no_product_is_serialized(for_hopper, is_latent):
    for short, long in zip(model_plans(32768, is_latent), model_plans(131072, is_latent), strict=True):
        q = long.inputs["q"]
        assert bytes_of(long) <= min(4.1 * bytes_of(short), 2.5 * 2 * q.size)
        for name, binary in long._core.binaries():
            assert binary.resources.stack_bytes <= (24 if name.endswith("latent_backward") else 0), name
            if "ward" in name:
                products = re.findall(r"HGMMA.*", binary.sass)
                assert 0 < sum("gsb0" in product for product in products) <= len(products) / 4, name
    assert bytes_of(long) > 0


def test_the_gradient_declines_to_be_deterministic_on_a_gpu(for_hopper):
    with pytest.raises(cb.Unsupported, match="no fixed order"):
        model_plans(32768, True, deterministic=True)


@pytest.mark.parametrize("block_size", [1, 8])
def test_the_benchmark_counts_the_keys_that_its_lists_show(block_size):
    problem = gather.Problem(100, heads=1, dim=1, v_dim=1, top_k=5, block_size=block_size)
    indices = np.asarray(problem.indices())[0, :, 0]
    assert all(len(set(row[row >= 0])) == (row >= 0).sum() for row in indices)
    seen = np.clip(np.arange(1, 101)[:, None] - block_size * indices, 0, block_size) * (indices >= 0)
    assert problem.flops(backward=False) == 4 * seen.sum()


@pytest.mark.gpu
def test_the_benchmark_runs(device):
    for case in list(gather.cases(Options(tiny=True)))[-2:]:
        replay = case.contestants[0].build()
        replay.start()
        assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(replay.wait()))
