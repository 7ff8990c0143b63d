"""A job as its driver runs it: one attempt after another, and what lasts between them."""

import secrets
import time
from collections import Counter
from typing import Any, Self

from orchestrator.actors import cluster, emergency
from orchestrator.actors.agents import AgentPool
from orchestrator.actors.cluster import say
from orchestrator.actors.coordinator import Events, JobAttempt
from orchestrator.actors.group import RankGroup
from orchestrator.actors.nodes import Node, NodeLost, draining_among, raylets
from orchestrator.actors.outcomes import Ending
from orchestrator.actors.partitions import UsableNodes
from orchestrator.actors.placement import Placement, ResourceRequest
from orchestrator.actors.rank import Contacts, RankActor
from orchestrator.actors.reservation import Reservation
from orchestrator.actors.restarts import Restarts
from orchestrator.actors.standby_pool import StandbyPool
from orchestrator.actors.supervision import Supervision
from orchestrator.actors.tpu import SliceReservation
from orchestrator.actors.variables import variables_of_ranks
from orchestrator.errors import CheckpointError, describe
from orchestrator.monitoring.goodput import Recovery
from orchestrator.run.sigterm import Sigterm

# After a SIGTERM, how long a job that takes snapshots gets to show that it calls `should_stop`.
_STOP_SECONDS = 1.0
_MOST_HANGS = 2  # on one node, after which the job moves off it


