"""Finds the PEFT adapters of a stored model.

Where PEFT has not been asked, because the base model cannot be rebuilt, LoRA goes by its names.
"""

import re
from collections.abc import Mapping
from math import sqrt
from typing import Any

from orchestrator.errors import CheckpointError, DamageError, format_names, parsing
from orchestrator.formats.containers.safetensors import tensors_in
from orchestrator.formats.source import Model, WeightSet
from orchestrator.libraries.hf_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PREFIX, adapter_path
from orchestrator.libraries.recipe import RECIPE, Fold, Recipe
from orchestrator.tensors.pieces import Readable

# As a live model names them, with the adapter's name in the middle.
_FACTOR = re.compile(r"(.+)\.(lora_\w+|trainable_tokens_delta)\.([^.]+)(\..+)?")
_DOWN = re.compile(r"(.+)\.lora_(?:A(?=\.[^.]+\.weight)|(embedding)_A)\.([^.]+)(?:\.weight)?")
_SAVED_MODULE = re.compile(r"(.+)\.modules_to_save\.([^.]+)(\..+)")
_TRAINED_BIASES = {"all": (".bias",), "lora_only": (".base_layer.bias",)}
_NEEDS_PEFT = {
    "trainable_token_indices",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
}


def adapter_configs(model: Model) -> dict[str, dict[str, Any]]:
    """Return each adapter's config by its name, for another tool's state dict with adapters."""
    parts = {part for name in model.tensors for part in name.split(".")}
    folders = [n.partition("/")[0] for n in model.files if n.endswith(f"/{ADAPTER_CONFIG}")]
    paths = {name: f"{name}/{ADAPTER_CONFIG}" for name in folders if name in parts}
    if ADAPTER_CONFIG in model.files:
        loras = {match[3] for name in model.tensors if (match := _DOWN.fullmatch(name))}
        others = (loras or parts & {"default"}) - paths.keys()
        if len(others) > 1:
            raise CheckpointError(
                f"one {ADAPTER_CONFIG} cannot describe the adapters {format_names(others)}"
            )
        paths = dict.fromkeys(others, ADAPTER_CONFIG) | paths
    return {name: model.read_json(path) for name, path in paths.items()}


def adapters_of(model: Model, recipe: Recipe) -> dict[str, WeightSet]:
    """Return each adapter's tensors by the path of its file. A full model has none."""
    beside = {path: read for path, read in model.parts.items() if path.endswith(ADAPTER_WEIGHTS)}
    ready = {
        path: WeightSet(tensors_in(path, read()))
        for path, read in model.files.items()
        if path.rpartition("/")[2] == ADAPTER_WEIGHTS
    }
    with parsing(RECIPE):
        for path, names in (recipe.adapters or ({} if ready else _by_names(model))).items():
            tensors = {name: model.tensors[source] for name, source in names.items()}
            ready[path] = WeightSet(tensors)
    ready = {_beside_its_config(model, path): weights for path, weights in ready.items()}
    for path in ready.keys() & beside.keys():
        ready[path] = WeightSet({**_embeddings_in(beside[path](), model), **ready[path].tensors})
    if model.file_name == ADAPTER_WEIGHTS:
        ready[ADAPTER_WEIGHTS] = WeightSet(model.tensors, model.metadata)
        beside = dict(model.parts)
    if ready or any(name.startswith(("base_model.", "prompt_e")) for name in model.tensors):
        ready |= {path: read() for path, read in beside.items() if path not in ready}
    for path, weights in ready.items():
        if empty := [name for name, tensor in weights.tensors.items() if tensor.shape == (0,)]:
            raise DamageError(f"{path} holds only placeholders for {format_names(empty)}")
    return ready


