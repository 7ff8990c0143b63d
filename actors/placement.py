"""Where ranks are placed, and the wait for capacity, which says what the cluster lacks."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.actors import cluster
from orchestrator.actors.cluster import say
from orchestrator.actors.nodes import Node
from orchestrator.errors import CheckpointError, format_list

_WAIT_SECONDS = 1  # at a time, since Ray lets no signal through meanwhile
_REPORT_SECONDS = 10
_TRY_SECONDS, _POLL_SECONDS = 2.0, 0.01
_DEFAULT_TIMEOUT = 600
# For a cluster that shows no sign of being able to grow. Its nodes may still be starting.
_SHORT_TIMEOUT = 30


class NoCapacity(CheckpointError):
    """Restarting would not help."""


@dataclass(frozen=True)
class ResourceRequest:
    ranks: int | None  # None for one rank, or for one on each host of a TPU slice
    accelerator: str = "cpu"
    topology: str | None = None
    timeout: float | None = None
    least: int | None = None  # if it can do with fewer than `ranks`

    @property
    def start_timeout(self) -> float:
        return max(self.timeout or 0, _DEFAULT_TIMEOUT)


@dataclass(frozen=True)
class Bundle:
    """One rank's place in a placement group."""

    group: Any
    index: int
    node: Node
    gpu: str = ""  # its id

    def options(self, resources: dict[str, float]) -> dict[str, Any]:
        """For an actor or a task that is to fill it."""
        others = dict(resources)
        return {
            "num_cpus": others.pop("CPU"),
            "num_gpus": others.pop("GPU", 0),
            "resources": others,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, self.index),
        }


@dataclass(frozen=True)
class Placement:
    resources: dict[str, float]  # of each rank
    bundles: list[Bundle]  # in rank order: the ranks of a node are neighbours
    threads: int = 1  # for each rank's OpenMP, as under torchrun

    @property
    def nodes(self) -> tuple[Node, ...]:
        """Of each rank."""
        return tuple(bundle.node for bundle in self.bundles)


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


def resources_of_a_rank(request: ResourceRequest) -> dict[str, float]:
    """On CPUs or GPUs. Like torchrun, an embedded Ray allows more ranks than cores."""
    cpus = 0.001 if cluster.is_embedded() else 1.0
    return {"CPU": cpus} | ({"GPU": 1.0} if request.accelerator == "gpu" else {})


def bundles_in(group: Any) -> list[Bundle]:
    """None unless all of them are placed."""
    table = placement_group_table(group)
    if table["state"] != "CREATED":
        return []
    known = {node.id: node for node in map(Node.of, ray.nodes())}
    nodes = sorted(table["bundles_to_node_id"].items())
    return [Bundle(group, index, known[node]) for index, node in nodes]


def is_granted(group: Any) -> bool:
    """Waits for Ray's attempt to place it, but not for capacity."""
    deadline = time.monotonic() + _TRY_SECONDS
    while (table := placement_group_table(group))["state"] != "CREATED":
        is_being_tried = table["stats"]["scheduling_state"] in ("QUEUED", "SCHEDULING_STARTED")
        if not is_being_tried or time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def choose_timeout(request: ResourceRequest, ranks: int, resources: dict[str, float]) -> float:
    shortage = _shortage(ranks, resources, max_resources(), "the cluster has")
    if shortage and cluster.is_embedded():
        raise NoCapacity(f"{shortage}. Join a larger cluster, or ask for fewer ranks.")
    awaits_replacements = not all(node["Alive"] for node in ray.nodes())
    may_fit = not shortage or awaits_replacements
    return request.timeout or (_DEFAULT_TIMEOUT if may_fit else _SHORT_TIMEOUT)


def wait_for_capacity(
    is_ready: Callable[[float], Any], shortage: Callable[[], str], timeout: float
) -> None:
    """`is_ready` may wait for as many seconds as it is given."""
    deadline, report_at = time.monotonic() + timeout, time.monotonic() + 2
    while not is_ready(_WAIT_SECONDS):
        if (now := time.monotonic()) > deadline:
            raise NoCapacity(
                f"no capacity after {timeout:g} s: {shortage()}. Free some, add nodes, or raise "
                "placement_timeout (--placement-timeout)."
            )
        if now > report_at:
            report_at = now + _REPORT_SECONDS
            say(f"waiting for capacity: {shortage()}")


def current_shortage(ranks: int, resources: dict[str, float], avoided: Collection[Node]) -> str:
    lacking = (
        _shortage(ranks, resources, ray.cluster_resources(), "the cluster has")
        or _shortage(ranks, resources, ray.available_resources(), "free are")
        or f"too few nodes can hold a whole rank ({resources})"
    )
    names = format_list([node.name for node in avoided])
    return f"{lacking}, with {names} out of reach" if avoided else lacking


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
