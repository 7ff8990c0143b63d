"""From the ranks' local plans to the global one: who writes what, and whether the job goes on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from orchestrator.control.dag import Decision, DecisionContext
from orchestrator.control.sync_point import RestartReason, Stop
from orchestrator.control.world import World
from orchestrator.errors import CheckpointError
from orchestrator.run.calls import SET_A_FLAG
from orchestrator.save.assignment import SAVE, SNAPSHOT, Assignment, Assignments, Holdings, assign
from orchestrator.tiers.agent import peers
from orchestrator.util.units import format_size

# A disk holds the newest whole snapshot, the next, and that of a save in flight.
_ON_DISK = 3


class Capacity(NamedTuple):
    """What a rank knows of the memory that snapshots could have."""

    on_node: int  # free, or held by its agent
    in_buffers: int  # this rank's own
    budget: int | None


class DiskSpace(NamedTuple):
    """What the first rank on a disk knows of the room that snapshots could have there."""

    folder: str
    free: int  # or taken by the run's snapshots
    ranks: Sequence[int]  # whose files it is to hold


class LocalPlan(NamedTuple):
    holdings: Holdings
    is_signalled: bool = False
    capacity: Capacity | DiskSpace | None = None  # for a snapshot whose pieces have changed
    notice: str | None = None
    steps: int | None = None  # see `TrainingState.count_steps`


class GlobalPlan(NamedTuple):
    assignment: Assignment | None  # None if it is as it was
    restart: RestartReason | None
    notice: str | None  # of rank 0


def make_global_plan(
    reports: Mapping[int, LocalPlan], context: DecisionContext
) -> Decision[GlobalPlan]:
    for ranks in context.world.groups.values():
        _check_same_step({rank: reports[rank] for rank in ranks})
    purpose = reports[0].holdings.purpose
    assigned = assign({rank: plan.holdings for rank, plan in reports.items()}, context)
    if capacities := {rank: plan.capacity for rank, plan in reports.items() if plan.capacity}:
        sizes, world = context.memory(Assignments).by_purpose[purpose].sizes, context.world
        _check_memory(
            {r: c for r, c in capacities.items() if isinstance(c, Capacity)}, sizes, world
        )
        _check_disks(
            {r: c for r, c in capacities.items() if isinstance(c, DiskSpace)}, sizes, world
        )
    is_signalled = any(plan.is_signalled for plan in reports.values())
    is_resumable = purpose in (SAVE, SNAPSHOT)
    restart = context.memory(Stop).ends_attempt(is_signalled) if is_resumable else None
    common = GlobalPlan(None, restart, reports[0].notice)
    own = {rank: common._replace(assignment=each) for rank, each in assigned.by_rank.items()}
    return Decision(common, own)


def _check_same_step(plans: Mapping[int, LocalPlan]) -> None:
    by_steps = {plan.steps: rank for rank, plan in plans.items() if plan.steps is not None}
    if len(by_steps) > 1:
        raise CheckpointError(
            f"rank {by_steps[max(by_steps)]} has taken more optimizer steps than rank "
            f"{by_steps[min(by_steps)]}, so their shards do not belong together. {SET_A_FLAG}"
        )


def _check_disks(disks: Mapping[int, DiskSpace], sizes: Sequence[int], world: World) -> None:
    for rank, disk in disks.items():
        if (needed := _ON_DISK * sum(sizes[each] for each in disk.ranks)) > disk.free:
            raise CheckpointError(
                f"snapshots need {format_size(needed)} in {disk.folder} on {world.nodes[rank]}, "
                f"but {format_size(disk.free)} is free. Make room there, name another "
                "snapshot_path, or use more nodes."
            )


def _check_memory(capacities: Mapping[int, Capacity], sizes: Sequence[int], world: World) -> None:
    """Check for two snapshots of a node's own, and a copy or else its save in flight."""
    own, buffers = Counter[str](), Counter[str]()
    ring = peers(world, world.nodes[0])
    each = 2 if ring else 3
    free: dict[str, int] = {}
    for rank, node in enumerate(world.nodes):
        own[node] += sizes[rank]
        if capacity := capacities.get(rank):
            if capacity.budget is not None and sizes[rank] > capacity.budget:
                raise CheckpointError(
                    f"the state of rank {rank} takes {format_size(sizes[rank])}, and a snapshot "
                    "must hold all of it. Raise memory_budget from "
                    f"{format_size(capacity.budget)}, or name a snapshot_path."
                )
            free[node] = min(capacity.on_node, free.get(node, capacity.on_node))
            # Memory that was pinned on too large an estimate cannot hold another node's copies.
            buffers[node] += min(capacity.in_buffers, each * sizes[rank])
    copies = Counter[str]()
    for node, peer in ring.items():
        copies[peer] += own[node]
    for node in free:
        needed, have = each * own[node] + copies[node], free[node] + buffers[node]
        if needed > have:
            raise CheckpointError(
                f"snapshots need {format_size(needed)} of memory on {node}, whose ranks hold "
                f"{format_size(own[node])} of state, but {format_size(have)} is free. Use more "
                "nodes or larger ones, or name a snapshot_path."
            )
