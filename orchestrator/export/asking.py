"""Another tool's checkpoint has no recipe, so its model's library is asked for one.

That takes torch and some seconds. This file decides whether it is needed, and imports it only then.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.errors import CheckpointError, DamageError, describe, format_names
from orchestrator.export.adapters import adapter_configs
from orchestrator.export.layout import ExportOptions, read_recipe
from orchestrator.formats.foreign.huggingface import describe_absent
from orchestrator.formats.source import Model, Source
from orchestrator.libraries.hf_names import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    base_names,
    has_custom_code,
)
from orchestrator.libraries.recipe import NARROW, RECIPE


@dataclass(frozen=True)
class Answer:
    files: Mapping[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def apply(self, model: Model) -> Model:
        given = {name: data.__bytes__ for name, data in self.files.items()}
        if GENERATION_CONFIG in model.files:  # it holds the user's settings
            given.pop(GENERATION_CONFIG, None)
        return replace(model, files={**model.files, **given})


def ask(model: Model, options: ExportOptions, must_fit: bool = False) -> Answer:
    """With `must_fit`, tensors that do not fit the config are an error."""
    configs = {} if RECIPE in model.files else adapter_configs(model)
    if options.merge and len(configs) > 1 and ADAPTER_CONFIG not in model.files:
        raise CheckpointError(
            f"the checkpoint does not say which of the adapters {format_names(configs)} was "
            "active. Consolidate it without merging, then merge one adapter's folder with --base."
        )
    is_known = RECIPE in model.files or model.file_name is not None
    lacks_dtypes = options.dtype in NARROW and read_recipe(model).uncast is None
    config = model.read_json(CONFIG) if CONFIG in model.files else {}
    names_a_model = not config.keys().isdisjoint({"model_type", "_class_name"})
    if not (must_fit or configs or (names_a_model and (lacks_dtypes or not is_known))):
        return Answer()
    try:
        from orchestrator.libraries.rebuilding import offline

        with offline():
            return (
                _ask_about_adapters(model, configs, options) if configs else _ask(model, must_fit)
            )
    except ImportError as error:
        reason = f'{describe(error)}; in your clone, run: pip install ".[hf]"'
        if must_fit:
            raise CheckpointError(f"cannot use --config: {reason}") from None
    except DamageError:
        raise
    except CheckpointError as error:
        if must_fit and not has_custom_code(config):
            raise CheckpointError(f"cannot use --config: {error}") from None
        reason = str(error)
    effect = "Names and ties are as stored, and shapes are unchecked"
    if configs:
        effect = "The adapter goes by its tensors' names, which do not show grown embeddings"
    return Answer(notes=[f"no answer from the model's library: {reason}. {effect}."])


def check_complete(source: Source) -> None:
    """An index may list a tied tensor that no file holds, and no other."""
    if source.missing_index:
        raise DamageError(f"{source.missing_index} is missing, and one shard is not the model")
    for model in list(source.models.values())[:1] if source.absent else ():
        filled: Collection[str] = ()
        with suppress(ImportError, KeyError, CheckpointError):
            from orchestrator.libraries.rebuilding import offline, rebuild

            with offline():
                filled = rebuild(model.files[CONFIG](), model.tensors, may_be_on_disk=True).sources
        if lost := {name: file for name, file in source.absent.items() if name not in filled}:
            raise describe_absent(lost)


def _ask(model: Model, must_fit: bool) -> Answer:
    from orchestrator.libraries.rebuilding import rebuild

    own, tensors = read_recipe(model), model.tensors
    if own.active_adapters:
        tensors = {n: tensors[s] for n, s in base_names(tensors, own.active_adapters).items()}
    rebuilt = rebuild(model.files[CONFIG](), tensors, may_be_on_disk=bool(model.file_name))
    rebuilt.check_fits()
    recipe, extra = rebuilt.recipe(tensors), format_names(rebuilt.extra)
    notes = [f"the model of {CONFIG} does not have {extra}"] if rebuilt.extra else []
    if RECIPE in model.files or (model.file_name and not must_fit):
        return Answer({RECIPE: replace(own, uncast=recipe.uncast).encode()}, notes)
    return Answer(rebuilt.small_files() | {RECIPE: recipe.encode()}, notes)


def _ask_about_adapters(
    model: Model, configs: Mapping[str, dict[str, Any]], options: ExportOptions
) -> Answer:
    from orchestrator.libraries.peft_rebuilding import describe_adapters
    from orchestrator.libraries.rebuilding import base_config, rebuild

    active, config = next(iter(configs.items()))
    base = config.get("base_model_name_or_path")
    config_file = model.files[CONFIG]() if CONFIG in model.files else base_config(base)
    if not config_file:
        raise CheckpointError(
            f"the base model's {CONFIG} is not here; name its folder with --config"
        )
    tensors = {n: model.tensors[s] for n, s in base_names(model.tensors, [active]).items()}
    rebuilt = rebuild(config_file, tensors, may_be_on_disk=False)
    has_others = options.merge and len(configs) > 1
    notes = [f"merged {active!r} alone, which is the adapter that PEFT loads from this folder"]
    return Answer(describe_adapters(rebuilt, model.tensors, configs), notes if has_others else [])