class Driver:
    def __init__(
        self,
        name: str,
        request: ResourceRequest,
        max_restarts: int = 0,
        standby: bool = False,
        forms_group: bool = True,
    ) -> None:
        self._name, self._request = name, request
        self._id = secrets.token_hex(16)
        self._prefix = f"{name}-{self._id[:4]}"  # of its actors' names
        self._driver = cluster.driver_context()
        self._restarts = Restarts(max_restarts)
        self._nodes = UsableNodes()
        self._reservation = (
            SliceReservation(request, self._nodes)
            if request.accelerator == "tpu"
            else Reservation(request, max_restarts > 0, self._nodes)
        )
        self._coordinator = Supervision(name, self._prefix, self._driver)
        self._agents = AgentPool(name, self._prefix, self._driver)
        self._standbys = StandbyPool(name, self._prefix, self._driver)
        self._has_standbys, self._forms_group = standby, forms_group
        self._reserved_port: dict[Node, int] = {}  # for the next attempt's store, on that node
        self._ranks: RankGroup | None = None
        self._last_ranks: RankGroup | None = None
        self._recovery: Recovery | None = None
        self._hangs = Counter[Node]()  # how often each has had the ranks that held up a step
        self._has_finished = False
        self._stopped_at: float | None = None

    def run(self, packed: bytes) -> list[Any]:
        """Return one value for each rank, or raise the failure that caused the others."""
        while True:
            ending = self.attempt(packed)
            step = self._coordinator.step() if ending.has_stopped or ending.is_rolled_back else None
            if not (cause := self._restarts.after(ending, step)):
                self._has_finished = not (ending.error or ending.has_stopped)
                return ending.results()
            self._recover(cause, ending)

    def attempt(self, packed: bytes) -> Ending:
        """Run the function once, on the ranks that are running or else on new ones."""
        try:
            ranks = self._ranks or self._start()
            sigterm = Sigterm.listen()
            try:
                return ranks.run(packed, lambda: self._tend(sigterm), self._restarts.are_left)
            finally:
                self._restarts.is_stopped |= sigterm.is_received
                sigterm.release()
        except Exception as error:
            return Ending(error, time.time())

    def close(self, failure: str | None = None) -> None:
        try:
            self._end_ranks()
            self._standbys.close()
            if not self._has_finished:
                emergency.commit_all(self._agents)
            elif self._restarts.attempt:
                emergency.commit_restored(self._agents, self._restarts.attempt)
        finally:
            self._agents.retire(self._agents.nodes)
            self._reservation.release()
            self._nodes.close()
            self._coordinator.close(failure)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(describe(error) if error else None)

    def _start(self) -> RankGroup:
        while True:
            try:
                self._save_before_drain()
                placement = self._reservation.renew()
                if self._leave_suspects():
                    placement = self._reservation.renew()
                self._end_phase("place")
                return self._start_ranks(placement)
            except NodeLost as error:
                say(f"placing the ranks again: {error}")
                self._end_ranks()

    def _start_ranks(self, placement: Placement) -> RankGroup:
        restarts, nodes = self._restarts, placement.nodes
        if self._last_ranks and len(nodes) != len(self._last_ranks.placement.nodes):
            say(f"going on with {len(nodes)} rank(s)")
        port, timeout = self._reserved_port.pop(nodes[0], None), self._request.start_timeout
        attempts = restarts.attempt, restarts.most_attempts
        own = variables_of_ranks(placement, self._id, *attempts, port)
        warm = self._standbys.take_over(nodes, own)
        actors = [warm.get(rank) or self._new_rank(placement, rank) for rank in range(len(nodes))]
        self._ranks = ranks = RankGroup(placement, actors, timeout)
        coordinator, pool = self._coordinator.actor, self._agents  # it starts beside the ranks
        ranks.prepare(own, self._last_ranks.processes if self._last_ranks else {})
        self._reserved_port = {nodes[0]: ranks.ports[1]}
        self._end_phase("start")
        if self._recovery:
            self._recovery.standbys = len(warm)
        alive = raylets()
        attempt = JobAttempt(restarts.attempt, nodes, restarts.used, restarts.are_allowed)
        contacts = Contacts(
            self._coordinator.begin(attempt, self._recovery, timeout),
            coordinator,
            restarts.attempt,
            tuple(node.name for node in nodes),
            pool.home.name,
            pool.on(alive.keys() - self._nodes.avoided) if pool.is_in_use else None,
            {node: raylet for node, raylet in alive.items() if node in nodes},
        )
        ranks.join(self._forms_group, contacts, self._check_coordinator)
        if self._has_standbys:
            attempts = restarts.attempt + 1, restarts.most_attempts
            next_time = variables_of_ranks(placement, self._id, *attempts, ranks.ports[1])
            self._standbys.follow(nodes, next_time, [each.imports for each in ranks.prepared])
        return ranks

    def _new_rank(self, placement: Placement, rank: int) -> Any:
        name = f"{self._prefix}/{secrets.token_hex(2)}/rank-{rank}"
        options = RankActor.options(
            name=name, **placement.bundles[rank].options(placement.resources)
        )
        return options.remote(f"{self._name} rank {rank}", self._driver, self._has_standbys)

    def _tend(self, sigterm: Sigterm) -> bool:
        """Look after the coordinator and the standbys while the ranks run. False ends them."""
        assert self._ranks
        if events := self._check_coordinator(sigterm.is_received, self._reservation.can_grow()):
            sigterm.is_polled |= events.is_polled
            self._heed(events, self._ranks.placement)
        self._standbys.tend()
        self._agents.tend()
        if sigterm.is_received or (events and events.is_stopping):
            self._stopped_at = self._stopped_at or time.time()
            if self._coordinator.is_stop_overdue(self._stopped_at):
                say(
                    "the job was asked to stop, but its ranks make no progress, so the driver ends "
                    "them"
                )
                return False
        # The emergency save covers such a job, and needs the time before a SIGKILL follows.
        return not (self._agents.is_in_use and sigterm.is_ignored_for(_STOP_SECONDS))

    def _check_coordinator(
        self, should_stop: bool = False, can_grow: bool = False
    ) -> Events | None:
        """Raise if the attempt must end."""
        events = self._coordinator.check(should_stop, can_grow)
        if events and events.deadlock:
            nodes = self._ranks.placement.nodes if self._ranks else ()
            self._hangs.update({nodes[rank] for rank in events.culprits})
            raise CheckpointError(events.deadlock)
        if events and events.partition:
            self._nodes.partition = events.partition
            raise CheckpointError(events.partition.describe())
        return events

    def _heed(self, events: Events, placement: Placement) -> None:
        self._restarts.is_draining |= events.is_draining
        attempt = JobAttempt(self._restarts.attempt, placement.nodes)
        self._coordinator.serve_agents(self._agents, attempt, events)
        if events.recovered:
            say(events.recovered.summary())

    def _recover(self, cause: str, ending: Ending) -> None:
        self._stopped_at = None
        self._recovery = Recovery(cause, began_at=self._coordinator.failed_at(ending.at))
        self._recovery.end_phase("notice", ago=time.time() - ending.at)
        self._end_ranks()
        self._coordinator.end(describe(ending.error) if ending.error else None, self._recovery)
        self._end_phase("stop")

    def _save_before_drain(self) -> None:
        """Call it before the ranks' resources are given up, which a draining node waits for."""
        if leaving := draining_among(self._agents.nodes):
            emergency.commit_endangered(self._agents, leaving)
            self._agents.retire(leaving)

    def _leave_suspects(self) -> bool:
        """A TPU slice is held as a whole, so it stays."""
        suspects = {node for node, count in self._hangs.items() if count >= _MOST_HANGS}
        held = self._reservation
        left = held.move_off(suspects) if isinstance(held, Reservation) else []
        for node in left:
            say(
                f"moving the ranks off {node.name}, where they have been stuck {self._hangs[node]} "
                "times"
            )
        return bool(left)

    def _end_ranks(self) -> None:
        if self._ranks:
            self._ranks.close()
            self._last_ranks, self._ranks = self._ranks, None

    def _end_phase(self, phase: str) -> None:
        if self._recovery:
            self._recovery.end_phase(phase)
