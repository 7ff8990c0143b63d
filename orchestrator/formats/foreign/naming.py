"""Finds the models among another tool's tensors, and their plain names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from orchestrator.errors import CheckpointError
from orchestrator.formats.source import Model
from orchestrator.storage import Location
from orchestrator.tensors.pieces import Readable

_WRAPPERS = {
    "_orig_mod",
    "_orig_module",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
    "_fpw_module",
}
_OPTIMIZER = re.compile(r"(.*\.)?optim\w*\.(.*\.)?(state|param_groups)\..*")


def visible_names(folder: Location) -> list[str]:
    """Without the `._NAME` that macOS puts beside each file on another system's disk."""
    return [name for name in folder.names() if not name.startswith("._")]


def plain_names(wrapped: Iterable[str]) -> dict[str, str]:
    names = {
        name: ".".join(part for part in name.split(".") if part not in _WRAPPERS)
        for name in wrapped
    }
    # Unlike the others, DDP's wrapper has a name that a real submodule may have.
    if all(name.startswith("module.") for name in names.values()):
        names = {name: plain.removeprefix("module.") for name, plain in names.items()}
    if len(set(names.values())) < len(names):
        raise CheckpointError("two tensors have the same name once their wrappers are removed")
    return names


def plain_model(tensors: Mapping[str, Readable], buffers: Iterable[str] = ()) -> Model:
    names = plain_names(tensors)
    return Model(
        {names[name]: tensor for name, tensor in tensors.items()},
        frozenset(names[name] for name in buffers if name in names),
    )


def models_in(
    tensors: Mapping[str, Readable], paths: Mapping[str, Sequence[object]]
) -> dict[str, Model]:
    """Split a flattened state dict into its models. `paths` has each key's way through the
    nested dicts, where the format keeps that."""
    optimizers = tuple(
        {
            key.partition("param_groups.")[0] + "state."
            for key in paths
            if "param_groups" in paths[key]
        }
    )
    keys = [
        key for key in tensors if not key.startswith(optimizers) and not _OPTIMIZER.fullmatch(key)
    ]
    # With only the keys to go by, `model.` is a container unless something stands beside it.
    is_nested = all(key.startswith("model.") for key in keys) or (
        len(keys) < len(tensors) and any(key.startswith("model.model.") for key in keys)
    )
    containers: dict[str, dict[str, Readable]] = defaultdict(dict)
    for key in keys:
        *outer, name = paths.get(key) or (key.split(".", 1) if is_nested else [key])
        containers[".".join(map(str, outer))][str(name)] = tensors[key]
    # Step counts and RNG states are tensors too, but no model consists of those alone.
    with_weights = {
        name: found
        for name, found in containers.items()
        if any(tensor.shape and "F" in tensor.dtype for tensor in found.values())
    }
    return {name: plain_model(found) for name, found in (with_weights or containers).items()}
