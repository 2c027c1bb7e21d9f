"""What no rule finds: the settings and the inputs that single model types need."""

import torch

RESNET = {"backbone_config": {"model_type": "resnet", "hidden_sizes": [16] * 4, "out_indices": [2, 3, 4]}}
IMAGE_TOKEN = {"vocabulary_map": {"<image>": 100}}
# As in the released models, the last layers read the keys of earlier ones.
SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
SECTIONS = {"rope_type": "default", "rope_theta": 1e4}

# By the type of a config, which may be a part's. A dict for a part changes it, or with a model_type replaces it.
SETTINGS = {
    **dict.fromkeys(("conditional_detr", "dab-detr", "deformable_detr", "detr", "table-transformer"), RESNET),
    "align_vision_model": {"num_block_repeats": [1] * 7, "width_coefficient": 0.2, "image_size": 64, "hidden_dim": 64},
    "apertus1p5": {"image_token_offset": 100, "audio_token_offset": 132, "text_config": {"vocab_size": 164}},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},
    "chameleon": IMAGE_TOKEN,
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 1, "word_boundary_layer": 1},
    "cohere_compass_text": {"rope_parameters": {"full_attention": None, "sliding_attention": None}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "num_hidden_layers": 3,
        "layer_types": None,
    },
    "dots3_note_text": {
        **dict.fromkeys(("swa_num_attention_heads", "swa_num_key_value_heads"), 2),
        **dict.fromkeys(("swa_q_lora_rank", "swa_kv_lora_rank", "swa_head_dim"), 32),
        **dict.fromkeys(("swa_qk_nope_head_dim", "swa_v_head_dim"), 16),
    },
    "emu3": IMAGE_TOKEN,
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [32, 32],
        "rope_parameters": SECTIONS | {"mrope_section": [3, 3, 2]},
    },
    "esm": {"pad_token_id": 1},
    "florence_vision": {"embed_dim": [32] * 4, "num_heads": [2] * 4, "num_groups": [2] * 4, "projection_dim": 64},
    "gemma4_text": SHARED_KEYS,
    "gemma4_unified_text": SHARED_KEYS,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hrm_text": {"num_layers_per_stack": None},
    "hunyuan_vl_text": {"rope_parameters": SECTIONS | {"mrope_section": [2, 2, 2, 2]}},
    "instructblipvideo": {"video_token_index": 100},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None},
    "kosmos-2": {"latent_query_num": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"intermediate_size": 256},
    "maskformer": {"backbone_config": RESNET["backbone_config"] | {"out_indices": [1, 2, 3, 4]}},
    "mistral_large4_text": {"kv_source_layers": None},
    "mllama_vision_model": {"vision_output_dim": 128},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "muse_spark_audio": {"out_hidden_size": 64, "hidden_sizes": [64] * 4},
    "patchtsmixer": {"self_attn": True},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 95},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 95},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "sam2": {"prompt_encoder_config": {"image_size": 128}},
    "sam2_vision_model": {"backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]},
    "sam3_tracker": {"vision_config": {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]}},
    "sam2_hiera_det_model": {"hidden_size": 96, "image_size": [128, 128]},
    "sam3_lite_text_text_model": {"num_hidden_layers": 3},
    "step3p5": {"sliding_window": 4},
    "t5gemma2_encoder": {"text_config": {"dropout_rate": 0.0}},
    "videoprism_vision_model": {"num_frames": 2},
    "vision-text-dual-encoder": {"vision_config": {"pooler_output_size": 64}},
    "vivit": {"image_size": 32, "num_frames": 4},
    "xmod": {"default_language": "en_XX"},
    "yolos": {"image_size": [64, 64]},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": None,
        "attention_head_dim": None,
    },
    "zoedepth": {"bottleneck_features": 64},
}

# The Auto classes name one that takes another config.
CLASSES = {"musicgen": "MusicgenForConditionalGeneration", "musicgen_melody": "MusicgenMelodyForConditionalGeneration"}
# They pass a boolean mask, which eager attention adds to the scores. cubind hides keys by it, as SDPA does.
MISREAD_BY_EAGER = ("grounding-dino", "mm-grounding-dino")
# They go on with a token that padding on the left would leave with no key, where eager attention means nothing.
PADDED_ON_THE_RIGHT = ("blt", "dia", "pe_audio", "videoprism")


def _ones(*shape):
    return torch.ones(shape, dtype=torch.long)


