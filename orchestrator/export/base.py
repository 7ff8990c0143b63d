"""`--base`: completes a model that lacks its frozen weights, or an adapter that has none."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from orchestrator.errors import CheckpointError, describe, format_names
from orchestrator.export.adapters import adapters_of
from orchestrator.export.layout import read_recipe
from orchestrator.formats.source import Model
from orchestrator.libraries.hf_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, base_name
from orchestrator.libraries.recipe import RECIPE
from orchestrator.tensors import dtypes
from orchestrator.tensors.derived import cast
from orchestrator.tensors.pieces import Readable, digest_of
from orchestrator.util.threads import default_workers, prefetch_map


def onto_base(model: Model, base: Model, is_merged: bool) -> tuple[Model, list[str]]:
    """The whole model, and notes for the user."""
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
    note = "this may be another base than it was trained on: only its names and shapes were checked"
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
            "this one all the same, consolidate the adapter alone, and then merge that folder."
        )
    by_digest = {model.omitted[name]: tensor for name, tensor in found.items() if tensor}
    frozen = {name: found.get(name) or by_digest[digest] for name, digest in model.omitted.items()}
    return replace(model, tensors={**frozen, **model.tensors}, omitted={})


def _lacking(omitted: Mapping[str, str], offered: Mapping[str, Readable]) -> list[str]:
    """A folder holds a tie under one of its names."""
    held = {digest for name, digest in omitted.items() if base_name(name) in offered}
    return [base_name(name) for name, digest in omitted.items() if digest not in held]


def _as_it_was(tensor: Readable, digest: str) -> Readable | None:
    """The script may have loaded it in another dtype."""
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
        reason = f'{describe(error)}; in your clone, run: pip install ".[hf]"'
        raise CheckpointError(f"cannot use --base: {reason}") from None
    except CheckpointError as error:
        raise CheckpointError(f"cannot use --base: {error}") from None
