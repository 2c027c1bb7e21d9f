"""Fine-grained fp8 checkpoints load as they are, and frozen models save as such."""

import json

import pytest

import cubind as cb
from tests.models.small_models import assert_near, seeded, tokens, torch, transformers

safetensors = pytest.importorskip("safetensors.torch")


@pytest.fixture(autouse=True)
def registered():
    cb.transformers.register()


def quantized(weight, scale_type):
    """The data, the scales as the file holds them, and the values that they stand for."""
    n, k = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -k % 128, 0, -n % 128))
    scales = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3)) / 448
    scales = scales * 2.0 ** torch.randint(1, 5, scales.shape)  # So that taking a neighbour's shows.
    scales = scales.to(torch.float8_e8m0fnu if scale_type == torch.uint8 else scale_type)
    each = scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
    data = (weight / each).to(torch.float8_e4m3fn)
    return data, scales.view(scale_type), (data.float() * each).bfloat16()


def write(folder, model, scale_type=torch.float32, left=(), **settings):
    """As DeepSeek and Qwen do, with a matrix for each expert. Gives the tensors, and a wide model of their values."""
    model.save_pretrained(folder)
    path = folder / "model.safetensors"
    wide = {key: value.clone() for key, value in safetensors.load_file(path).items()}
    tensors = dict(wide)
    for key in [key for key in wide if "_proj" in key and key.endswith(".weight")]:
        if not any(name in key for name in left):
            tensors[key], tensors[f"{key}_scale_inv"], wide[key] = quantized(wide[key], scale_type)
    reference = type(model).from_pretrained(None, config=model.config, state_dict=wide, dtype=torch.bfloat16)
    safetensors.save_file(tensors, path, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    usual = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": usual | settings}))
    return tensors, reference


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options or {"attn_implementation": "cubind"})


