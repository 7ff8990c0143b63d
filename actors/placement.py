"""Reserves room for the ranks, or says what the cluster lacks."""

import sys
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from orchestrator.actors import cluster
from orchestrator.errors import CheckpointError

_REPORT_SECONDS = 10


class NoRoom(CheckpointError):
    """Restarting would not help."""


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


def choose_accelerator(accelerator: str) -> str:
    if accelerator not in ("auto", "cpu", "gpu"):
        raise CheckpointError(f"accelerator must be 'auto', 'cpu' or 'gpu', not {accelerator!r}")
    if accelerator == "auto":
        return "gpu" if ray.cluster_resources().get("GPU") or _ceiling().get("GPU") else "cpu"
    return accelerator


def place(ranks: int, accelerator: str, timeout: float) -> Placement:
    resources = {"CPU": 1.0} | ({"GPU": 1.0} if accelerator == "gpu" else {})
    if cluster.is_embedded():
        resources["CPU"] = 0.001  # like torchrun, allow more ranks than cores
    if lack := _lack(ranks, resources, ray.cluster_resources() | _ceiling(), "the cluster has"):
        raise NoRoom(f"{lack}. Add nodes, or ask for fewer ranks.")
    group = placement_group([resources] * ranks, strategy="PACK")
    try:
        _wait(group, ranks, resources, timeout)
    except BaseException:
        remove_placement_group(group)
        raise
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    nodes = placement_group_table(group)["bundles_to_node_id"]
    seats = [Seat(bundle, node, addresses[node]) for bundle, node in nodes.items()]
    seats.sort(key=lambda seat: (seat.address, seat.node_id, seat.bundle))
    return Placement(group, resources, seats)


def _wait(group: Any, ranks: int, resources: dict[str, float], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not group.wait(min(_REPORT_SECONDS, timeout)):
        lack = _lack(ranks, resources, ray.available_resources(), "free are") or (
            f"too few nodes have room for a whole rank ({resources})"
        )
        if time.monotonic() > deadline:
            raise NoRoom(
                f"no room after {timeout:g} s: {lack}. Free some, add nodes, or raise "
                "launch(placement_timeout=...)."
            )
        print(f"orchestrator: waiting for room: {lack}", file=sys.stderr, flush=True)


def _lack(ranks: int, resources: dict[str, float], supply: dict[str, float], verb: str) -> str:
    return "; ".join(
        f"{ranks} ranks need {ranks * amount:g} {name}, but {verb} {supply.get(name, 0):g}"
        for name, amount in resources.items()
        if supply.get(name, 0) < ranks * amount
    )


def _ceiling() -> dict[str, float]:
    """How far an autoscaler may grow the cluster. Ray has no public way to ask."""
    limits = ray._private.state.state.get_max_resources_from_cluster_config() or {}
    present = ray.cluster_resources()
    return {name: max(limit, present.get(name, 0)) for name, limit in limits.items()}
