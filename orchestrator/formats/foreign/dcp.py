"""torch.distributed.checkpoint's native format: `.metadata`, and a `torch.save` for each chunk."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

from orchestrator.errors import DamageError, format_names, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers import pickles
from orchestrator.formats.containers.torch_zip import Archive, Archives, ZipTensor, dtype_of
from orchestrator.formats.foreign.naming import models_in
from orchestrator.formats.source import Source
from orchestrator.storage import Location
from orchestrator.tensors.pieces import Piece, StoredTensor, Tiling
from orchestrator.tensors.regions import Box, Shape

_METADATA = ".metadata"
_STEPS_TO_SAMPLE = 8


class _Place(NamedTuple):
    file: str
    start: int
    size: int


def recognises(names: Sequence[str]) -> bool:
    return any(name.endswith(".distcp") for name in names) or _METADATA in names


def read(folder: Location) -> Source:
    file = folder / _METADATA
    if not file.is_file():
        raise DamageError(
            f"{file} is missing: the save did not finish, or hidden files were not copied"
        )
    chunks = _Chunks(folder)
    with parsing(file):
        metadata = _fields(pickles.parse(limits.read_small(file)))
        limits.check_count(len(metadata["state_dict_metadata"]))
        places = dict(map(_place, metadata["storage_data"].items()))
        _check_sizes(folder, list(places.values()))
        tensors = {}
        for key, entry in metadata["state_dict_metadata"].items():
            if entry.name.endswith(".TensorStorageMetadata"):
                tensors[key] = _stored(key, _fields(entry), places, chunks)
            elif not entry.name.endswith(".BytesStorageMetadata"):
                raise ValueError(f"{key!r} is neither a tensor nor bytes")
        paths = {
            key: _path(key, path) for key, path in (metadata.get("planner_data") or {}).items()
        }
        # torch_xla's planner drops a tensor that is replicated across only some of a host's chips.
        if lost := paths.keys() - metadata["state_dict_metadata"].keys():
            raise DamageError(f"{file} lists {format_names(lost)}, which the save never wrote")
        models = models_in(tensors, paths)
        counted = _check_one_step(places, chunks)
        ranks = {
            place.file.split("_")[2] for place in places.values() if place.file.startswith("__")
        }

    def verify_rest() -> None:
        for place in places.values():
            chunks.archive(place).verify()

    return Source(
        format="DCP",
        folder=folder,
        tensors=tensors,
        models=models,
        ranks=len(ranks) or None,
        unchecked=()
        if counted or len(ranks) < 2
        else ("whether all ranks' files are from the same step",),
        verify_reads=chunks.opened.verify_reads,
        verify_rest=verify_rest,
    )


class _Chunks:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.opened = Archives()
        self.archive = cache(self._open)

    def tensor(self, place: _Place) -> ZipTensor:
        archive = self.archive(place)
        with parsing(archive.file):
            return archive.require(archive.root)

    def _open(self, place: _Place) -> Archive:
        archive = Archive(self.folder / place.file, place.start, place.size)
        self.opened.append(archive)
        return archive


def _fields(node: pickles.Stub) -> dict[str, Any]:
    """A dataclass's fields. With slots, its state is a pair of dicts."""
    return dict(node.state[1] if isinstance(node.state, list) else node.state)


def _path(key: str, parts: Sequence[Any]) -> Sequence[str | int]:
    if len(parts) > limits.NESTING or not all(isinstance(part, str | int) for part in parts):
        raise ValueError(f"a key is malformed, or nests deeper than the limit of {limits.NESTING}")
    # `.metadata` has no checksum, but it has each name twice.
    if ".".join(map(str, parts)) != key:
        raise ValueError(f"{key!r} is listed under another name too")
    return parts


def _place(item: tuple[Any, Any]) -> tuple[tuple[str, Shape], _Place]:
    index, info = map(_fields, item)
    if info.get("transform_descriptors"):
        raise ValueError("it is compressed or encrypted by a stream extension")
    place = _Place(info["relative_path"], *limits.integers((info["offset"], info["length"])))
    return (index["fqn"], limits.integers(index.get("offset") or ())), place


def _check_sizes(folder: Location, places: Sequence[_Place]) -> None:
    sizes: dict[str, int] = defaultdict(int)
    for place in places:
        sizes[place.file] = max(sizes[place.file], place.start + place.size)
    for name, size in sizes.items():
        file = folder / name
        if not file.is_file():
            raise DamageError(f"{file} is missing")
        if file.size() != size:
            raise DamageError(
                f"{file} is cut short or from another save: it holds {file.size():,} bytes "
                f"instead of {size:,}"
            )


def _stored(
    key: str, entry: dict[str, Any], places: dict[tuple[str, Shape], _Place], chunks: _Chunks
) -> StoredTensor:
    properties = entry["properties"].state
    dtype = dtype_of(properties["dtype"] if isinstance(properties, dict) else properties[0])
    listed = (
        Box(limits.integers(c["offsets"]), limits.shape(c["sizes"]))
        for c in map(_fields, entry["chunks"])
    )
    # XLA lists a replicated chunk once for each device that holds it.
    boxes = [box for box in dict.fromkeys(listed) if prod(box.size)]
    for box in boxes:
        if (key, box.start) not in places:
            raise DamageError(f"no file holds the part of {key!r} at {list(box.start)}")

    def piece(index: int) -> Piece:
        place = places[key, boxes[index].start]
        tensor = chunks.tensor(place)
        if (tensor.dtype, tensor.shape) != (dtype, boxes[index].size):
            raise DamageError(
                f"{chunks.folder / place.file} is stale: its {key!r} is not as listed"
            )
        return tensor.piece()

    return StoredTensor(dtype, Tiling(key, limits.shape(entry["size"]), boxes), cache(piece))


def _check_one_step(places: dict[tuple[str, Shape], _Place], chunks: _Chunks) -> bool:
    """DCP deals the optimizer's step counts out over the ranks, which dates each rank's file.

    Returns whether every file could be dated. Parameters may lag behind each other for good
    reasons, so only files that each agree on a step of their own count as evidence.
    """
    steps: dict[str, list[float]] = defaultdict(list)
    for (key, start), place in places.items():
        if key.endswith(".step") and not start and len(steps[place.file]) < _STEPS_TO_SAMPLE:
            archive = chunks.archive(place)
            if (tensor := archive.tensor(archive.root)) and not tensor.shape:
                steps[place.file].append(tensor.item())
    dated = {file: found[0] for file, found in steps.items() if len(found) > 1}
    if any(len(set(found)) > 1 for found in steps.values()):
        return False
    if len(set(dated.values())) > 1:
        old, new = min(dated, key=dated.__getitem__), max(dated, key=dated.__getitem__)
        raise DamageError(
            f"{chunks.folder / old} is from step {dated[old]:g}, "
            f"but {new} is from step {dated[new]:g}"
        )
    return dated.keys() == {place.file for place in places.values()}
