"""Finds the PEFT adapters of a stored model."""

import re
from collections.abc import Mapping
from math import sqrt
from typing import Any

from orchestrator.errors import CheckpointError, DamageError, format_names, parsing
from orchestrator.formats.containers.safetensors import tensors_in
from orchestrator.formats.source import Model
from orchestrator.libraries.hf_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, RECIPE
from orchestrator.tensors.pieces import Readable

# As a live model names them, with the adapter's name in the middle.
_FACTOR = re.compile(
    r"(.+)\.(lora_A|lora_B|lora_embedding_A|lora_embedding_B|lora_magnitude_vector)\.([^.]+)(\..+)?"
)
_NAMED_FACTOR = re.compile(r".+\.lora_(?:A(?=\.[^.]+\.weight)|embedding_A)\.([^.]+)(?:\.weight)?")
_SAVED_MODULE = re.compile(r"(.+)\.modules_to_save\.[^.]+(\..+)")
_NOT_PLAIN_LORA = {
    "use_dora",
    "lora_bias",
    "trainable_token_indices",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "alpha_pattern",
}


def adapters_of(model: Model) -> dict[str, Mapping[str, Readable]]:
    """Each adapter's tensors, by the name of its file. Empty if this is a full model."""
    if RECIPE not in model.files:  # another tool's
        if not any(name.startswith(("base_model.", "prompt_e")) for name in model.tensors):
            return {}
        if _lora_names(model) and ADAPTER_CONFIG in model.files:
            return {ADAPTER_WEIGHTS: _lora_tensors(model)}
    ready: dict[str, Mapping[str, Readable]] = {
        name: tensors_in(name, read())
        for name, read in model.files.items()
        if name.rpartition("/")[2] == ADAPTER_WEIGHTS
    }
    for file, tensors in ready.items():
        if empty := [name for name, tensor in tensors.items() if tensor.shape == (0,)]:
            raise DamageError(f"{file} holds only placeholders for {format_names(empty)}")
    return ready


def foreign_merge_recipe(model: Model) -> dict[str, Any]:
    """What our own saves record about LoRA, worked out from names and `adapter_config.json`."""
    adapters = _lora_names(model)
    if not adapters:
        is_adapter = any(".lora_" in name for name in model.tensors)
        return {"unmergeable": "this is an adapter without its base model"} if is_adapter else {}
    if ADAPTER_CONFIG not in model.files:
        return {
            "unmergeable": f"the scale is in {ADAPTER_CONFIG}, which is not beside the checkpoint"
        }
    config = model.read_json(ADAPTER_CONFIG)
    if options := [option for option in _NOT_PLAIN_LORA if config.get(option)]:
        return {"unmergeable": f"LoRA with {format_names(options)} is not supported"}
    folds = {}
    with parsing(ADAPTER_CONFIG):
        for name, tensor in model.tensors.items():
            if (match := _FACTOR.fullmatch(name)) and match[2].endswith("_A"):
                if f"{match[1]}.base_layer.weight" not in model.tensors:
                    return {"unmergeable": "the checkpoint leaves out the frozen base weights"}
                rank = tensor.shape[0]
                scale = config["lora_alpha"] / (sqrt(rank) if config.get("use_rslora") else rank)
                is_transposed = "embedding" in match[2] or bool(config.get("fan_in_fan_out"))
                folds[match[1]] = [[match[3], scale, is_transposed]]
    return {"active_adapters": adapters, "folds": folds}


def _lora_names(model: Model) -> list[str]:
    names = {match[1] for name in model.tensors if (match := _NAMED_FACTOR.fullmatch(name))}
    if len(names) > 1 and ADAPTER_CONFIG in model.files:
        raise CheckpointError(
            f"one {ADAPTER_CONFIG} cannot describe the adapters {format_names(names)}"
        )
    return sorted(names)


def _lora_tensors(model: Model) -> dict[str, Readable]:
    """From the checkpoint itself: under ZeRO-3, the adapter file beside it may be empty."""
    trains_biases = model.read_json(ADAPTER_CONFIG).get("bias", "none") != "none"
    tensors = {}
    for name, tensor in model.tensors.items():
        if match := _FACTOR.fullmatch(name):
            suffix = "" if "magnitude" in match[2] else match[4] or ""
            tensors[f"{match[1]}.{match[2]}{suffix}"] = tensor
        elif match := _SAVED_MODULE.fullmatch(name):
            tensors[match[1] + match[2]] = tensor
        elif trains_biases and name.endswith(".bias") and ".original_module." not in name:
            tensors[name] = tensor
    return tensors
