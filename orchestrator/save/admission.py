"""The coordinator's answer to a save's arrival: who writes what, and whether the job goes on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from orchestrator.control.dag import Decision, DecisionContext
from orchestrator.control.keepers import peers
from orchestrator.control.stop import Cut, Stop
from orchestrator.control.world import World
from orchestrator.errors import CheckpointError
from orchestrator.save.assignment import EXPORT, Assignment, Assignments, Offering, assign
from orchestrator.util.units import format_size

# A node holds the newest whole snapshot and the next, and its own ranks' save in flight.
_OWN, _COPIES = 3, 2


class Room(NamedTuple):
    """What a rank knows of the memory that snapshots could have."""

    on_node: int  # free, or held by its keeper
    in_buffers: int  # this rank's own
    budget: int | None


class Arrival(NamedTuple):
    offering: Offering
    is_signalled: bool = False
    room: Room | None = None  # with a new offer for a snapshot
    hook_failure: str | None = None


class Admission(NamedTuple):
    assignment: Assignment | None  # None if it is as it was
    cut: Cut | None
    hook_failure: str | None


def admit(reports: Mapping[int, Arrival], context: DecisionContext) -> Decision[Admission]:
    purpose = reports[0].offering.purpose
    assigned = assign({rank: arrival.offering for rank, arrival in reports.items()}, context)
    if rooms := {rank: arrival.room for rank, arrival in reports.items() if arrival.room}:
        _check_room(rooms, context.memory(Assignments).by_purpose[purpose].sizes, context.world)
    is_signalled = any(arrival.is_signalled for arrival in reports.values())
    cut = None if purpose == EXPORT else context.memory(Stop).ends_attempt(is_signalled)
    common = Admission(None, cut, reports[0].hook_failure)
    own = {rank: common._replace(assignment=each) for rank, each in assigned.by_rank.items()}
    return Decision(common, own)


def _check_room(rooms: Mapping[int, Room], sizes: Sequence[int], world: World) -> None:
    own, buffers = Counter[str](), Counter[str]()
    free: dict[str, int] = {}
    for rank, node in enumerate(world.nodes):
        own[node] += sizes[rank]
        if room := rooms.get(rank):
            if room.budget is not None and sizes[rank] > room.budget:
                raise CheckpointError(
                    f"the state of rank {rank} takes {format_size(sizes[rank])}, and a snapshot "
                    f"must hold all of it. Raise memory_budget from {format_size(room.budget)}, "
                    "or use save()."
                )
            free[node] = min(room.on_node, free.get(node, room.on_node))
            buffers[node] += room.in_buffers
    copies = {peer: own[node] for node, peer in peers(world.nodes, world.nodes[0]).items()}
    for node in free:
        needed, have = _OWN * own[node] + _COPIES * copies.get(node, 0), free[node] + buffers[node]
        if needed > have:
            raise CheckpointError(
                f"snapshots need {format_size(needed)} of memory on {node}, whose ranks hold "
                f"{format_size(own[node])} of state, but {format_size(have)} is free. Use more "
                "nodes or larger ones, or use save()."
            )
