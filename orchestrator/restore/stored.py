"""Reads non-tensor state from the ranks' state files. An entry belongs to its name, not a rank."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from orchestrator.control.world import RankInfo
from orchestrator.errors import parsing
from orchestrator.formats.ours.catalog import shard_name
from orchestrator.formats.ours.checkpoint import STATE, Checkpoint
from orchestrator.formats.ours.shard import ShardReader
from orchestrator.state import codec
from orchestrator.state.placement import Placement
from orchestrator.tensors.devices import raw_array, torch_dtype
from orchestrator.tensors.pieces import bytes_of


class StoredState:
    """The entries of a checkpoint's state files, as `rank` sees them. `open_state` makes one."""

    def __init__(
        self, checkpoint: Checkpoint, rank: RankInfo | None, placement: Placement | None
    ) -> None:
        self._checkpoint, self._placement = checkpoint, placement
        self.ranks = len(checkpoint.manifest.nodes)
        self._own = rank.index if rank and self.ranks == rank.world.size else None

    @cached_property
    def names(self) -> set[str]:
        return self._list_names()

    def under(self, prefix: str) -> list[str]:
        return [name.removeprefix(prefix) for name in self.names if name.startswith(prefix)]

    def is_own(self, name: str) -> bool:
        """Whether this very rank saved the entry, in a job of this size."""
        return self._own is not None and self.is_of(name, self._own)

    def is_of(self, name: str, rank: int) -> bool:
        return name in self._file(rank).slots

    def ranks_with(self, name: str) -> list[int]:
        """Find all ranks that saved the entry, by opening every rank's file."""
        return [rank for rank in range(self.ranks) if self.is_of(name, rank)]

    def versions(self, name: str) -> Sequence[int]:
        """List one rank for each value that the entry had, with this rank first if it saved one.

        An entry that means something only to the rank that saved it lists no other ranks.
        """
        ranks = self._distinct_ranks(name)
        if self._own is None or not self.is_own(name):
            return ranks
        return [self._own, *(r for r in ranks if r != self._own and len(ranks) > 1)]

    def read(self, name: str, rank: int | None = None, packages: Collection[str] = ()) -> Any:
        """Decode the entry as `rank` saved it or, by default, its first version."""
        file = self._file(self.versions(name)[0] if rank is None else rank)
        with parsing(file.file):
            text = bytes_of(raw_array(_read(file, name))).tobytes()
            return codec.decode(
                text, lambda n: _read(file, f"{n}:{name}"), packages, self._placement
            )

    def _list_names(self) -> set[str]:
        return set(self._checkpoint.manifest.state_ranks)

    def _distinct_ranks(self, name: str) -> list[int]:
        return self._checkpoint.manifest.state_ranks.get(name, [])

    def _file(self, rank: int) -> ShardReader:
        return self._checkpoint.shard(shard_name(rank, STATE))


def _read(reader: ShardReader, name: str) -> Tensor:
    slot = reader.slot(name)
    tensor = torch.empty(slot.shape, dtype=torch_dtype(slot.dtype), device="cpu")
    reader.read(name, 0, bytes_of(raw_array(tensor)))
    return tensor
