"""Which adapters a PEFT layer has merged, and how it scales them. No state dict says so."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from orchestrator.libraries.wrappers import is_a


def tuner_layers(modules: Iterable[tuple[str, nn.Module]]) -> Iterator[tuple[str, Any]]:
    return (each for each in modules if is_a(each[1], "peft.tuners.tuners_utils", "BaseTunerLayer"))


def scaling_state(layer: Any) -> dict[str, dict[str, Any]]:
    """By adapter: its scaling, and the settings from which PEFT first computed that."""
    names = ("scaling", "lora_alpha", "alpha", "use_rslora")
    tables = {name: table for name in names if type(table := vars(layer).get(name)) is dict}
    return {
        adapter: {name: table[adapter] for name, table in tables.items() if adapter in table}
        for adapter in tables.get("scaling", ())
    }


def merge_state(layer: Any) -> dict[str, Any]:
    # DoRA keeps the norms that it needs in order to unmerge.
    return {"adapters": list(layer.merged_adapters), "caches": vars(layer).get("_caches", {})}


def load_merge_state(layer: Any, state: dict[str, Any] | None) -> None:
    if state or layer.merged_adapters:
        layer.merged_adapters = state["adapters"] if state else []
        if "_caches" in vars(layer):
            layer._caches = state["caches"] if state else {}
