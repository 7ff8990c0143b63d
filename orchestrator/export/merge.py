"""Folds LoRA into the base model's weights."""

from collections.abc import Mapping
from typing import Any

from orchestrator.errors import CheckpointError, parsing
from orchestrator.export.derived import PlusProduct, transposed
from orchestrator.formats.source import Model
from orchestrator.libraries.hf_names import PREFIX, RECIPE, base_names, check_mergeable
from orchestrator.tensors import dtypes
from orchestrator.tensors.pieces import Readable


def merge_lora(
    model: Model, recipe: Mapping[str, Any]
) -> tuple[dict[str, Readable], dict[str, str]]:
    """The merged tensors under the base model's names, and the name that each had in PEFT."""
    check_mergeable(recipe)
    with parsing(RECIPE):
        sources = base_names(model.tensors, recipe["active_adapters"])
        tensors = {name: model.tensors[source] for name, source in sources.items()}
        for layer, folds in recipe["folds"].items():
            name = f"{layer.removeprefix(PREFIX)}.weight"
            for adapter, scale, is_transposed in folds:
                down, up = (_factor(model, layer, side, adapter) for side in "AB")
                left, right = (transposed(down), transposed(up)) if is_transposed else (up, down)
                base = tensors[name]
                if (
                    left.shape[0],
                    right.shape[1],
                ) != base.shape or base.dtype not in dtypes.CASTABLE:
                    raise CheckpointError(f"cannot merge: the adapter does not fit {name!r}")
                tensors[name] = PlusProduct(base, left, right, float(scale))
    return tensors, sources


def _factor(model: Model, layer: str, side: str, adapter: str) -> Readable:
    linear = model.tensors.get(f"{layer}.lora_{side}.{adapter}.weight")
    return linear or model.tensors[f"{layer}.lora_embedding_{side}.{adapter}"]
