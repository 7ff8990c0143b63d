"""The coordinator and the node agents of a driver that has started its workers itself."""

import atexit
import secrets
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial

import ray
from ray.exceptions import RayError

from orchestrator.actors import cluster, emergency
from orchestrator.actors.agents import AgentPool
from orchestrator.actors.coordinator import JobAttempt
from orchestrator.actors.nodes import Node, draining_among, live_nodes
from orchestrator.actors.rank import Contacts
from orchestrator.actors.supervision import Supervision
from orchestrator.control.messages import POLL_SECONDS
from orchestrator.control.world import Groups
from orchestrator.errors import CheckpointError
from orchestrator.monitoring.goodput import Recovery
from orchestrator.util.threads import spawn

_NAME = "workers"
_TEND_SECONDS = 0.25

# Those whose Checkpointer has failed, by their Ray job's node and by run.
_kept: dict[tuple[Node, str], "Host"] = {}


class Host:
    """It outlasts a Checkpointer that fails, so that the next one finds the snapshots."""

    @classmethod
    def take(cls, run: str) -> "Host":
        key = Node.here(), f"{ray.get_runtime_context().get_job_id()}:{run}"
        return _kept.pop(key, None) or cls(key)

    def __init__(self, key: tuple[Node, str]) -> None:
        prefix, driver = f"{_NAME}-{secrets.token_hex(4)}", cluster.driver_context()
        self._key, self._attempt = key, -1
        self._coordinator = Supervision(_NAME, prefix, driver)
        self._agents = AgentPool(_NAME, prefix, driver)
        self._recovery: Recovery | None = None
        self._draining: set[Node] = set()
        self._has_ended = threading.Event()
        self._tending: list[Future[None]] = []
        atexit.register(self._at_exit)

    def begin(self, nodes: tuple[Node, ...], workers: Groups, timeout: float) -> Contacts:
        """Begin an attempt. `nodes` has the driver's first."""
        self._attempt += 1
        if self._recovery:
            self._recovery.end_phase("start")
        attempt = JobAttempt(self._attempt, nodes, restarts=self._attempt, workers=workers)
        endpoint = self._coordinator.begin(attempt, self._recovery, timeout)
        pool = self._agents
        running = pool.on(live_nodes(suspects=pool.nodes)) if pool.is_in_use else None
        self._draining, self._has_ended = set(), threading.Event()
        self._tending = [spawn(partial(self._tend, attempt, self._has_ended), is_endless=True)]
        names, actor = tuple(node.name for node in nodes), self._coordinator.actor
        return Contacts(endpoint, actor, attempt.number, names, names[0], running, {}, workers)

    def is_draining(self) -> bool:
        return bool(self._draining)

    def end(self, failure: str | None) -> None:
        self._has_ended.set()
        wait(self._tending, POLL_SECONDS)
        if not self._is_connected:
            return
        if not (failure and self._agents.is_in_use):
            self._close(failure)
            return
        self._recovery = Recovery(failure, began_at=time.time())
        self._coordinator.end(failure, self._recovery)
        _kept[self._key] = self
        if ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
            emergency.commit_all(self._agents)  # Ray may end an actor without its exit handlers
        elif self._draining:
            emergency.commit_endangered(self._agents, self._draining)

    @property
    def _is_connected(self) -> bool:
        """False once the program has shut Ray down, which has ended the actors."""
        return ray.is_initialized() and Node.here() == self._key[0]

    def _tend(self, attempt: JobAttempt, has_ended: threading.Event) -> None:
        with suppress(CheckpointError, RayError):  # the coordinator has died, as the calls will say
            while not has_ended.wait(_TEND_SECONDS) and ray.is_initialized():
                if events := self._coordinator.check(False, False):
                    self._coordinator.serve_agents(self._agents, attempt, events)
                self._agents.tend()
                self._draining |= draining_among(attempt.nodes)

    def _at_exit(self) -> None:
        if self._is_connected:
            self._close("the driver has ended")

    def _close(self, failure: str | None) -> None:
        atexit.unregister(self._at_exit)
        try:
            if failure:
                emergency.commit_all(self._agents)
            else:
                emergency.commit_restored(self._agents, self._attempt)
        finally:
            self._agents.retire(self._agents.nodes)
            self._coordinator.close(failure)
