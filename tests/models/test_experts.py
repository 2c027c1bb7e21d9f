"""Transformers' experts give the same with experts_implementation="cubind" as with their own loop."""

import copy
import importlib

import pytest

import cubind as cb
from tests.models.small_models import assert_near, seeded, tokens, torch, transformers

D, H, E = 128, 144, 4
SIZES = {"hidden_size": D, "intermediate_size": H, "moe_intermediate_size": H}
COUNTS = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), E)
# The model, the class, changes to the config, and the activation with which it is one `moe`.
LAYOUTS = {
    "plain": ("qwen3_moe", "Qwen3Moe", {}, "silu"),
    "tanh gelu": ("qwen3_moe", "Qwen3Moe", {"hidden_act": "gelu_pytorch_tanh"}, "gelu"),
    "exact gelu": ("qwen3_moe", "Qwen3Moe", {"hidden_act": "gelu"}, None),
    "transposed, biased and interleaved": ("gpt_oss", "GptOss", {}, None),
    "ungated": ("nemotron_h", "NemotronH", {}, None),
    "own gate": ("deepseek_v4", "DeepseekV4", {"swiglu_limit": 0.5}, None),
}


@pytest.fixture(autouse=True)
def registered():
    cb.transformers.register()


def experts_of(layout, device="cpu"):
    kind, prefix, changes, _ = LAYOUTS[layout]
    config = transformers.AutoConfig.for_model(kind, experts_implementation="cubind")
    config.update(SIZES | COUNTS | changes)
    layer = getattr(importlib.import_module(f"transformers.models.{kind}.modeling_{kind}"), f"{prefix}Experts")(config)
    torch.manual_seed(0)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return layer.to(device, torch.bfloat16)


