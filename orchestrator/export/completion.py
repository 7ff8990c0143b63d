"""Completes a stored model with a recipe from its library, and with frozen weights from `--base`.

Asking a library takes torch and some seconds, so it is imported only when it is needed.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.errors import CheckpointError, DamageError, describe, format_names
from orchestrator.export.adapters import adapter_configs, adapters_of
from orchestrator.export.layout import ExportOptions, read_recipe
from orchestrator.formats.foreign.huggingface import describe_absent
from orchestrator.formats.source import Model, Source
from orchestrator.libraries.hf_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION_CONFIG,
    base_name,
    base_names,
    has_custom_code,
)
from orchestrator.libraries.recipe import NARROW, RECIPE
from orchestrator.tensors import dtypes
from orchestrator.tensors.derived import cast
from orchestrator.tensors.pieces import Readable, digest_of
from orchestrator.util.threads import default_workers, prefetch_map

_INSTALL = 'in your clone, run: pip install ".[hf]"'


@dataclass(frozen=True)
class LibraryAnswer:
    files: Mapping[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def apply(self, model: Model) -> Model:
        given = {name: data.__bytes__ for name, data in self.files.items()}
        if GENERATION_CONFIG in model.files:  # it holds the user's settings
            given.pop(GENERATION_CONFIG, None)
        return replace(model, files={**model.files, **given})


def ask(model: Model, options: ExportOptions, must_fit: bool = False) -> LibraryAnswer:
    """Ask the model's library for a recipe if needed. With `must_fit`, a misfit is an error."""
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
        return LibraryAnswer()
    try:
        from orchestrator.libraries.rebuilding import offline

        with offline():
            if configs:
                return _ask_about_adapters(model, configs, options)
            return _ask(model, must_fit)
    except ImportError as error:
        reason = f"{describe(error)}; {_INSTALL}"
        if must_fit:
            raise CheckpointError(f"cannot use --config: {reason}") from None
    except DamageError:
        raise
    except CheckpointError as error:
        if must_fit and not has_custom_code(config):
            raise CheckpointError(f"cannot use --config: {error}") from None
        reason = str(error)
    effect = (
        "The tensors keep their stored names, tied weights are not detected, and shapes are not "
        "checked"
    )
    if configs:
        effect = (
            "The adapter is found by its tensors' names, so resized embeddings are not detected"
        )
    return LibraryAnswer(
        notes=[f"the model could not be rebuilt from its config: {reason}. {effect}."]
    )


def check_complete(source: Source) -> None:
    """Refuse a source that lacks its index or a listed tensor, unless that tensor is tied."""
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


def _ask(model: Model, must_fit: bool) -> LibraryAnswer:
    from orchestrator.libraries.rebuilding import rebuild

    own, tensors = read_recipe(model), model.tensors
    if own.active_adapters:
        tensors = {n: tensors[s] for n, s in base_names(tensors, own.active_adapters).items()}
    rebuilt = rebuild(model.files[CONFIG](), tensors, may_be_on_disk=bool(model.file_name))
    rebuilt.check_fits()
    recipe, extra = rebuilt.recipe(tensors), format_names(rebuilt.extra)
    notes = [f"the model of {CONFIG} does not have {extra}"] if rebuilt.extra else []
    if RECIPE in model.files or (model.file_name and not must_fit):
        return LibraryAnswer({RECIPE: replace(own, uncast=recipe.uncast).encode()}, notes)
    return LibraryAnswer(rebuilt.small_files() | {RECIPE: recipe.encode()}, notes)


def _ask_about_adapters(
    model: Model, configs: Mapping[str, dict[str, Any]], options: ExportOptions
) -> LibraryAnswer:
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
    note = f"merged {active!r} alone, which is the adapter that PEFT loads from this folder"
    notes = [note] if options.merge and len(configs) > 1 else []
    return LibraryAnswer(describe_adapters(rebuilt, model.tensors, configs), notes)


