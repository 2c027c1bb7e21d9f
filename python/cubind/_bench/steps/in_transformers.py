"""An eager training step of a Llama of Transformers, with its embedding and its loss."""

import functools
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import cubind as cb
from cubind._bench.case import OURS
from cubind._bench.peers.torch_everyday import device
from cubind._bench.steps.decoder import Decoder
from cubind._tools.timer import Replay

_VOCABULARY = 8000


@functools.lru_cache(maxsize=1)
def _llama(model: Decoder) -> tuple[Any, Any]:
    """The model, and a batch of tokens."""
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
    with torch.device(device()):
        return LlamaForCausalLM(config).bfloat16(), torch.randint(_VOCABULARY, (model.batch, model.length))


def training(model: Decoder, fp8: bool | None) -> Replay:
    """With None it is the stock model."""
    llama, tokens = _llama(model)

    def step() -> None:
        llama.config._attn_implementation = "sdpa" if fp8 is None else OURS
        llama(tokens, labels=tokens, use_cache=False).loss.backward()

    return Replay(step, torch.cuda.synchronize if tokens.is_cuda else torch.cpu.synchronize)
