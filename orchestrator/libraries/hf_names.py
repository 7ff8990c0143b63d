"""The files of a Hugging Face folder, and how PEFT renames the weights that it wraps."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from orchestrator.errors import CheckpointError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
RECIPE = "export_recipe.json"

PREFIX = "base_model.model."
_ADAPTER_PART = re.compile(r"\.lora_\w+\.")
_SAVED_MODULE = re.compile(r"(.+)\.modules_to_save\.([^.]+)\.(.+)")


def base_names(names: Iterable[str], active: list[str]) -> dict[str, str]:
    """For each name of the base model, the weight that stands for it under `active` adapters."""
    sources: dict[str, str] = {}
    for source in names:
        name = source.removeprefix(PREFIX).replace(".base_layer.", ".")
        if saved := _SAVED_MODULE.fullmatch(name):
            if saved[2] in active:
                sources[f"{saved[1]}.{saved[3]}"] = source
        elif not _ADAPTER_PART.search(name):
            sources.setdefault(name.replace(".original_module.", "."), source)
    return sources


def check_mergeable(recipe: Mapping[str, Any]) -> None:
    if "folds" not in recipe:
        reason = recipe.get("unmergeable", "this model has no LoRA adapter")
        raise CheckpointError(f"cannot merge: {reason}. Export it without merging.")
