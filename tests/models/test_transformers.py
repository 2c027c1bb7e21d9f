"""Models give the same with attn_implementation="cubind" as with their stock attention.

test_architectures.py compares padded batches, gradients and decoding, for each kind of model.
"""

import functools
import re

import numpy as np
import pytest

import cubind as cb
from tests.ops.attention.functions.lists import kept_pairs
from tests.ops.attention.reference import allowed, times_seen

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
DECODERS = {
    "llama": {},
    "gemma2": {**LAYERS, "attn_logit_softcapping": 0.2},
    "gpt_oss": {**LAYERS, "num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": {"attention_chunk_size": 4, "intermediate_size_mlp": 32, "num_local_experts": 2},
}


@pytest.fixture(autouse=True)
def registered():
    cb.transformers.register()


def seeded(kind, auto="AutoModelForCausalLM", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | DECODERS.get(kind, {}) | changes)
    return getattr(transformers, auto).from_config(config, attn_implementation="cubind").eval()


def padded_batch(length=11):
    """Padding on the left, on the right, and none."""
    mask = torch.ones(3, length, dtype=torch.long)
    mask[0, :3] = mask[1, -2:] = 0
    tokens = torch.randint(1, 50, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": tokens * mask, "attention_mask": mask}


def both_ways(model, function, stock="eager"):
    results = []
    for name in ("cubind", stock):
        model.set_attn_implementation(name)
        assert model.config._attn_implementation == name
        results.append(function())
    return results


def real_outputs(model, inputs):
    return model(**inputs)[0][inputs["attention_mask"].bool()]


def greedy(model, inputs, **options):
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, **options}
    result = model.generate(**inputs, return_dict_in_generate=True, **options)
    return result.sequences, torch.stack(result.logits)


def assert_close(result, expected):
    torch.testing.assert_close(result, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.may_skip
def test_a_real_model_gives_its_stock_logits_and_text():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32", attn_implementation="cubind")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    inputs = tokenizer(["The capital of France is", "One, two, three, four, five,"], padding=True, return_tensors="pt")
    assert not inputs["attention_mask"].all()
    ours, stock = both_ways(model, lambda: greedy(model, inputs, max_new_tokens=3), "sdpa")
    assert_close(ours, stock)
    assert "France is Paris" in tokenizer.decode(ours[0][0])


def test_in_bfloat16_it_is_as_accurate_as_stock_attention(device):
    model = seeded("llama", head_dim=64).to(device)
    inputs = {name: x.to(device) for name, x in padded_batch(150).items()}

    def through_the_cache():
        """A prompt, some more of it, and then one token."""
        cache, parts = transformers.DynamicCache(config=model.config), []
        for start, end in ((0, 140), (140, 149), (149, 150)):
            tokens, mask = inputs["input_ids"][:, start:end], inputs["attention_mask"][:, :end]
            parts.append(model(tokens, attention_mask=mask, past_key_values=cache).logits)
        return torch.cat(parts, 1)[inputs["attention_mask"].bool()].float()

    with torch.no_grad():
        model.set_attn_implementation("eager")
        exact = real_outputs(model, inputs)
        with torch.autocast(device, torch.bfloat16):
            ours, stock = ((logits - exact).norm() for logits in both_ways(model, through_the_cache))
    assert ours < 1.2 * stock < 0.1 * exact.norm()


@pytest.mark.parametrize(("kind", "cache"), [("gemma2", "dynamic"), ("gemma2", "static"), ("llama4_text", "dynamic")])
def test_generation_with_no_padding(kind, cache):
    model, inputs = seeded(kind), {name: x[2:] for name, x in padded_batch().items()}
    assert_close(*both_ways(model, lambda: greedy(model, inputs, cache_implementation=cache)))


@pytest.mark.parametrize("kind", ["gemma2", "llama4_text"])
def test_packed_documents(kind):
    model, tokens = seeded(kind), padded_batch()["input_ids"][2:]
    positions = torch.cat([torch.arange(5), torch.arange(6)])[None]
    expected = alone(model, [tokens[0, :5].tolist(), tokens[0, 5:].tolist()])
    assert_close(model(tokens, position_ids=positions, use_cache=False).logits, expected)


def test_a_block_mask_applies_on_top():
    model, tokens = seeded("llama"), padded_batch(200)["input_ids"][2:]
    mask = cb.BlockMask.from_dense(np.tri(4) > np.tri(4, k=-2), 64)
    model.set_attn_implementation(cb.transformers.register("sparse", block_mask=lambda module, q, k: mask))
    ours = model(tokens).logits
    visible = torch.from_numpy(np.logical_and(times_seen(mask, 1, 1, 200, 200), allowed(1, 200, 200, causal=True)))
    model.set_attn_implementation("sdpa")
    assert_close(ours, model(tokens, attention_mask=visible).logits)


@pytest.mark.parametrize(
    ("keywords", "name"),
    [
        ({"head_mask": torch.ones(4)}, "head_mask"),
        ({"output_attentions": True}, "output_attentions"),
        ({"cu_seq_lens_q": torch.tensor([0, 4, 11])}, "cu_seq_lens_q"),
        ({"write_index": [torch.arange(11)]}, "continuous batching"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(keywords, name):
    with pytest.raises(cb.Unsupported, match=name):
        seeded("llama")(**padded_batch() | keywords)


def with_gradients(model, out):
    weights = [x for name, x in model.named_parameters() if re.search("att(entio)?n", name, re.IGNORECASE)]
    return out, torch.autograd.grad(out.sin().mean(), weights, materialize_grads=True)


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_dropout_is_stock_dropout_with_other_bits(monkeypatch, kind):
    rates = {"hidden_dropout_prob": 0, "resid_pdrop": 0, "embd_pdrop": 0}
    model, seeds = seeded(kind, "AutoModel", **rates).train(), []

    def results():
        torch.manual_seed(0)
        return with_gradients(model, real_outputs(model, padded_batch()))

    def with_our_bits(weights, p, training=True, inplace=False):
        if not p:
            return weights
        seeds.append(int(torch.randint(2**31 - 1, (), dtype=torch.int32)))
        return weights * torch.from_numpy(kept_pairs(weights.shape, p, seeds[-1]))

    monkeypatch.setattr(torch.nn.functional, "dropout", with_our_bits)
    assert_close(*both_ways(model, results))
    assert len(set(seeds)) == 2


@pytest.mark.parametrize("additive", [False, True])
def test_a_token_mask_replaces_the_causal_rule(additive):
    model, tokens = seeded("llama"), padded_batch()["input_ids"]
    mask = (torch.rand(3, 1, 11, 11) < 0.5) | torch.eye(11, dtype=torch.bool)
    mask = torch.where(mask, 0, torch.finfo(torch.float32).min) if additive else mask
    assert_close(*both_ways(model, lambda: model(tokens, attention_mask=mask).logits, "sdpa"))


@pytest.mark.parametrize("kind", ["bloom", "mpt"])
def test_a_model_that_applies_the_mask_itself_is_refused(kind):
    with pytest.raises(cb.Unsupported, match="compute attention by themselves"):
        seeded(kind)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **SIZES))
    model.config._attn_implementation = "cubind"
    with pytest.raises(cb.Unsupported, match=f"a {kind} model that computes with its mask"):
        model(padded_batch()["input_ids"])


@pytest.mark.parametrize("use", [lambda x: 1 - x, lambda x: ~x, lambda x: x[:, 0], lambda x: torch.cat([x, x])])
def test_a_mask_is_no_tensor(use):
    config = transformers.LlamaConfig(attn_implementation="cubind")
    mask = transformers.masking_utils.create_causal_mask(config, torch.ones(1, 3, 8), None, None)
    with pytest.raises(cb.Unsupported, match=r"a llama model that computes with its mask .* use attn_implementation"):
        use(mask)


@pytest.mark.parametrize(("kind", "rule"), [("gemma2", "sliding_window"), ("llama4_text", "chunked")])
def test_the_last_queries_of_a_mask(kind, rule):
    """Gemma 4 slices its masks so."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | DECODERS[kind])
    q, k, v = torch.randn(3, 3, 2, 11, 8, generator=torch.Generator().manual_seed(0))

    def last_three(name, padding, positions=None):
        config._attn_implementation = name
        create = getattr(transformers.masking_utils, f"create_{rule}_causal_mask")
        return create(config, q[:, 0], padding, None, position_ids=positions)[:, :, -3:, :]

    padding = padded_batch()["attention_mask"]
    out, _ = transformers.AttentionInterface()["cubind"](None, q[:, :, -3:], k, v, last_three("cubind", padding))
    expected = torch.nn.functional.scaled_dot_product_attention(q[:, :, -3:], k, v, last_three("eager", padding))
    assert_close(out[padding[:, -3:].bool()], expected.transpose(1, 2)[padding[:, -3:].bool()])
    with pytest.raises(cb.Unsupported, match="logits_to_keep with packed documents"):
        last_three("cubind", None, torch.arange(11)[None] % 6)


@pytest.mark.parametrize(
    ("kind", "changes"), [("deberta-v2", {}), ("gpt_neo", {"attention_types": [[["global", "local"], 1]]})]
)
def test_a_model_that_would_never_call_cubind_is_refused(kind, changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    with pytest.raises(cb.Unsupported, match="whose layers compute attention by themselves"):
        transformers.AutoModel.from_config(config, attn_implementation="cubind")
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    with pytest.raises(cb.Unsupported, match="whose layers compute attention by themselves"):
        model.set_attn_implementation("cubind")


def test_a_part_of_a_model_may_keep_its_own_attention():
    parts = (transformers.AutoConfig.for_model(kind, **SIZES) for kind in ("deberta-v2", "bert"))
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    model = transformers.EncoderDecoderModel(config)
    with pytest.raises(cb.Unsupported, match="DebertaV2Model"):
        model.set_attn_implementation("cubind")
    model.set_attn_implementation({"decoder": "cubind"})
    assert model.decoder.config._attn_implementation == "cubind"


@pytest.mark.parametrize(("ours", "theirs"), [(False, False), (False, True), (True, False)])
def test_a_model_may_ask_for_deterministic_gradients(monkeypatch, ours, theirs):
    asked = []

    def attention(*arrays, **options):
        asked.append(options["deterministic"])
        return cb.attention(*arrays, **options)

    monkeypatch.setattr("cubind._models.transformers.forward.attention", attention)
    cb.transformers.register(deterministic=ours)
    seeded("modernbert", "AutoModel", deterministic_flash_attn=theirs, cls_token_id=1, sep_token_id=2)(**padded_batch())
    assert asked == [ours or theirs] * 2


def test_a_layer_with_no_mask_is_causal_only_if_it_says_so():
    q = torch.randn(1, 2, 5, 8, generator=torch.Generator().manual_seed(0))
    for keywords in ({}, {"is_causal": True}):
        out, _ = transformers.AttentionInterface()["cubind"](torch.nn.Module(), q, q, q, None, **keywords)
        assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, q, q, **keywords))


@pytest.mark.parametrize("how", ["or_mask_function", "and_mask_function"])
def test_a_mask_function_of_the_model_applies(how):
    model, inputs = seeded("llama"), padded_batch()

    def logits():
        overlay = {how: lambda batch, head, query, key: (query - key) % 2 == 0}
        embedded = torch.ones(3, 11, 32)
        mask = transformers.masking_utils.create_causal_mask(
            model.config, embedded, inputs["attention_mask"], None, **overlay
        )
        return model(inputs["input_ids"], attention_mask=mask).logits[inputs["attention_mask"].bool()]

    assert_close(*both_ways(model, logits))


@pytest.mark.parametrize("keywords", [{"name": "my/kernel"}, {"name": "sdpa"}, {"name": 3}, {"block_mask": 3}])
def test_bad_settings(keywords):
    with pytest.raises(cb.InvalidArgument, match=f"register: {next(iter(keywords))} is"):
        cb.transformers.register(**keywords)


def test_a_block_mask_sees_only_the_filled_part_of_a_static_cache():
    def recent(module, query, key):
        return cb.BlockMask.sliding_window(query.shape[2], (64, 0), 64, kv_len=key.shape[2], causal="bottom_right")

    model, inputs = seeded("llama"), {name: x[2:] for name, x in padded_batch(190).items()}
    model.set_attn_implementation(cb.transformers.register("recent", block_mask=recent))
    roomy = transformers.StaticCache(config=model.config, max_cache_len=1024)
    assert_close(greedy(model, inputs, past_key_values=roomy), greedy(model, inputs))


def alone(model, documents):
    return torch.cat([model(torch.tensor([tokens]))[0] for tokens in documents], 1)


def flattened(documents, **options):
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": tokens} for tokens in documents])
    return {name: x for name, x in batch.items() if name != "labels"}


DOCUMENTS = [[5, 6, 7, 8, 9], [11, 12, 13, 14], [3], [20, 21, 22, 23, 24, 25]]


@pytest.mark.parametrize("kind", [*DECODERS, "gpt2", "opt"])
@pytest.mark.parametrize("with_bounds", [False, True])
def test_flattened_documents_give_what_they_do_alone(kind, with_bounds):
    model, batch = seeded(kind), flattened(DOCUMENTS, return_flash_attn_kwargs=with_bounds)
    expected = alone(model, DOCUMENTS)
    assert_close(model(**batch).logits, expected)
    assert_close(model(**batch, attention_mask=torch.ones_like(batch["input_ids"])).logits, expected)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "modernbert"])
def test_an_encoder_keeps_flattened_documents_apart(kind):
    model = seeded(kind, "AutoModel", cls_token_id=1, sep_token_id=2)
    assert_close(model(**flattened(DOCUMENTS))[0], alone(model, DOCUMENTS))


def test_compiled_documents_stay_apart():
    model = seeded("llama", num_hidden_layers=1)
    with torch.no_grad():
        logits = torch.compile(model, backend="eager")(**flattened(DOCUMENTS, return_flash_attn_kwargs=True)).logits
        assert_close(logits, alone(model, DOCUMENTS))


@pytest.mark.parametrize("mark", ["return_flash_attn_kwargs", "return_seq_idx"])
def test_documents_need_no_positions(mark):
    model, batch = seeded("llama"), flattened(DOCUMENTS, return_position_ids=False, **{mark: True})
    assert_close(model(**batch).logits, alone(model, DOCUMENTS))


@pytest.mark.parametrize("kind", ["llama", "llama4_text"])
def test_packed_rows_may_be_padded(kind):
    model, batch = seeded(kind), flattened(DOCUMENTS)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    rows = {name: torch.cat([torch.nn.functional.pad(x, at) for at in ((3, 0), (0, 3))]) for name, x in batch.items()}
    assert_close(real_outputs(model, rows), alone(model, DOCUMENTS)[0].repeat(2, 1))


@pytest.mark.parametrize("static", [False, True])
def test_packed_documents_do_not_go_through_a_cache(static):
    model, batch = seeded("llama"), flattened(DOCUMENTS)
    cache = transformers.StaticCache(config=model.config, max_cache_len=64) if static else transformers.DynamicCache()
    with torch.no_grad():
        assert_close(model(**batch, past_key_values=cache).logits, alone(model, DOCUMENTS))
        with pytest.raises(cb.Unsupported, match="a cache that holds packed documents"):
            model(torch.tensor([[1]]), past_key_values=cache)
        cache = transformers.DynamicCache()
        model(torch.tensor([[1]]), past_key_values=cache)
        with pytest.raises(cb.Unsupported, match="packed documents after the tokens in a cache"):
            model(**batch, past_key_values=cache)


def first_and_recent(module, query, key):
    lengths = {"q_len": query.shape[2], "kv_len": key.shape[2], "block_size": 64}
    return cb.BlockMask.sliding_window(**lengths, window=(64, 0), global_blocks=1, causal="bottom_right")


def first_and_own_block(module, query, key):
    own = torch.arange(key.shape[2] - query.shape[2], key.shape[2], 64, device=key.device)[:, None] // 64
    blocks = torch.arange(-(-key.shape[2] // 64), device=key.device)
    return cb.BlockMask.from_dense((blocks == 0) | (blocks == own), 64)


def sparse(kind, block_mask, auto="AutoModelForCausalLM", **changes):
    model = seeded(kind, auto, **changes)
    model.set_attn_implementation(cb.transformers.register("sparse", block_mask=block_mask))
    return model


def texts(*lengths):
    return [np.random.default_rng(length).integers(1, 50, length).tolist() for length in lengths]


def left_padded(documents):
    width = max(map(len, documents))
    tokens = torch.tensor([[0] * (width - len(own)) + own for own in documents])
    positions = ((tokens > 0).cumsum(1) - 1).clamp(min=0)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "position_ids": positions}


@pytest.mark.parametrize(
    ("kind", "block_mask", "changes"),
    [
        ("llama", first_and_recent, {}),
        ("llama4_text", first_and_own_block, {"attention_chunk_size": 200}),
        ("bert", first_and_own_block, {"auto": "AutoModel"}),
    ],
)
def test_a_block_mask_counts_from_the_start_of_each_text(kind, block_mask, changes):
    model, documents = sparse(kind, block_mask, **changes), texts(330, 202, 300)

    def with_gradient(out):
        return out, torch.autograd.grad(out.sin().mean(), model.get_input_embeddings().weight)

    expected = with_gradient(alone(model, documents)[0])
    assert_close(with_gradient(real_outputs(model, left_padded(documents))), expected)
    assert_close(with_gradient(model(**flattened(documents, return_flash_attn_kwargs=True))[0][0]), expected)


@pytest.mark.parametrize("static", [False, True])
def test_a_block_mask_gives_the_same_in_chunks(static):
    model, documents = sparse("llama", first_and_own_block), texts(300, 170)
    cache = transformers.StaticCache(config=model.config, max_cache_len=512) if static else transformers.DynamicCache()
    batch, parts = left_padded(documents), []
    with torch.no_grad():
        for start, end in ((0, 100), (100, 250), (250, 299), (299, 300)):
            chunk = {name: x[:, 0 if name == "attention_mask" else start : end] for name, x in batch.items()}
            parts.append(model(**chunk, past_key_values=cache).logits)
        assert_close(torch.cat(parts, 1)[batch["attention_mask"].bool()], alone(model, documents)[0])


def test_a_block_mask_needs_the_keys_that_a_sliding_cache_drops():
    inputs = {"input_ids": torch.tensor(texts(200))}
    model = sparse("gemma2", first_and_own_block, sliding_window=150)
    with pytest.raises(cb.Unsupported, match="cache has dropped the text's first 51 keys"):
        greedy(model, inputs)
    tokens, logits = greedy(model, inputs, past_key_values=transformers.DynamicCache())
    assert_close(logits[:, 0], model(tokens).logits[0, 199:-1])
    model = sparse("gemma2", lambda module, q, k: None if module.sliding_window else first_and_own_block(module, q, k))
    tokens, logits = greedy(model, inputs)
    assert_close(logits[:, 0], model(tokens).logits[0, 199:-1])


def test_a_block_mask_refuses_padding_inside_a_text():
    with pytest.raises(cb.Unsupported, match="padding inside a text"):
        sparse("llama", first_and_recent)(torch.tensor([[1, 0, 2]]), attention_mask=torch.tensor([[1, 0, 1]]))


def test_padded_and_packed_texts_in_bfloat16(device):
    model, documents = sparse("llama", first_and_own_block, head_dim=64), texts(330, 202)
    with torch.no_grad():
        exact = alone(model, documents)[0].to(device)
        model.to(device)
        padded, packed = ({name: x.to(device) for name, x in f(documents).items()} for f in (left_padded, flattened))
        with torch.autocast(device, torch.bfloat16):
            for logits in (real_outputs(model, padded), model(**packed).logits[0]):
                assert (logits - exact).norm() < 0.1 * exact.norm()


def test_a_step_with_a_static_cache_compiles_whole():
    model, inputs = seeded("llama", num_hidden_layers=1), left_padded(texts(5, 8))
    expected, forward = greedy(model, inputs), model.forward
    step = torch.compile(forward, backend="eager", fullgraph=True)
    model.forward = functools.wraps(forward)(lambda **x: (step if x["input_ids"].shape[1] == 1 else forward)(**x))
    assert_close(greedy(model, inputs, cache_implementation="static"), expected)
