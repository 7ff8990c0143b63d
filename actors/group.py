"""The rank actors of one attempt at a job, and their coordinator."""

import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from orchestrator.actors import cluster, placement, tpu, variables
from orchestrator.actors.coordinator import COORDINATOR, CoordinatorActor
from orchestrator.actors.placement import ResourceRequest
from orchestrator.actors.rank import RankActor, RankFailed, RemoteError
from orchestrator.actors.remote_disk import node_name
from orchestrator.control.world import World
from orchestrator.errors import CheckpointError, describe
from orchestrator.run.sigterm import Sigterm
from orchestrator.util.waiting import wait_with_notices

# After one rank fails, how long the others get to end by themselves. They may be in a collective.
_GRACE_SECONDS = 5.0
_SUPERVISE_SECONDS = 0.25


class RankGroup:
    """Started once, it can run one function after another."""

    def __init__(
        self, job: str, request: ResourceRequest, restarts: int = 0, max_restarts: int = 0
    ) -> None:
        self.was_asked_to_stop = False
        self._placement = (tpu if request.accelerator == "tpu" else placement).place(request)
        bundles = self._placement.bundles
        self._world = World(tuple(node_name(bundle.node_id, bundle.address) for bundle in bundles))
        self._actors: list[Any] = []
        self._name = f"{job}-{secrets.token_hex(2)}"
        # Beside the driver, and so off the pools that may be taken away.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        self._coordinator = CoordinatorActor.options(
            name=f"{self._name}/{COORDINATOR}", scheduling_strategy=here
        ).remote(job, len(bundles), restarts)
        elastic = {
            "TORCHELASTIC_RESTART_COUNT": str(restarts),
            "TORCHELASTIC_MAX_RESTARTS": str(max_restarts),
        }
        try:
            self._start(job, elastic, max(request.timeout or 0, 600))
        except BaseException:
            self.close()
            raise

    def run(self, packed: bytes) -> list[Any]:
        """One return value for each rank, or the failure that caused the others."""
        call = ray.put(packed)
        pending = {actor.run.remote(call): rank for rank, actor in enumerate(self._actors)}
        sigterm = Sigterm.listen()
        try:
            outcomes = self._supervise(pending, sigterm)
        finally:
            self.was_asked_to_stop = sigterm.is_received
            sigterm.release()
        self._raise_first_cause(outcomes)
        return [outcomes[rank] for rank in sorted(outcomes)]

    def close(self, failure: str | None = None) -> None:
        for actor in self._actors:
            ray.kill(actor)
        self._placement.release()
        ray.wait([stopping := self._coordinator.shut_down.remote(failure)], timeout=_GRACE_SECONDS)
        try:
            ray.get(stopping, timeout=0)
        except RayError as error:
            if not isinstance(error, RayActorError):  # which is how a gentle end shows
                ray.kill(self._coordinator)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(describe(error) if error else None)

    def _start(self, job: str, elastic: dict[str, str], timeout: float) -> None:
        placed, driver_context = self._placement, cluster.driver_context()
        others = dict(placed.resources)
        cpus, gpus = others.pop("CPU"), others.pop("GPU", 0)
        for rank, bundle in enumerate(placed.bundles):
            options = RankActor.options(
                name=f"{self._name}/rank-{rank}",
                num_cpus=cpus,
                num_gpus=gpus,
                resources=others,
                scheduling_strategy=PlacementGroupSchedulingStrategy(placed.group, bundle.index),
            )
            self._actors.append(options.remote(job, rank, driver_context))

        def on_all(calls: Iterable[Any], who: str | None = None) -> Any:
            return self._get_while_starting(list(calls), who, timeout)

        environments = variables.for_ranks(placed, on_all(a.gpus.remote() for a in self._actors))
        port, *_ = on_all(
            actor.prepare.remote(environments[rank] | elastic, variables.defaults_for(placed, rank))
            for rank, actor in enumerate(self._actors)
        )
        nodes = self._world.nodes
        on_all([self._coordinator.register.remote(dict(enumerate(nodes)))], "the coordinator")
        on_all(a.join.remote(port, bool(gpus), self._coordinator, nodes) for a in self._actors)

    def _get_while_starting(self, calls: list[Any], who: str | None, timeout: float) -> Any:
        """`calls` are one for each rank, unless `who` says otherwise."""

        def is_done(seconds: float) -> bool:
            with suppress(GetTimeoutError):
                return bool(ray.get(calls, timeout=seconds))  # unlike `wait`, it ends at a failure
            return False

        def late() -> str:
            _, pending = ray.wait(calls, num_returns=len(calls), timeout=0)
            return who or self._world.name([calls.index(call) for call in pending])

        try:
            if wait_with_notices(is_done, lambda: f"{late()} to start", timeout):
                return ray.get(calls)
        except RayError as error:
            raise CheckpointError(f"the ranks could not start: {error}") from None
        raise CheckpointError(f"the ranks could not start: {late()} took over {timeout:g} s")

    def _supervise(self, pending: dict[Any, int], sigterm: Sigterm) -> dict[int, Any]:
        outcomes: dict[int, Any] = {}
        deadline, check = float("inf"), self._coordinator.check.remote(False)
        while pending and time.monotonic() < deadline:
            for ended in ray.wait(list(pending), timeout=_SUPERVISE_SECONDS)[0]:
                rank = pending.pop(ended)
                try:
                    outcomes[rank] = ray.get(ended)
                except RayError as error:
                    cause = getattr(error, "cause", None)
                    outcomes[rank] = cause.args[0] if isinstance(cause, RankFailed) else error
                if isinstance(outcomes[rank], RemoteError | RayError):
                    # Without a dead rank, the others have no save left to finish.
                    grace = _GRACE_SECONDS if isinstance(outcomes[rank], RemoteError) else 1
                    deadline = min(deadline, time.monotonic() + grace)
            if pending and deadline == float("inf") and ray.wait([check], timeout=0)[0]:
                try:
                    trouble, is_polled = ray.get(check)
                except RayError as error:
                    raise CheckpointError("the coordinator died") from error
                if trouble:
                    raise CheckpointError(trouble)
                sigterm.is_polled |= is_polled
                check = self._coordinator.check.remote(sigterm.is_received)
        return outcomes

    def _raise_first_cause(self, outcomes: dict[int, Any]) -> None:
        """A death or an exception on one rank makes the others fail too; report where it began."""
        if dead := [rank for rank, result in outcomes.items() if isinstance(result, RayActorError)]:
            cause = outcomes[dead[0]]
            raise CheckpointError(f"{self._world.name(dead)} died") from cause
        for result in outcomes.values():
            if isinstance(result, RayError):
                raise result
        raised = {
            rank: result for rank, result in outcomes.items() if isinstance(result, RemoteError)
        }
        if raised:
            rank = min(raised, key=lambda rank: (raised[rank].is_secondary, raised[rank].at))
            raise raised[rank].rebuild(self._world.name([rank]))
