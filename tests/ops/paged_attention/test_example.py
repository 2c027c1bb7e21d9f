"""The server of examples/continuous_batching.py, against Transformers' own generation."""

import runpy

import pytest

from tests import ROOT

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def serve(model, arrivals, **sizes):
    """`arrivals` has each request's step, prompt and new tokens. Gives their tokens, and when they left."""
    server = runpy.run_path(str(ROOT / "examples" / "continuous_batching.py"))["Server"](model, **sizes)
    server.cache.fill_(torch.nan)
    requests, exits = [], []
    for step in range(500):
        requests += [server.submit(*request) for arrival, *request in arrivals if arrival == step]
        exits += [step] * len(server.step())
        if len(exits) == len(arrivals):
            break
    assert sorted(server.free_pages) == list(range(sizes["pages"]))
    return [request.tokens for request in requests], exits


def greedy(model, prompt, new_tokens):
    ids = torch.tensor([prompt], device=model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, do_sample=False)[
        0
    ].tolist()


def test_a_seeded_model_gives_transformers_tokens(device):
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 97}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.15, eos_token_id=None)
    model = (
        transformers.LlamaForCausalLM(config).eval().to(device, torch.float16 if device == "cuda" else torch.float32)
    )
    schedule = (0, 70, 9), (0, 3, 20), (2, 41, 4), (3, 1, 12), (3, 33, 6), (30, 18, 5)
    arrivals = [(step, torch.randint(97, (length,)).tolist(), new) for step, length, new in schedule]
    answers, exits = serve(model, arrivals, seats=3, budget=32, pages=9)
    assert len(set(exits)) > 3
    for (_, prompt, new_tokens), tokens in zip(arrivals, answers, strict=True):
        if device == "cpu":
            assert tokens == greedy(model, prompt, new_tokens)
        # In fp16, either of two logits that are equal but for rounding may win.
        with torch.no_grad():
            logits = model(torch.tensor([tokens], device=device)).logits[0, len(prompt) - 1 : -1].float()
        assert len(logits) == new_tokens
        assert (logits.amax(1) - logits[range(new_tokens), tokens[len(prompt) :]]).max() < 0.03


@pytest.mark.long
def test_smollm2_gives_transformers_text():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    questions = (0, "What is the capital of France?", 14), (1, "Count to ten.", 12), (4, "Why is the sky blue?", 8)
    arrivals = [
        (
            step,
            tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)["input_ids"],
            new,
        )
        for step, text, new in questions
    ]
    answers, exits = serve(model, arrivals, seats=3, budget=24, pages=16)
    assert len(set(exits)) > 1
    assert answers == [greedy(model, *request) for _, *request in arrivals]
    assert "Paris" in tokenizer.decode(answers[0])
