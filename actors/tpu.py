"""Reserves a whole TPU slice, with one rank on each host."""

import re
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.util.tpu import SlicePlacementGroup, get_tpu_worker_resources

from orchestrator.actors import placement
from orchestrator.actors.nodes import usable_nodes
from orchestrator.actors.placement import NoRoom, Placement, ResourceRequest
from orchestrator.actors.starting import NodeLost
from orchestrator.errors import CheckpointError, format_names
from orchestrator.util.threads import spawn

_TOPOLOGY = re.compile(r"(?:(v\w+)[:/ ])?([1-9][0-9]*(?:x[1-9][0-9]*){1,2})")


class SliceReservation:
    """Held from one attempt to the next. A slice that has lost a host is replaced whole."""

    def __init__(self, request: ResourceRequest) -> None:
        self._request = request
        self._kind: tuple[str, str] | None = None  # the cluster may not show it again
        self._held: Placement | None = None

    def renew(self) -> Placement:
        self._kind = self._kind or _choose_slice(self._request.topology)
        if held := self._held:
            usable = usable_nodes(suspects=held.nodes)
            if usable.issuperset(held.nodes):
                return held
            # Ray picks a slice by its first host. Holding that keeps it from picking this again.
            if held.nodes[0] not in usable:
                self.release()
        new = _place(self._request, *self._kind, broken=self._held)
        if self._held and self._held.group is not new.group:
            self.release()
        self._held = new
        return new

    def has_more_room(self) -> bool:
        return False

    def release(self) -> None:
        held, self._held = self._held, None
        if held:
            held.release()


def _place(
    request: ResourceRequest, version: str, topology: str, broken: Placement | None
) -> Placement:
    """A new slice, or the broken one if it gets a new host first."""
    try:
        hosts, resources = get_tpu_worker_resources(topology, version)
    except ValueError as error:
        raise CheckpointError(f"{version}:{topology} is no TPU slice: {error}") from None
    if request.ranks and not (request.least or request.ranks) <= hosts <= request.ranks:
        raise NoRoom(
            f"a {version}:{topology} slice has {hosts} hosts and takes one rank on each, not "
            f"{request.ranks} in all. Leave out the number of ranks."
        )
    timeout = placement.choose_timeout(request, hosts, resources)

    def shortage() -> str:
        return f"a whole {version}:{topology} slice: {placement.current_shortage(hosts, resources)}"

    # Ray's call blocks in silence until it has a slice's first host.
    reserve = partial(SlicePlacementGroup, head_reservation_timeout_s=timeout)
    reserving: Future[Any] = spawn(partial(reserve, topology, version))

    def give_back() -> None:
        reserving.add_done_callback(lambda done: done.exception() or done.result().shutdown())

    mended: list[Placement] = []

    def is_ready(seconds: float) -> bool:
        mended.extend(filter(None, [broken and _mended(broken)]))
        if mended:
            return True
        if wait([reserving], seconds).not_done or isinstance(reserving.exception(), TimeoutError):
            return False
        return bool(reserving.result().placement_group.wait(seconds))

    try:
        placement.wait_for_room(is_ready, shortage, timeout)
    except BaseException as error:
        give_back()
        if isinstance(error, ValueError):
            raise NoRoom(f"{version}:{topology} is no TPU slice: {error}") from None
        raise
    if mended:
        give_back()
        return mended[0]
    reserved = reserving.result()
    group = reserved.placement_group  # Ray ties its bundles to the hosts in order of worker id
    return Placement(group, resources, placement.bundles_in(group), reserved.shutdown)


def _mended(broken: Placement) -> Placement | None:
    with suppress(NodeLost):
        now = replace(broken, bundles=placement.bundles_in(broken.group))
        if now.nodes != broken.nodes and usable_nodes().issuperset(now.nodes):
            return now
    return None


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
        raise NoRoom(
            f"name the slice's version and topology, like 'v6e:4x4'; the cluster has {have}"
        )
    return fitting[0]
