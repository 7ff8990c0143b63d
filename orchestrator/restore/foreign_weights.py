"""Gives another tool's tensors the live model's names, as its own library would on loading."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from orchestrator.errors import CheckpointError, describe, format_list
from orchestrator.formats.source import Model
from orchestrator.libraries import deepspeed, megatron, own_folder
from orchestrator.libraries.hf_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    base_name,
    base_names,
)
from orchestrator.libraries.meta_copy import make_base_copy, make_meta_copy
from orchestrator.libraries.owners import (
    Loaded,
    base_of,
    has_adapters,
    library_of,
)
from orchestrator.restore.mismatches import Mismatches
from orchestrator.restore.targets import ModelMatch
from orchestrator.state.module import ModuleState
from orchestrator.tensors.pieces import Readable

_DDP = "module."


def use_live_names(found: ModelMatch, mismatches: Mismatches) -> None:
    """Rename the tensors of `found.stored` to what the live model calls them."""
    found.inside, stored = _inside_wrapper(found.live, found.stored)
    tensors, found.optional = _as_loaded(found.live, stored, mismatches)
    found.stored = replace(stored, tensors=tensors)


def _inside_wrapper(live: ModuleState, stored: Model) -> tuple[str, Model]:
    """Find the model that a LightningModule or the like held as an attribute, and its prefix."""
    names = {info.name for info in live.outline().members}
    # Readers take a `module.` before every name for DDP's. The live model shows if it was real.
    unstripped = {_DDP + name: tensor for name, tensor in stored.tensors.items()}
    if len(names & unstripped.keys()) > len(names & stored.tensors.keys()):
        buffers = frozenset(_DDP + name for name in stored.buffers)
        return "", replace(stored, tensors=unstripped, buffers=buffers)
    if names and names.isdisjoint(stored.tensors):
        prefixes = {_DDP} if stored.file_name else {n.split(".")[0] + "." for n in stored.tensors}
        fitting = [p for p in prefixes if all(p + name in stored.tensors for name in names)]
        if len(fitting) == 1:
            tensors = {name.removeprefix(fitting[0]): t for name, t in stored.tensors.items()}
            return fitting[0], replace(stored, tensors=tensors)
    return "", stored


def _as_loaded(live: ModuleState, stored: Model, mismatches: Mismatches) -> Loaded:
    module, outline = live.engine.module, live.outline()
    names = {name for info in (*outline.members, *outline.saved) for name in info.names}
    names |= {*live.derived, *live.objects}
    as_it_is = Loaded(dict(stored.tensors), set())
    if not stored.file_name and not stored.tensors.keys() <= names:
        tensors = deepspeed.name_ties(live.engine.parts[0], stored.tensors)
        as_it_is = Loaded(megatron.unstack(live.engine.parts, tensors), set())
    if stored.file_name and own_folder.can_dry_run(module) and not stored.tensors.keys() <= names:
        return _own_folder(live, stored, names) or as_it_is
    if stored.file_name == ADAPTER_WEIGHTS and not stored.tensors.keys() <= names:
        if not has_adapters(module):
            raise CheckpointError(
                "the source is an adapter, but the model has none. Attach one with the same "
                "config, or merge the adapter first."
            )
        return _adapters(live, stored, names, mismatches)
    is_folder = stored.file_name is not None and CONFIG in stored.files
    has_live_names = has_adapters(module) and any(n != base_name(n) for n in stored.tensors)
    library = library_of(base_of(module))
    if not library or has_live_names or (stored.tensors.keys() == names and not is_folder):
        return as_it_is
    meta_copy = make_base_copy(module, outline.members)
    added = names - meta_copy.state_dict().keys()  # by the model's own hooks, or by PEFT
    own = {name: tensor for name, tensor in stored.tensors.items() if name in added}
    rest = {name: tensor for name, tensor in stored.tensors.items() if name not in own}
    tensors, optional = library.load(meta_copy, rest, stored.file_name is not None)
    loaded = Loaded(tensors | own, optional)
    # `from_pretrained` applies an adapter that lies beside the model.
    beside = is_folder and ADAPTER_CONFIG in stored.files and stored.parts.get(ADAPTER_WEIGHTS)
    if not has_adapters(module):
        if beside:
            mismatches.conflicts.add("it has an adapter beside the model, but this model has none")
        return loaded
    loaded = _under_adapters(loaded, names, module, mismatches)
    if beside:
        adapter = replace(stored, tensors=beside().tensors)
        loaded.tensors.update(_adapters(live, adapter, names, mismatches).tensors)
    return loaded


def _under_adapters(base: Loaded, names: set[str], module: Any, mismatches: Mismatches) -> Loaded:
    """Rename a base model's weights to the names that they have once adapters are attached."""
    from orchestrator.libraries.peft import changes_the_base

    if changes_the_base(*(vars(c).get("init_lora_weights") for c in module.peft_config.values())):
        mismatches.refusals.add(
            "the adapter's initialisation changes the base; load the base first"
        )
    bases = {name: base for name in names for base in base_names([name], [*module.peft_config])}
    tensors = {name: base.tensors[b] for name, b in bases.items() if b in base.tensors}
    unexpected = {name: base.tensors[name] for name in base.tensors.keys() - bases.values()}
    return Loaded(unexpected | tensors, {name for name, b in bases.items() if b in base.optional})


