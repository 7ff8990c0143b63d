"""One job's dealings with its folder in `snapshot_path`. The first rank on each disk acts."""

from collections.abc import Collection, Sequence
from functools import cache, partial

from orchestrator.storage import Location
from orchestrator.storage.node_disk import free_space, used_space
from orchestrator.storage.pooled import MountNodes, Writers
from orchestrator.tiers.local.disk import delete_if_unused, delete_older, delete_other_runs
from orchestrator.tiers.local.finding import LocalSource
from orchestrator.tiers.local.opening import LocalDisks
from orchestrator.tiers.remote import call_at, with_short_timeout
from orchestrator.util.threads import spawn


class NodeFolder:
    def __init__(self, rank: int, disks: LocalDisks, mount: MountNodes, writers: Writers) -> None:
        self.disks, self._mount, self._writers = disks, mount, writers
        elsewhere = None if disks.is_new else disks.elsewhere
        self.source = LocalSource(partial(self._on_nodes, disks.folders, elsewhere))
        self.restored_from = ""  # which may be another run's snapshot
        on_disks = disks.world.disks
        self.is_first_on_disk = rank in on_disks
        # The ranks whose files this rank answers for: on its disk, and on those that it copies.
        self.own_ranks: Sequence[int] = on_disks.get(rank, ())
        self.neighbours = [on_disks[first] for first in disks.world.copied_to.get(rank, ())]
        self.disk_of = cache(self._disk_of)
        for first, *_ in self.neighbours:  # on Ray, this starts an agent
            spawn(partial(lambda rank: self.disk_of(rank).is_folder(), first), is_endless=True)
        self._has_begun = False

    def is_used_by_others(self) -> bool:
        if not self.disks.lock:
            return False
        with self.disks.lock.exclusive() as is_alone:
            return not is_alone

    def room(self) -> int:
        """Return the bytes that the run's snapshots can take."""
        self._begin()
        return free_space(self.disks.folder) + used_space(self.disks.folder)

    def make_room(self, sequence: int, spared: Collection[int]) -> None:
        if self.is_first_on_disk:
            self._begin()
            delete_older(self.disks.folder, sequence, spared)

    def leave(self, saved: int, outdated: int) -> None:
        """Delete the snapshots before `saved`, and before `outdated` if no other job is there."""
        if not (lock := self.disks.lock):
            return
        try:
            delete_older(self.disks.folder, saved)
        finally:
            lock.release()
        clear = partial(delete_if_unused, sequence=max(saved, outdated))
        clear(self.disks.folder)
        if self.source.disks and (saved or outdated):  # on nodes that an earlier attempt had
            for disk in {*self.source.disks} - {*self._on_nodes(self.disks.folders, None)}:
                call_at(disk, clear)

    def _disk_of(self, rank: int) -> Location:
        node = self.disks.world.nodes[rank]
        if not (found := self._on_nodes([node], None)):
            raise OSError(f"the node {node} has left the cluster")
        return found[0]

    def _begin(self) -> None:
        """Clear other runs away. On opening, the job may have yet to open its next Checkpointer."""
        if not self._has_begun:
            self._has_begun = True
            delete_other_runs(self.disks.folder, self.restored_from)
            if 0 in self.own_ranks:
                own = self._on_nodes(self.disks.folders, None)
                self._writers.record_snapshots(self.disks.elsewhere, [*own, *self.source.disks])

    def _on_nodes(self, nodes: Collection[str], elsewhere: str | None) -> list[Location]:
        found = self._mount({node: self.disks.folders[node] for node in nodes}, elsewhere)
        return [*dict.fromkeys(map(with_short_timeout, found))]
