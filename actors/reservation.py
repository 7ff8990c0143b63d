"""A job's CPUs or GPUs, held from one attempt to the next. It shrinks and grows.

Ray frees a placement group only as a whole, and another job may take what is freed. So a job that
may be placed again holds a group on each node, and gives up only those of the nodes that it loses.
"""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from orchestrator.actors import placement
from orchestrator.actors.nodes import Node, draining_among, get_while_starting
from orchestrator.actors.partitions import UsableNodes
from orchestrator.actors.placement import Bundle, Placement, ResourceRequest
from orchestrator.errors import format_list

_REGROUP_SECONDS = 5  # Ray's `wait` rounds down to whole seconds
_LOOK_SECONDS = 1.0
_SETTLE_SECONDS = 2.0  # nodes often come several at once, and each resize is a restart


class Reservation:
    def __init__(self, request: ResourceRequest, can_restart: bool, nodes: UsableNodes) -> None:
        self._request, self._nodes = request, nodes
        self._most = request.ranks or 1
        self._least = request.least or self._most
        self._holds_by_node = can_restart or self._least < self._most
        self._resources = placement.resources_of_a_rank(request)
        self._groups: set[Any] = set()  # all that are not given back yet
        self._held: list[Bundle] = []
        # One group for each rank that it lacks. While pending, they make an autoscaler add nodes.
        self._wishes: list[Any] = []
        self._granted = 0
        self._looked_at = self._granted_at = 0.0

    def renew(self) -> Placement:
        """As many places as there are, among them all that it had and can still use."""
        avoided, usable = self._nodes.avoided, self._nodes.look()
        if self._nodes.avoided != avoided:
            self._withdraw_wishes()
        lost = {bundle.group for bundle in self._held if bundle.node not in usable}
        self._held = [bundle for bundle in self._held if bundle.group not in lost]
        self._give_back(lost)
        if self._missing and not self._wishes:  # together, so as to get few nodes
            group = self._ask_for(self._missing)
            if placement.is_granted(group):
                self._hold(group)
            else:
                self._give_back({group})
        if self._held:
            self._take_single_places()
        while len(self._held) < self._least:
            self.release()  # jobs that each held a part could wait for one another
            self._wait_for_least()
            self._take_single_places()
        if "GPU" in self._resources:
            self._find_gpus()
        return Placement(self._resources, sorted(self._held, key=lambda b: (b.node, b.gpu)))

    def move_off(self, nodes: set[Node]) -> list[Node]:
        """Move the places on those nodes to others that are free now. Return the nodes left."""
        left = []
        for node in sorted(nodes):
            if not (own := [bundle for bundle in self._held if bundle.node == node]):
                continue
            if placement.is_granted(group := self._ask_for(len(own), but=nodes)):
                self._held = [bundle for bundle in self._held if bundle.node != node]
                self._hold(group)
                self._give_back({bundle.group for bundle in own})
                left.append(node)
            else:
                self._give_back({group})
        return left

    def can_grow(self) -> bool:
        now = time.monotonic()
        if self._wishes and self._nodes.has_one_returned():
            self._nodes.look()
            self._withdraw_wishes()
            self._wish()
        if self._wishes and now > self._looked_at + _LOOK_SECONDS:
            if (granted := len(self._granted_wishes())) != self._granted:
                self._granted, self._granted_at = granted, now
            self._looked_at = now
        is_settled = self._granted == len(self._wishes) or now > self._granted_at + _SETTLE_SECONDS
        return self._granted > 0 and is_settled

    def release(self) -> None:
        self._held, self._wishes, self._granted = [], [], 0
        self._give_back({*self._groups})

    @property
    def _missing(self) -> int:
        return self._most - len(self._held)

    def _ask_for(self, ranks: int, node: Node | None = None, but: Iterable[Node] = ()) -> Any:
        """A try on a node that has lost power would hold up all of Ray's placing for a minute."""
        avoided = ",".join(each.id for each in self._nodes.avoided.union(but))
        rule = node.id if node else avoided and f"!in({avoided})"
        options: Any = {"bundle_label_selector": [{"ray.io/node-id": rule}] * ranks} if rule else {}
        group = placement_group([self._resources] * ranks, strategy="PACK", **options)
        self._groups.add(group)
        return group

    def _give_back(self, groups: set[Any]) -> None:
        # Ray loses the resources of a group that is removed while it is being placed.
        for group in groups:
            placement.is_granted(group)
            self._groups.remove(group)
            remove_placement_group(group)

    def _wait_for_least(self) -> None:
        timeout = placement.choose_timeout(self._request, self._least, self._resources)
        group = self._ask_for(self._least)

        def is_ready(seconds: float) -> bool:
            return bool(group.wait(seconds) or self._nodes.has_one_returned())

        def shortage() -> str:
            return placement.current_shortage(self._least, self._resources, self._nodes.avoided)

        placement.wait_for_capacity(is_ready, shortage, timeout)
        if placement.bundles_in(group):
            self._hold(group)
        else:
            self._give_back({group})
            self._nodes.look()

    def _hold(self, group: Any) -> None:
        """It holds none of those resources if another job gets in between."""
        bundles = placement.bundles_in(group)
        counts = Counter(bundle.node for bundle in bundles)
        if len(counts) <= 1 or not self._holds_by_node:
            self._held += bundles
            return
        own = {self._ask_for(ranks, node) for node, ranks in counts.items()}
        self._give_back({group})
        if all(each.wait(_REGROUP_SECONDS) for each in own):
            self._held += [bundle for each in own for bundle in placement.bundles_in(each)]
        else:
            self._give_back(own)

    def _wish(self) -> None:
        new = [self._ask_for(1) for _ in range(self._missing - len(self._wishes))]
        self._wishes += new
        all(map(placement.is_granted, new))

    def _withdraw_wishes(self) -> None:
        """They name the nodes to avoid, which have changed."""
        self._give_back({*self._wishes})
        self._wishes, self._granted = [], 0

    def _take_single_places(self) -> None:
        self._wish()
        granted, self._granted = self._granted_wishes(), 0
        self._held += granted
        self._wishes = [wish for wish in self._wishes if wish not in {b.group for b in granted}]

    def _granted_wishes(self) -> list[Bundle]:
        granted = [bundle for wish in self._wishes for bundle in placement.bundles_in(wish)]
        leaving = draining_among([bundle.node for bundle in granted]) if granted else ()
        return [bundle for bundle in granted if bundle.node not in leaving]

    def _find_gpus(self) -> None:
        """Tasks ask, since a standby that becomes a rank is not in the bundle that it uses."""
        new = [bundle for bundle in self._held if not bundle.gpu]
        calls = [_own_gpu.options(**bundle.options(self._resources)).remote() for bundle in new]

        def who(late: list[int]) -> str:
            return f"the workers on {format_list({new[index].node.name for index in late})}"

        gpus = get_while_starting(calls, who, [b.node for b in new], self._request.start_timeout)
        known = [bundle for bundle in self._held if bundle.gpu]
        self._held = known + [replace(b, gpu=gpu) for b, gpu in zip(new, gpus, strict=True)]


def _find_own_gpu() -> str:
    return str(ray.get_runtime_context().get_accelerator_ids()["GPU"][0])


_options: Any = {"enable_task_events": False, "max_calls": 0}  # it leaves no CUDA context behind
_own_gpu: Any = ray.remote(**_options)(_find_own_gpu)
