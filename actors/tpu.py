"""Reserves a whole TPU slice, with one rank on each host."""

import re
from concurrent.futures import Future, wait
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import ray
from packaging.version import Version
from ray.util.placement_group import placement_group, remove_placement_group

from orchestrator.actors import placement
from orchestrator.actors.nodes import Node
from orchestrator.actors.partitions import UsableNodes
from orchestrator.actors.placement import Bundle, NoCapacity, Placement, ResourceRequest
from orchestrator.errors import CheckpointError, format_names
from orchestrator.util.threads import spawn

_OLDEST_RAY = (2, 61)
_TOPOLOGY = re.compile(r"(?:(v\w+)[:/ ])?([1-9][0-9]*(?:x[1-9][0-9]*){1,2})")


class SliceReservation:
    """Held from one attempt to the next. A slice that has lost a host is replaced whole."""

    def __init__(self, request: ResourceRequest, nodes: UsableNodes) -> None:
        self._request, self._nodes = request, nodes
        self._kind: tuple[str, str] | None = None  # the cluster may not show it again
        self._slice: Any = None
        self._hosts: tuple[Node, ...] = ()

    def renew(self) -> Placement:
        self._kind = self._kind or _choose_slice(self._request.topology)
        hosts, resources = _count_hosts(self._request, *self._kind)
        # Ray picks a slice by its first host. While we hold that, it picks another slice.
        if self._hosts and self._hosts[0] not in self._nodes.look():
            self.release()
        while not (bundles := self._bundles()):
            self._wait_for_a_slice(*self._kind, hosts, resources)
        placed = Placement(
            resources, bundles, threads=_cores_of({bundle.node for bundle in bundles})
        )
        self._hosts = placed.nodes
        return placed

    def can_grow(self) -> bool:
        return False

    def release(self) -> None:
        held, self._slice, self._hosts = self._slice, None, ()
        if held:
            held.shutdown()

    def _bundles(self) -> list[Bundle]:
        """If the slice is whole. Ray ties them to the hosts in order of worker id."""
        bundles = placement.bundles_in(self._slice.placement_group) if self._slice else []
        nodes = {bundle.node for bundle in bundles}
        return bundles if nodes and nodes <= self._nodes.look() else []

    def _wait_for_a_slice(
        self, version: str, topology: str, hosts: int, resources: dict[str, float]
    ) -> None:
        """A new one, or the broken one if that gets a new host first."""
        timeout = placement.choose_timeout(self._request, hosts, resources)

        def shortage() -> str:
            lacking = placement.current_shortage(hosts, resources, self._nodes.avoided)
            return f"a whole {version}:{topology} slice: {lacking}"

        demand: list[Any] = []

        def withdraw_demand() -> None:
            while demand:
                remove_placement_group(demand.pop())

        # Ray's call blocks in silence until it has a slice's first host.
        reserve = partial(_ray_tpu().SlicePlacementGroup, head_reservation_timeout_s=timeout)
        reserving: Future[Any] = spawn(partial(reserve, topology, version))

        def is_ready(seconds: float) -> bool:
            if not (is_pending := wait([reserving], seconds).not_done):
                withdraw_demand()
            elif not demand:  # asked each time, since another job may take the slice that was free
                demand.extend(_show_demand(version, topology, hosts, resources))
            has_head = not (is_pending or isinstance(reserving.exception(), TimeoutError))
            if has_head and reserving.result().placement_group.wait(seconds):
                self.release()
                self._slice = reserving.result()
                return True
            return bool(self._bundles())

        def give_back_unless_taken(done: Future[Any]) -> None:
            if not done.exception() and done.result() is not self._slice:
                done.result().shutdown()

        try:
            placement.wait_for_capacity(is_ready, shortage, timeout)
        except ValueError as error:
            raise NoCapacity(f"{version}:{topology} is no TPU slice: {error}") from None
        finally:
            withdraw_demand()
            reserving.add_done_callback(give_back_unless_taken)


def _show_demand(version: str, topology: str, hosts: int, resources: dict[str, float]) -> list[Any]:
    """A placement group that is only there to make KubeRay add a slice, if none is free.

    Ray's own request cannot. It is for one host, which KubeRay rounds down to no slices. And it
    selects the label of worker 0, which a group could offer only by giving it to all of its hosts.
    To the autoscaler, each host of a fitting group has the resource that marks a slice's first.
    """
    pod_type = _ray_tpu().infer_tpu_pod_type_from_topology(topology, f"TPU-{version.upper()}")
    first = f"TPU-{pod_type}-head"
    if hosts == 1 or ray.available_resources().get(first) or not _is_waited_for(first):
        return []
    return [placement_group([resources | {first: 1}] * hosts)]


def _is_waited_for(first: str) -> bool:
    """Ray's call goes on for a while after it has taken the host, which is then no longer free."""
    return any(
        group["state"] == "PENDING" and [*group["bundles"].values()] == [{first: 1}]
        for group in ray.util.placement_group_table().values()
    )


def _cores_of(hosts: set[Node]) -> int:
    """A rank has its host to itself."""
    own = (node["Resources"] for node in ray.nodes() if Node.of(node) in hosts)
    return min(max(int(resources.get("CPU", 1)), 1) for resources in own)


def _ray_tpu() -> ModuleType:
    """Only a TPU job needs a Ray this new."""
    if Version(ray.__version__).release < _OLDEST_RAY:
        oldest = ".".join(map(str, _OLDEST_RAY))
        raise CheckpointError(f"TPU slices need Ray {oldest} or later, not {ray.__version__}")
    return import_module("ray.util.tpu")


def _count_hosts(
    request: ResourceRequest, version: str, topology: str
) -> tuple[int, dict[str, float]]:
    """And the resources of each."""
    try:
        hosts, resources = _ray_tpu().get_tpu_worker_resources(topology, version)
    except ValueError as error:
        raise CheckpointError(f"{version}:{topology} is no TPU slice: {error}") from None
    if request.ranks and not (request.least or request.ranks) <= hosts <= request.ranks:
        raise NoCapacity(
            f"a {version}:{topology} slice has {hosts} hosts and takes one rank on each, not "
            f"{request.ranks} in all. Leave out the number of ranks."
        )
    return hosts, resources


def _choose_slice(typed: str | None) -> tuple[str, str]:
    """The version and the topology. Whatever was not typed comes from the cluster's TPU nodes."""
    match = _TOPOLOGY.fullmatch(typed.strip().lower()) if typed else None
    if typed and not match:
        raise CheckpointError(f"topology={typed!r} is not understood; write it like 'v6e:4x4'")
    version, topology = match.groups() if match else (None, None)
    if version and topology:
        return version, topology
    present = {
        (labels["ray.io/tpu-pod-type"].partition("-")[0], labels["ray.io/tpu-topology"])
        for labels in (node["Labels"] for node in ray.nodes() if node["Alive"])
        if "ray.io/tpu-pod-type" in labels and "ray.io/tpu-topology" in labels
    }
    fitting = [found for found in present if topology in (None, found[1])]
    if len(fitting) != 1:
        have = format_names(":".join(found) for found in present) or "no TPU node yet"
        raise NoCapacity(
            f"name the slice's version and topology, like 'v6e:4x4'; the cluster has {have}"
        )
    return fitting[0]
