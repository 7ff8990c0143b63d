"""Reserves a whole TPU slice, with one rank on each host."""

import re
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import ray
from ray.util.tpu import SlicePlacementGroup, get_tpu_worker_resources

from orchestrator.actors import placement
from orchestrator.actors.placement import NoRoom, Placement, ResourceRequest
from orchestrator.errors import CheckpointError, format_names
from orchestrator.util.threads import spawn

_TOPOLOGY = re.compile(r"(?:(v\w+)[:/ ])?([1-9][0-9]*(?:x[1-9][0-9]*){1,2})")


def place(request: ResourceRequest) -> Placement:
    version, topology = _choose_slice(request.topology)
    try:
        hosts, resources = get_tpu_worker_resources(topology, version)
    except ValueError as error:
        raise CheckpointError(f"{version}:{topology} is no TPU slice: {error}") from None
    if request.ranks not in (None, hosts):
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

    def is_ready(seconds: float) -> bool:
        if wait([reserving], seconds).not_done or isinstance(reserving.exception(), TimeoutError):
            return False
        return bool(reserving.result().placement_group.wait(seconds))

    try:
        placement.wait_for_room(is_ready, shortage, timeout)
    except BaseException as error:
        reserving.add_done_callback(lambda done: done.exception() or done.result().shutdown())
        if isinstance(error, ValueError):
            raise NoRoom(f"{version}:{topology} is no TPU slice: {error}") from None
        raise
    reserved = reserving.result()
    group = reserved.placement_group  # Ray ties its bundles to the hosts in order of worker id
    return Placement(group, resources, placement.bundles_in(group), reserved.shutdown)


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
