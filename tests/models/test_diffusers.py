"""The backend for diffusers, against its native one."""

import copy
import pickle

import pytest
import torch
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

import cubind as cb
from tests.adapters.torch.ops import assert_same, normal, with_gradients
from tests.support.ranks import run_cases

pytest.importorskip("diffusers")

from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn

from tests.models.diffusers_cases import assert_close, flux, step, wan

SHAPES = [(2, 100, 4, 64), (2, 150, 4, 64), (2, 150, 4, 64)]


@pytest.fixture(autouse=True)
def plain_reference():
    """On Hopper, the kernel that PyTorch 2.11 chooses for SDPA gives this Flux wrong gradients."""
    with sdpa_kernel(SDPBackend.MATH):
        yield


def dispatching(backend, **options):
    return lambda *qkv: dispatch_attention_fn(*qkv, backend=backend, **options)


def diagonal(query, key):
    """Blocks of 64 see only themselves."""
    if query.shape[1] != key.shape[1]:
        return None
    return cb.BlockMask.from_scores(torch.eye(query.shape[1] // 64, device=query.device).log(), 1, 64)


def diagonal_of_tokens(length, device):
    blocks = torch.arange(length, device=device) // 64
    return blocks[:, None] == blocks


@pytest.mark.parametrize("build", [wan, flux])
def test_a_model_and_its_gradients(device, build):
    model, inputs = build(device)
    expected = step(model, inputs)
    model.set_attention_backend(cb.diffusers.register())
    assert_close(step(pickle.loads(pickle.dumps(model)), inputs), expected)
    model.set_attention_backend(cb.diffusers.register(backend="no such backend"))
    with pytest.raises(cb.InvalidArgument, match="no such backend"):
        step(model, inputs)


def test_a_block_mask_cuts_self_attention_alone(device):
    model, inputs = wan(device)
    dense, by_tokens = step(model, inputs), copy.deepcopy(model)
    visible = diagonal_of_tokens(128, device)
    by_tokens.blocks[0].attn1.register_forward_pre_hook(lambda _, args: (*args[:2], visible, *args[3:]))
    expected = step(by_tokens, inputs)
    with pytest.raises(AssertionError):
        assert_close(dense, expected)
    for block_mask in (diagonal, cb.BlockMask.from_dense(torch.eye(2, dtype=torch.bool), 64).to(device)):
        model.set_attention_backend(cb.diffusers.register(block_mask=block_mask))
        cb.diffusers.register(block_mask=lambda query, key: None)  # Another model's.
        assert_close(step(model, inputs), expected)


@pytest.mark.parametrize("build", [wan, pytest.param(flux, marks=pytest.mark.long)])
def test_compiled(device, build):
    model, inputs = build(device)
    model.set_attention_backend(cb.diffusers.register(block_mask=diagonal))
    expected = step(model, inputs)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    assert_close(step(model, inputs), expected)


@pytest.mark.parametrize("kind", ["padding", "padding in 4D", "tokens", "floats", "causal", "grouped"])
def test_options(device, kind):
    q, k, v, floats = normal(device, *SHAPES, (2, 1, 1, 150))
    padding = torch.arange(150, device=device) >= torch.tensor([[0], [70]], device=device)
    options = {
        "padding": {"attn_mask": padding},
        "padding in 4D": {"attn_mask": padding[:, None, None]},
        "tokens": {"attn_mask": q[0, :, 0, :1] * k[0, :, 0, 0] > 0},
        "floats": {"attn_mask": floats},
        "causal": {"is_causal": True, "scale": 0.3},
        "grouped": {"enable_gqa": True},
    }[kind]
    inputs = [q, k[:, :, :2], v[:, :, :2]] if kind == "grouped" else [q, k, v]
    ours, theirs = (
        with_gradients(dispatching(name, **options), inputs) for name in (cb.diffusers.register(), "native")
    )
    assert_close(ours, theirs)


def test_lse_and_dropout(device):
    q, k, v = normal(device, *SHAPES)
    with attention_backend(cb.diffusers.register()):
        _, lse = dispatch_attention_fn(q, k, v, attention_kwargs={"return_lse": True})
        torch.manual_seed(0)
        dropped = dispatch_attention_fn(q, k, v, dropout_p=0.5)
    assert_close(lse, (torch.einsum("bqhd,bkhd->bqhk", q.float(), k.float()) / 8).logsumexp(-1))
    torch.manual_seed(0)
    assert_same(dropped, cb.attention(q, k, v, dropout=0.5))


def test_a_models_own_block_mask(device):
    qkv = normal(device, *[(1, 128, 2, 64)] * 3)
    expected = dispatching("native", attn_mask=diagonal_of_tokens(128, device))(*qkv)
    flex = flex_attention.create_block_mask(lambda b, h, i, j: i // 64 == j // 64, 1, 1, 128, 128, device, 64)
    for mask in (flex, diagonal(*qkv[:2])):
        assert_close(dispatching(cb.diffusers.register(), attn_mask=mask)(*qkv), expected)
    with pytest.raises(cb.Unsupported, match="beside the model's own block mask"):
        dispatching(cb.diffusers.register(block_mask=diagonal), attn_mask=flex)(*qkv)
    with pytest.raises(cb.InvalidArgument, match=r"block_mask is a torch\.nn\.attention"):
        cb.diffusers.register(block_mask=flex)


@pytest.mark.long
def test_context_parallelism(tmp_path):
    run_cases("tests.models.diffusers_cases", "cpu", tmp_path)