def _adapters(live: ModuleState, stored: Model, names: set[str], mismatches: Mismatches) -> Loaded:
    from orchestrator.libraries import peft

    module: Any = live.engine.module
    configs, members = module.peft_config, live.outline().members
    files = {"": stored.tensors} | {
        path.removesuffix(ADAPTER_WEIGHTS): read().tensors
        for path, read in stored.parts.items()
        if path.endswith(f"/{ADAPTER_WEIGHTS}")
    }
    tensors: dict[str, Readable] = {}
    required: set[str] = set()
    for folder, saved in files.items():
        unnamed = [name for name in configs if f"{name}/" not in files]
        at_top = "default" if "default" in configs or len(unnamed) != 1 else unnamed[0]
        if (adapter := folder.removesuffix("/") or at_top) not in configs:
            tensors |= {folder + name: tensor for name, tensor in saved.items()}
            continue
        try:
            required |= peft.required_names(make_meta_copy(module, members), adapter)
            tensors |= peft.load_adapter(make_meta_copy(module, members), adapter, saved)
        except (KeyError, ValueError, RuntimeError) as error:
            raise CheckpointError(
                f"PEFT cannot load this as {adapter!r} ({describe(error)})"
            ) from None
        if folder + ADAPTER_CONFIG in stored.files:
            config = stored.read_json(folder + ADAPTER_CONFIG)
            if others := peft.other_settings(configs[adapter], config):
                mismatches.conflicts.add(
                    f"the adapter {adapter!r} differs in {format_list(others)}"
                )
    return Loaded(tensors, names - required)


def _own_folder(live: ModuleState, stored: Model, names: set[str]) -> Loaded | None:
    """Map each file's tensors back to where a dry run of `save_pretrained` takes them from."""
    module, outline = live.engine.module, live.outline()
    recipe, _ = own_folder.dry_run(module, outline.members, outline.stored_as)
    if not recipe.files:
        return None
    files: dict[str | None, Mapping[str, Readable]] = {stored.file_name: stored.tensors}
    files |= {path: read().tensors for path, read in stored.parts.items()}
    # Of an inner model with an adapter, the folder has only that.
    written = {source for sources in recipe.files.values() for source in sources.values()}
    has_adapter = any(path.endswith(ADAPTER_WEIGHTS) for path in recipe.files)
    loaded = Loaded({}, names - written if has_adapter else set())
    for path, saved in files.items():
        sources = recipe.files.get(str(path), {})
        owners = [
            (prefix, inner, library)
            for prefix, inner in live.modules
            if (library := library_of(inner)) and sources and not has_adapters(inner)
            if all(source.startswith(prefix) for source in sources.values())
        ]
        if not owners:
            loaded.tensors.update({sources.get(n, f"{path}/{n}"): t for n, t in saved.items()})
            continue
        prefix, _, library = owners[0]
        meta_copy = make_meta_copy(module, outline.members).get_submodule(prefix.rstrip("."))
        tensors, optional = library.load(meta_copy, saved, is_on_disk=True)
        loaded.tensors.update({prefix + name: tensor for name, tensor in tensors.items()})
        loaded.optional.update(prefix + name for name in optional)
    return loaded
