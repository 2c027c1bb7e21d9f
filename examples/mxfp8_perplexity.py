"""Quantizes the weights of a language model to MXFP8, and reports its perplexity before and after.

python examples/mxfp8_perplexity.py                        # downloads SmolLM2-135M-Instruct
python examples/mxfp8_perplexity.py --text book.txt --tokens 8192 --device cuda
python examples/mxfp8_perplexity.py --seeded               # a small random model, for a machine with no network
"""

import argparse
import math
from pathlib import Path

import torch
import transformers

import cubind as cb

WINDOW_TOKENS = 512


class Mxfp8Linear(torch.nn.Module):
    """Stands in for a torch.nn.Linear, and holds only its quantized weights."""

    def __init__(self, layer):
        super().__init__()
        weights = cb.mxfp8.quantize(layer.weight.detach())
        self.register_buffer("elements", weights.data)
        self.register_buffer("scales", weights.scales)
        self.bias = layer.bias

    def forward(self, x):
        y = cb.mxfp8.linear(x, cb.mxfp8.Mxfp8(self.elements, self.scales))
        return y if self.bias is None else y + self.bias


def linear_layers(model):
    """Those of the transformer's blocks. The output layer is left out, since it is often the embedding too."""
    layers = {name: layer for name, layer in model.base_model.named_modules() if isinstance(layer, torch.nn.Linear)}
    if not layers:
        raise SystemExit(
            f"{type(model).__name__} has no torch.nn.Linear layers; pick a model that has, such as a Llama"
        )
    return layers


def perplexity(model, tokens):
    windows = [window[None] for window in tokens.split(WINDOW_TOKENS) if len(window) > 1]
    losses = [model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows]
    return math.exp(sum(losses) / sum(window.numel() - 1 for window in windows))


def load(arguments):
    """The model, and the tokens of the text."""
    text = arguments.text.read_text(encoding="utf-8-sig")
    # A CPU without bf16 instructions is much quicker in float32.
    dtype = torch.float32 if arguments.device == "cpu" else torch.bfloat16
    if arguments.seeded:
        torch.manual_seed(0)
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes)).to(dtype)
        tokens = list(text.encode())
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
        tokens = transformers.AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    if min(len(tokens), arguments.tokens) < 2:
        raise SystemExit(f"{arguments.text} gives fewer than 2 tokens; pass a longer --text, or more --tokens")
    return model.to(arguments.device).eval(), torch.tensor(tokens[: arguments.tokens], device=arguments.device)


@torch.no_grad()
def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--tokens", type=int, default=1024, help="how many of the text's tokens to score")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeded", action="store_true", help="use a small model with random weights")
    model, tokens = load(parser.parse_args(words))
    layers = linear_layers(model)
    quantized = {name: Mxfp8Linear(layer) for name, layer in layers.items()}
    results = {"as loaded": perplexity(model, tokens)}

    for name, layer in layers.items():
        weights = cb.mxfp8.Mxfp8(quantized[name].elements, quantized[name].scales)
        layer.weight.copy_(cb.mxfp8.dequantize(weights, layer.weight.dtype))
    results["MXFP8 weights"] = perplexity(model, tokens)

    for name, layer in quantized.items():
        model.base_model.set_submodule(name, layer)
    results["MXFP8 weights and activations"] = perplexity(model, tokens)

    bf16_bytes = sum(2 * layer.weight.numel() for layer in layers.values())
    mxfp8_bytes = sum(layer.elements.nbytes + layer.scales.nbytes for layer in quantized.values())
    print(f"{len(layers)} linear layers: {bf16_bytes / 1e6:.1f} MB in bf16, {mxfp8_bytes / 1e6:.1f} MB in MXFP8")
    print(f"Perplexity on {len(tokens)} tokens")
    for name, value in results.items():
        print(f"  {name:30} {value:8.3f}")
    return results


if __name__ == "__main__":
    main()
