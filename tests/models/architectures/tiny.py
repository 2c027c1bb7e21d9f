"""Builds a tiny model of any type, by rules on the names in its default config."""

import contextlib
import dataclasses
import functools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.models.architectures.oddities import CLASSES, SETTINGS

VOCABULARY, PLAIN_TOKENS = 128, range(10, 90)
# The first that has a type gives its model. Tasks that run more of a model come first.
TASKS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM")


@dataclasses.dataclass(frozen=True)
class Scale:
    width: int | None
    """None changes no width."""
    heads: int = 0
    most_weights: int = 10_000_000


# Some models have constants for heads of 128 or 64, and some have widths that no rule relates.
SCALES = (Scale(64, 4, 40_000_000), Scale(256, 2), Scale(128, 2), Scale(None))

DEPTH = r"(\w+_)?(layers|layer|depth)"
WIDTH = (
    r"(\w+_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|emb_dim|proj_dims?|projection_dim)(_global)?"
    r"|d_model|n_embd|dim|output_dim|projector_(in|out)put_dim|vit_dim|width|word_embed_proj_dim|lru_width"
    r"|upsample_groups|codebook_dim|projection_size|adapter_(in|out)_dim|adapter_input_size|vision_output_dim"
    r"|vector_quantization_hidden_dimension"
)
INNER = r"\w*(intermediate|ffn|mlp|feedforward|feed_forward)_(size|dim|hidden_size)\w*|d_ff|dff|d_inner|\w+_lora_rank"
HEAD = r"(\w+_)?(head_dim|dim_head|head_size)|d_kv|d_head|kv_channels|mamba_d_head|query_pre_attn_scalar"
# What is set so that it matters to a dozen tokens, or so that two layers have every kind.
CONSTANTS = {
    r"sliding_window(_size)?|attention_chunk_size|local_attention|attention_window_size|index_topk": 4,
    r"(?!max_)(\w+_)?(num|n)_(\w+_)?experts|zero_expert_num|mm_tokens_per_image": 4,
    r"num_experts_per_tok|moe_top_?k|moe_k|index_kpool|indexer_compress_ratio|top_k_experts|num_selected_experts": 2,
    r"indexer_kv_heads|n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"\w+_layer_offset|moe_layer_start_index": 1,
    r"sliding_window_pattern|\w+_every_n_layers|\w+_layer_period|\w+_(attention|layer)_interval": 2,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"num_filters|indexer_budget": 8,
    r"base_channels|codebook_size|latent_channels": 32,
    r"(mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size|num_queries|num_conv_pos_embeddings|max_source_positions": 16,
}


# Defaults that leave a size open, so that they build nothing.
UNSET = (
    r"head_dim|num_key_value_heads|vocab_size|prediction_length|(image|vision_start)_token_(id|index)"
    r"|n_(routed|shared)_experts|num_experts(_per_tok)?|top_k_experts|moe_intermediate_size"
    r"|indexer_(n_heads|kv_heads|head_dim|budget|compress_ratio)"
)


def _classes(kind):
    """The names of those to try: the main one, and its decoder alone if it has one."""
    if kind in CLASSES:
        return [CLASSES[kind]]
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in TASKS]
    tables += [table for name, table in vars(modeling_auto).items() if re.fullmatch(r"MODEL_\w*NAMES", name)]
    names = [table[kind] if isinstance(table[kind], str) else table[kind][0] for table in tables if kind in table]
    decoder = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    is_composite = kind in tables[0]
    return names[:1] + ([decoder] if decoder and decoder != names[0] and not is_composite else [])


@functools.cache
def architectures():
    """Each model type that an Auto class builds, with the name of a class."""
    return [(kind, name) for kind in sorted(transformers.CONFIG_MAPPING.keys()) for name in _classes(kind)]


def _fields(config):
    """Those that the class would work out from others are left out, unless they are sizes or one for each layer."""
    defaults = {field.name: field.default for field in dataclasses.fields(config) if field.init}
    values = {name: vars(config).get(name) for name in defaults}
    values |= {
        name: 64 + len(name) * ("token_i" in name)
        for name, value in values.items()
        if value is None and re.fullmatch(UNSET, name)
    }
    return {
        name: value
        for name, value in values.items()
        if value is not None and (defaults[name] is not None or not isinstance(value, dict | str))
    }


def _layers(values):
    """How many there are, and which to keep: the first of each kind."""
    count = next((values[x] for x in ("num_hidden_layers", "num_layers", "n_layer", "depth") if x in values), None)
    lists = [x for x in values.values() if isinstance(x, list | tuple) and len(x) == count]
    firsts = {}
    for at, kind in enumerate(zip(*lists, strict=True)):
        firsts.setdefault(str(kind), at)
    kept = list(firsts.values())[:4]
    return count, sorted({*kept, *range(3 - len(kept))} if kept else {0, 1})


def _size(name, value, values, scale):
    def named(pattern):
        return re.fullmatch(pattern, name)

    if found := [small for pattern, small in CONSTANTS.items() if named(pattern)]:
        return min(found[0], value)
    if "vocab" in name:
        return VOCABULARY if name == "vocab_size" else min(value, VOCABULARY)
    if named(DEPTH):
        return min(value, 2)
    is_pyramid = isinstance(values.get("depths"), list | tuple)
    if name == "image_size" and isinstance(patch := values.get("patch_size"), int) and not is_pyramid:
        return 4 * patch
    if is_pyramid and name == "embed_dim" and value % 24 == 0:
        return 24
    if scale.width is None or is_pyramid or value < 1:
        return min(value, 128) if named(INNER) else value
    head = scale.width // scale.heads
    if named(INNER):
        return 32
    if named(WIDTH):
        return scale.width
    if named(r"qk_(rope|nope)_head_dim|rotary_dim") or (name == "head_dim" and value == values.get("qk_rope_head_dim")):
        return head // 2
    if named(HEAD):
        return head
    if named(r"mamba_(n|num)_heads"):
        return scale.heads * values.get("mamba_expand", 1)
    if name == "mamba_d_ssm":
        return scale.width * values.get("mamba_expand", 1)
    if named(r"\w*(key_value|kv)\w*_heads"):
        return scale.heads // 2 if value < values.get("num_attention_heads", 0) else scale.heads
    return scale.heads if named(r"(\w+_)?heads|n_head") else value


