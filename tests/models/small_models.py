"""Transformers' models of one layer, just wide enough for fp8."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.05,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
# Each token takes every expert, so that rounding cannot change the routing.
OWN = {
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 144},
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 128},
    "deepseek_v3": {
        **{"n_routed_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0},
        **{"moe_intermediate_size": 208, "q_lora_rank": 128, "kv_lora_rank": 128},
    },
}


def seeded(kind, **changes):
    torch.manual_seed(0)
    implementations = {key: changes.pop(key) for key in list(changes) if key.endswith("_implementation")}
    config = transformers.AutoConfig.for_model(kind, **SIZES | OWN.get(kind, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **implementations).eval()


def tokens(device="cpu"):
    return torch.randint(2, 128, (2, 12), generator=torch.Generator().manual_seed(0)).to(device)


def assert_near(result, expected, bound):
    """By the norm of the error, which is how fp8's is known."""
    assert result.shape == expected.shape
    assert (result.float() - expected.float()).norm() <= bound * expected.float().norm()