def saved(model, folder):
    model.save_pretrained(folder)
    return safetensors.load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("kind", "changes", "scale_type"),
    [
        ("qwen3", {"intermediate_size": 208, "attention_bias": True, "tie_word_embeddings": True}, torch.bfloat16),
        ("qwen3_moe", {}, torch.bfloat16),
        ("qwen3_moe", {"moe_intermediate_size": 144}, torch.uint8),
        ("qwen3_moe", {}, torch.float8_e8m0fnu),
        ("deepseek_v3", {}, torch.float32),
    ],
)
def test_a_checkpoint_runs_as_it_is_and_is_saved_as_it_was(device, tmp_path, kind, changes, scale_type):
    settings = {"scale_fmt": "ue8m0"} if scale_type.itemsize == 1 else {}
    tensors, reference = write(tmp_path, seeded(kind, **changes), scale_type, **settings)
    model = load(tmp_path).to(device)
    assert not any(p.requires_grad for name, p in model.named_parameters() if "_proj" in name and "bias" not in name)
    logits = model(tokens(device)).logits
    assert_near(logits.cpu(), reference(tokens()).logits, 0.07)

    again = saved(model, tmp_path / "again")
    assert again.keys() == tensors.keys()
    for key, value in tensors.items():
        assert (again[key].dtype == torch.float8_e4m3fn) == (value.dtype == torch.float8_e4m3fn)
        assert torch.equal(again[key].float(), 2 ** (value - 127.0) if value.dtype == torch.uint8 else value.float())
    assert torch.equal(load(tmp_path / "again").to(device)(tokens(device)).logits, logits)


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_a_frozen_model_saves_as_a_checkpoint(tmp_path, kind):
    keys = saved(seeded(kind), tmp_path / "wide").keys()
    model = cb.fp8.convert(load(tmp_path / "wide"), frozen=True, exclude="k*_proj")
    tensors = saved(model, tmp_path / "frozen")
    in_fp8 = {key for key, value in tensors.items() if value.dtype == torch.float8_e4m3fn}
    assert any("experts" in key for key in in_fp8)
    assert tensors.keys() == keys | {f"{key}_scale_inv" for key in in_fp8}
    assert torch.equal(load(tmp_path / "frozen")(tokens()).logits, model(tokens()).logits)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3", {"hidden_size": 192, "intermediate_size": 960}),
        ("qwen3_moe", {"moe_intermediate_size": 144}),
        ("qwen3_moe", {"hidden_size": 288, "moe_intermediate_size": 192}),
    ],
)
def test_transformers_dequantizes_a_frozen_model_whose_last_blocks_are_short(tmp_path, kind, changes):
    """It takes a side's blocks to be of one size."""
    wide = seeded(kind, **changes).requires_grad_(False)
    for matrix in (weight for weight in wide.parameters() if weight.ndim > 1):
        matrix[..., :128, :128] *= 8
    wide.save_pretrained(tmp_path / "wide")
    cb.fp8.convert(load(tmp_path / "wide"), frozen=True).save_pretrained(tmp_path / "frozen")
    model = load(tmp_path / "frozen", quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    for name, weight in wide.named_parameters():
        assert_near(model.get_parameter(name), weight, 0.04)


def test_layers_that_the_checkpoint_leaves_stay_wide(tmp_path):
    left = ["lm_head", "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.experts"]
    _, reference = write(tmp_path, seeded("qwen3_moe"), left=left, modules_to_not_convert=[*left, "q_proj"])
    model = load(tmp_path, experts_implementation="cubind")
    layer = model.model.layers[0]
    assert layer.self_attn.q_proj.weight.dtype == torch.float8_e4m3fn  # Its scales outweigh the list.
    assert layer.self_attn.o_proj.weight.dtype == layer.mlp.experts.down_proj.dtype == torch.bfloat16
    assert_near(model(tokens()).logits, reference(tokens()).logits, 0.07)


def test_layers_are_offloaded_to_disk_unless_their_scales_are_bytes(tmp_path):
    pytest.importorskip("accelerate")
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    options = {"attn_implementation": "cubind", "device_map": places | {"model.layers": "disk"}}
    _, reference = write(tmp_path / "wide", seeded("qwen3"), torch.bfloat16)
    assert_near(load(tmp_path / "wide", **options)(tokens()).logits, reference(tokens()).logits, 0.07)
    write(tmp_path / "bytes", seeded("qwen3"), torch.uint8, scale_fmt="ue8m0")
    with pytest.raises(cb.Unsupported, match="whose scales are bytes, to disk"):
        load(tmp_path / "bytes", **options)


def test_missing_and_misshapen_scales_are_errors(tmp_path):
    tensors, _ = write(tmp_path, seeded("qwen3"), left=["o_proj"])
    with pytest.raises(cb.InvalidArgument, match=r"has no model.layers.0.self_attn.o_proj.weight_scale_inv"):
        load(tmp_path)
    tensors["model.layers.0.self_attn.o_proj.weight_scale_inv"] = torch.ones(128, 1)
    safetensors.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises((cb.Unsupported, RuntimeError), match=r"of shape \[128, 1\], in place of|mismatched_sizes"):
        load(tmp_path)


@pytest.mark.parametrize("settings", [{"activation_scheme": "static"}, {"weight_block_size": [64, 64]}, {}])
def test_other_checkpoints_and_other_names_are_left_to_transformers(tmp_path, monkeypatch, settings):
    def stop(quantizer, **_):
        raise LookupError(type(quantizer).__name__)

    stock = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(stock, "validate_environment", stop)
    write(tmp_path, seeded("qwen3"), **settings)
    with pytest.raises(LookupError, match="FineGrainedFP8HfQuantizer"):
        load(tmp_path, attn_implementation="cubind" if settings else "sdpa")
    for name in settings:
        with pytest.raises(cb.Unsupported, match=f"a checkpoint whose {name} is"):
            load(tmp_path, experts_implementation="cubind")


@pytest.mark.gpu
def test_a_checkpoint_generates_with_a_static_cache(tmp_path):
    write(tmp_path, seeded("qwen3_moe"))
    model = load(tmp_path).cuda()
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    compiling = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    static = model.generate(tokens("cuda"), cache_implementation="static", compile_config=compiling, **options)
    assert_near(torch.stack(static.logits, 1), model(static.sequences[:, :-1]).logits[:, -4:], 0.07)
