"""Hugging Face weights, as safetensors or from `torch.save`: one file, or shards with an index."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.errors import CheckpointError, DamageError, format_names, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers.safetensors import piece_in, read_header
from orchestrator.formats.containers.torch_zip import Archives
from orchestrator.formats.foreign import torch_save
from orchestrator.formats.limits import visible_names
from orchestrator.formats.source import NO_CHECKSUMS, Source, WeightSet, plain_model
from orchestrator.libraries.hf_names import (
    ADAPTER_WEIGHTS,
    DIFFUSERS_WEIGHTS,
    WEIGHTS,
    index_of,
    set_of,
)
from orchestrator.storage import Location
from orchestrator.tensors.pieces import Readable, StoredTensor

FORMATS = (_SAFE, _PICKLED) = ("safetensors", "pytorch_model.bin")
# By preference, each with the name that it has in an export.
_USUAL = (
    {name: name for name in (WEIGHTS, DIFFUSERS_WEIGHTS, ADAPTER_WEIGHTS)},
    {
        "pytorch_model.bin": WEIGHTS,
        "pytorch_model_fsdp.bin": WEIGHTS,
        "diffusion_pytorch_model.bin": DIFFUSERS_WEIGHTS,
        "adapter_model.bin": ADAPTER_WEIGHTS,
    },
)
_VARIANT = re.compile(r"(?<=model)\.[\w-]+(?=\.(safetensors|bin)$)")  # as in model.fp16.bin
# Its second model, and further ones.
_ACCELERATES = re.compile(r"(?:pytorch_)?(model_[0-9]+)\.(?:safetensors|bin)")


def recognises(names: Sequence[str]) -> bool:
    return bool(_candidates(names))


def is_its_file(name: str) -> bool:
    whole = _set_of(name)
    return bool(set_of(name) or (whole and (whole != name or _VARIANT.sub("", whole) in _USUAL[1])))


def main_file(folder: Location) -> Location:
    """Return the file or index that loading starts from."""
    candidates = _candidates(visible_names(folder))
    if len(candidates) > 1:
        raise CheckpointError(
            f"{folder} holds several variants; name a file of one: {format_names(candidates)}"
        )
    return _entry_point(folder, candidates[0])


def read(folder: Location) -> Source:
    source = read_file(main_file(folder), archives := Archives())
    others = {
        match[1]: read_file(folder / name, archives)
        for name in visible_names(folder)
        if (match := _ACCELERATES.fullmatch(name))
    }
    if not others:
        return source
    tensors = {f"{key}.{n}": t for key, other in others.items() for n, t in other.tensors.items()}
    return replace(
        source,
        tensors={**source.tensors, **tensors},
        models={"model": source.models[""], **{key: o.models[""] for key, o in others.items()}},
        own_files=[name for each in (source, *others.values()) for name in each.own_files],
    )


def read_file(file: Location, archives: Archives | None = None) -> Source:
    """Read a file of weights or an index. For a shard, read all that its index lists."""
    whole, archives = _set_of(file.name) or file.name, archives or Archives()
    if file.name != whole and not file.name.endswith(".json"):
        if file.name.startswith("shard-") and "DCP_SHARDING_INFO" in read_header(file).metadata:
            raise CheckpointError(f"{file} is one shard of several; name its folder")
        if not (index := _index(file.parent, whole)).is_file():
            return replace(_read(file, whole, archives), missing_index=index)
        if file.name not in (source := _read(index, whole, archives)).own_files:
            raise CheckpointError(f"{file} is a shard of another save than {index}")
        return source
    return _read(file, whole, archives)


def _read(file: Location, whole: str, archives: Archives) -> Source:
    weights, shards, absent = _weights(file, archives)
    is_safe = whole.endswith(".safetensors")
    model = replace(
        plain_model(weights.tensors),
        file_name=(_USUAL[0] | _USUAL[1]).get(_VARIANT.sub("", whole), WEIGHTS),
        metadata=weights.metadata,
        is_ordered=file.name.endswith(".bin"),
    )
    return Source(
        _SAFE if is_safe else _PICKLED,
        file.parent,
        model.tensors,
        {"": model},
        own_files=[file.name, *shards],
        absent=absent,
        archives=archives,
        undetectable=[NO_CHECKSUMS] if is_safe else [],
    )


def read_set(folder: Location, name: str) -> WeightSet:
    """Read the weights that would be called `name` if they were not sharded."""
    weights, _, absent = _weights(_entry_point(folder, name), Archives())
    if absent:
        raise describe_absent(absent)
    return weights


def describe_absent(absent: dict[str, str]) -> DamageError:
    file = next(iter(absent.values()))
    names = format_names(name for name in absent if absent[name] == file)
    return DamageError(f"{file} is stale: it and the index disagree about {names}")


def _candidates(names: Sequence[str]) -> list[str]:
    sets = {whole for name in names if (whole := _set_of(name))}
    for usual in _USUAL:
        plain = [name for name in usual if name in sets]
        if found := plain[:1] or sorted(name for name in sets if _VARIANT.sub("", name) in usual):
            return found
    return []


def _set_of(name: str) -> str | None:
    """Return the unsharded name of a safetensors or `.bin` file, shard or index."""
    if whole := set_of(name):
        return whole
    whole = set_of(re.sub(r"\.bin(?=$|\.index)", ".safetensors", name))
    return whole and whole.removesuffix("safetensors") + "bin"


def _entry_point(folder: Location, whole: str) -> Location:
    if whole not in folder.names():
        is_sharded = any(name != whole and _set_of(name) == whole for name in visible_names(folder))
        return _index(folder, whole) if is_sharded else folder / whole
    if (folder / index_of(whole)).is_file():
        raise DamageError(
            f"{folder} has both {whole} and {index_of(whole)}, so one is stale. Remove it, or "
            "name the file that you mean."
        )
    return folder / whole


def _index(folder: Location, whole: str) -> Location:
    for name in visible_names(folder):
        if name.endswith(".json") and _set_of(name) == whole:
            return folder / name
    return folder / index_of(whole)


def _single(file: Location, archives: Archives) -> WeightSet:
    if file.name.endswith(".bin"):
        return WeightSet(torch_save.load_state_dict(file, archives))
    return read_safetensors(file)


def read_safetensors(file: Location) -> WeightSet:
    limits.check_is_file(file)
    header = read_header(file)
    tensors = {
        name: StoredTensor.whole(name, slot.dtype, slot.shape, piece_in(file, slot))
        for name, slot in header.slots.items()
    }
    return WeightSet(tensors, header.metadata)


def _weights(index: Location, archives: Archives) -> tuple[WeightSet, list[str], dict[str, str]]:
    """Return the weights of an index or a single file, its shards, and the tensors they lack.

    Some tools list a tied tensor that they leave out. Only the model can tell that from loss.
    """
    if not index.name.endswith(".json"):
        return _single(index, archives), [], {}
    if not index.is_file():
        raise DamageError(f"{index} is missing: the save did not finish")
    with parsing(index):
        homes = limits.read_json(index)["weight_map"]
        limits.check_count(len(homes))
        listed: dict[str, set[str]] = defaultdict(set)
        for name, file in homes.items():
            listed[file].add(name)
        tensors: dict[str, Readable] = {}
        metadata: dict[str, str] = {}
        absent: dict[str, str] = {}
        for file, names in listed.items():
            if "/" in file:
                raise DamageError(f"the file name {file!r} leads out of {index.parent}")
            shard = _single(index.parent / file, archives)
            if unlisted := shard.tensors.keys() - names:
                raise describe_absent(dict.fromkeys(unlisted, str(index.parent / file)))
            absent |= dict.fromkeys(sorted(names - shard.tensors.keys()), str(index.parent / file))
            tensors |= shard.tensors
            metadata |= shard.metadata
    in_order = {name: tensors[name] for name in homes if name in tensors}
    return WeightSet(in_order, metadata), list(listed), absent
