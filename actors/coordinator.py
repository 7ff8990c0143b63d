"""The coordinator as a Ray actor."""

import asyncio
import gc
import os
import time
from functools import partial
from typing import Any, NamedTuple

import ray

from orchestrator.actors.cluster import DriverContext
from orchestrator.actors.dashboard import StepTasks, hidden_task
from orchestrator.actors.metrics import Metrics
from orchestrator.actors.nodes import Node, draining_among, end_with_the_head
from orchestrator.actors.partitions import Partition
from orchestrator.control.call import Call
from orchestrator.control.coordinator import CoordinatorServer, Schedulers
from orchestrator.control.liveness import node_timeout
from orchestrator.control.messages import HEARTBEAT_SECONDS, Join
from orchestrator.control.rpc import Endpoint
from orchestrator.control.scheduler import Watch
from orchestrator.control.world import NO_WORKERS, Groups
from orchestrator.errors import printable
from orchestrator.monitoring.goodput import Recovery
from orchestrator.monitoring.health import JobHistory
from orchestrator.save.reports import Committed
from orchestrator.tiers.agent import Agents
from orchestrator.util.threads import spawn
from orchestrator.util.units import format_size

COORDINATOR = "coordinator"  # how its name ends, by which `status` finds it
_TICK_SECONDS = 1.0


class JobAttempt(NamedTuple):
    number: int
    nodes: tuple[Node, ...]  # of each rank
    restarts: int = 0  # those that were used up
    can_restart: bool = False
    workers: Groups = NO_WORKERS  # if the ranks are a driver and its own actors


class Events(NamedTuple):
    """What the driver learns when it checks on the coordinator."""

    deadlock: str | None
    culprits: list[int]  # of that, if it is a step past `step_timeout`
    is_polled: bool  # whether the job asks for requests to stop
    is_draining: bool
    is_stopping: bool  # asked to stop, and known to make a call soon at which it would
    wants_agents: bool
    has_agents: bool
    has_snapshot: bool  # of this attempt
    recovered: Recovery | None  # just now
    partition: Partition | None
    alive_at: float  # the last sign of life of all ranks, by the wall clock
    progressed_at: float  # when a call last moved on, by the same clock
    stop_timeout: float  # for how long a job that is to stop may go without progress


