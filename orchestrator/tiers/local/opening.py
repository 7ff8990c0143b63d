"""The plan that opens a `snapshot_path`: which folder is the run's, and which nodes share it?"""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from orchestrator.control.dag import Decision, DecisionContext, from_first_rank
from orchestrator.control.plan import Plan, PlanBuilder, combine
from orchestrator.control.world import FIRST, MAIN, NODE, RankInfo, World
from orchestrator.errors import CheckpointError, describe
from orchestrator.formats.ours.history import History
from orchestrator.formats.ours.run import Run, name_for_snapshots
from orchestrator.storage import (
    Address,
    Location,
    locate_for_writing,
    new_token,
    path_on_other_nodes,
)
from orchestrator.storage.local import LocalPath
from orchestrator.storage.node_disk import FolderLock
from orchestrator.tiers.local.disk import snapshots_in


class SnapshotRoot(NamedTuple):
    """The argument, on this node and on those without ranks."""

    here: LocalPath
    elsewhere: str

    @classmethod
    def parse(cls, address: Address, run: Location) -> "SnapshotRoot":
        if not (isinstance(address, str | os.PathLike) and os.fspath(address).strip()):
            fault = "is not a path"
        elif not isinstance(folder := locate_for_writing(address), LocalPath):
            fault = "is an object store"
        elif f"{folder}/".startswith(f"{run}/"):
            fault = "lies in the run's own folder"
        else:
            return cls(folder, path_on_other_nodes(address))
        raise CheckpointError(
            f"snapshot_path={address!r} {fault}. Name a folder on each node's own disk, such as "
            "/nvme/snapshots or /dev/shm/snapshots."
        )


class _RunFacts(NamedTuple):
    identity: str
    is_new: bool
    newest_commit: tuple[int, int]
    token: str  # of this opening


class _Seen(NamedTuple):
    """What a rank sees in the folder."""

    folder: str
    first_rank: int  # on this disk
    first_sequence: int


class _Layout(NamedTuple):
    world: World  # with the first rank on each disk as its main rank
    folders: dict[str, str]  # by node
    first_sequence: int


@dataclass(frozen=True)
class LocalDisks:
    """Where a job's snapshots go."""

    folder: LocalPath  # the run's, on this node
    lock: FolderLock | None  # held by the first rank on each disk, which looks after the folder
    world: World
    folders: Mapping[str, str]  # by node
    elsewhere: str  # on nodes without ranks
    identity: str  # of the run
    is_new: bool  # that identity, so that no disk has a snapshot
    first_sequence: int
    newest_commit: tuple[int, int]


def open_disks_plan(
    rank: RankInfo, run: Run | None, pooled: Callable[[], Run], name: str, path: SnapshotRoot
) -> Plan[LocalDisks]:
    """Plan finding the run's folder on each node's disk.

    `run` is None if it can only be read. `pooled` gives it as all nodes together have it, and
    `name` is its path on any of them.
    """
    plan = PlanBuilder("Checkpointer(snapshot_path=...)")
    facts = plan.decide(from_first_rank, plan.step(read_run, pooled, on=FIRST))
    plan.step(mark_run, run, facts, on=MAIN)
    folder = facts.map(lambda facts: path.here / name_for_snapshots(name, facts.identity))
    probe = combine(partial(_probe, rank.index), folder, facts)
    locks: list[FolderLock] = []
    placed = plan.step(place_probe, probe, locks, on=NODE)
    plan.on_end(LocalPath.remove, placed)
    layout = plan.decide(_lay_out, plan.step(find_probes, rank, folder, facts, after=[placed]))

    def finish(layout: _Layout, facts: _RunFacts) -> LocalDisks:
        if locks and rank.index not in layout.world.disks:
            locks.pop().release()
        own = path.here / name_for_snapshots(name, facts.identity)
        elsewhere = f"{path.elsewhere}/{own.name}"
        world, folders, first = layout
        lock = locks[0] if locks else None
        return LocalDisks(
            own,
            lock,
            world,
            folders,
            elsewhere,
            facts.identity,
            facts.is_new,
            first,
            facts.newest_commit,
        )

    return plan.build(combine(finish, layout, facts))


def read_run(pooled: Callable[[], Run]) -> _RunFacts:
    run = pooled()
    identity, newest = run.identity(), next(iter(History(run)), None)
    position = newest.attempt.position if newest else (0, 0)
    return _RunFacts(identity or new_token(), not identity, position, new_token())


def mark_run(run: Run | None, facts: _RunFacts) -> None:
    if run and run.identity() != facts.identity:
        run.identity_marker(facts.identity).claim()


def place_probe(probe: LocalPath, locks: list[FolderLock]) -> LocalPath:
    try:
        locks.append(FolderLock.make(probe.parent))
        probe.write([])
    except OSError as error:
        raise CheckpointError(
            f"snapshot_path cannot be used ({describe(error)}). Name a folder that this user can "
            "write to on every node."
        ) from error
    return probe


def find_probes(rank: RankInfo, folder: LocalPath, facts: _RunFacts) -> _Seen:
    prefix = _probe("", folder, facts).name
    seen = [int(name.removeprefix(prefix)) for name in folder.names() if name.startswith(prefix)]
    # Numbers follow the clock, so that they also order the snapshots of jobs on other nodes.
    used = max(map(attrgetter("sequence"), snapshots_in(folder)), default=0)
    return _Seen(folder.path, min([rank.index, *seen]), max(used + 1, time.time_ns() // 10**6))


def _probe(rank: int | str, folder: LocalPath, facts: _RunFacts) -> LocalPath:
    return folder / f".probe-{facts.token}-{rank}"


def _lay_out(reports: Mapping[int, _Seen], context: DecisionContext) -> Decision[_Layout]:
    nodes, by_node = context.world.nodes, context.world.with_a_disk_per_node()
    for rank, seen in reports.items():
        if seen.folder != reports[first := by_node.main_of(rank)].folder:
            raise CheckpointError(
                f"ranks {first} and {rank} are both on {nodes[rank]}, but differ in snapshot_path; "
                "give them the same"
            )
    mains = tuple(reports[first].first_rank for first in by_node.mains)
    folders = {nodes[rank]: reports[rank].folder for rank in by_node.disks}
    first = max(seen.first_sequence for seen in reports.values())
    return Decision(_Layout(replace(context.world, mains=mains), folders, first))
