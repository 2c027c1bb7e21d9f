"""The runs of a model that are compared. Each takes the model and its inputs, and gives a list of tensors."""

import functools

import torch


def _without_padding(x, inputs):
    masks = [mask.bool() for name, mask in inputs.items() if name.endswith("attention_mask")]
    if fitting := [mask for mask in masks if x.shape[:2] == mask.shape]:
        return x[fitting[0]]
    if masks and x.ndim > 2 and not any("input_ids" in name for name in inputs.keys() - {"decoder_input_ids"}):
        return x[:, : x.shape[1] // 2]  # Audio, of which the model has fewer frames than the mask.
    return x


def _outputs(model, inputs):
    torch.manual_seed(0)
    result = model(**inputs)
    if isinstance(result, dict):  # The decoder has read the encoder's, and only eager attention gives its weights.
        result = [x for name, x in result.items() if not name.startswith("encoder_") and "attentions" not in name]
    arrays = [x for x in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(x) and x.is_floating_point()]
    arrays = [_without_padding(x, inputs).float() for x in arrays]
    return [torch.where(x.abs() > 1e30, 0, x) for x in arrays if x.numel()]  # Some models mask logits.


padded = torch.no_grad()(_outputs)


def unpadded(model, inputs):
    return padded(model, {name: x for name, x in inputs.items() if not name.endswith("attention_mask")})


def gradients(model, inputs):
    loss = sum((x.flatten() * torch.arange(x.numel(), device=x.device).sin()).sum() for x in _outputs(model, inputs))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return [torch.cat([x.flatten() for x in torch.autograd.grad(loss, weights, materialize_grads=True)])]


def decoding(model, inputs, **options):
    """From prompts with padding on the left alone. The tokens are forced, so that a tie cannot part two runs."""
    inputs = {name: x for name, x in inputs.items() if not name.startswith("decoder_")}
    if "attention_mask" in inputs and not model.config.is_encoder_decoder:
        inputs["attention_mask"] = inputs["attention_mask"].cummax(1).values
    options |= {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "use_cache": True, "disable_compile": True}
    options |= {"pad_token_id": 0, "decoder_start_token_id": 3, "prefix_allowed_tokens_fn": lambda row, ids: [20 + row]}
    torch.manual_seed(0)
    result = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    return [torch.stack(result.logits).float().nan_to_num(torch.nan, neginf=0).clamp(min=-1e4)]


CHECKS = {
    "padded": padded,
    "unpadded": unpadded,
    "gradients": gradients,
    "decoding": decoding,
    "static cache": functools.partial(decoding, cache_implementation="static"),
}


def distance(ours, theirs):
    """The largest relative error of any tensor."""
    pairs = zip(ours, theirs, strict=True)
    return max(float(((a - b).norm() / b.norm().clamp(min=1e-6)).nan_to_num(torch.inf)) for a, b in pairs)
