"""Reserves room for the ranks, or says what the cluster lacks."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from orchestrator.actors import cluster
from orchestrator.errors import CheckpointError

_REPORT_SECONDS = 10
_DEFAULT_TIMEOUT = 600
# For a cluster that shows no sign of being able to grow. Its nodes may still be starting.
_SHORT_TIMEOUT = 30


class NoRoom(CheckpointError):
    """Restarting would not help."""


@dataclass(frozen=True)
class ResourceRequest:
    ranks: int | None  # None for one rank, or for one on each host of a TPU slice
    accelerator: str = "cpu"
    topology: str | None = None
    timeout: float | None = None


@dataclass(frozen=True)
class Bundle:
    """One rank's place in the placement group."""

    index: int
    node_id: str
    address: str


@dataclass(frozen=True)
class Placement:
    group: Any
    resources: dict[str, float]  # of each rank
    bundles: list[Bundle]  # in rank order: the ranks of a node are neighbours
    release: Callable[[], None]


def choose_accelerator(accelerator: str, topology: str | None) -> str:
    if accelerator not in ("auto", "cpu", "gpu", "tpu"):
        raise CheckpointError(
            f"accelerator must be 'auto', 'cpu', 'gpu' or 'tpu', not {accelerator!r}"
        )
    if topology and accelerator not in ("auto", "tpu"):
        raise CheckpointError(f"topology is for TPUs; leave it out with {accelerator=}")
    if accelerator != "auto":
        return accelerator
    present, possible = ray.cluster_resources(), max_resources()
    if topology:
        return "tpu"
    found = (kind for have in (present, possible) for kind in ("GPU", "TPU") if have.get(kind))
    return next(found, "cpu").lower()


def place(request: ResourceRequest) -> Placement:
    """On CPUs or GPUs, on as few nodes as possible."""
    ranks = request.ranks or 1
    resources = {"CPU": 1.0} | ({"GPU": 1.0} if request.accelerator == "gpu" else {})
    if cluster.is_embedded():
        resources["CPU"] = 0.001  # like torchrun, allow more ranks than cores
    timeout = choose_timeout(request, ranks, resources)
    group = placement_group([resources] * ranks, strategy="PACK")
    release = partial(remove_placement_group, group)
    try:
        wait_for_room(group.wait, partial(current_shortage, ranks, resources), timeout)
        bundles = sorted(bundles_in(group), key=lambda bundle: (bundle.address, bundle.node_id))
    except BaseException:
        release()
        raise
    return Placement(group, resources, bundles, release)


def bundles_in(group: Any) -> list[Bundle]:
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    nodes = placement_group_table(group)["bundles_to_node_id"]
    return [Bundle(bundle, node, addresses[node]) for bundle, node in sorted(nodes.items())]


def choose_timeout(request: ResourceRequest, ranks: int, resources: dict[str, float]) -> float:
    shortage = _shortage(ranks, resources, max_resources(), "the cluster has")
    if shortage and cluster.is_embedded():
        raise NoRoom(f"{shortage}. Join a larger cluster, or ask for fewer ranks.")
    awaits_replacements = not all(node["Alive"] for node in ray.nodes())
    may_fit = not shortage or awaits_replacements
    return request.timeout or (_DEFAULT_TIMEOUT if may_fit else _SHORT_TIMEOUT)


def wait_for_room(
    is_ready: Callable[[float], Any], shortage: Callable[[], str], timeout: float
) -> None:
    """`is_ready` may wait for as many seconds as it is given."""
    deadline, seconds = time.monotonic() + timeout, 2
    while not is_ready(min(seconds, timeout)):
        seconds = _REPORT_SECONDS
        if time.monotonic() > deadline:
            raise NoRoom(
                f"no room after {timeout:g} s: {shortage()}. Free some, add nodes, or raise "
                "placement_timeout (--placement-timeout)."
            )
        print(f"orchestrator: waiting for room: {shortage()}", file=sys.stderr, flush=True)


def current_shortage(ranks: int, resources: dict[str, float]) -> str:
    return (
        _shortage(ranks, resources, ray.cluster_resources(), "the cluster has")
        or _shortage(ranks, resources, ray.available_resources(), "free are")
        or f"too few nodes have room for a whole rank ({resources})"
    )


def max_resources() -> dict[str, float]:
    """What the cluster has, or an autoscaler may grow it to. Ray has no public way to ask."""
    limits = ray._private.state.state.get_max_resources_from_cluster_config() or {}
    present: dict[str, float] = ray.cluster_resources()
    return present | {name: max(limit, present.get(name, 0)) for name, limit in limits.items()}


def _shortage(ranks: int, resources: dict[str, float], have: dict[str, float], verb: str) -> str:
    return "; ".join(
        f"{ranks} ranks need {ranks * amount:g} {name}, but {verb} {have.get(name, 0):g}"
        for name, amount in resources.items()
        if have.get(name, 0) < ranks * amount
    )
