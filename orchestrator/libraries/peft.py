"""What PEFT says about a model's adapters: what their files hold, and how they merge and load.

PEFT is always asked about a meta-device copy of the model.
"""

import copy
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import safetensors.torch
import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora import layer as lora
from peft.tuners.lora import variants
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor

from orchestrator.libraries import bitsandbytes, files_written_by
from orchestrator.libraries.hf_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PREFIX,
    PROMPT_ENCODER,
    adapter_path,
)
from orchestrator.libraries.meta_copy import put
from orchestrator.libraries.owners import base_of, is_peft_model, tuner_layers
from orchestrator.libraries.recipe import Fold, Recipe
from orchestrator.tensors.devices import to_host
from orchestrator.tensors.info import TRAINABLE, TensorInfo
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.tracing import trace

_LAYERS = (lora.Linear, lora.Embedding, lora.Conv1d, lora.Conv2d, lora.Conv3d, lora.ParamWrapper)
_COMPUTING = re.compile(r".*(alpha|scal|rslora|token_indices|invocation_tokens|prng_key|seed).*")
_INIT = "init_lora_weights"
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Adapters:
    """Tells which weights go into a model's adapter files, and makes those files."""

    def __init__(self, model: Any, weights: Sequence[TensorInfo], has_grown: bool = False) -> None:
        self._model = model
        self._weights = weights
        self._configs = _detach_configs(model)
        self._bases = {name: c.base_model_name_or_path for name, c in self._configs.items()}
        self._embeddings: bool | str = has_grown or self._has_resized_vocabulary() or "auto"
        # Without a base model's name, PEFT does not ask the Hub about it on every save.
        for config in self._configs.values():
            config.base_model_name_or_path = None
        self._is_attached = not is_peft_model(model)  # by transformers, which saves only the active
        self._active = list(model.active_adapters() if self._is_attached else model.active_adapters)
        self._folders = {name: name for name in self._configs}
        if self._is_attached:
            self._folders = {name: name for name in self._active} | {self._active[0]: "default"}
        self.prompted = [name for name, c in self._configs.items() if c.is_prompt_learning]
        self._placeholders = model.state_dict(keep_vars=True)
        self.verbatim: dict[str, tuple[str, str]] = {}  # by key: a file, and the name in it
        self.places: dict[str, tuple[str, str]] = {}  # as `verbatim`, even if the bytes differ
        # Of each file that holds only weights as they are: the weight under each of its names.
        self.contents: dict[str, dict[str, str]] = {}
        self.needed = self._find_needed()

    @torch.enable_grad()  # as in PEFT: without it, an LSTM takes a kernel that rounds differently
    def run_prompt_encoders(
        self, gathered: Mapping[str, Tensor], device: torch.device
    ) -> dict[str, dict[str, Tensor]]:
        """Compute the prompts on the copy, in eval mode, so the RNG and ZeRO's trace stay put.

        A rank that has gathered only the encoders' weights runs them too, but returns nothing.
        """
        for info in self._weights:
            if info.name.startswith(PROMPT_ENCODER):
                put(self._model, info, gathered[info.key].to(device))
        with torch.autocast(device.type, enabled=False):
            if self.needed <= gathered.keys():
                return {name: self._tensors(name, gathered) for name in self.prompted}
            for name in self.prompted:
                self._model.get_prompt_embedding_to_save(name)
        return {}

    def files(
        self,
        gathered: Mapping[str, Tensor],
        prompts: Mapping[str, dict[str, Tensor]],
        elsewhere: Mapping[tuple[str, str], Tensor],
    ) -> Iterator[tuple[str, bytes]]:
        """Yield each file. `elsewhere` has the tensors of other ranks' layers, by `places`."""
        for name, folder in self._folders.items():
            file = adapter_path(folder, ADAPTER_WEIGHTS)
            tensors = {key: tensor for (of, key), tensor in elsewhere.items() if of == file}
            tensors |= prompts.get(name) or self._tensors(name, gathered)
            yield file, safetensors.torch.save(tensors, {"format": "pt"})
            yield adapter_path(folder, ADAPTER_CONFIG), self._config_file(name)
        yield from self._model_card.items()

    @cached_property
    def merge_recipe(self) -> Recipe:
        return describe_merge(self._model, self._active)

    @cached_property
    def _model_card(self) -> dict[str, bytes]:
        with suppress(OSError):  # no temporary folder, which is no reason to fail a save
            if not self._is_attached:
                return files_written_by(self._model.create_or_update_model_card)
        return {}

    def _tensors(self, adapter: str, gathered: Mapping[str, Tensor]) -> dict[str, Tensor]:
        state = dict(self._placeholders)
        for info in self._weights:
            if info.key in self.needed:
                state |= dict.fromkeys((info.name, *info.aliases), gathered[info.key])
        # A placeholder that slipped through has no values to copy, and fails here.
        return {name: to_host(tensor) for name, tensor in self._ask_peft(adapter, state).items()}

    def _ask_peft(self, adapter: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
        found = get_peft_model_state_dict(self._model, state, adapter, False, self._embeddings)
        return {(PREFIX if self._is_attached else "") + name: t for name, t in found.items()}

    def _find_needed(self) -> set[str]:
        """Return the keys of the weights that go into, or lead to, an adapter's file."""
        used: dict[int, tuple[Tensor, str, str]] = {}
        names = {id(tensor): name for name, tensor in self._placeholders.items()}
        for adapter, folder in self._folders.items():
            config, file = self._configs[adapter], adapter_path(folder, ADAPTER_WEIGHTS)
            mode, config.inference_mode = config.inference_mode, True  # no forward yet
            # Some methods compute on their weights, which placeholders cannot follow.
            with (
                warnings.catch_warnings(action="ignore"),
                suppress(NotImplementedError, RuntimeError),
            ):
                found = self._ask_peft(adapter, dict(self._placeholders))
                used |= {id(tensor): (tensor, file, name) for name, tensor in found.items()}
                if not config.is_prompt_learning and all(id(t) in names for t in found.values()):
                    self.contents[file] = {name: names[id(t)] for name, t in found.items()}
            config.inference_mode = mode
        for info in self._weights:
            place = used.get(id(self._placeholders[info.name]))
            is_as_stored = info.role == TRAINABLE and info.dtype == info.live_dtype
            if place:
                self.places[info.key] = place[1:]
            if place and is_as_stored and not self.prompted:
                self.verbatim[info.key] = place[1:]
        return {
            info.key
            for info in self._weights
            if id(self._placeholders[info.name]) in used
            or self._configs.keys() & info.name.split(".")
        }

    def _has_resized_vocabulary(self) -> bool:
        config: Any = getattr(self._model, "config", None)
        base = next(iter(self._bases.values()))
        if not base or not getattr(config, "vocab_size", None):
            return False
        try:
            original = type(config).from_pretrained(base, local_files_only=True)
        except (OSError, ValueError):
            return False
        return bool(original.vocab_size != config.vocab_size)

    def _config_file(self, adapter: str) -> bytes:
        config, base = self._configs[adapter], base_of(self._model)
        fields = config.to_dict() | {"base_model_name_or_path": self._bases[adapter]}
        if not self._is_attached:
            fields["inference_mode"] = True
            fields["base_model_name_or_path"] = (
                self._bases[adapter] or vars(base).get("name_or_path") or None
            )
        if not self._is_attached and config.task_type is None:
            kind = type(base)
            fields["auto_mapping"] = {
                "base_model_class": kind.__name__,
                "parent_library": kind.__module__,
            }
        return json.dumps(fields, indent=2, sort_keys=True, default=sorted).encode()


def describe_merge(model: Any, active: list[str]) -> Recipe:
    """Read from PEFT's layers what `export.merge` needs in order to fold the adapters in."""
    for config in (model.peft_config[name] for name in active):
        if config.peft_type not in ("LORA", "TRAINABLE_TOKENS"):
            return Recipe(unmergeable=f"{config.peft_type.value} is not LoRA")
        if getattr(config, "layer_replication", None):
            return Recipe(unmergeable="LoRA with layer_replication is not supported")
    folds: dict[str, list[Fold]] = {}
    for name, layer in tuner_layers(model.named_modules()):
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


def load_adapter(model: Any, adapter: str, stored: Mapping[str, Readable]) -> dict[str, Readable]:
    """Give an adapter file's tensors the model's names. The copy `model` cannot be used again."""
    return trace(partial(_as_loaded, _recording(model), adapter), stored)


def required_names(model: Any, adapter: str) -> set[str]:
    """Return the names that an adapter's file must fill. The copy `model` cannot be used again."""
    model, state = _recording(model), model.state_dict()
    if model.peft_config[adapter].is_prompt_learning:
        return {name for name in state if name.startswith(f"{PROMPT_ENCODER}{adapter}.")}
    saved = get_peft_model_state_dict(model, state, adapter, save_embedding_layers=False)
    return set(_as_loaded(model, adapter, saved))


def other_settings(config: Any, saved: Mapping[str, Any]) -> list[str]:
    """Describe the differences in settings that change what the same weights compute."""
    return [
        f"{name} ({saved[name]} saved, {value} here)"
        for name, value in config.to_dict().items()
        if _COMPUTING.fullmatch(name)
        or (name == _INIT and changes_the_base(value, saved.get(name)))
        if name in saved and saved[name] != json.loads(json.dumps(value))
    ]


def changes_the_base(*initialisations: object) -> bool:
    return any(str(each).lower().startswith(_CHANGES_THE_BASE) for each in initialisations)


def _detach_configs(model: Any) -> dict[str, Any]:
    """Give the copy PEFT configs of its own, so that a change does not reach the live model."""
    configs: dict[str, Any] = copy.deepcopy(model.peft_config)
    for module in model.modules():
        for attribute in vars(module).keys() & {"peft_config", "_peft_config"}:
            vars(module)[attribute] = configs
    return configs


def _recording(model: Any) -> Any:
    """Have each module's `load_state_dict` only note what it is given, in `model._taken`."""
    _detach_configs(model)
    model._taken = {}
    for prefix, module in model.named_modules():
        vars(module)["load_state_dict"] = partial(_note, model._taken, prefix and f"{prefix}.")
    return model


def _note(taken: dict[str, Tensor], prefix: str, state: Mapping[str, Tensor], **_: Any) -> None:
    taken.update({prefix + name: tensor for name, tensor in state.items()})


def _as_loaded(model: Any, adapter: str, given: dict[str, Tensor]) -> dict[str, Tensor]:
    if not is_peft_model(model):
        given = {name.removeprefix(PREFIX): tensor for name, tensor in given.items()}
    model._taken.clear()
    with warnings.catch_warnings(action="ignore"):
        set_peft_model_state_dict(model, given, adapter)
    # A prompt is offered to the whole model first, and then to its encoder.
    wanted = model.state_dict()
    placed = {id(tensor) for name, tensor in model._taken.items() if name in wanted}
    return {n: t for n, t in model._taken.items() if n in wanted or id(t) not in placed}
