"""The ranks of a job, which of them share a disk, and this rank among them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from orchestrator.errors import format_ranks
from orchestrator.storage.pooled import Disks
from orchestrator.util.threads import usable_cores


class Role(Enum):
    """Which ranks. Each role includes those after it."""

    EVERY_RANK = "every rank"
    NODE = "first rank of each node"
    MAIN = "main rank"  # rank 0, or the first rank of each node when disks are not shared
    FIRST = "rank 0"

    def includes(self, other: "Role") -> bool:
        return [*Role].index(self) <= [*Role].index(other)


EVERY_RANK, NODE, MAIN, FIRST = Role.EVERY_RANK, Role.NODE, Role.MAIN, Role.FIRST


@dataclass(frozen=True)
class World:
    """The ranks that take part, by the node that each runs on."""

    nodes: tuple[str, ...]
    mains: tuple[int, ...] = ()  # for each rank, the first that shares its disk; none if all do

    @classmethod
    def with_a_disk_per_node(cls, nodes: tuple[str, ...]) -> "World":
        firsts: dict[str, int] = {}
        return cls(nodes, tuple(firsts.setdefault(node, rank) for rank, node in enumerate(nodes)))

    @cached_property
    def size(self) -> int:
        return len(self.nodes)

    @cached_property
    def disks(self) -> dict[int, list[int]]:
        """The ranks that write to the same storage, by the main rank among them."""
        groups: dict[int, list[int]] = {}
        for rank in range(self.size):
            groups.setdefault(self.main_of(rank), []).append(rank)
        return groups

    @cached_property
    def _by_node(self) -> dict[int, list[int]]:
        return World.with_a_disk_per_node(self.nodes).disks

    def main_of(self, rank: int) -> int:
        return self.mains[rank] if self.mains else 0

    def ranks(self, role: Role) -> Collection[int]:
        if role is MAIN:
            return self.disks.keys()
        if role is NODE:
            return self._by_node.keys()
        return range(self.size if role is EVERY_RANK else 1)

    def name(self, ranks: Sequence[int]) -> str:
        nodes = list(dict.fromkeys(self.nodes[rank] for rank in sorted(ranks)))
        where = ", ".join(nodes) if len(nodes) <= 4 else f"{len(nodes)} nodes"
        return f"{format_ranks(ranks)} (on {where})"


@dataclass(frozen=True)
class RankInfo:
    """This rank, as a step sees it."""

    index: int
    world: World
    disks: Disks

    @property
    def node(self) -> str:
        return self.world.nodes[self.index]

    @property
    def main(self) -> int:
        return self.world.main_of(self.index)

    @property
    def on_same_disk(self) -> list[int]:
        """The ranks that share this one's storage, itself included."""
        return self.world.disks[self.main]

    @property
    def cores(self) -> int:
        """This rank's share of its machine, as far as it helps storage."""
        return min(8, max(1, usable_cores() // self.world.nodes.count(self.node)))
