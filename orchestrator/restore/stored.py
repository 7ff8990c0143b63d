"""Reads non-tensor state from the ranks' state files. An entry belongs to its name, not a rank."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from orchestrator.control.world import RankInfo, World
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
        saved = World(tuple(checkpoint.manifest.nodes), workers=checkpoint.manifest.workers)
        self.ranks, self.own_ranks = saved.size, _predecessors(rank, saved) if rank else []

    @cached_property
    def names(self) -> set[str]:
        return self._list_names()

    def under(self, prefix: str) -> list[str]:
        return [name.removeprefix(prefix) for name in self.names if name.startswith(prefix)]

    def is_own(self, name: str) -> bool:
        """Whether this very rank saved the entry, in a group of this size."""
        return any(self.is_of(name, rank) for rank in self.own_ranks)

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
        if (own := next((rank for rank in self.own_ranks if self.is_of(name, rank)), None)) is None:
            return ranks
        return [own, *(rank for rank in ranks if rank != own and len(ranks) > 1)]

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


def _predecessors(rank: RankInfo, saved: World) -> list[int]:
    """List the saved ranks that were in this one's place, in groups that have kept their size.

    There are several if the models of one worker were on workers of their own.
    """
    places = rank.world.places_of(rank.index)
    kept = [g for g in places if len(saved.groups.get(g, ())) == len(rank.world.groups[g])]
    return [
        other
        for other in dict.fromkeys(saved.groups[group][places[group]] for group in kept)
        if all(
            g in kept and at == places[g] for g, at in saved.places_of(other).items() if g in places
        )
    ]


def _read(reader: ShardReader, name: str) -> Tensor:
    slot = reader.slot(name)
    tensor = torch.empty(slot.shape, dtype=torch_dtype(slot.dtype), device="cpu")
    reader.read(name, 0, bytes_of(raw_array(tensor)))
    return tensor
