"""This rank, as a step sees it."""

from dataclasses import dataclass

from orchestrator.control.world import World
from orchestrator.storage.nodes import Disks
from orchestrator.util.threads import usable_cores


@dataclass(frozen=True)
class Rank:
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
