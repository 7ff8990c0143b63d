"""The ranks of a job, their groups, which of them share a disk, and this rank among them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from itertools import pairwise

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

Groups = Mapping[str, Sequence[int]]  # ranks by name, in the order of their process group
NO_WORKERS: Groups = {}
# The name of the group that makes the Checkpointer's calls: all ranks, or else the driver.
CALLERS = ""


def group_in(name: str) -> str:
    """Give the group of something that a worker has attached, such as `policy.scheduler`."""
    return name.partition(".")[0]


@dataclass(frozen=True)
class World:
    """The ranks that take part, by the node that each runs on."""

    nodes: tuple[str, ...]
    mains: tuple[int, ...] = ()  # for each rank, the first that shares its disk; none if all do
    workers: Groups = field(default_factory=dict, hash=False)  # if any, rank 0 is their driver

    def with_a_disk_per_node(self) -> "World":
        firsts: dict[str, int] = {}
        mains = (firsts.setdefault(node, rank) for rank, node in enumerate(self.nodes))
        return replace(self, mains=tuple(mains))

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
    def groups(self) -> Groups:
        return {CALLERS: range(1 if self.workers else self.size), **self.workers}

    @cached_property
    def _by_node(self) -> dict[int, list[int]]:
        return self.with_a_disk_per_node().disks

    @cached_property
    def _places(self) -> dict[int, dict[str, int]]:
        places: dict[int, dict[str, int]] = defaultdict(dict)
        for group, ranks in self.groups.items():
            for place, rank in enumerate(ranks):
                places[rank][group] = place
        return places

    def places_of(self, rank: int) -> Mapping[str, int]:
        """Give the groups that a rank is in, each with its position there."""
        return self._places[rank]

    def ranks_for(self, name: str) -> Sequence[int]:
        """List the ranks of the group that a model or an entry of `state=` belongs to."""
        return self.groups.get(group_in(name), self.groups[CALLERS])

    def describers_of(self, model: str) -> Collection[int]:
        """List the ranks that make a model's small files. A driver lacks its workers' models."""
        return self.ranks_for(model)[:1] if self.workers else self.ranks(MAIN)

    @cached_property
    def copied_to(self) -> dict[int, list[int]]:
        """For each main rank, the main ranks whose files its disk keeps a copy of.

        The disks form a ring. A driver's own disk is often small, so it is spared if it can be.
        """
        ring = [*self.disks]
        if self.workers and self.disks[0] == [0] and len(ring) > 2:
            return {0: [], ring[1]: [ring[-1], 0]} | {b: [a] for a, b in pairwise(ring[1:])}
        return {main: [ring[at - 1]] if len(ring) > 1 else [] for at, main in enumerate(ring)}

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
        return f"{self.label(ranks)} (on {where})"

    def label(self, ranks: Iterable[int]) -> str:
        """Name ranks as the user knows them, such as `rank 1 of 'critic'`."""
        if not self.workers:
            return format_ranks(ranks)
        by_groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for places in map(self.places_of, sorted(ranks)):
            first = next(iter(places.values()))
            by_groups[(*(group for group, at in places.items() if at == first),)].append(first)
        return " and ".join(
            "the driver"
            if CALLERS in groups
            else f"{format_ranks(places)} of {'/'.join(map(repr, groups))}"
            for groups, places in by_groups.items()
        )

    def explain_numbers(self, message: str) -> str:
        """Say who is meant, in a message that numbers the driver and its workers in one row."""
        if not (self.workers and re.search(r"\branks? \d", message)):
            return message
        groups = (f"{group!r} has {format_ranks(ranks)}" for group, ranks in self.workers.items())
        return f"{message} (Here the driver is rank 0, {', and '.join(groups)}.)"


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
    def group_size(self) -> int:
        """The number of ranks in the largest of this rank's groups."""
        return max(len(self.world.groups[group]) for group in self.world.places_of(self.index))

    def within(self, group: str) -> "RankInfo":
        """See this rank as if that group were the whole job. An outsider counts as its first."""
        nodes = tuple(self.world.nodes[rank] for rank in self.world.groups[group])
        return RankInfo(self.world.places_of(self.index).get(group, 0), World(nodes), self.disks)

    def describes(self, model: str) -> bool:
        return self.index in self.world.describers_of(model)

    @property
    def cores(self) -> int:
        """This rank's share of its machine, as far as it helps storage."""
        return min(8, max(1, usable_cores() // self.world.nodes.count(self.node)))
