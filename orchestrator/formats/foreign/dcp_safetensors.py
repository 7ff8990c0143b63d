"""DCP's sharded safetensors. Each file says where its parts begin, and nothing else."""

import re
from collections import defaultdict
from collections.abc import Sequence
from math import prod

from orchestrator.errors import DamageError, format_list, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers.safetensors import piece_in, read_header
from orchestrator.formats.limits import visible_names
from orchestrator.formats.source import NO_CHECKSUMS, Source, models_in
from orchestrator.storage import Location
from orchestrator.tensors.pieces import Piece, StoredTensor
from orchestrator.tensors.regions import Box

_SHARD = re.compile(r"shard-([0-9]{5})-model-([0-9]{5})-of-([0-9]{5})\.safetensors")


def recognises(names: Sequence[str]) -> bool:
    return any(map(_SHARD.fullmatch, names))


def read(folder: Location) -> Source:
    files = [match for name in visible_names(folder) if (match := _SHARD.fullmatch(name))]
    ranks = _check_numbering(folder, files)
    parts: dict[str, list[tuple[str, str, Box, Piece]]] = defaultdict(list)
    for name in (match[0] for match in files):
        header = read_header(folder / name)
        with parsing(folder / name):
            offsets = limits.parse_json(header.metadata["DCP_SHARDING_INFO"])
            for key, slot in header.slots.items():
                start = limits.integers(offsets[key]["saved_offsets"])
                # A 0-d tensor is given the offsets of its shape, or [0].
                box = Box(start if slot.shape else (), slot.shape)
                parts[key].append((name, slot.dtype, box, piece_in(folder / name, slot)))
    tensors = {key: _join(folder, key, found) for key, found in parts.items()}
    return Source(
        format="DCP safetensors",
        folder=folder,
        tensors=tensors,
        models=models_in(tensors, {}),
        ranks=ranks,
        own_files=[match[0] for match in files],
        undetectable=[
            f"whether shards after number {ranks} are missing (--config DIR checks the shapes)",
            NO_CHECKSUMS,
        ],
    )


def _check_numbering(folder: Location, files: Sequence[re.Match[str]]) -> int:
    ranks, outputs, totals = ({int(match[group]) for match in files} for group in (1, 2, 3))
    if stale := next((match[0] for match in files if int(match[3]) != min(totals)), None):
        raise DamageError(f"{folder / stale} and {files[0][0]} are from different saves")
    if missing := set(range(1, max(ranks) + 1)) - ranks:
        raise DamageError(f"{folder / f'shard-{min(missing):05}-*.safetensors'} is missing")
    if missing := set(range(1, max(totals) + 1)) - outputs:
        raise DamageError(f"{folder / f'shard-*-model-{min(missing):05}-of-*'} is missing")
    return max(ranks)


def _join(folder: Location, key: str, parts: list[tuple[str, str, Box, Piece]]) -> StoredTensor:
    files = format_list([name for name, *_ in parts], 6)
    parts = [part for part in parts if prod(part[2].size)] or parts[:1]
    try:
        with parsing(f"tensor {key!r}"):
            (dtype,) = {dtype for _, dtype, _, _ in parts}
            ends = [map(sum, zip(*box, strict=True)) for _, _, box, _ in parts]
            shape = limits.shape(map(max, zip(*ends, strict=True)))
            return StoredTensor.of(key, dtype, shape, [(box, piece) for _, _, box, piece in parts])
    except DamageError as error:
        raise DamageError(
            f"{error}. One of its shards in {folder} is missing or stale: {files}"
        ) from None
