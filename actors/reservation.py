"""A job's room on CPUs or GPUs, held from one attempt to the next. It shrinks and grows."""

import time
from collections import Counter
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from orchestrator.actors import placement
from orchestrator.actors.nodes import Node, usable_nodes
from orchestrator.actors.placement import Placement, ResourceRequest

_LOOK_SECONDS = 1.0
_SETTLE_SECONDS = 2.0  # nodes often come several at once, and each resize is a restart
_CLAIM_SECONDS = 3.0  # for room that looked free


class Reservation:
    def __init__(self, request: ResourceRequest) -> None:
        self._request = request
        self._most = request.ranks or 1
        self._least = request.least or self._most
        self._resources = placement.resources_of_a_rank(request)
        self._held: Placement | None = None
        # One group for each rank that it lacks. While pending, they make an autoscaler add nodes.
        self._wishes: list[Any] = []
        self._granted = 0
        self._looked_at = self._granted_at = 0.0

    def renew(self) -> Placement:
        """As many places as there are, on the nodes that it had if it can."""
        if not (self._held and self._move()):
            self.release()
            self._held = placement.place(self._request, self._least)
            if self._least < self._most and not self._move():
                self._held = placement.place(self._request, self._least)
        assert self._held
        missing = self._most - len(self._held.bundles) - len(self._wishes)
        self._wishes += [placement_group([self._resources]) for _ in range(missing)]
        return self._held

    def has_more_room(self) -> bool:
        now = time.monotonic()
        if self._wishes and now > self._looked_at + _LOOK_SECONDS:
            granted = self._places_in(self._wishes, usable_nodes()).total()
            if granted != self._granted:
                self._granted, self._granted_at = granted, now
            self._looked_at = now
        is_settled = self._granted == len(self._wishes) or now > self._granted_at + _SETTLE_SECONDS
        return self._granted > 0 and is_settled

    def release(self) -> None:
        held, self._held, self._granted = self._held, None, 0
        while self._wishes:
            remove_placement_group(self._wishes.pop())
        if held:
            held.release()

    def _move(self) -> bool:
        """To the best places that there are just now. False if those are too few."""
        assert self._held
        before = Counter(self._held.nodes)
        usable = usable_nodes(suspects=before)
        room = self._places_in([self._held.group, *self._wishes], usable) + self._free(usable)
        # Ranks stay where their snapshots and standbys are. New ones go on as few nodes as can be.
        staying = before & room
        others = sorted((room - staying).items(), key=lambda own: (-before[own[0]], -own[1]))
        chosen = [*staying.elements(), *Counter(dict(others)).elements()][: self._most]
        if Counter(chosen) == before:
            self._granted = 0
            return True
        self.release()
        if len(chosen) >= self._least:
            self._held = placement.place_on(self._request, chosen, _CLAIM_SECONDS)
        return self._held is not None

    def _free(self, usable: set[Node]) -> Counter[Node]:
        free = ray._private.state.available_resources_per_node()  # Ray has no public way to ask

        def places(node: Node) -> int:
            have = free.get(node.id, {})
            fitting = (have.get(name, 0) / amount for name, amount in self._resources.items())
            return min(int(min(fitting) + 1e-6), self._most)

        return Counter({node: places(node) for node in sorted(usable)})

    def _places_in(self, groups: list[Any], usable: set[Node]) -> Counter[Node]:
        by_id = {node.id: node for node in usable}
        tables = (placement_group_table(group) for group in groups)
        ids = (id for table in tables for id in table["bundles_to_node_id"].values())
        return Counter(by_id[id] for id in ids if id in by_id)
