"""Holds a model's adapters against the saved ones, in what no state dict says: their scaling."""

from typing import Any

from orchestrator.errors import format_list
from orchestrator.formats.source import Model
from orchestrator.libraries.hf_names import ADAPTER_CONFIG, adapter_path
from orchestrator.libraries.owners import has_adapters, is_peft_model, scaling_state, tuner_layers
from orchestrator.restore.documents import StoredDocuments
from orchestrator.restore.mismatches import Mismatches
from orchestrator.state.module import ModuleState


def match_scaling(
    live: ModuleState, saved: Model, stored: StoredDocuments, model: str, mismatches: Mismatches
) -> list[tuple[Any, dict[str, Any]]]:
    """Layers, each with the scaling to give its adapters, as `set_scale` may have left it.

    Another config is a conflict, since its exports would not compute what the model does.
    """
    others = _other_configs(live.engine.module, saved)
    by_layer: dict[str, Any] = {}
    if (name := f"scaling/{model}") in stored.names:
        for rank in reversed(stored.versions(name)):
            by_layer |= stored.read(name, rank)
    found = []
    for prefix, layer in tuner_layers(live.modules):
        here, there = scaling_state(layer), by_layer.get(prefix, {})
        for adapter in here.keys() & there.keys():
            old, new = there[adapter], here[adapter]
            differing = [k for k in old.keys() & new.keys() - {"scaling"} if old[k] != new[k]]
            if differing:
                others.setdefault(
                    adapter, [f"{k} ({old[k]} saved, {new[k]} here)" for k in differing]
                )
            elif adapter not in others:
                found.append((layer, {adapter: old["scaling"]}))
    for adapter, settings in others.items():
        mismatches.conflicts.add(
            f"the adapter {adapter!r} differs in {format_list(settings)} (configure it as it was)"
        )
    return found


def _other_configs(module: Any, saved: Model) -> dict[str, list[str]]:
    if not has_adapters(module):
        return {}
    from orchestrator.libraries.peft import other_settings

    others = {}
    for adapter, config in module.peft_config.items():
        # transformers puts the active adapter at the top, whatever its name.
        is_alone = not is_peft_model(module) and len(module.peft_config) == 1
        path = ADAPTER_CONFIG if is_alone else adapter_path(adapter, ADAPTER_CONFIG)
        if path in saved.files and (is_alone or is_peft_model(module)):
            # The base is restored too, so it does not matter how the adapter was initialised.
            fields = {k: v for k, v in saved.read_json(path).items() if k != "init_lora_weights"}
            others[adapter] = other_settings(config, fields)
    return {adapter: settings for adapter, settings in others.items() if settings}
