"""Reads from PEFT's layers what `export.merge` needs in order to fold adapters in."""

from typing import Any

from peft.tuners.lora import layer as lora
from peft.tuners.lora import variants
from peft.tuners.trainable_tokens import TrainableTokensLayer

from orchestrator.libraries import bitsandbytes
from orchestrator.libraries.merged_adapters import tuner_layers
from orchestrator.libraries.recipe import Fold, Recipe

_LAYERS = (lora.Linear, lora.Embedding, lora.Conv1d, lora.Conv2d, lora.Conv3d, lora.ParamWrapper)


def describe_merge(twin: Any, active: list[str]) -> Recipe:
    for config in (twin.peft_config[name] for name in active):
        if config.peft_type not in ("LORA", "TRAINABLE_TOKENS"):
            return Recipe(unmergeable=f"{config.peft_type.value} is not LoRA")
        if getattr(config, "layer_replication", None):
            return Recipe(unmergeable="LoRA with layer_replication is not supported")
    folds: dict[str, list[Fold]] = {}
    for name, layer in tuner_layers(twin.named_modules()):
        for adapter in (each for each in active if each not in layer.merged_adapters):
            if isinstance(layer, TrainableTokensLayer):
                if rows := layer.token_indices.get(adapter):
                    folds.setdefault(name, []).append(Fold(adapter, rows=list(rows)))
            elif adapter in getattr(layer, "scaling", ()):
                if kind := _unknown_kind(layer, adapter):
                    is_quantized = bitsandbytes.is_quantized(layer.get_base_layer())
                    hint = " (consolidate can, with the unquantized model as --base)" * is_quantized
                    return Recipe(unmergeable=f"{name!r} is a {kind}, which is not supported{hint}")
                folds.setdefault(name, []).append(_fold(layer, adapter))
    return Recipe(active_adapters=active, folds=folds)


def _unknown_kind(layer: Any, adapter: str) -> str | None:
    if type(layer) not in _LAYERS:
        return type(layer).__name__
    if getattr(layer.get_base_layer(), "groups", 1) > 1:
        return "grouped convolution"
    variant = type(layer.lora_variant.get(adapter))
    is_dora = variant.__module__ == variants.__name__ and variant.__name__.startswith("Dora")
    return None if adapter not in layer.lora_variant or is_dora else variant.__name__


def _fold(layer: Any, adapter: str) -> Fold:
    scale = layer.scaling[adapter]
    is_transposed = isinstance(layer, lora.Embedding) or getattr(layer, "fan_in_fan_out", False)
    if not isinstance(layer, lora.ParamWrapper):
        return Fold(adapter, scale, is_transposed)
    if layer.get_param().ndim == 3:
        is_transposed = not getattr(layer, "_did_swap_in_out_features", False)  # 0.18 never does
    return Fold(adapter, scale, is_transposed, layer.parameter_name)