def onto_base(model: Model, base: Model, is_merged: bool) -> tuple[Model, list[str]]:
    """Return the model completed with the weights of `base`, and notes for the user."""
    adapters = adapters_of(model, recipe := read_recipe(model))
    if adapters and not is_merged:
        raise CheckpointError("an adapter needs no --base, unless you add --merge-adapter")
    if model.omitted and not (adapters and _is_quantized(model)):
        return with_omitted(model, base), []
    if ADAPTER_WEIGHTS not in adapters or not (model.file_name or _is_quantized(model)):
        raise CheckpointError("the checkpoint holds all its weights; leave out --base")
    with _asking():
        from orchestrator.libraries.peft_rebuilding import attach_adapter

        config, saved = model.read_json(ADAPTER_CONFIG), adapters[ADAPTER_WEIGHTS].tensors
        tensors = attach_adapter(_config_of(base), base.tensors, config, saved)
    left_out = {RECIPE, *recipe.base_files, *adapters}
    own = {name: read for name, read in model.files.items() if name not in left_out}
    files = {name: read for name, read in base.files.items() if name != RECIPE} | own
    note = (
        "only the names and shapes of the base were checked, so make sure that the adapter was "
        "trained on it"
    )
    return Model(tensors, files=files), [note]


def _is_quantized(model: Model) -> bool:
    return CONFIG in model.files and "quantization_config" in model.read_json(CONFIG)


def with_omitted(model: Model, base: Model) -> Model:
    offered = base.tensors
    if CONFIG in base.files and _lacking(model.omitted, offered):  # it has other names on disk
        with _asking():
            from orchestrator.libraries.rebuilding import rebuild

            config = (model if CONFIG in model.files else base).files[CONFIG]()
            offered = rebuild(config, offered, may_be_on_disk=True).load(offered)
    if lacking := _lacking(model.omitted, offered):
        raise CheckpointError(f"the base lacks {format_names(lacking)}; is it another model?")

    named = {name: offered[base_name(name)] for name in model.omitted if base_name(name) in offered}
    checks = prefetch_map(
        lambda name: _as_it_was(named[name], model.omitted[name]), named, default_workers()
    )
    found = dict(zip(named, checks, strict=True))
    if others := [base_name(name) for name, tensor in found.items() if tensor is None]:
        raise CheckpointError(
            f"it was trained on a base with other values in {format_names(others)}. To merge into "
            "this base anyway, consolidate the adapter alone, and then merge that folder."
        )
    by_digest = {model.omitted[name]: tensor for name, tensor in found.items() if tensor}
    frozen = {name: found.get(name) or by_digest[digest] for name, digest in model.omitted.items()}
    return replace(model, tensors={**frozen, **model.tensors}, omitted={})


def _lacking(omitted: Mapping[str, str], offered: Mapping[str, Readable]) -> list[str]:
    """Return the omitted weights that the base lacks. A folder holds a tie under one name only."""
    held = {digest for name, digest in omitted.items() if base_name(name) in offered}
    return [base_name(name) for name, digest in omitted.items() if digest not in held]


def _as_it_was(tensor: Readable, digest: str) -> Readable | None:
    """Return the tensor in the dtype that gives `digest`, since the script may have cast it."""
    forms = (cast(tensor, dtype) for dtype in dict.fromkeys((tensor.dtype, *dtypes.CASTABLE)))
    return next((form for form in forms if digest_of(form) == digest), None)


def _config_of(base: Model) -> bytes:
    if CONFIG not in base.files:
        raise CheckpointError(f"the base has no {CONFIG}, which tells where the adapter goes")
    if _is_quantized(base):
        raise CheckpointError("the base is quantized; name the model that it was made from")
    return base.files[CONFIG]()


@contextmanager
def _asking() -> Iterator[None]:
    try:
        from orchestrator.libraries.rebuilding import offline

        with offline():
            yield
    except ImportError as error:
        raise CheckpointError(f"cannot use --base: {describe(error)}; {_INSTALL}") from None
    except CheckpointError as error:
        raise CheckpointError(f"cannot use --base: {error}") from None
