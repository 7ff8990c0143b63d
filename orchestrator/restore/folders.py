"""Gives another tool's tensors the live model's names, as its own library would on loading."""

from collections.abc import Mapping
from typing import Any

from orchestrator.errors import CheckpointError, describe, format_list
from orchestrator.formats.source import Model
from orchestrator.libraries import own_folder
from orchestrator.libraries.hf_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    base_name,
    base_names,
)
from orchestrator.libraries.owners import (
    Loaded,
    base_of,
    has_adapters,
    library_of,
    writes_own_folder,
)
from orchestrator.libraries.twin import make_base_twin, make_meta_twin
from orchestrator.restore.mismatches import Mismatches
from orchestrator.state.module import ModuleState
from orchestrator.tensors.pieces import Readable


def as_loaded(live: ModuleState, stored: Model, mismatches: Mismatches) -> Loaded:
    module: Any = live.engine.module
    outline = live.outline()
    names = {name for info in (*outline.members, *outline.saved) for name in info.names}
    names |= {*live.derived, *live.objects}
    is_folder = stored.file_name is not None and CONFIG in stored.files
    if stored.file_name == ADAPTER_WEIGHTS and not stored.tensors.keys() <= names:
        if not has_adapters(module):
            raise CheckpointError(
                "the source is an adapter, but the model has none. Attach one with the same "
                "config, or merge the adapter first."
            )
        return _adapters(live, stored, names, mismatches)
    if stored.tensors.keys() == names and not is_folder:
        return Loaded(dict(stored.tensors), set())
    if has_adapters(module) and any(name != base_name(name) for name in stored.tensors):
        return Loaded(dict(stored.tensors), set())
    if library := library_of(base_of(module)):
        twin = make_base_twin(module, outline.members)
        # What the model's own hooks have added is no affair of its library.
        added = names - twin.state_dict().keys()
        own = {name: tensor for name, tensor in stored.tensors.items() if name in added}
        rest = {name: tensor for name, tensor in stored.tensors.items() if name not in own}
        tensors, optional = library.load(twin, rest, stored.file_name is not None)
        loaded = Loaded(tensors | own, optional)
        return (
            _under_adapters(loaded, names, list(module.peft_config))
            if has_adapters(module)
            else loaded
        )
    if writes_own_folder(module) and stored.file_name and not stored.tensors.keys() <= names:
        return _own_folder(live, stored)
    return Loaded(dict(stored.tensors), set())


def _under_adapters(base: Loaded, names: set[str], adapters: list[str]) -> Loaded:
    """A base model's weights, for that model with adapters attached."""
    bases = {name: base for name in names for base in base_names([name], adapters)}
    tensors = {name: base.tensors[b] for name, b in bases.items() if b in base.tensors}
    unexpected = {name: base.tensors[name] for name in base.tensors.keys() - bases.values()}
    return Loaded(unexpected | tensors, {name for name, b in bases.items() if b in base.optional})


def _adapters(live: ModuleState, stored: Model, names: set[str], mismatches: Mismatches) -> Loaded:
    from orchestrator.libraries import peft_loading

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
            required |= peft_loading.required(make_meta_twin(module, members), adapter)
            tensors |= peft_loading.load(make_meta_twin(module, members), adapter, saved)
        except (KeyError, ValueError, RuntimeError) as error:
            raise CheckpointError(
                f"PEFT cannot load this as {adapter!r} ({describe(error)})"
            ) from None
        if folder + ADAPTER_CONFIG in stored.files:
            config = stored.read_json(folder + ADAPTER_CONFIG)
            if scales := peft_loading.other_scales(configs[adapter], config):
                mismatches.conflicts.add(
                    f"the adapter {adapter!r} differs in {format_list(scales)}"
                )
    return Loaded(tensors, names - required)


def _own_folder(live: ModuleState, stored: Model) -> Loaded:
    """Each file goes back to where a rehearsal of `save_pretrained` takes it from."""
    module, outline = live.engine.module, live.outline()
    recipe, _ = own_folder.rehearse(module, outline.members, outline.stored_as)
    if not recipe.files:
        return Loaded(dict(stored.tensors), set())
    files: dict[str | None, Mapping[str, Readable]] = {stored.file_name: stored.tensors}
    files |= {path: read().tensors for path, read in stored.parts.items()}
    loaded = Loaded({}, set())
    for path, saved in files.items():
        sources = recipe.files.get(str(path), {})
        owners = [
            (prefix, inner, library)
            for prefix, inner in live.modules
            if (library := library_of(inner)) and sources
            if all(source.startswith(prefix) for source in sources.values())
        ]
        if not owners:
            loaded.tensors.update({sources.get(n, f"{path}/{n}"): t for n, t in saved.items()})
            continue
        prefix, _, library = owners[0]
        twin = make_meta_twin(module, outline.members).get_submodule(prefix.rstrip("."))
        tensors, optional = library.load(twin, saved, is_on_disk=True)
        loaded.tensors.update({prefix + name: tensor for name, tensor in tensors.items()})
        loaded.optional.update(prefix + name for name in optional)
    return loaded
