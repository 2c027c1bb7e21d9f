"""Fine-grained fp8 checkpoints: loading them into frozen layers, and saving a model that was frozen as one."""

import contextvars
import functools
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from safetensors import safe_open
from transformers import FineGrainedFP8Config, PreTrainedModel, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, PrefixChange
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from cubind._adapters.torch.tensors import is_dtensor
from cubind._base.errors import InvalidArgument
from cubind._models.fp8_choice import matrix_names
from cubind._models.fp8_layers import SCALES, adopt, convert_linear, freeze, frozen_names, is_plain_linear
from cubind._models.transformers import experts, refusal, rules
from cubind._ops.fp8.casts import BLOCK

_OP = "cubind fp8 for Transformers"
_loading: contextvars.ContextVar[Any] = contextvars.ContextVar("the config of the model being loaded", default=None)


class Quantizer(FineGrainedFP8HfQuantizer):  # type: ignore[misc]
    """Transformers' own names and parallel plans, with cubind's layers. Those keep the model's own gate function."""

    is_trainable = True

    def validate_environment(self, *_: Any, **__: Any) -> None:
        """It needs neither a GPU nor Accelerate."""

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        self._normalize_modules_to_not_convert(model)
        skipped = self.quantization_config.modules_to_not_convert
        self.modules_to_not_convert = self.get_modules_to_not_convert(model, skipped, model._keep_in_fp32_modules)
        layers, scaled = [], _types_of_scales(checkpoint_files or ())
        self._has_byte_scales = "U8" in scaled.values()
        for name, layer in model.named_modules():
            is_listed = should_convert_module(name, self.modules_to_not_convert)
            if matrix_names(layer) and (is_listed or name in scaled):
                layers.append(layer)
            elif name in scaled or (is_listed and _is_quantized_by_stock(name, layer)):
                _refuse(f"{name}, a {type(layer).__name__},")
        convert_layers(model, layers, frozen=True)
        self._shapes = {
            (name, key): getattr(layer, key).shape
            for name, layer in model.named_modules()
            for matrix in frozen_names(layer)
            for key in (matrix, matrix + SCALES)
        }

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        """Transformers only warns of a missing tensor, and under a quantizer 5.17 checks no shape."""
        for (name, key), shape in self._shapes.items():
            layer = model.get_submodule(name)
            loaded = getattr(layer, key)
            if not (loaded.is_meta or getattr(loaded, "_is_hf_initialized", False)):
                raise InvalidArgument(
                    f"{_OP}: the checkpoint has no {name}.{key}; if that layer is not in fp8, name it in the "
                    "modules_to_not_convert of quantization_config"
                )
            if loaded.shape != shape:
                _refuse(f"{name}.{key} of shape {list(loaded.shape)}, in place of {list(shape)},")
            if not key.endswith(SCALES) and _cuts_blocks(key, loaded):
                _refuse(f"a shard of {name}.{key} that holds parts of blocks", "spread it over fewer devices")
            if loaded.is_meta and self._has_byte_scales:  # Accelerate would take each byte for a number.
                _refuse(f"offloading {name}, whose scales are bytes, to disk", "give it a device in device_map")
            if key.endswith(SCALES) and loaded.dtype != torch.float32:
                loaded = (loaded.view(torch.float8_e8m0fnu) if loaded.dtype == torch.uint8 else loaded).float()
                setattr(layer, key, loaded := torch.nn.Parameter(loaded))
            loaded.requires_grad_(False)
        return model


@functools.cache
def watch() -> None:
    """A quantizer is chosen by the checkpoint alone, and never sees which implementations were asked for."""
    find, stock = modeling_utils.get_hf_quantizer, AUTO_QUANTIZER_MAPPING["fp8"]

    @functools.wraps(find)
    def finding(config: Any, *arguments: Any, **more: Any) -> Any:
        token = _loading.set(config)
        try:
            return find(config, *arguments, **more)
        finally:
            _loading.reset(token)

    def choosing(settings: Any, **more: Any) -> Any:
        return (Quantizer if _is_for_us(settings, more.get("pre_quantized", True)) else stock)(settings, **more)

    modeling_utils.get_hf_quantizer, AUTO_QUANTIZER_MAPPING["fp8"] = finding, choosing


