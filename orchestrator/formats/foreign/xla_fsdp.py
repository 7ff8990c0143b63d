"""torch_xla's FSDP: a `{"model", "shard_metadata"}` file for each rank."""

import re
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from orchestrator.errors import CheckpointError, DamageError, format_names, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers.torch_zip import Archive, Archives, Concatenation
from orchestrator.formats.limits import visible_names
from orchestrator.formats.source import OTHER_STEPS, Source, plain_model
from orchestrator.storage import Location
from orchestrator.tensors.pieces import StoredTensor

# Its examples write `NAME_rank-00000000-of-00000004.pth`, the Trainer `rank0-of-4-NAME.bin`.
_FILE = re.compile(r"(.*)rank-?([0-9]{1,8})-of-([0-9]{1,8})((?!.*optimizer).*\.(?:pth|pt|bin))")
_COUNTERS = ("step", "global_step", "epoch")


def recognises(names: Sequence[str]) -> bool:
    return any(map(_FILE.fullmatch, names))


def read(folder: Location, like: str | None = None) -> Source:
    """Read one save. If the folder holds several, `like` names any file of the one to read."""
    opened = Archives()
    archives = [opened.open(file) for file in _files(folder, like)]
    main = archives[0]
    for rank, archive in enumerate(archives):
        with parsing(archive.file):
            metadata = archive.root["shard_metadata"]
            if (metadata["rank"], metadata["world_size"]) != (rank, len(archives)):
                raise DamageError(f"{archive.file} is stale: it was written by another rank or run")
            if archive.root["model"].keys() != main.root["model"].keys():
                raise DamageError(f"{archive.file} holds other tensors than {main.file.name}")
            if _counters(archive) != _counters(main):
                raise DamageError(f"{archive.file} is from another step than {main.file.name}")
    with parsing(main.file):
        limits.check_count(len(main.root["model"]))
        tensors: dict[str, StoredTensor] = {}
        buffers = []
        for key, node in main.root["model"].items():
            if "_fsdp_shard" in key:
                tensors.update(_unshard(key, archives))
            elif tensor := main.tensor(node):
                tensors[key] = tensor.stored(key)
                buffers.append(key)
        model = plain_model(tensors, buffers)
    counters = _counters(main)
    return Source(
        format="XLA FSDP",
        folder=folder,
        tensors=model.tensors,
        models={"": model},
        step=counters.get("step", counters.get("global_step")),
        ranks=len(archives),
        own_files=[archive.file.name for archive in archives],
        archives=opened,
        undetectable=[] if counters else [OTHER_STEPS],
    )


def _files(folder: Location, like: str | None) -> list[Location]:
    found = [match for name in visible_names(folder) if (match := _FILE.fullmatch(name))]
    if like and (example := _FILE.fullmatch(like)):
        found = [match for match in found if match.group(1, 4) == example.group(1, 4)]
    saves = {match.group(1, 4): match[0] for match in reversed(found)}
    if len(saves) > 1:
        raise CheckpointError(
            f"{folder} holds several saves; name a file of one: {format_names(saves.values())}"
        )
    first = found[0]
    for match in found:
        if int(match[3]) != int(first[3]) or int(match[2]) >= int(first[3]):
            raise DamageError(f"{folder / match[0]} and {first[0]} are from different saves")
    by_rank = {int(match[2]): match[0] for match in found}
    if (rank := next((r for r in range(int(first[3])) if r not in by_rank), None)) is not None:
        number = str(rank).zfill(len(first[2]))
        name = first[0][: first.start(2)] + number + first[0][first.end(2) :]
        raise DamageError(f"{folder / name} is missing")
    return [folder / by_rank[rank] for rank in sorted(by_rank)]


def _counters(archive: Archive) -> dict[str, int]:
    return {name: archive.root[name] for name in _COUNTERS if type(archive.root.get(name)) is int}


def _unshard(key: str, archives: Sequence[Archive]) -> Iterator[tuple[str, StoredTensor]]:
    """Yield the weights in `key`. Its shards join end to end, with any padding at the very end."""
    metadata: dict[str, Any] = archives[0].root["shard_metadata"]
    prefix, marker, rest = key.partition("_fsdp_shard")
    info = metadata["shard_info"][prefix.removesuffix(".")][marker + rest]
    name, shape = prefix + info["_orig_name"], limits.shape(info["_orig_size"])
    shards = [archive.require(archive.root["model"][key]) for archive in archives]
    for archive, shard in zip(archives, shards, strict=True):
        has_other_rows = len(shard.shape) > 1 and shard.shape[1:] != shape[1:]
        if shard.shape != shards[0].shape or has_other_rows:
            raise DamageError(f"{archive.file} is stale: its shard of {name!r} has another shape")
    flat = Concatenation(shards)
    if name not in metadata["flatten_info"]:
        yield name, flat.stored(name, shape)
        return
    offset = 0
    for member, size, _ in zip(*metadata["flatten_info"][name], strict=True):
        member = f"{name.rpartition('.')[0]}.{member}"
        yield member, flat.stored(member, limits.shape(size), offset)
        offset += prod(size)
