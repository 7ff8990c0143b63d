"""The rank actors of one attempt at a job, and their coordinator."""

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import ray
from ray import cloudpickle
from ray.exceptions import RayActorError, RayError
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.actors import cluster
from orchestrator.actors.coordinator import CoordinatorActor
from orchestrator.actors.link import node_name
from orchestrator.actors.placement import Placement, place
from orchestrator.actors.rank import Raised, RankActor
from orchestrator.control.plan import World
from orchestrator.errors import CheckpointError

# After one rank fails, how long the others get to end by themselves. They may be in a collective.
_GRACE_SECONDS = 5.0


class RankGroup:
    """Started once, it can run one function after another."""

    def __init__(
        self,
        run: str,
        ranks: int,
        accelerator: str = "cpu",
        placement_timeout: float = 600,
        variables: dict[str, str] | None = None,
    ) -> None:
        self._variables = variables or {}
        self._placement = place(ranks, accelerator, placement_timeout)
        seats = self._placement.seats
        self._world = World(tuple(node_name(seat.node_id, seat.address) for seat in seats))
        self._actors: list[Any] = []
        self._coordinator: Any = CoordinatorActor.remote(run, ranks)  # type: ignore[attr-defined]
        try:
            self._start(run, accelerator, placement_timeout)
        except BaseException:
            self.close()
            raise

    def run(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> list[Any]:
        """One return value for each rank, or the failure that caused the others."""
        call = ray.put(cloudpickle.dumps((function, arguments, keywords)))
        pending = {actor.run.remote(call): rank for rank, actor in enumerate(self._actors)}
        outcomes: dict[int, Any] = {}
        deadline, check = float("inf"), self._coordinator.deadlock.remote()
        while pending and time.monotonic() < deadline:
            for ended in ray.wait(list(pending), timeout=1)[0]:
                rank = pending.pop(ended)
                try:
                    outcomes[rank] = ray.get(ended)
                except RayError as error:
                    outcomes[rank] = error
                if isinstance(outcomes[rank], Raised | RayError):
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if deadline == float("inf") and ray.wait([check], timeout=0)[0]:
                with suppress(RayError):  # the ranks report a lost coordinator when they need it
                    if trouble := ray.get(check):
                        raise CheckpointError(trouble)
                    check = self._coordinator.deadlock.remote()
        self._raise_first_cause(outcomes)
        return [outcomes[rank] for rank in sorted(outcomes)]

    def close(self) -> None:
        for actor in (*self._actors, self._coordinator):
            ray.kill(actor)
        remove_placement_group(self._placement.group)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, run: str, accelerator: str, timeout: float) -> None:
        placement, surroundings = self._placement, cluster.surroundings()
        for rank, seat in enumerate(placement.seats):
            options = RankActor.options(  # type: ignore[attr-defined]
                num_cpus=placement.resources["CPU"],
                num_gpus=placement.resources.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(placement.group, seat.bundle),
            )
            self._actors.append(options.remote(run, rank, surroundings))

        def on_all(calls: Any) -> Any:
            try:
                return ray.get(list(calls), timeout=max(timeout, 600))
            except RayError as error:
                raise CheckpointError(f"the ranks could not start: {error}") from None

        gpus = on_all(actor.gpus.remote() for actor in self._actors)
        environments = _environments(placement, gpus if accelerator == "gpu" else None)
        prepared = zip(self._actors, environments, strict=True)
        port = on_all(actor.prepare.remote(own | self._variables) for actor, own in prepared)[0]
        nodes = self._world.nodes
        on_all([self._coordinator.enrol.remote(dict(enumerate(nodes)))])
        backend = "cpu:gloo,cuda:nccl" if accelerator == "gpu" else "gloo"
        on_all(actor.join.remote(port, backend, self._coordinator, nodes) for actor in self._actors)

    def _raise_first_cause(self, outcomes: dict[int, Any]) -> None:
        """A death or an exception on one rank makes the others fail too; report where it began."""
        if dead := [rank for rank, result in outcomes.items() if isinstance(result, RayActorError)]:
            cause = outcomes[dead[0]]
            raise CheckpointError(f"{self._world.name(dead)} died") from cause
        for result in outcomes.values():
            if isinstance(result, RayError):
                raise result
        raised = {rank: result for rank, result in outcomes.items() if isinstance(result, Raised)}
        if raised:
            rank = min(raised, key=lambda rank: (raised[rank].is_echo, raised[rank].at))
            raise raised[rank].revive(self._world.name([rank]))


def _environments(placement: Placement, gpus: list[list[str]] | None) -> list[dict[str, str]]:
    """For each rank, the variables that torchrun would set."""
    seats = placement.seats
    sizes = Counter(seat.node_id for seat in seats)
    environments = []
    for rank, seat in enumerate(seats):
        node = list(sizes).index(seat.node_id)
        first = sum(list(sizes.values())[:node])
        variables: dict[str, object] = {
            "RANK": rank,
            "ROLE_RANK": rank,
            "LOCAL_RANK": rank - first,
            "GROUP_RANK": node,
            "WORLD_SIZE": len(seats),
            "ROLE_WORLD_SIZE": len(seats),
            "LOCAL_WORLD_SIZE": sizes[seat.node_id],
            "GROUP_WORLD_SIZE": len(sizes),
            "MASTER_ADDR": seats[0].address,
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", 1),
            "TORCHELASTIC_RUN_ID": placement.group.id.hex(),
            "TORCHELASTIC_USE_AGENT_STORE": True,  # rank 0 already serves MASTER_PORT
        }
        if gpus:
            # Each rank sees its node's GPUs in rank order, so LOCAL_RANK is its own device.
            local = gpus[first : first + sizes[seat.node_id]]
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpu for own in local for gpu in own)
        environments.append({name: str(value) for name, value in variables.items()})
    return environments
