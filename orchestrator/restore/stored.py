"""Finds a document in the ranks' state files. It belongs to its name, and not to a rank."""

from collections.abc import Collection, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from orchestrator.control.world import RankInfo
from orchestrator.errors import parsing
from orchestrator.formats.ours.catalog import shard_name
from orchestrator.formats.ours.checkpoint import STATE, Checkpoint
from orchestrator.formats.ours.shard import ShardReader
from orchestrator.state import codec
from orchestrator.tensors.devices import raw_array, torch_dtype
from orchestrator.tensors.pieces import bytes_of


class StoredDocuments:
    def __init__(
        self, checkpoint: Checkpoint, rank: RankInfo | None = None, gpu: torch.device | None = None
    ) -> None:
        self._checkpoint, self._gpu = checkpoint, gpu
        self._manifest = manifest = checkpoint.manifest
        self.ranks = len(manifest.nodes)
        self._own = rank.index if rank and self.ranks == rank.world.size else None

    @cached_property
    def names(self) -> set[str]:
        names = set(self._manifest.state_ranks)
        if self._manifest.version == 1:  # it lists only those that were the same on all ranks
            names |= {n for n in self._file(self._own or 0).slots if not n[0].isdigit()}
        return names

    def is_own(self, name: str) -> bool:
        """Whether this very rank saved it, in a job of this size."""
        return self._own is not None and self.is_of(name, self._own)

    def is_of(self, name: str, rank: int) -> bool:
        return name in self._file(rank).slots

    def ranks_with(self, name: str) -> list[int]:
        """It opens every rank's file."""
        return [rank for rank in range(self.ranks) if self.is_of(name, rank)]

    def versions(self, name: str) -> Sequence[int]:
        """A rank for each value that it had, this one's first. None if it was a rank's own."""
        ranks = self._manifest.state_ranks.get(name)
        if ranks is None:
            ranks = self.ranks_with(name) if name.startswith(("engine/", "optimizer/")) else []
        if self._own is None or not self.is_own(name):
            return ranks
        return [self._own, *(r for r in ranks if r != self._own and len(ranks) > 1)]

    def read(self, name: str, rank: int, packages: Collection[str] = ()) -> Any:
        file = self._file(rank)
        with parsing(file.file):
            document = bytes_of(raw_array(_read(file, name))).tobytes()
            return codec.decode(document, partial(_read_indexed, file, name), packages, self._gpu)

    def under(self, prefix: str) -> list[str]:
        return [name.removeprefix(prefix) for name in self.names if name.startswith(prefix)]

    def format_1_extra_state(self, model: str) -> dict[str, Any] | None:
        """It lay in the engine's document, by the prefix of its module."""
        if self._manifest.version > 1:
            return None
        name = f"engine/{model}"
        with parsing(name):
            return {
                prefix: value
                for rank in reversed(self.versions(name))
                for prefix, value in self.read(name, rank)["modules"].items()
            }

    def _file(self, rank: int) -> ShardReader:
        return self._checkpoint.shard(shard_name(rank, STATE))


def _read(reader: ShardReader, name: str) -> Tensor:
    slot = reader.slot(name)
    tensor = torch.empty(slot.shape, dtype=torch_dtype(slot.dtype), device="cpu")
    reader.read(name, 0, bytes_of(raw_array(tensor)))
    return tensor


def _read_indexed(reader: ShardReader, name: str, index: int) -> Tensor:
    return _read(reader, f"{index}:{name}")