def _part(config, changes, scale, specials):
    """It keeps what the whole's default has changed in it, such as is_decoder."""
    if "model_type" in changes:
        config = transformers.AutoConfig.for_model(**changes)
    plain = {field.name: field.default for field in dataclasses.fields(config)}
    own = {
        name: x for name, x in _fields(config).items() if plain[name] is not None and isinstance(x, bool | str | list)
    }
    own |= shrunk(config, scale, specials)
    if stages := getattr(config, "_out_indices", None):  # A backbone gives as many maps as before.
        if "num_hidden_layers" in own and not hasattr(config, "depths"):
            own["num_hidden_layers"] = depth = max(2, len(stages))
            stages = range(depth + 1 - len(stages), depth + 1)
        own = {name: x for name, x in own.items() if not name.startswith("_out_")} | {"out_indices": list(stages)}
    return type(config)(**own | {name: x for name, x in changes.items() if name != "model_type"})


def shrunk(config, scale, specials):
    """The arguments of a tiny config. `specials` renumbers tokens alike in all its parts."""
    values, small, settings = _fields(config), {}, dict(SETTINGS.get(config.model_type, {}))
    count, kept = _layers(values)
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            small[name] = _part(value, settings.pop(name, {}), scale, specials)
        elif re.search(r"_token_(id|index)$|_token_ids$|^(pad|bos|eos)_index$", name):
            ids = [value] if isinstance(value, int) else value
            ids = [x if x < PLAIN_TOKENS.start else specials.setdefault(x, VOCABULARY - 1 - len(specials)) for x in ids]
            small[name] = ids[0] if isinstance(value, int) else ids
        elif re.fullmatch("attn_logit_softcapping|attention_logit_cap", name):
            small[name] = 1.0
        elif type(value) is int:
            is_depth = value == count and re.fullmatch(DEPTH, name) and value > 2
            small[name] = len(kept) if is_depth else _size(name, value, values, scale)
        elif isinstance(value, list | tuple) and value:
            if len(value) == count and count > 2:
                each = [value[at] for at in kept]
                small[name] = [_size(name, x, values, scale) if type(x) is int else x for x in each]
            elif re.fullmatch("image_size|patch_size", name) and isinstance(
                patch := values.get("patch_size"), list | tuple
            ):
                small[name] = type(value)(4 * x for x in patch) if name == "image_size" else value
            elif name.endswith("feature_layer"):
                small[name] = [min(x, 1) for x in value]
            elif re.search(r"(indexes|indices|_layers?|layer_ids)$", name) and type(value[0]) is int:
                small[name] = [min(x, len(kept) - 1) for x in value[-1:]] if count else value
            elif re.fullmatch("depths|conv_dim", name):
                small[name] = type(value)(min(x, 2 if name == "depths" else 16) for x in value)
            elif name == "decoder_in_channels" and scale.width:
                small[name] = [scale.width] * len(value)
    return small | settings


@contextlib.contextmanager
def _within(most_weights):
    """A weight is counted before it is filled, so a model that no rule shrinks costs nothing."""
    total = 0

    def count(module, name, weight):
        nonlocal total
        total += weight.numel()
        if total > most_weights:
            raise MemoryError(f"too many weights at {type(module).__name__}.{name} {tuple(weight.shape)}")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def build(kind, name, scale, device="cpu", **implementations):
    """With no scale it has its full size, so the device must be "meta"."""
    model_class = getattr(transformers, name)
    default = transformers.CONFIG_MAPPING[kind]()
    arguments = shrunk(default, scale, {}) if scale else {}
    if name == modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind) and hasattr(default, "is_decoder"):
        arguments["is_decoder"] = True
    torch.manual_seed(0)
    with torch.device(device) if device == "meta" else _within(scale.most_weights):
        return model_class._from_config(type(default)(**arguments), dtype=torch.float32, **implementations).eval()


@torch.no_grad()
def enliven(model):
    """As initialized, attention is almost uniform, and many gates, biases and projections are zero."""
    kernels = {id(layer.weight) for layer in model.modules() if isinstance(layer, torch.nn.Conv1d)}
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel():
            noise = torch.randn_like(weight)
            if weight.squeeze().ndim > 1:
                is_kernel = weight.ndim > 3 or id(weight) in kernels
                weight.copy_(noise * (weight[0].numel() if is_kernel else weight.shape[-1]) ** -0.5)
            else:
                weight.copy_(weight.nan_to_num().clamp(-3, 3) + 0.2 * noise)
    # Gemma 4 leaves the scale of its scores to this norm. Without one, bf16 can move even eager's gradients by half.
    for layer in model.modules():
        scaling = getattr(layer, "scaling", None)
        if isinstance(scaling, float) and scaling == 1 and hasattr(layer, "q_norm"):
            for weight in layer.q_norm.parameters():
                weight.mul_(len(weight) ** -0.5)
