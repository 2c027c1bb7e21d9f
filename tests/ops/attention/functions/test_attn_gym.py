"""Every mask and score function of attention-gym runs unchanged, and agrees with FlexAttention."""

import functools
import importlib
import pkgutil
import re

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import cubind as cb
from tests.ops.attention.functions.dense import assert_agree, dense, learned, tensors
from tests.ops.attention.functions.lists import assert_exact

gym = pytest.importorskip("attn_gym")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:.*return_lse")

LENGTH, HEADS = 256, 2


@functools.cache
def generators():
    modules = [
        importlib.import_module(f"{package.__name__}.{module.name}")
        for package in (gym.masks, gym.mods)
        for module in pkgutil.iter_modules(package.__path__)
    ]
    named = {name: value for module in modules for name, value in vars(module).items()}
    return {
        name: value
        for name, value in named.items()
        if re.search("^generate_(?!random)|_mask_mod$", name) and callable(value)
    }


def masks(device):
    """By the name of each generator, its arguments."""

    def integers(high, *shape):
        return torch.randint(high, shape, generator=torch.Generator().manual_seed(0)).to(device)

    offsets, causal = torch.tensor([0, 40, 170, LENGTH], device=device), gym.masks.causal_mask
    return {
        "batchify_mask_mod": (causal, 100),
        "generate_block_diffusion_mask": (128, 16),
        "generate_dilated_sliding_window": (70, 3),
        "generate_doc_mask_mod": (causal, offsets),
        "generate_packed_causal_doc_mask_mod": (offsets,),
        "generate_vision_cross_attention_mask_mod": (torch.tensor([[0, 100], [60, 250]], device=device), 128),
        "generate_global_sliding_window": (20, integers(60, LENGTH) == 0),
        "generate_jetspec_tree_causal_mask_mod": (30, integers(2, LENGTH, LENGTH)),
        "generate_jetspec_training_mask_mod": (30, 16),
        "generate_natten": (16, 16, 5, 3),
        "generate_tiled_natten": (16, 16, 5, 3, 4, 4),
        "generate_morton_natten": (16, 16, 5, 3),
        "generate_prefix_lm_mask": (70,),
        "generate_shared_prefix_mask_mod": (offsets, torch.tensor([0, 0, 0], device=device)),
        "generate_sliding_window": (50,),
        "generate_sta_mask_mod_2d": ((12, 16), (4, 12), (4, 4), 40),
        "generate_sta_mask_mod_3d": ((4, 8, 6), (2, 4, 6), (2, 2, 2), 40),
        "generate_spatial_head_mask_mod": (16, 4, 60, 1, True, 16),
        "generate_temporal_head_mask_mod": (16, 4, 60, 1),
        "generate_vsa_mask_mod": (integers(4, 2, HEADS, 4, 2), 64, 30 + integers(34, 4)),
        "generate_vsa_padding_mask_mod": (30 + integers(34, 4), 64),
    }


def scores(device):
    pairs = torch.randint(5, (2, LENGTH, LENGTH, 3), generator=torch.Generator().manual_seed(0)).to(device)
    return {
        "generate_activation_score_mod": (),
        "generate_alibi_bias": (HEADS,),
        "generate_graphormer_spatial_bias": (learned(device, HEADS, 5), pairs[..., 0].int()),
        "generate_graphormer_edge_bias": (learned(device, HEADS, 3, 5), pairs.int(), pairs[..., 1] % 4),
        "generate_mla_rope_score_mod": (learned(device, 2, HEADS, LENGTH, 8), learned(device, 2, 1, LENGTH, 8), 2, 0.2),
        "generate_sandwich_bias": (HEADS, LENGTH, 16, device),
        "generate_tanh_softcap": (2,),
        "generate_tanh_softcap approximately": (2, True),
    }


@pytest.fixture
def flex_attention(monkeypatch):
    """Its plain form, which has gradients on the CPU too, though it says otherwise."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    torch._dynamo.reset()
    return lambda *qkv, **options: flex.flex_attention(*(x.float() for x in qkv), return_lse=True, **options)


def test_no_generator_is_left_out():
    assert set(generators()) == {name.split()[0] for name in masks("cpu") | scores("cpu")}


@pytest.mark.parametrize("name", masks("cpu"))
def test_masks(device, name):
    qkv, mask_mod = tensors(device, 2, (HEADS, HEADS), (LENGTH, LENGTH)), generators()[name](*masks(device)[name])
    sizes = 2, HEADS, LENGTH, LENGTH
    mask = cb.BlockMask.from_function(mask_mod, LENGTH, LENGTH, batch=2, heads=HEADS, block_size=64, like=qkv[0])
    visible = flex.create_mask(mask_mod, *sizes, device)
    assert_exact(mask, visible.cpu().numpy())
    assert_agree(cb.attention(*qkv, mask, layout="bhsd", return_lse=True), dense(*qkv, visible=visible), qkv)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.long] * bool(re.search("mla|edge|activation", name)))
        for name in scores("cpu")
    ],
)
def test_scores(device, flex_attention, name):
    qkv, arguments = tensors(device, 2, (HEADS, HEADS), (LENGTH, LENGTH)), scores(device)[name]
    score_mod = generators()[name.split()[0]](*arguments)
    arrays = [x for x in arguments if getattr(x, "requires_grad", False)]
    results = cb.attention(*qkv, score_mod=score_mod, layout="bhsd", return_lse=True)
    if "approx" in name:  # Only compiled FlexAttention can run that.
        score_mod = generators()[name.split()[0]](arguments[0])
    if "mla" in name:  # FlexAttention has no gradient for a row of an array.
        assert_agree(results, dense(*qkv, bias=0.2 * arrays[0] @ arrays[1].mT), arrays)
        score_mod, arrays = generators()[name](*(x.detach() for x in arrays), *arguments[2:]), []
    assert_agree(results, flex_attention(*qkv, score_mod=score_mod), [*qkv, *arrays])