def merge_recipe_by_names(model: Model) -> Recipe:
    downs = [match for name in model.tensors if (match := _DOWN.fullmatch(name))]
    if not downs:
        if ADAPTER_WEIGHTS in model.parts:
            return Recipe(
                unmergeable=(
                    "the folder has a full model and a separate adapter; merge them with PEFT"
                )
            )
        if not any(".lora_" in name for name in model.tensors):
            return Recipe()
        return Recipe(
            unmergeable="this is an adapter without its base model (give that with --base)"
        )
    if not (configs := adapter_configs(model)):
        return Recipe(
            unmergeable=f"the scale is in {ADAPTER_CONFIG}, which is not beside the checkpoint"
        )
    adapter, config = next(iter(configs.items()))
    options = [option for option in _NEEDS_PEFT if config.get(option)]
    if options or config.get("peft_type", "LORA") != "LORA":
        what = format_names(options) or config["peft_type"]
        return Recipe(
            unmergeable=f"{what} needs the base model's config; pass its folder with --config"
        )
    folds, is_conv1d, squares, is_mixed = {}, bool(config.get("fan_in_fan_out")), [], False
    with parsing(ADAPTER_CONFIG):
        for name, layer, is_embedding, _ in ((m[0], *m.groups()) for m in downs if m[3] == adapter):
            if not (base := model.tensors.get(f"{layer}.base_layer.weight")):
                return Recipe(unmergeable="the checkpoint leaves out the frozen base weights")
            rank, inputs, *_ = model.tensors[name].shape
            is_transposed = bool(is_embedding) or base.shape[1] != inputs
            if not is_embedding and base.shape == (inputs, inputs):
                is_transposed = is_conv1d
                squares.append(layer)
            is_mixed |= not is_embedding and len(base.shape) == 2 and is_transposed != is_conv1d
            alpha = setting_for(layer, config, "lora_alpha", "alpha_pattern")
            scale = alpha / (sqrt(rank) if config.get("use_rslora") else rank)
            folds[layer] = [Fold(adapter, scale, is_transposed)]
    if squares and is_mixed:
        return Recipe(
            unmergeable=f"it has both Linear and Conv1D layers, and only the base model's config "
            f"(--config) tells which {squares[0]!r} is"
        )
    return Recipe(active_adapters=[adapter], folds=folds)


def setting_for(layer: str, config: Mapping[str, Any], key: str, patterns: str) -> float:
    """Return a layer's rank or alpha, from the first of the config's `patterns` that matches."""
    name, values = layer.removeprefix(PREFIX), (config.get(patterns) or {}).items()
    own = (value for pattern, value in values if re.fullmatch(rf"(.*\.)?({pattern})", name))
    return float(next(own, config[key]))


def _by_names(model: Model) -> dict[str, dict[str, str]]:
    """Find each LoRA among the model's own tensors. Under ZeRO-3, its own file may be empty."""
    files: dict[str, dict[str, str]] = {}
    for adapter, config in ({} if RECIPE in model.files else adapter_configs(model)).items():
        if config.get("peft_type", "LORA") != "LORA":
            continue
        names = files[adapter_path(adapter, ADAPTER_WEIGHTS)] = {}
        biases = _TRAINED_BIASES.get(str(config.get("bias")), ())
        for source in model.tensors:
            name = PREFIX + source.removeprefix(PREFIX)
            if (match := _FACTOR.fullmatch(name)) and match[3] == adapter:
                suffix = "" if "magnitude" in match[2] else match[4] or ""
                names[f"{match[1]}.{match[2]}{suffix}"] = source
            elif (match := _SAVED_MODULE.fullmatch(name)) and match[2] == adapter:
                names[match[1] + match[3]] = source
            elif name.endswith(biases) and ".original_module." not in name:
                names[name] = source
    return files


def _beside_its_config(model: Model, path: str) -> str:
    """Return the path of an adapter's weights. Even a named adapter may lie at the top."""
    return path if path.replace(ADAPTER_WEIGHTS, ADAPTER_CONFIG) in model.files else ADAPTER_WEIGHTS


def _embeddings_in(saved: WeightSet, model: Model) -> dict[str, Readable]:
    """Return the base weights that had changed, as shown by the file that PEFT wrote then."""
    return {
        name: model.tensors.get(name) or model.tensors.get(name.removeprefix(PREFIX)) or tensor
        for name, tensor in saved.tensors.items()
        if ".lora_" not in name
    }