class Coordinator:
    """Serves each attempt's ranks on a port of their own, on this actor's event loop."""

    def __init__(self, job: str, driver: DriverContext) -> None:
        os.environ.update(driver.environment)
        gc.freeze()  # or each full collection would walk all that Ray has imported
        self._job = job
        self._attempt = JobAttempt(0, ())
        self._server: CoordinatorServer | None = None  # None between attempts
        self._agents: Agents | None = None
        self._wants_agents = False
        self._has_driver = False  # of ours. Other programs' output is their own.
        self._draining = spawn(set[Node])
        self._is_draining = False
        self._partition: Partition | None = None
        self._partitioned_at = 0.0
        self._has_answer = asyncio.Event()  # for this attempt's ranks, to their request for agents
        self._history = JobHistory()
        self._metrics = Metrics()
        self._tasks = StepTasks()
        self._ticker: asyncio.TimerHandle | None = None

    def __repr__(self) -> str:
        return f"{self._job} {COORDINATOR}"

    @property
    def _sessions(self) -> Schedulers | None:
        return self._server.schedulers if self._server else None

    # For the driver:

    @hidden_task
    async def begin(self, attempt: JobAttempt, recovery: Recovery | None) -> Endpoint:
        await self._close_server()
        if not self._ticker:
            end_with_the_head()  # and so do the ranks, before the agents commit
        self._has_driver = not attempt.workers
        self._history.begin(recovery)
        return self._begin(attempt)

    @hidden_task
    async def check(self, should_stop: bool, can_grow: bool) -> Events | None:
        if not (sessions := self._sessions):
            return None
        sessions.stop.can_grow = can_grow
        if should_stop:
            sessions.stop.is_requested, sessions.stop.can_restart = True, False
        deadlock = sessions.deadlock()
        alive_at = time.time() - sessions.silence()
        self._look_at_steps(sessions)
        return Events(
            deadlock,
            sessions.culprits(),
            sessions.stop.is_polled,
            self._is_draining,
            sessions.stop.is_requested and (sessions.stop.is_polled or self._agents is not None),
            self._wants_agents,
            self._agents is not None,
            self._history.has_snapshot,
            self._history.take_recovered(),
            self._partition,
            min(alive_at, self._partitioned_at) if self._partition else alive_at,
            time.time() - self._history.idle_seconds(),
            self._history.stop_timeout(sessions.by_session),
        )

    @hidden_task
    async def provide(self, attempt: int, agents: Agents) -> None:
        if self._is_current(attempt):
            self._agents = agents
            self._has_answer.set()

    @hidden_task
    async def step(self) -> int:
        return sum(health.trained for health in self._history.runs.values())

    @hidden_task
    async def end(self, failure: str | None, recovery: Recovery | None) -> None:
        await self._close_server()
        self._history.end(failure, recovery)
        await self._tasks.finish(failure or "the ranks have ended")

    @hidden_task
    async def shut_down(self, failure: str | None) -> None:
        """End gently, because only then does Ray send the last task states and metrics."""
        await self._close_server()
        self._history.end(failure, None)
        self._publish()
        await self._tasks.finish(failure or "the job has ended")
        ray.actor.exit_actor()

    # For the ranks:

    @hidden_task
    async def register(self, nodes: tuple[Node, ...]) -> Endpoint:
        """For ranks that have no driver of ours. Each gives the nodes of all."""
        return self._endpoint if self._server else self._begin(JobAttempt(0, nodes))

    @hidden_task
    async def agents(self, attempt: int) -> Agents | None:
        """Once the driver has started them. None for a rank that has outlived its attempt."""
        if self._is_current(attempt) and not self._agents:
            self._wants_agents = True
            await self._has_answer.wait()
        return self._agents if self._is_current(attempt) else None

    @hidden_task
    async def note_partition(self, attempt: int, partition: Partition) -> None:
        if self._is_current(attempt) and not self._partition:
            self._partition, self._partitioned_at = partition, time.time() - node_timeout()

    # For observers:

    @hidden_task
    async def status(self) -> list[dict[str, Any]]:
        silent: dict[str, list[int]] = {}
        for session, scheduler in self._sessions.by_session.items() if self._sessions else ():
            ranks = scheduler.silent_ranks(time.monotonic(), 3 * HEARTBEAT_SECONDS)
            silent[self._history.of_session(session).run] = ranks
        return [
            health.report()
            | self._history.report()
            | {
                "job": self._job,
                "restarts": self._attempt.restarts,
                "nodes": [node.name for node in self._attempt.nodes],
                "workers": self._attempt.workers,
                "silent_ranks": silent.get(health.run, []),
            }
            for health in self._history.live(self._sessions.by_session if self._sessions else ())
        ]

    async def dag_step(self, key: int) -> None:
        await self._tasks.last(key)

    def _begin(self, attempt: JobAttempt) -> Endpoint:
        sessions = Schedulers(
            tuple(node.name for node in attempt.nodes), self._watch, workers=attempt.workers
        )
        sessions.stop.can_restart, sessions.stop.has_driver = attempt.can_restart, self._has_driver
        server = CoordinatorServer(sessions, asyncio.get_running_loop())
        self._endpoint: Endpoint = server.listen(Node.here().address)
        self._attempt, self._server = attempt, server
        self._agents, self._wants_agents, self._is_draining = None, False, False
        self._partition = None
        if not self._ticker:
            self._tick()
        return self._endpoint

    async def _close_server(self) -> None:
        """This cuts off any rank that has outlived its attempt."""
        server, self._server = self._server, None
        self._has_answer.set()
        self._has_answer = asyncio.Event()
        if server:
            await asyncio.wrap_future(server.rpc.close())

    def _is_current(self, attempt: int) -> bool:
        return self._sessions is not None and attempt == self._attempt.number

    def _watch(self, join: Join) -> Watch:
        health = self._history.open(join.session, printable(join.run), join.timeout)

        def watch(call: Call, passed: str | None) -> None:
            health.watch(call, passed)
            self._tasks.follow(call)
            if self._has_driver and passed and isinstance(call.reports[passed].get(0), Committed):
                _announce([*call.reports[passed].values()], call.progressed_at - call.began_at)

        return watch

    def _tick(self) -> None:
        """A callback and not a task, which would complain when Ray ends the actor."""
        self._ticker = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        if self._sessions:
            self._look_at_steps(self._sessions)
        self._publish()
        stop = self._sessions.stop if self._sessions else None
        if stop and (stop.is_polled or stop.can_restart) and self._draining.done():
            if not self._draining.exception() and self._draining.result() & {*self._attempt.nodes}:
                stop.is_requested = self._is_draining = True
            self._draining = spawn(partial(draining_among, self._attempt.nodes))

    def _look_at_steps(self, sessions: Schedulers) -> None:
        """A rank logs the notice if it asks first, but all of them may be frozen."""
        for session, scheduler in sessions.by_session.items():
            steps = scheduler.look_at_steps(now := time.monotonic())
            stuck = steps.describe(now) if steps.is_stuck else None
            self._history.of_session(session).note_steps(steps.seconds, stuck)
            if self._has_driver and (notice := steps.take_notice()):
                print(notice, flush=True)

    def _publish(self) -> None:
        live = self._history.live(self._sessions.by_session if self._sessions else ())
        self._metrics.publish(live, self._history, self._attempt.restarts)


def _announce(mains: list[Committed], seconds: float) -> None:
    """Ray passes what this process prints to the job's log. The ranks' logging is the user's."""
    first, size = mains[0], sum(main.written_bytes + main.reused_bytes for main in mains)
    times = f"stall {first.stall:.3f} s, committed after {seconds:.2f} s"
    print(f"step {first.step}: {format_size(size)}, {times}, {printable(first.path)}", flush=True)


_options: Any = {"num_cpus": 0, "max_concurrency": 100_000}
CoordinatorActor: Any = ray.remote(**_options)(Coordinator)