def convert_layers(model: torch.nn.Module, layers: Iterable[Any], frozen: bool) -> None:
    """Linear layers and experts of `model`."""
    # A checkpoint that holds the gate's rows apart from the others has scales for each.
    is_split = isinstance(model, PreTrainedModel) and any(
        isinstance(operation, Concatenate) and "gate_up_proj" in conversion.target_patterns[0]
        for conversion in get_model_conversion_mapping(model)
        for operation in getattr(conversion, "operations", ())
    )
    for layer in layers:
        if is_plain_linear(layer):
            convert_linear(layer, frozen)
        else:
            _convert_experts(layer, frozen, is_split)
        if frozen:
            layer._hf_quantized_needs_local_tp = True


def describe(model: Any) -> None:
    """Makes `save_pretrained` write a frozen model as a fine-grained fp8 checkpoint."""
    wide = [
        name
        for name, layer in model.named_modules()
        if not frozen_names(layer) and (matrix_names(layer) or _is_quantized_by_stock(name, layer))
    ]
    model.config.quantization_config = settings = FineGrainedFP8Config(modules_to_not_convert=wide)
    if (conversions := getattr(model, "_weight_conversions", None)) is None:
        defaults = get_model_conversion_mapping(model, add_legacy=False)
        conversions = [conversion for conversion in defaults if not isinstance(conversion, PrefixChange)]
    # Scales are saved in the same parts as their matrices.
    targets = [[target + SCALES for target in conversion.target_patterns] for conversion in conversions]
    known = get_model_conversion_mapping(model, hf_quantizer=Quantizer(settings))
    model._weight_conversions = conversions + [each for each in known if each.target_patterns in targets]


def _convert_experts(layer: Any, frozen: bool, is_split: bool) -> None:
    for name in matrix_names(layer) if frozen and not frozen_names(layer) else ():
        matrix = getattr(layer, name).mT if layer.is_transposed else getattr(layer, name)
        has_halves = is_split and name == "gate_up_proj" and matrix.shape[1] % (2 * BLOCK) != 0
        freeze(layer, name, matrix, 2 if has_halves else 1)
        if has_halves:
            layer.has_split_scales = True
    adopt(layer, experts.Fp8Experts)


def _is_for_us(settings: Any, is_checkpoint: bool) -> bool:
    """What cubind cannot run is left to Transformers, unless cubind's experts were asked for."""
    if (config := _loading.get()) is None or settings.dequantize:
        return False
    parts = config, config.get_text_config(decoder=True)
    wants_experts = any(experts.is_ours(part._experts_implementation) for part in parts)
    if not wants_experts and not any(rules.is_ours(part._attn_implementation) for part in parts):
        return False
    if not is_checkpoint:
        if wants_experts:
            _refuse("quantizing while loading", "load the model as it is, and call cubind.fp8.convert on it")
        return False
    differences = {
        "activation_scheme": settings.activation_scheme != "dynamic",
        "weight_block_size": list(settings.weight_block_size or ()) != [BLOCK, BLOCK],
        "modules_to_convert": settings.modules_to_convert,
        "expert_dtype": any(getattr(each, "expert_dtype", None) == "fp4" for each in (settings, *parts)),
    }
    unknown = [name for name, differs in differences.items() if differs]
    if unknown and wants_experts:
        _refuse(f"a checkpoint whose {unknown[0]} is {getattr(settings, unknown[0], 'fp4')!r:.80}")
    return not unknown


def _cuts_blocks(key: str, matrix: Any) -> bool:
    """Tensor parallelism multiplies each shard by itself. It cuts the gate's rows and the others alike."""
    shard = matrix.to_local() if is_dtensor(matrix) else matrix
    units = 2 * BLOCK if key == "gate_up_proj" else BLOCK, BLOCK
    return any(shard.shape[at] != matrix.shape[at] and shard.shape[at] % units[at] for at in (-2, -1))


def _types_of_scales(files: Iterable[Any]) -> dict[str, str]:
    """By the files' name for their layer. Left wide, such a layer would take bytes for values."""
    types: dict[str, str] = {}
    for file in files:
        if str(file).endswith(".safetensors"):
            with safe_open(file, "pt") as tensors:
                keys = filter(lambda key: key.endswith(SCALES), tensors.keys())
                types |= {key.rpartition(".")[0]: tensors.get_slice(key).get_dtype() for key in keys}
    return types


def _is_quantized_by_stock(name: str, layer: torch.nn.Module) -> bool:
    has_matrices = name.endswith(".experts") and any(matrix.ndim > 1 for matrix in layer.parameters(recurse=False))
    return has_matrices or "GroupedLinear" in type(layer).__name__


def _refuse(what: str, way_out: str | None = None) -> NoReturn:
    stock = "load it without cubind's names, and then call set_attn_implementation"
    refusal.refuse(what, way_out or stock, _OP)
