"""fp8.convert, on any PyTorch module."""

import copy
import functools

import pytest

import cubind as cb
from tests.models.small_models import assert_near, seeded, tokens, torch

nn = torch.nn
both_ways = pytest.mark.parametrize("frozen", [False, True])


def mlp(device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128, bias=False))
    return model.to(device, torch.bfloat16), torch.randn(2, 8, 128).to(device, torch.bfloat16).requires_grad_()


def converted(model):
    return {name for name, layer in model.named_modules() if type(layer).__name__.startswith("Fp8")}


def with_gradients(model, x):
    y = model(x)
    return [y, *torch.autograd.grad(y.float().square().sum(), [x, *(p for p in model.parameters() if p.requires_grad)])]


def test_training_keeps_the_parameters(device):
    model, x = mlp(device)
    before, expected = dict(model.named_parameters()), with_gradients(model, x)
    assert cb.fp8.convert(model) is model
    assert list(model.state_dict()) == list(before)
    assert all(parameter is before[name] for name, parameter in model.named_parameters())
    assert torch.equal(model[2](hidden := model[0](x)), cb.fp8.linear(hidden, before["2.weight"]))
    for result, wanted in zip(with_gradients(model, x), expected, strict=True):
        assert_near(result, wanted, 0.1)


def test_frozen_weights_are_those_that_training_multiplies(device):
    model, x = mlp(device)
    expected = with_gradients(cb.fp8.convert(model), x)
    cb.fp8.convert(model, frozen=True)
    assert model[0].weight.dtype == torch.float8_e4m3fn
    assert [name for name, parameter in model.named_parameters() if parameter.requires_grad] == ["0.bias"]
    for result, wanted in zip(with_gradients(model, x)[:2], expected, strict=False):
        assert_near(result, wanted, 0.01)


def test_a_frozen_layer_that_decodes_is_repeated_in_cpp(device, monkeypatch):
    model, x = mlp(device)
    expected = cb.fp8.convert(model, frozen=True)(x)
    with torch.no_grad():
        model(x / 2)
        monkeypatch.setattr("cubind._op.entry.call_and_remember", None)
        assert_near(model(x), expected, 0.01)
        with pytest.raises(TypeError):  # So many tokens get a cast of their own, which only Python knows.
            model(x.repeat(64, 1, 1))


@both_ways
def test_a_model_is_copied_pickled_cast_and_converted_again(tmp_path, frozen):
    model, x = mlp()
    expected = cb.fp8.convert(model, frozen=frozen)(x)
    blank = cb.fp8.convert(mlp()[0].to("meta"), frozen=frozen).to_empty(device="cpu")
    blank.load_state_dict(model.state_dict())
    cast = copy.deepcopy(model).float().to("cpu", torch.bfloat16)
    assert [p.dtype for p in cast.parameters()] == [p.dtype for p in model.parameters()]
    torch.save(model, tmp_path / "whole")
    for other in (
        blank,
        cast,
        torch.load(tmp_path / "whole", weights_only=False),
        cb.fp8.convert(model, frozen=frozen),
    ):
        assert torch.equal(other(x), expected)


@both_ways
def test_it_compiles_to_one_graph(device, frozen):
    model, x = mlp(device)
    compiled = torch.compile(cb.fp8.convert(model, frozen=frozen), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, x), with_gradients(model, x))


class Mixed(nn.Module):
    _keep_in_fp32_modules = ("precise",)

    def __init__(self):
        super().__init__()
        for name in ("plain", "gate_proj", "gate", "lm_head", "precise", "tied", "twin", "read"):
            self.add_module(name, nn.Linear(128, 128))
        self.twin.weight = self.tied.weight
        self.moe_router = nn.Sequential(nn.Linear(128, 128))
        self.narrow, self.odd = nn.Linear(128, 64), nn.Linear(130, 128)
        self.own = type("Own", (nn.Linear,), {"forward": lambda self, x: x})(128, 128)
        self.listed = nn.Sequential(nn.Linear(128, 128))
        self.attention = nn.MultiheadAttention(128, 2)

    def forward(self, x):
        return x.to(self.plain.weight.device) @ self.read.weight.float() @ self.listed[0].weight.float()


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, "plain gate_proj tied twin read listed.0 attention.out_proj"),
        ({"frozen": True}, "plain gate_proj"),
        (
            {"frozen": True, "include": ["lm_head", "moe_*", "odd"], "exclude": "plain"},
            "gate_proj lm_head moe_router.0 odd",
        ),
        ({"include": "gate", "exclude": ("gate", "t*", "attention")}, "plain gate_proj read listed.0"),
    ],
)
def test_which_layers_are_converted(options, names):
    model = cb.fp8.convert(Mixed(), **options)
    assert converted(model) == set(names.split())
    assert model.twin.weight is model.tied.weight


def test_a_frozen_model_is_not_passed_off_as_one_that_trains():
    model = cb.fp8.convert(mlp()[0], frozen=True)
    with pytest.raises(cb.InvalidArgument, match="frozen in fp8 already"):
        cb.fp8.convert(model)


