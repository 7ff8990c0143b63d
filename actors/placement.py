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
_USUAL_PATIENCE = 600
# For a cluster that shows no sign of being able to grow. Its nodes may still be starting.
_SHORT_PATIENCE = 30


class NoRoom(CheckpointError):
    """Restarting would not help."""


@dataclass(frozen=True)
class Demand:
    ranks: int | None  # None for one rank, or for one on each host of a TPU slice
    accelerator: str = "cpu"
    topology: str | None = None
    timeout: float | None = None


@dataclass(frozen=True)
class Seat:
    """One rank's bundle."""

    bundle: int
    node_id: str
    address: str


@dataclass(frozen=True)
class Placement:
    group: Any
    resources: dict[str, float]  # of each rank
    seats: list[Seat]  # in rank order: the ranks of a node are neighbours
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
    present, possible = ray.cluster_resources(), supply()
    if topology:
        return "tpu"
    found = (kind for have in (present, possible) for kind in ("GPU", "TPU") if have.get(kind))
    return next(found, "cpu").lower()


def place(demand: Demand) -> Placement:
    """On CPUs or GPUs, on as few nodes as possible."""
    ranks = demand.ranks or 1
    resources = {"CPU": 1.0} | ({"GPU": 1.0} if demand.accelerator == "gpu" else {})
    if cluster.is_embedded():
        resources["CPU"] = 0.001  # like torchrun, allow more ranks than cores
    timeout = patience(demand, ranks, resources)
    group = placement_group([resources] * ranks, strategy="PACK")
    release = partial(remove_placement_group, group)
    try:
        wait_for_room(group.wait, partial(lack_now, ranks, resources), timeout)
        seats = sorted(seats_in(group), key=lambda seat: (seat.address, seat.node_id))
    except BaseException:
        release()
        raise
    return Placement(group, resources, seats, release)


def seats_in(group: Any) -> list[Seat]:
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    nodes = placement_group_table(group)["bundles_to_node_id"]
    return [Seat(bundle, node, addresses[node]) for bundle, node in sorted(nodes.items())]


def patience(demand: Demand, ranks: int, resources: dict[str, float]) -> float:
    lack = _lack(ranks, resources, supply(), "the cluster has")
    if lack and cluster.is_embedded():
        raise NoRoom(f"{lack}. Join a larger cluster, or ask for fewer ranks.")
    awaits_replacements = not all(node["Alive"] for node in ray.nodes())
    may_fit = not lack or awaits_replacements
    return demand.timeout or (_USUAL_PATIENCE if may_fit else _SHORT_PATIENCE)


def wait_for_room(
    is_ready: Callable[[float], Any], lack: Callable[[], str], timeout: float
) -> None:
    """`is_ready` may wait for as many seconds as it is given."""
    deadline, seconds = time.monotonic() + timeout, 2
    while not is_ready(min(seconds, timeout)):
        seconds = _REPORT_SECONDS
        if time.monotonic() > deadline:
            raise NoRoom(
                f"no room after {timeout:g} s: {lack()}. Free some, add nodes, or raise "
                "placement_timeout (--placement-timeout)."
            )
        print(f"orchestrator: waiting for room: {lack()}", file=sys.stderr, flush=True)


def lack_now(ranks: int, resources: dict[str, float]) -> str:
    return (
        _lack(ranks, resources, ray.cluster_resources(), "the cluster has")
        or _lack(ranks, resources, ray.available_resources(), "free are")
        or f"too few nodes have room for a whole rank ({resources})"
    )


def supply() -> dict[str, float]:
    """What the cluster has, or an autoscaler may grow it to. Ray has no public way to ask."""
    limits = ray._private.state.state.get_max_resources_from_cluster_config() or {}
    present: dict[str, float] = ray.cluster_resources()
    return present | {name: max(limit, present.get(name, 0)) for name, limit in limits.items()}


def _lack(ranks: int, resources: dict[str, float], have: dict[str, float], verb: str) -> str:
    return "; ".join(
        f"{ranks} ranks need {ranks * amount:g} {name}, but {verb} {have.get(name, 0):g}"
        for name, amount in resources.items()
        if have.get(name, 0) < ranks * amount
    )
