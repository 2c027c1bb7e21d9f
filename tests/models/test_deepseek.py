"""Transformers' models with an indexer, against their eager attention, and the example of such a layer."""

import runpy

import pytest

import cubind as cb
from tests import ROOT

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
masking_utils = pytest.importorskip("transformers.masking_utils")

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 24}
SIZES |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 8, "first_k_dense_replace": 2}
SIZES |= {"index_n_heads": 4, "index_head_dim": 16, "index_topk": 5, "pad_token_id": 0, "eos_token_id": None}


def outcomes(model, name):
    model.set_attn_implementation(name)
    tokens = torch.randint(1, 50, (2, 14), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    mask[0, :3] = 0
    logits = model(tokens, attention_mask=mask).logits[mask.bool()]
    gradients = torch.autograd.grad(logits.square().mean(), list(model.parameters()), allow_unused=True)
    text = model.generate(tokens, attention_mask=mask, max_new_tokens=3, do_sample=False)
    return [logits, *(each for each in gradients if each is not None), text]


@pytest.mark.skipif(
    not hasattr(masking_utils, "build_attention_mask_from_topk"), reason="this Transformers' indexers are refused"
)
@pytest.mark.parametrize(("kind", "hooked"), [("deepseek_v32", False), ("deepseek_v32", True), ("glm_moe_dsa", False)])
def test_a_model_matches_its_eager_attention(kind, hooked):
    cb.transformers.register()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES)).eval()
    if hooked:
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda _, inputs, output: 2 * output)
    torch.testing.assert_close(outcomes(model, "cubind"), outcomes(model, "eager"), rtol=1e-4, atol=1e-4)


@pytest.mark.long
def test_the_example_learns_to_choose_its_keys(device):
    history = runpy.run_path(str(ROOT / "examples" / "deepseek_layer.py"))["history"]
    assert history[-1] < history[0] / 5