def test_a_wrapped_model_keeps_its_head_and_its_float32_layers():
    model = seeded("llama")
    model._keep_in_fp32_modules = ["mlp"]
    model.get_output_embeddings = lambda: model.model.layers[0].self_attn.o_proj
    names = converted(cb.fp8.convert(nn.Sequential(model)))
    assert {name.rpartition(".")[2] for name in names} == {"q_proj", "k_proj", "v_proj"}


def test_wide_and_frozen_weights_are_not_loaded_for_each_other():
    models = [cb.fp8.convert(mlp()[0], frozen=frozen) for frozen in (False, True)]
    for model, other in (models, models[::-1]):
        with pytest.raises(cb.InvalidArgument, match=r"0\.weight is torch\.\w+ in the model, but"):
            model.load_state_dict(other.state_dict(), strict=False)


def test_a_refusal_changes_no_layer():
    model, _ = mlp()
    with pytest.raises(cb.InvalidArgument, match="exclude has 'lm_haed', which matches no"):
        cb.fp8.convert(model, exclude="lm_haed")
    with pytest.raises(cb.InvalidArgument, match="none of the 1 linear layers"):
        cb.fp8.convert(nn.Linear(8, 8))
    with pytest.raises(cb.InvalidArgument, match="model is a Parameter"):
        cb.fp8.convert(model[0].weight)
    model[2].double()
    with pytest.raises(cb.Unsupported, match=r"2 has a weight of torch\.float64"):
        cb.fp8.convert(model)
    nn.utils.parametrizations.weight_norm(model[2].float())
    with pytest.raises(cb.Unsupported, match="2 has a weight that is sharded, offloaded or computed"):
        cb.fp8.convert(model, frozen=True)
    model[2].forward = functools.partial(model[2].forward)
    with pytest.raises(cb.Unsupported, match="2 has had its forward method replaced"):
        cb.fp8.convert(model)
    assert not converted(model)


def test_a_model_with_tied_weights_trains_under_checkpointing_and_autocast(device):
    model = seeded("qwen3_moe", tie_word_embeddings=True).to(device, torch.float32).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    cb.transformers.convert(model, "train").gradient_checkpointing_enable()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    losses = []
    for _ in range(3):
        with torch.autocast(device, torch.bfloat16):
            losses.append(model(tokens(device), labels=tokens(device)).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert all(parameter.grad.any() for parameter in model.parameters())
    assert losses[0] > losses[1] > losses[2]


@both_ways
def test_fsdp_shards_it_with_mixed_precision(frozen):
    from torch.distributed import fsdp

    model, x = mlp()
    expected = with_gradients(cb.fp8.convert(model, frozen=frozen), x)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        fsdp.fully_shard(model.float(), mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
        (y := model(x)).float().square().sum().backward()
        results = [y, x.grad, *(p.grad.full_tensor().bfloat16() for p in model.parameters() if p.requires_grad)]
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(results, expected)


@both_ways
@pytest.mark.parametrize("adapts_first", [False, True])
def test_lora_trains_on_top(frozen, adapts_first):
    peft = pytest.importorskip("peft")
    adapt = functools.partial(peft.get_peft_model, peft_config=peft.LoraConfig(r=128, target_modules="all-linear"))
    convert = functools.partial(cb.fp8.convert, frozen=frozen)
    gradients = []
    for change in (lambda model: model), convert:
        model = change(adapt(seeded("llama"))) if adapts_first else adapt(change(seeded("llama")))
        model(tokens(), labels=tokens()).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert len(converted(model)) == 7
    assert all(name.endswith("base_layer") for name in converted(model))
    assert_near(gradients[1], gradients[0], 0.2)


def with_adapter(kind, **options):
    """One that changes the logits by a third or more."""
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(seeded(kind), peft.LoraConfig(init_lora_weights=False, **options))


@pytest.mark.parametrize("use_dora", [False, True])
def test_a_trained_adapter_means_the_same_on_frozen_layers(tmp_path, use_dora):
    adapted = with_adapter("llama", use_dora=use_dora, target_modules=["v_proj", "o_proj"])
    expected = adapted(tokens()).logits
    adapted.save_pretrained(tmp_path)
    loaded = cb.fp8.convert(seeded("llama"), frozen=True)
    loaded.load_adapter(tmp_path)
    for model in (loaded, cb.fp8.convert(adapted, frozen=True)):
        assert_near(model(tokens()).logits, expected, 0.1)


def test_lora_on_experts_needs_their_wide_weights():
    model = with_adapter("qwen3_moe", target_modules=[], target_parameters=["experts.gate_up_proj"])
    expected = model(tokens()).logits
    assert_near(cb.fp8.convert(model)(tokens()).logits, expected, 0.1)
    with pytest.raises(cb.Unsupported, match=r"the frozen gate_up_proj of a .* has a parametrization"):
        cb.fp8.convert(model, frozen=True)(tokens())
