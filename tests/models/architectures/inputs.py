"""Guesses what a model takes, from the arguments of its forward pass. Eager attention decides which guess is right."""

import inspect
import re

import torch

from tests.models.architectures import oddities
from tests.models.architectures.tiny import PLAIN_TOKENS

LENGTH, DECODER_LENGTH = 13, 7


def _setting(config, *names, default=None):
    """The first of the names that the config or one of its parts has."""
    parts = [getattr(config, key, None) for key in sorted(config.sub_configs, key=lambda key: "vision" not in key)]
    values = (getattr(part, name, None) for name in names for part in (*parts, config))
    return next((value for value in values if value is not None), default)


def _padding(length):
    """On the left, and on the right."""
    mask = torch.ones(2, length, dtype=torch.long)
    mask[0, : length // 4] = mask[1, -(length // 4) :] = 0
    return mask


def _text(config, length, prefix=""):
    """Each row ends with the token at which models such as CLIP pool."""
    tokens, mask = torch.randint(PLAIN_TOKENS.start, PLAIN_TOKENS.stop, (2, length)), _padding(length)
    text_config = config.text_encoder if "text_encoder" in config.sub_configs else config.get_text_config()
    if config.model_type in oddities.PADDED_ON_THE_RIGHT:
        mask[0] = 1
    if isinstance(last := _setting(text_config, "eos_token_id"), int):
        tokens[0, -1] = tokens[1, mask[1].sum() - 1] = last
    padding = _setting(text_config, "pad_token_id", default=0)
    return {f"{prefix}input_ids": tokens.masked_fill(mask == 0, max(padding, 0)), f"{prefix}attention_mask": mask}


def _pair(size):
    return (size, size) if isinstance(size, int) else tuple(size)[-2:]


def _images(config, takes):
    size, patch = _pair(_setting(config, "image_size", default=64)), _pair(_setting(config, "patch_size", default=16))
    channels = _setting(config, "num_channels", "in_channels", default=3)
    name = next((name for name in ("pixel_values", "pixel_values_videos", "hidden_states") if name in takes), None)
    for grid in {"image_grid_thw", "grid_thw"} & takes:
        frames = _setting(config, "temporal_patch_size", default=1)
        for shape in (
            (channels * frames * patch[0] * patch[1],),
            (channels * patch[0] * patch[1],),
            (channels, *patch),
        ):
            yield {name: torch.randn(32, *shape), grid: torch.tensor([[1, 4, 4]] * 2)}
    if "aspect_ratio_ids" in takes:
        tiles = _setting(config, "max_num_tiles")
        shown = {"aspect_ratio_ids": torch.ones(2, 1).long(), "aspect_ratio_mask": torch.ones(2, 1, tiles).long()}
        seen = {"cross_attention_mask": torch.ones(2, LENGTH, 1, tiles).long()}
        yield {name: torch.randn(2, 1, tiles, channels, *size), **shown, **seen}
    if "spatial_shapes" in takes:
        shapes = {"spatial_shapes": torch.tensor([[2, 4], [4, 4]])}
        mask = {"pixel_attention_mask": (torch.arange(16) < torch.tensor([[8], [16]])).long()}
        yield {name: torch.randn(2, 16, channels * patch[0] * patch[1]), **shapes, **mask}
    for frames in ((), (_setting(config, "num_frames", default=1),), (2,)) if name else ():
        yield (image := {name: torch.randn(2, *frames, channels, *size)})
        if "image_sizes" in takes:
            yield image | {"image_sizes": torch.tensor([size] * 2)}


def _sounds_and_series(config, takes):
    bins = _setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80)
    shapes = {
        "input_values": [(4000,), (1, 4000), (_setting(config, "max_length", default=32), bins)],
        "input_features": [(bins, 32), (64, bins)],
        "past_values": [(_setting(config, "context_length", default=32), 1), (64,)],
    }
    masks = ["input_features_mask", "feature_attention_mask", *(() if "input_ids" in takes else ["attention_mask"])]
    for name in shapes.keys() & takes:
        for shape in shapes[name]:
            values = {name: torch.randn(2, *shape)}
            for mask in [mask for mask in masks if mask in takes][:1]:
                padding = _padding(shape[-1] if shape[0] in (1, bins) else shape[0])[1]
                yield values | {mask: torch.stack([padding if mask == "attention_mask" else padding | 1, padding | 1])}
            yield values


def _with_placeholders(model, media, rest, takes):
    """A text with a place for each feature of the media. The model's complaint tells how many there are."""
    kind = "audio" if any(name.startswith("input_") for name in media) else "image"
    token = _setting(model.config, f"{kind}_token_id", f"{kind}_token_index")

    def inputs(count):
        text = _text(model.config, LENGTH + count)
        start = text["input_ids"].shape[1] // 4 + 1
        text["input_ids"][:, start : start + count] = token
        marks = dict.fromkeys({"token_type_ids", "mm_token_type_ids"} & takes, (text["input_ids"] == token).long())
        return text | marks | media | rest

    if token is None or "cross_attention_mask" in media:
        return
    try:
        with torch.no_grad():
            model(**inputs(1))
    except Exception as error:
        if found := re.search(r"features:? (\d+)", str(error)):
            each, width = int(found[1]) // 2, model.get_input_embeddings().weight.shape[1]
            yield from (inputs(count) for count in (each // width, each) if 0 < count < 300)
    else:
        yield inputs(1)


def guesses(model):
    """The fullest first."""
    config, takes = model.config, inspect.signature(model.forward).parameters.keys()
    text = {name: x for name, x in _text(config, LENGTH).items() if name in takes and "input_ids" in takes}
    others = [_text(config, DECODER_LENGTH, part) for part in ("decoder_", "qformer_") if f"{part}input_ids" in takes]
    rest = {name: x for other in others for name, x in other.items() if name in takes}
    if hasattr(config, "canvas_length"):  # Its decoder's mask covers the prompt too.
        rest["decoder_attention_mask"] = torch.nn.functional.pad(_padding(LENGTH), (0, DECODER_LENGTH), value=1)
    own = oddities.INPUTS[config.model_type](config) if config.model_type in oddities.INPUTS else {}
    for media in (*_images(config, takes), *_sounds_and_series(config, takes)):
        if text:
            yield from _with_placeholders(model, media | own, rest, takes)
        yield text | media | rest | own
    if text or own:
        yield text | rest | own


def describe(inputs):
    words = {"input_ids": "text", "pixel_values": "images", "hidden_states": "images", "pixel_values_videos": "video"}
    words |= {"input_values": "audio", "input_features": "audio", "past_values": "series"}
    words |= {"flattened_patches": "images", "latents": "latents", "query_embeds": "queries", "states": "states"}
    return [word for name, word in words.items() if name in inputs]
