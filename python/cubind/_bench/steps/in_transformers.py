"""An eager training step of a Llama of Transformers, with its embedding and its loss."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import cubind as cb
from cubind._bench.peers.torch_everyday import device
from cubind._bench.steps.decoder import Decoder
from cubind._tools.timer import Replay

_VOCABULARY = 8000


def training(model: Decoder, fp8: bool | None) -> Replay:
    """With None it is the stock model."""
    config = LlamaConfig(
        hidden_size=model.width,
        intermediate_size=model.hidden,
        num_hidden_layers=model.layers,
        num_attention_heads=model.heads,
        num_key_value_heads=model.kv_heads,
        head_dim=model.dim,
        vocab_size=_VOCABULARY,
    )
    torch.manual_seed(0)
    with torch.device(device()):
        llama, tokens = LlamaForCausalLM(config).bfloat16(), torch.randint(_VOCABULARY, (model.batch, model.length))
    if fp8 is not None:
        cb.transformers.convert(llama, fp8="train" if fp8 else None)

    def step() -> None:
        llama(tokens, labels=tokens, use_cache=False).loss.backward()

    return Replay(step, torch.cuda.synchronize if tokens.is_cuda else torch.cpu.synchronize)
