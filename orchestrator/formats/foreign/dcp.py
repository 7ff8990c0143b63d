"""torch.distributed.checkpoint's native format: `.metadata`, and a `torch.save` for each chunk.

Saved without collectives, it has metadata for each rank. In its safetensors serialization, each
data file ends in a safetensors file that has all its tensors. Megatron's `torch_dist` is DCP
under its own keys, with `common.pt` for the rest.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

from orchestrator.errors import CheckpointError, DamageError, format_names, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers import pickles
from orchestrator.formats.containers.pickles import fields_of
from orchestrator.formats.containers.safetensors import Header, piece_in, read_header
from orchestrator.formats.containers.torch_zip import Archive, Archives, dtype_of, is_zip
from orchestrator.formats.containers.values import value_of
from orchestrator.formats.foreign import torch_save, trees
from orchestrator.formats.limits import visible_names
from orchestrator.formats.source import NO_CHECKSUMS, OTHER_STEPS, Source, models_in, plain_model
from orchestrator.storage import Location
from orchestrator.tensors.pieces import Piece, Readable, StoredTensor, Tiling, read_numbers
from orchestrator.tensors.regions import Box, Shape

_METADATA = ".metadata"
_OF_A_RANK = re.compile(r"__([0-9]{1,8})(\.metadata|_[0-9]+\.distcp)")
_STEPS_TO_SAMPLE = 8

_MEGATRON_COMMON, _MEGATRON_METADATA = "common.pt", "metadata.json"
_MEGATRON_STATE = re.compile(
    r"(chained_[0-9]+\.)?(optimizer|rng_state|rerun_state_machine\w*)[./].*"
)
_MEGATRON_SLOT = re.compile(r"(?:chained_[0-9]+\.)?optimizer\.state\.(\w+)\.(.+)")


class _ChunkLocation(NamedTuple):
    file: str
    start: int
    size: int


@dataclass
class _Listing:
    """What the metadata files say. Where several ranks have saved a chunk, the first counts."""

    tensors: dict[str, tuple[str, Shape, dict[Box, _ChunkLocation]]] = field(default_factory=dict)
    chunks: list[tuple[str, _ChunkLocation]] = field(default_factory=list)  # every copy, by tensor
    objects: list[tuple[str, _ChunkLocation]] = field(default_factory=list)  # every copy, by key
    paths: dict[str, Sequence[str | int]] = field(default_factory=dict)
    keys: set[str] = field(default_factory=set)

    @property
    def places(self) -> list[_ChunkLocation]:
        return [place for _, place in (*self.objects, *self.chunks)]

    def add(self, file: Location) -> None:
        metadata = fields_of(pickles.parse(limits.read_small(file)))
        entries = metadata["state_dict_metadata"]
        limits.check_count(len(entries))
        places = dict(map(_place, metadata["storage_data"].items()))
        for key, entry in entries.items():
            if entry.name.endswith(".TensorStorageMetadata"):
                self._add_tensor(key, fields_of(entry), places)
            elif not entry.name.endswith(".BytesStorageMetadata"):
                raise ValueError(f"{key!r} is neither a tensor nor bytes")
        for (key, _), place in places.items():
            (self.chunks if key in self.tensors else self.objects).append((key, place))
        paths = metadata.get("planner_data") or {}
        self.paths |= {key: _path(key, path) for key, path in paths.items()}
        self.keys.update(entries)

    def _add_tensor(
        self, key: str, entry: dict[str, Any], places: dict[tuple[str, Shape], _ChunkLocation]
    ) -> None:
        properties = entry["properties"].state
        dtype = dtype_of(properties["dtype"] if isinstance(properties, dict) else properties[0])
        shape = limits.shape(entry["size"])
        *first, boxes = self.tensors.setdefault(key, (dtype, shape, {}))
        for chunk in map(fields_of, entry["chunks"] if first == [dtype, shape] else ()):
            box = Box(limits.integers(chunk["offsets"]), limits.shape(chunk["sizes"]))
            if not prod(box.size):
                continue
            if (key, box.start) not in places:
                raise DamageError(f"no file holds the part of {key!r} at {list(box.start)}")
            # XLA lists a replicated chunk once for each device that holds it.
            boxes.setdefault(box, places[key, box.start])


def recognises(names: Sequence[str]) -> bool:
    return any(name.endswith(".distcp") or _is_metadata(name) for name in names)


def read(folder: Location, archives: Archives | None = None) -> Source:
    listing, metadata = _Listing(), _metadata_files(folder)
    for name in metadata:
        with parsing(folder / name):
            listing.add(folder / name)
    # torch_xla's planner drops a tensor that is replicated across only some of a host's chips.
    if lost := listing.paths.keys() - listing.keys:
        raise DamageError(
            f"{folder / metadata[0]} lists {format_names(lost)}, which the save never wrote"
        )
    with parsing(folder / metadata[0]):
        chunks = _Chunks(folder, listing, archives or Archives())
        # The paths are in the order of the state dict.
        keys = [key for key in listing.paths | listing.tensors if key in listing.tensors]
        tensors = {key: chunks.join(key, *listing.tensors[key]) for key in keys}
        models = models_in(tensors, listing.paths)
        counted = _check_one_step(listing, chunks)
        files = {place.file for place in listing.places}
        ranks = {file.split("_")[2] for file in files if file.startswith("__")}
    unchecked = [] if counted or len(ranks) < 2 else [OTHER_STEPS]
    unchecked += [NO_CHECKSUMS] if chunks.headers else []
    if _METADATA not in metadata:
        unchecked.append(f"whether ranks after {len(metadata) - 1} had tensors of their own")

    def open_rest() -> None:
        for _, place in listing.objects if chunks.headers else (*listing.objects, *listing.chunks):
            chunks.archive(place)

    source = Source(
        format="DCP",
        folder=folder,
        tensors=tensors,
        models=models,
        ranks=len(ranks) or None,
        own_files={*files, *metadata},
        state=_state(listing, tensors, chunks),
        archives=chunks.opened,
        undetectable=unchecked,
        read_rest=open_rest,
    )
    return _as_megatron(source) if _is_megatrons(folder) else source


def _state(listing: _Listing, tensors: Mapping[str, Readable], chunks: "_Chunks") -> trees.Lazy:
    def read_object(place: _ChunkLocation) -> Any:
        return value_of(archive := chunks.archive(place), archive.root)

    leaves: dict[str, Callable[[], Any]] = {
        key: partial(read_object, place) for key, place in reversed(listing.objects)
    }
    leaves |= trees.lazy(tensors)
    keys = dict.fromkeys([*listing.paths, *leaves])
    return trees.nest([(listing.paths.get(k) or [k], leaves[k]) for k in keys if k in leaves])


def _is_metadata(name: str) -> bool:
    return name == _METADATA or (name.endswith(_METADATA) and bool(_OF_A_RANK.fullmatch(name)))


def _metadata_files(folder: Location) -> list[str]:
    names = visible_names(folder)
    if _METADATA in names or not any(map(_is_metadata, names)):
        if not (folder / _METADATA).is_file():
            raise DamageError(
                f"{folder / _METADATA} is missing: the save did not finish, or hidden files were "
                "not copied"
            )
        return [_METADATA]
    last = max(int(match[1]) for name in names if (match := _OF_A_RANK.fullmatch(name)))
    wanted = [f"__{rank}{_METADATA}" for rank in range(min(last, len(names)) + 1)]
    if missing := sorted(set(wanted) - set(names)):
        raise DamageError(f"{folder / missing[0]} is missing: that rank's save did not finish")
    return wanted


class _Chunks:
    def __init__(self, folder: Location, listing: _Listing, opened: Archives) -> None:
        self.folder, self.opened = folder, opened
        self.archive = cache(self._open)
        self.headers: dict[str, tuple[int, Header]] = {}  # of the safetensors, and their starts
        files = {place.file: folder / place.file for place in listing.places}
        if missing := [file for file in files.values() if not file.is_file()]:
            raise DamageError(f"{missing[0]} is missing")
        first = listing.chunks[0][1] if listing.chunks else None
        is_zipped = not first or is_zip(files[first.file], first.start)
        ends = dict.fromkeys(files, 0)
        for _, place in (*listing.objects, *listing.chunks) if is_zipped else listing.objects:
            ends[place.file] = max(ends[place.file], place.start + place.size)
        for name, file in files.items():
            if not is_zipped:
                self.headers[name] = (ends[name], read_header(file, ends[name]))
            elif file.size() != ends[name]:
                raise DamageError(
                    f"{file} is cut short or from another save: it holds {file.size():,} bytes "
                    f"instead of {ends[name]:,}"
                )

    def join(
        self, key: str, dtype: str, shape: Shape, places: dict[Box, _ChunkLocation]
    ) -> StoredTensor:
        boxes = list(places)

        def piece(index: int) -> Piece:
            place = places[boxes[index]]
            *found, piece = self.find(key, place)
            if found != [dtype, boxes[index].size]:
                raise DamageError(
                    f"{self.folder / place.file} is stale: its {key!r} is not as listed"
                )
            return piece

        return StoredTensor(dtype, Tiling(key, shape, boxes), cache(piece))

    def find(self, key: str, place: _ChunkLocation) -> tuple[str, Shape, Piece]:
        with parsing(file := self.folder / place.file):
            if self.headers:
                start, header = self.headers[place.file]
                slot = header.slots[key]
                return slot.dtype, slot.shape, piece_in(file, slot, start)
            archive = self.archive(place)
            tensor = archive.require(archive.root)
            return tensor.dtype, tensor.shape, tensor.piece()

    def _open(self, place: _ChunkLocation) -> Archive:
        return self.opened.open(self.folder / place.file, place.start, place.size)


def _path(key: str, parts: Sequence[Any]) -> Sequence[str | int]:
    if len(parts) > limits.NESTING or not all(isinstance(part, str | int) for part in parts):
        raise ValueError(f"a key is malformed, or nests deeper than the limit of {limits.NESTING}")
    # `.metadata` has no checksum, but it has each name twice.
    if ".".join(map(str, parts)) != key:
        raise ValueError(f"{key!r} is listed under another name too")
    return parts


def _place(item: tuple[Any, Any]) -> tuple[tuple[str, Shape], _ChunkLocation]:
    index, info = map(fields_of, item)
    if info.get("transform_descriptors"):
        raise CheckpointError(
            "a stream extension compresses or encrypts it, which is not supported"
        )
    start, size = limits.integers((info["offset"], info["length"]))
    place = _ChunkLocation(info["relative_path"], start, size)
    return (index["fqn"], limits.integers(index.get("offset") or ())), place


def _check_one_step(listing: _Listing, chunks: _Chunks) -> bool:
    """Refuse files from different steps, by the optimizer's step counts that each one holds.

    Returns whether every file could be dated. Parameters may lag behind each other for good
    reasons, so only files that each agree on a step of their own count as evidence.
    """
    steps: dict[str, list[float]] = defaultdict(list)
    for key, place in listing.chunks:
        is_step = key.endswith(".step") and not listing.tensors[key][1]
        if is_step and len(steps[place.file]) < _STEPS_TO_SAMPLE:
            step = StoredTensor.whole(key, *chunks.find(key, place))
            steps[place.file].append(read_numbers(step, Box.whole(step.shape)).item())
    dated = {file: found[0] for file, found in steps.items() if len(found) > 1}
    if any(len(set(found)) > 1 for found in steps.values()):
        return False
    if len(set(dated.values())) > 1:
        old, new = min(dated, key=dated.__getitem__), max(dated, key=dated.__getitem__)
        raise DamageError(
            f"{chunks.folder / old} is from step {dated[old]:g}, "
            f"but {new} is from step {dated[new]:g}"
        )
    return dated.keys() == {place.file for place in listing.places}


def _is_megatrons(folder: Location) -> bool:
    """Look inside the metadata, since files with Megatron's names could be anyone's."""
    mark = folder / _MEGATRON_METADATA
    return mark.is_file() and b'"sharded_backend"' in mark.opening(1024)


def _as_megatron(source: Source) -> Source:
    """Sort the keys of a `torch_dist` checkpoint into weights and optimizer state."""
    with parsing(file := source.folder / _MEGATRON_COMMON):
        common = dict(torch_save.load(file, source.archives))
    by_name: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, tensor in source.tensors.items():
        if match := _MEGATRON_SLOT.fullmatch(key):
            by_name[match[2]][match[1]] = tensor
    # Its groups list parameters by a position on some rank, which says nothing.
    optimizer = {"optimizer": {"state": dict(by_name), "param_groups": []}} if by_name else {}
    weights = {key: t for key, t in source.tensors.items() if not _MEGATRON_STATE.fullmatch(key)}
    step = common.get("iteration")

    return replace(
        source,
        models={"": plain_model(weights)},
        step=step if type(step) is int else None,
        own_files={*source.own_files, _MEGATRON_COMMON, _MEGATRON_METADATA},
        state=trees.lazy(common | optimizer),
    )