def routed(device="cpu", count=24):
    """One expert gets no token."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, D, generator=generator).to(device, torch.bfloat16)
    weights, index = torch.rand(count, E - 1, generator=generator).to(device).topk(2)
    return x, index + 1, weights


def with_gradients(layer, x, index, weights):
    x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
    y = layer(x, index, weights)
    cotangent = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y)
    return [y, *torch.autograd.grad(y, [x, weights, *(p for p in layer.parameters() if p.requires_grad)], cotangent)]


def eager(layer, x, index, weights):
    """In float32."""
    stock = copy.deepcopy(layer).float()
    stock.config._experts_implementation = "eager"
    return with_gradients(stock, x.float(), index, weights)


@pytest.mark.parametrize("precision", ["bf16", "fp8", "frozen"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_eagers_result_and_gradients(device, layout, precision):
    from cubind._models.transformers.experts import fused_activation

    layer, inputs = experts_of(layout, device), routed(device)
    assert fused_activation(layer) == LAYOUTS[layout][3]
    expected = eager(layer, *inputs)
    if precision != "bf16":
        cb.fp8.convert(layer, frozen=precision == "frozen")
    results = with_gradients(layer, *inputs)
    assert results[0].dtype == torch.bfloat16
    if precision == "frozen":
        results, expected = results[:3], expected[:3]
    if layout == "own gate":  # Rounding moves values across its clamp, which switches their gradients on or off.
        results, expected = results[:3:2], expected[:3:2]
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted, 0.02 if precision == "bf16" else 0.1)
    assert precision == "bf16" or (results[0] - expected[0]).norm() > 0.02 * expected[0].norm()


@pytest.mark.parametrize("layout", ["plain", "transposed, biased and interleaved"])
def test_another_ranks_expert_adds_nothing(device, layout):
    layer, (x, index, weights) = experts_of(layout, device), routed(device)
    is_elsewhere = index == 2
    expected = eager(layer, x, index, weights.masked_fill(is_elsewhere, 0))
    expected[2] = expected[2].masked_fill(is_elsewhere, 0)
    for result, wanted in zip(
        with_gradients(layer, x, index.masked_fill(is_elsewhere, E), weights), expected, strict=True
    ):
        assert_near(result, wanted, 0.02)


def test_a_norm_after_each_expert_is_applied():
    layer, (x, index, weights) = experts_of("plain"), routed()
    expected = eager(layer, x, index, weights * index)[0]
    layer.has_post_expert_norm = True
    layer._apply_post_expert_norm = lambda rows, experts: rows * experts[:, None]
    assert_near(layer(x, index, weights), expected, 0.02)


@pytest.mark.parametrize("layout", ["plain", "ungated"])
def test_float32_needs_autocast(layout):
    layer, (x, index, weights) = experts_of(layout).float(), routed()
    with pytest.raises(cb.Unsupported, match=r"Experts in torch\.float32 is not supported.*autocast"):
        layer(x.float(), index, weights)
    with torch.autocast("cpu", torch.bfloat16):
        results = with_gradients(layer, x.float(), index, weights)
    for result, wanted in zip(results, eager(layer, x, index, weights), strict=True):
        assert result.dtype == torch.float32
        assert_near(result, wanted, 0.02)


def test_what_would_differ_is_refused(monkeypatch):
    layer = experts_of("plain")
    layer.is_concatenated = False
    with pytest.raises(cb.Unsupported, match="Qwen3MoeExperts, which interleaves its gate"):
        layer(*routed())
    monkeypatch.setattr("cubind._models.transformers.experts._NEWER_OPTIONS", [("has_twist", False)])
    layer.has_twist = True
    with pytest.raises(cb.Unsupported, match="has_twist in Qwen3MoeExperts"):
        layer(*routed())


def test_experts_outside_the_interface_are_refused_and_dense_models_are_not():
    with pytest.raises(cb.Unsupported, match="Llama4TextExperts, which does not call"):
        seeded("llama4_text", experts_implementation="cubind")
    seeded("llama", experts_implementation="cubind")


@pytest.mark.parametrize("fp8", [None, "train", "frozen"])
def test_one_line_moves_a_whole_model(device, fp8):
    model, inputs = seeded("qwen3_moe").to(device), tokens(device)
    expected = model(inputs).logits
    assert cb.transformers.convert(model, fp8) is model
    assert model.config._attn_implementation == model.config._experts_implementation == "cubind"
    converted = [name for name, layer in model.named_modules() if type(layer).__name__.startswith("Fp8")]
    assert len(converted) == (5 if fp8 else 0)
    assert_near(model(inputs).logits, expected, 0.1 if fp8 else 0.02)


def test_experts_with_a_forward_of_their_own_stay_wide():
    model = seeded("qwen3_moe")
    experts = model.model.layers[0].mlp.experts

    class Doubled(type(experts)):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    experts.__class__ = Doubled
    expected = model(tokens()).logits
    assert_near(cb.transformers.convert(model, "train")(tokens()).logits, expected, 0.1)
    assert type(experts) is Doubled


def test_convert_keeps_the_attention_that_was_chosen_for_each_part():
    text = seeded("qwen3_moe").config
    vision = transformers.CLIPVisionConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1
    )
    model = transformers.LlavaModel(transformers.LlavaConfig(vision_config=vision, text_config=text))
    model.set_attn_implementation({"text_config": cb.transformers.register("own"), "vision_config": "eager"})
    config = cb.transformers.convert(model).config
    assert (config.text_config._attn_implementation, config.vision_config._attn_implementation) == ("own", "eager")
    assert config.text_config._experts_implementation == "cubind"


def test_convert_keeps_a_registered_name_and_checks_its_arguments():
    model = seeded("qwen3_moe", attn_implementation=cb.transformers.register("own", deterministic=True))
    assert cb.transformers.convert(model).config._attn_implementation == "own"
    with pytest.raises(cb.InvalidArgument, match='fp8 is True; pass "train"'):
        cb.transformers.convert(model, True)
    with pytest.raises(cb.InvalidArgument, match="model is a Linear"):
        cb.transformers.convert(model.lm_head)


@pytest.mark.parametrize(("layout", "frozen"), [("plain", False), ("transposed, biased and interleaved", True)])
def test_experts_compile_to_one_graph(device, layout, frozen):
    layer, inputs = cb.fp8.convert(experts_of(layout, device), frozen=frozen), routed(device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, *inputs), with_gradients(layer, *inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["plain", "transposed, biased and interleaved"])
def test_a_captured_graph_replays_with_a_new_routing(capture, layout):
    layer, (x, index, weights) = experts_of(layout, "cuda").requires_grad_(False), routed("cuda")
    layer(x, index, weights)
    with capture(graph := torch.cuda.CUDAGraph()):
        y = layer(x, index, weights)
    index -= 1
    graph.replay()
    assert torch.equal(y, layer(x, index, weights))