def _series(config):
    past = config.context_length + max(config.lags_sequence)
    lengths = {"past": past, "future": config.prediction_length}
    values = {f"{when}_values": torch.randn(2, length) for when, length in lengths.items()}
    features = {f"{when}_time_features": torch.randn(2, length, 0) for when, length in lengths.items()}
    return values | features | {"past_observed_mask": torch.ones(2, past)}


def _frames(*shape, mask="input_features_mask", length=None):
    return lambda _: {"input_features": torch.randn(2, *shape), mask: _ones(2, length or shape[0])}


def _patches(width, **more):
    return lambda _: {"pixel_values": torch.randn(32, width), "grid_thw": torch.tensor([[1, 4, 4]] * 2), **more}


def _latents(config):
    return {"latents": torch.randn(2, config.hidden_size, 8)}


def _one_strip(_):
    return {"pixel_values": torch.randn(1, 3, 16, 512), "target_sizes": torch.tensor([[4, 4]] * 2)}


def _codes(config):
    codes = torch.randint(10, 90, (2 * config.decoder.num_codebooks, 7))
    return {"decoder_input_ids": codes, "decoder_attention_mask": _ones(2, 7)}


def _actions(config):
    return {
        "pixel_values": torch.randn(2, 1, 3, 56, 56),
        "pixel_attention_mask": _ones(2, 1).bool(),
        "actions": torch.randn(2, config.chunk_size, config.max_action_dim),
    }


# By the type of the model, a function of its config. What it gives is added to each guess.
INPUTS = {
    "blip_2_qformer": lambda config: {
        "query_embeds": torch.randn(2, 5, config.hidden_size),
        "encoder_hidden_states": torch.randn(2, 7, config.encoder_hidden_size),
    },
    "clap": lambda _: {"input_features": torch.randn(2, 1, 256, 64)},
    "decision_transformer": lambda config: {
        "states": torch.randn(2, 5, config.state_dim),
        "actions": torch.randn(2, 5, config.act_dim),
        "returns_to_go": torch.randn(2, 5, 1),
        "timesteps": _ones(2, 5),
    },
    "dia": lambda _: {"decoder_input_ids": torch.randint(10, 90, (2, 7, 9))},
    "fun_asr_nano_encoder": _frames(16, 560),
    "gemma4_vision": lambda _: {
        "pixel_values": torch.randn(2, 36, 768),
        "pixel_position_ids": torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(2, -1, -1),
    },
    "gemma4_audio": _frames(64, 128, mask="attention_mask"),
    "granite_speech5_ctc": _frames(64, 320, mask="attention_mask"),
    "granite_speech5_encoder": _frames(64, 320, mask="attention_mask"),
    "idefics": lambda _: {"image_attention_mask": _ones(2, 13, 1)},
    "informer": _series,
    "kosmos-2": lambda _: {"image_embeds_position_mask": (torch.arange(13) // 4 == 1).expand(2, -1)},
    "kyutai_speech_to_text": lambda _: {"input_ids": torch.randint(10, 90, (2, 13, 33))},
    "mimi_decoder": _latents,
    "minicpm_ocr_vision": _one_strip,
    "minicpmv4_7_vision": _one_strip,
    "muse_glimmer_vision": _patches(1176),
    "muse_spark_vision": _patches(1176),
    "musicgen": _codes,
    "musicgen_melody": _codes,
    "oneformer": lambda _: {"task_inputs": _ones(2, 77)},
    "pi0": lambda config: _actions(config) | {"state": torch.randn(2, config.max_state_dim)},
    "pi05": _actions,
    "pix2struct": lambda _: {
        "flattened_patches": torch.cat([torch.randint(1, 4, (2, 13, 2)), torch.randn(2, 13, 64)], -1)
    },
    "pocket_tts_audio_tokenizer_decoder": _latents,
    "qwen3_asr_encoder": _frames(128, 200, length=200),
    "time_series_transformer": _series,
    "timesfm": lambda _: {
        "past_values": torch.randn(2, 128),
        "past_values_padding": torch.zeros(2, 128).long(),
        "freq": _ones(2, 1),
    },
    "udop": lambda _: {"bbox": torch.rand(2, 13, 4).sort().values},
    "video_llama_3_vision": _patches(768, merge_sizes=_ones(2)),
    "voxtral_realtime": lambda _: {"input_features": torch.randn(2, 128, 8 * 13)},
}
