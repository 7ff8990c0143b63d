"""A job as its driver runs it: one attempt after another, and what lasts between them."""

import secrets
import time
from typing import Any, Self

from orchestrator.actors import cluster, last_word, variables
from orchestrator.actors.coordinator import JobAttempt, News
from orchestrator.actors.driver import say
from orchestrator.actors.group import RankGroup
from orchestrator.actors.keepers import KeeperPool
from orchestrator.actors.link import Contacts
from orchestrator.actors.nodes import draining_among, live_nodes
from orchestrator.actors.outcomes import Ending
from orchestrator.actors.placement import Placement, ResourceRequest
from orchestrator.actors.rank import RankActor
from orchestrator.actors.reservation import Reservation
from orchestrator.actors.restarts import Restarts
from orchestrator.actors.standbys import Standbys
from orchestrator.actors.starting import NodeLost
from orchestrator.actors.supervision import Supervision
from orchestrator.actors.tpu import SliceReservation
from orchestrator.errors import describe
from orchestrator.monitoring.recoveries import Recovery
from orchestrator.run.sigterm import Sigterm

# After a SIGTERM, how long a job that takes snapshots gets to show that it calls `should_stop`.
_STOP_SECONDS = 1.0


class Job:
    def __init__(
        self, name: str, request: ResourceRequest, max_restarts: int = 0, standby: bool = False
    ) -> None:
        self._name, self._request = name, request
        self._id = secrets.token_hex(16)
        self._prefix = f"{name}-{self._id[:4]}"  # of its actors' names
        self._driver = cluster.driver_context()
        self._restarts = Restarts(max_restarts)
        is_tpu = request.accelerator == "tpu"
        self._room = SliceReservation(request) if is_tpu else Reservation(request, max_restarts > 0)
        self._coordinator = Supervision(name, self._prefix)
        self._keepers = KeeperPool(name, self._prefix, self._driver)
        self._standbys = Standbys(name, self._prefix, self._driver)
        self._has_standbys = standby
        self._ranks: RankGroup | None = None
        self._last_ranks: RankGroup | None = None
        self._recovery: Recovery | None = None
        self._has_finished = False

    def run(self, packed: bytes) -> list[Any]:
        """One return value for each rank, or the failure that caused the others."""
        while True:
            ending = self.attempt(packed)
            step = self._coordinator.step() if ending.has_stopped else None
            if not (cause := self._restarts.after(ending, step)):
                self._has_finished = not (ending.error or ending.has_stopped)
                return ending.results()
            self._recover(cause, ending)

    def attempt(self, packed: bytes) -> Ending:
        """On the ranks that are running, if there are any."""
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
                last_word.commit_all(self._keepers)
            elif self._restarts.attempt:
                last_word.commit_restored(self._keepers, self._restarts.attempt)
        finally:
            self._keepers.retire(self._keepers.nodes)
            self._room.release()
            self._coordinator.close(failure)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(describe(error) if error else None)

    def _start(self) -> RankGroup:
        while True:
            try:
                self._spare_keepers_a_drain()
                placement = self._room.renew()
                self._end_phase("place")
                return self._start_ranks(placement)
            except NodeLost as error:
                say(f"placing the ranks again: {error}")
                self._end_ranks()

    def _start_ranks(self, placement: Placement) -> RankGroup:
        restarts, nodes = self._restarts, placement.nodes
        if self._last_ranks and len(nodes) != len(self._last_ranks.placement.nodes):
            say(f"going on with {len(nodes)} rank(s)")
        own = variables.for_ranks(placement, self._id, restarts.attempt, restarts.most_attempts)
        warm = self._standbys.take_over(nodes, own)
        actors = [warm.get(rank) or self._new_rank(placement, rank) for rank in range(len(nodes))]
        self._ranks = ranks = RankGroup(placement, actors)
        keepers = self._keepers
        contacts = Contacts(
            self._coordinator.actor,
            restarts.attempt,
            tuple(node.name for node in nodes),
            keepers.home.name,
            keepers.on(live_nodes(suspects=keepers.nodes)) if keepers.is_in_use else None,
        )
        predecessors = self._last_ranks.processes if self._last_ranks else {}
        ranks.start(own, predecessors, contacts, self._request.start_timeout)
        self._end_phase("start")
        if self._recovery:
            self._recovery.standbys = len(warm)
        attempt = JobAttempt(restarts.attempt, nodes, restarts.used, restarts.are_allowed)
        self._coordinator.begin(attempt, self._recovery, self._request.start_timeout)
        if self._has_standbys:
            attempts = restarts.attempt + 1, restarts.most_attempts
            next_time = variables.for_ranks(placement, self._id, *attempts)
            self._standbys.follow(nodes, next_time, [each.imports for each in ranks.prepared])
        return ranks

    def _new_rank(self, placement: Placement, rank: int) -> Any:
        name = f"{self._prefix}/{secrets.token_hex(2)}/rank-{rank}"
        options = RankActor.options(
            name=name, **placement.bundles[rank].options(placement.resources)
        )
        return options.remote(f"{self._name} rank {rank}", self._driver, self._has_standbys)

    def _tend(self, sigterm: Sigterm) -> bool:
        """While the ranks run. False to end them."""
        assert self._ranks
        if news := self._coordinator.check(sigterm.is_received, self._room.has_more_room()):
            sigterm.is_polled |= news.is_polled
            self._heed(news, self._ranks.placement)
        self._standbys.tend()
        # The last word saves such a job, and needs the time before a SIGKILL follows.
        return not (self._keepers.is_in_use and sigterm.is_ignored_for(_STOP_SECONDS))

    def _heed(self, news: News, placement: Placement) -> None:
        keepers = self._keepers
        self._restarts.is_draining |= news.is_draining
        is_needed = news.wants_keepers or keepers.is_in_use
        if is_needed and not news.has_keepers and (started := keepers.start(placement.nodes)):
            self._coordinator.provide(self._restarts.attempt, started)
        if news.has_snapshot:
            keepers.retire_all_but(placement.nodes)
        if news.recovered:
            say(news.recovered.summary())

    def _recover(self, cause: str, ending: Ending) -> None:
        self._recovery = Recovery(cause, began_at=ending.at)
        self._end_ranks()
        self._coordinator.end(describe(ending.error) if ending.error else None, self._recovery)
        self._end_phase("stop")

    def _spare_keepers_a_drain(self) -> None:
        """Before the ranks' room is given up, which is what a draining node waits for."""
        if leaving := draining_among(self._keepers.nodes):
            last_word.commit_endangered(self._keepers, leaving)
            self._keepers.retire(leaving)

    def _end_ranks(self) -> None:
        if self._ranks:
            self._ranks.close()
            self._last_ranks, self._ranks = self._ranks, None

    def _end_phase(self, phase: str) -> None:
        if self._recovery:
            self._recovery.end_phase(phase)
