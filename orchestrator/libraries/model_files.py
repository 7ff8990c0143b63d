"""The files that accompany a model's weights: its configs, its adapters and its export recipe."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from orchestrator.libraries.hf_names import RECIPE, base_names, check_mergeable
from orchestrator.libraries.twin import make_meta_twin
from orchestrator.libraries.wrappers import is_a, unwrap
from orchestrator.tensors.info import TensorInfo

if TYPE_CHECKING:
    from orchestrator.libraries.peft import Adapters


@dataclass(frozen=True)
class OtherStages:
    """What the ranks that hold other layers of a PEFT model add to its files."""

    tensors: Mapping[tuple[str, str], Tensor] = field(default_factory=dict)  # by file and name
    merge_recipes: Sequence[dict[str, Any]] = ()


class ModelFiles:
    """Holds for as long as `describes` says so. Plain modules have no such files."""

    def __init__(self, module: Any, weights: Sequence[TensorInfo]) -> None:
        self._module = module
        self._signature = self._sign(weights)
        self._base = unwrap(self._module.get_base_model()) if is_peft(module) else module
        self._is_transformer = is_a(self._base, "transformers.modeling_utils", "PreTrainedModel")
        self.adapters: Adapters | None = None
        if is_peft(module) or self._is_transformer:
            self._twin: Any = make_meta_twin(module, weights)
        if is_peft(module):
            from orchestrator.libraries import peft

            self.adapters = peft.Adapters(self._twin, weights)

    def describes(self, weights: Sequence[TensorInfo]) -> bool:
        return bool(self._signature == self._sign(weights))

    def check_mergeable(self) -> None:
        check_mergeable(self._recipe)

    def freeze_configs(self) -> dict[str, Any]:
        if not self._is_transformer:
            return {}
        from orchestrator.libraries.transformers import freeze_configs

        return freeze_configs(self._base)

    def render(
        self,
        configs: Mapping[str, Any],
        gathered: Mapping[str, Tensor],
        prompts: Mapping[str, dict[str, Tensor]],
        others: OtherStages,
    ) -> Iterator[tuple[str, bytes]]:
        """Each file by its name. It reads nothing of the live model."""
        if self._is_transformer:
            from orchestrator.libraries.transformers import config_files

            yield from config_files(self._base_twin, configs)
        if recipe := reduce(_join_recipes, others.merge_recipes, self._recipe):
            yield RECIPE, json.dumps(recipe).encode()
        if self.adapters:
            yield from self.adapters.files(gathered, prompts, others.tensors)

    @property
    def _base_twin(self) -> Any:
        return self._twin.get_base_model() if self.adapters else self._twin

    @cached_property
    def _recipe(self) -> dict[str, Any]:
        recipe = self.adapters.merge_recipe() if self.adapters else {}
        if self._is_transformer and "unmergeable" not in recipe:
            from orchestrator.libraries.transformers import naming_recipe

            tensors = self._twin.state_dict()
            if self.adapters:
                names = base_names(tensors, recipe["active_adapters"])
                tensors = {name: tensors[source] for name, source in names.items()}
            recipe |= naming_recipe(self._base_twin, tensors)
        return recipe

    def _sign(self, weights: Sequence[TensorInfo]) -> Any:
        if not is_peft(self._module):
            return list(weights)
        lora_settings = [
            (dict(layer.scaling), list(layer.merged_adapters))
            for layer in self._module.modules()
            if is_a(layer, "peft.tuners.lora", "LoraLayer")
        ]
        return list(weights), list(self._module.active_adapters), lora_settings


def _join_recipes(recipe: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    if "folds" in recipe and "folds" in other:
        return recipe | {"folds": other["folds"] | recipe["folds"]}
    return other if "folds" in recipe else recipe


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        files = sorted(path for path in Path(scratch).rglob("*") if path.is_file())
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in files}


def is_peft(module: nn.Module) -> bool:
    return is_a(module, "peft.peft_model", "PeftModel")


def learns_prompts(peft_model: Any) -> bool:
    return any(config.is_prompt_learning for config in peft_model.peft_config.values())
