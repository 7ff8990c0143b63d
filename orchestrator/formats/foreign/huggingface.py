"""Hugging Face safetensors: one file, or shards with an index."""

import re
from collections.abc import Sequence

from orchestrator.errors import DamageError, format_names, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers.safetensors import piece_in, read_header
from orchestrator.formats.foreign.naming import plain_model
from orchestrator.formats.source import Source
from orchestrator.libraries.hf_names import ADAPTER_WEIGHTS, INDEX, WEIGHTS
from orchestrator.storage import Location
from orchestrator.tensors.pieces import StoredTensor

SHARD = re.compile(r"model-[0-9]{5}-of-[0-9]{5}\.safetensors")


def recognises(names: Sequence[str]) -> bool:
    return any(name in (WEIGHTS, INDEX, ADAPTER_WEIGHTS) or SHARD.fullmatch(name) for name in names)


def read(folder: Location) -> Source:
    names = folder.names()
    if WEIGHTS in names and INDEX in names:
        raise DamageError(
            f"{folder} has both {WEIGHTS} and {INDEX}, so one is stale. Remove it, or name the "
            "file that you mean."
        )
    for name in (INDEX, WEIGHTS):
        if name in names:
            return read_file(folder / name)
    if any(map(SHARD.fullmatch, names)):
        raise DamageError(f"{folder / INDEX} is missing: the save did not finish")
    return read_file(folder / ADAPTER_WEIGHTS)


def read_file(file: Location) -> Source:
    model = plain_model(_indexed(file) if file.name.endswith(".json") else _tensors(file))
    unchecked = ("flipped bytes, or shards from another step",)
    return Source("safetensors", file.parent, model.tensors, {"": model}, unchecked=unchecked)


def _tensors(file: Location) -> dict[str, StoredTensor]:
    if not file.is_file():
        raise DamageError(f"{file} is missing")
    header = read_header(file)
    if "DCP_SHARDING_INFO" in header.metadata and file.name.startswith("shard-"):
        raise DamageError(f"{file} is one shard of several; name its folder")
    return {
        name: StoredTensor.whole(name, slot.dtype, slot.shape, piece_in(file, slot))
        for name, slot in header.slots.items()
    }


def _indexed(index: Location) -> dict[str, StoredTensor]:
    with parsing(index):
        homes = limits.parse_json(limits.read_small(index))["weight_map"]
        limits.check_count(len(homes))
        listed: dict[str, set[str]] = {}
        for name, file in homes.items():
            listed.setdefault(file, set()).add(name)
        tensors: dict[str, StoredTensor] = {}
        for file, names in listed.items():
            if "/" in file:
                raise DamageError(f"the file name {file!r} leads out of {index.parent}")
            found = _tensors(index.parent / file)
            if odd := names ^ found.keys():
                raise DamageError(
                    f"{index.parent / file} is stale: it and the index disagree about "
                    f"{format_names(odd)}"
                )
            tensors |= found
        return {name: tensors[name] for name in homes}
