"""PEFT adapters. PEFT itself decides what a file holds, from an unsharded twin of the model."""

import copy
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import safetensors.torch
import torch
from peft import get_peft_model_state_dict
from peft.tuners import lora
from torch import Tensor

from orchestrator.libraries.hf_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from orchestrator.libraries.twin import put
from orchestrator.tensors.devices import to_host
from orchestrator.tensors.info import TRAINABLE, TensorInfo


class Adapters:
    def __init__(self, twin: Any, weights: Sequence[TensorInfo]) -> None:
        self._twin = twin
        self._weights = weights
        self._configs = {name: copy.deepcopy(config) for name, config in twin.peft_config.items()}
        self._embeddings: bool | str = self._has_resized_vocabulary() or "auto"
        # Without a base model's name, PEFT does not ask the Hub about it on every save.
        unnamed = {name: copy.deepcopy(config) for name, config in self._configs.items()}
        for config in unnamed.values():
            config.base_model_name_or_path = None
        for module in (twin, twin.base_model):
            for attribute in vars(module).keys() & {"peft_config", "_peft_config"}:
                vars(module)[attribute] = unnamed
        self.prompted = [name for name, config in unnamed.items() if config.is_prompt_learning]
        self._placeholders = twin.state_dict(keep_vars=True)
        self.verbatim: dict[str, tuple[str, str]] = {}  # by key: a file, and the name in it
        self.places: dict[str, tuple[str, str]] = {}  # likewise, also where the bytes differ
        self.needed = self._find_needed()

    @torch.enable_grad()  # as in PEFT: without it, an LSTM takes a kernel that rounds differently
    def run_prompt_encoders(
        self, gathered: Mapping[str, Tensor], device: torch.device
    ) -> dict[str, dict[str, Tensor]]:
        """In eval mode and on the twin, so that neither the RNG nor ZeRO's trace is disturbed."""
        for info in self._weights:
            if info.name.startswith("prompt_encoder."):
                put(self._twin, info, gathered[info.key].to(device))
        with torch.autocast(device.type, enabled=False):
            return {name: self._tensors(name, gathered) for name in self.prompted}

    def files(
        self,
        gathered: Mapping[str, Tensor],
        prompts: Mapping[str, dict[str, Tensor]],
        elsewhere: Mapping[tuple[str, str], Tensor],
    ) -> Iterator[tuple[str, bytes]]:
        """`elsewhere` are the tensors of other ranks' layers, by their `places`."""
        for name in self._configs:
            file = _file(name, ADAPTER_WEIGHTS)
            tensors = {key: tensor for (of, key), tensor in elsewhere.items() if of == file}
            tensors |= prompts.get(name) or self._tensors(name, gathered)
            yield file, safetensors.torch.save(tensors, {"format": "pt"})
            yield _file(name, ADAPTER_CONFIG), self._config_file(name)

    def merge_recipe(self) -> dict[str, Any]:
        """What `export.merge` needs in order to fold the active adapters in."""
        active = list(self._twin.active_adapters)
        for config in (self._configs[name] for name in active):
            if config.peft_type != "LORA":
                return {"unmergeable": f"{config.peft_type.value} is not LoRA"}
            for option in ("lora_bias", "trainable_token_indices", "layer_replication"):
                if getattr(config, option, None):
                    return {"unmergeable": f"LoRA with {option} is not supported"}
        folds: dict[str, list[Any]] = {}
        for name, layer in self._twin.named_modules():
            if not isinstance(layer, lora.LoraLayer):
                continue
            for adapter in active:
                if adapter not in layer.scaling or adapter in layer.merged_adapters:
                    continue
                variant = layer.lora_variant.get(adapter)
                if variant or type(layer) not in (lora.Linear, lora.Embedding):
                    kind = type(variant or layer).__name__
                    return {"unmergeable": f"{name!r} is a {kind}, not plain linear LoRA"}
                transposed = isinstance(layer, lora.Embedding) or layer.fan_in_fan_out
                folds.setdefault(name, []).append([adapter, layer.scaling[adapter], transposed])
        return {"active_adapters": active, "folds": folds}

    def _tensors(self, adapter: str, gathered: Mapping[str, Tensor]) -> dict[str, Tensor]:
        state = dict(self._placeholders)
        for info in self._weights:
            if info.key in self.needed:
                state |= dict.fromkeys((info.name, *info.aliases), gathered[info.key])
        # A placeholder that slipped through has no values to copy, and fails here.
        return {name: to_host(tensor) for name, tensor in self._ask_peft(adapter, state).items()}

    def _ask_peft(self, adapter: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return dict(get_peft_model_state_dict(self._twin, state, adapter, False, self._embeddings))

    def _find_needed(self) -> set[str]:
        """The keys of the weights that go into, or lead to, an adapter's file."""
        used = {}
        for adapter, config in self._twin.peft_config.items():
            mode, config.inference_mode = config.inference_mode, True  # no forward yet
            # Some methods compute on their weights, which placeholders cannot follow.
            with (
                warnings.catch_warnings(action="ignore"),
                suppress(NotImplementedError, RuntimeError),
            ):
                for name, tensor in self._ask_peft(adapter, dict(self._placeholders)).items():
                    used[id(tensor)] = (tensor, _file(adapter, ADAPTER_WEIGHTS), name)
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
        config: Any = getattr(self._twin, "config", None)
        base = next(iter(self._configs.values())).base_model_name_or_path
        if not base or not getattr(config, "vocab_size", None):
            return False
        try:
            original = type(config).from_pretrained(base, local_files_only=True)
        except (OSError, ValueError):
            return False
        return bool(original.vocab_size != config.vocab_size)

    def _config_file(self, adapter: str) -> bytes:
        config, base = self._configs[adapter], self._twin.get_base_model()
        fields = config.to_dict() | {"inference_mode": True}
        if fields["base_model_name_or_path"] is None:
            fields["base_model_name_or_path"] = vars(base).get("name_or_path") or None
        if config.task_type is None:
            kind = type(base)
            fields["auto_mapping"] = {
                "base_model_class": kind.__name__,
                "parent_library": kind.__module__,
            }
        return json.dumps(fields, indent=2, sort_keys=True, default=sorted).encode()


def _file(adapter: str, name: str) -> str:
    return name if adapter == "default" else f"{adapter}/{name}"
