"""Real ranks and a real coordinator on a fake clock. A seed decides every delay, and so the run.

Each thread of a rank is a greenlet, and time passes only while all of them wait.
"""

import heapq
import itertools
import math
import random
from concurrent.futures import Future
from functools import partial

import greenlet

from orchestrator import CheckpointError
from orchestrator.context import RankContext
from orchestrator.control.coordinator import Schedulers
from orchestrator.control.messages import POLL_SECONDS
from orchestrator.util.threads import Runtime


class Simulation:
    def __init__(self, seed, nodes, limit=5000):
        self.rng, self.now = random.Random(seed), 0.0
        self.coordinator = Schedulers(nodes, clock=lambda: self.now)
        self.held = []  # requests that wait for a change, as in the coordinator's actor
        self.processes = [Process(self, rank, nodes) for rank in range(len(nodes))]
        self.loop = greenlet.getcurrent()
        self._limit, self._events, self._order = limit, [], itertools.count()

    def at(self, moment, action):
        heapq.heappush(self._events, (moment, next(self._order), action))

    def run(self, function):
        """What `function(process)` returned or raised, for each rank that is still alive."""

        def as_rank(process):
            with process.context.activate():
                return function(process)

        ends = {process: process.spawn(partial(as_rank, process)) for process in self.processes}
        try:
            while any(process.is_alive and not end.done() for process, end in ends.items()):
                assert self._events and self.now < self._limit, "some rank never ends"
                self.now, _, action = heapq.heappop(self._events)
                action()
            return {
                p.rank: end.exception() or end.result() for p, end in ends.items() if p.is_alive
            }
        finally:
            for process in self.processes:
                process.unwind()


class Process(Runtime):
    """One rank's threads."""

    def __init__(self, simulation, rank, nodes):
        self.simulation, self.rank, self.is_alive = simulation, rank, True
        self.context = RankContext(rank, nodes, Link(self), runtime=self)
        self._threads, self._frozen_until = [], 0
        self.aborted = self._alarm = None

    @staticmethod
    def current():
        return greenlet.getcurrent().process

    def spawn(self, work, is_endless=False):
        future = Future()

        def run():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        thread = greenlet.greenlet(run, self.simulation.loop)
        thread.process = self
        self._threads.append(thread)
        self._wake([thread], self.simulation.now + self.simulation.rng.uniform(0, 0.01))
        return future

    def wait(self, futures, timeout=None):
        clock = self.simulation
        deadline = math.inf if timeout is None else clock.now + timeout
        while (pending := [f for f in futures if not f.done()]) and clock.now < deadline:
            if not self.is_alive:
                raise greenlet.GreenletExit
            sleeper = [greenlet.getcurrent()]
            pending[0].add_done_callback(lambda _, sleeper=sleeper: self._wake(sleeper, clock.now))
            if timeout is not None:
                self._wake(sleeper, deadline)
            clock.loop.switch()
        return not pending

    def now(self):
        return self.simulation.now

    def abort(self, reason):
        self.aborted = self.simulation.now, reason
        self.die()

    def set_alarm(self, seconds, exits):
        def ring(own):
            if self._alarm is own and self.is_alive and exits:
                self.aborted, self.is_alive = (self.simulation.now, "the alarm"), False

        self._alarm = object()
        self.simulation.at(self.simulation.now + seconds, partial(ring, self._alarm))

    def cancel_alarm(self):
        self._alarm = None

    def sleep(self, seconds):
        """This thread alone, as on a slow disk."""
        self.wait([Future()], seconds)

    def freeze(self, seconds):
        """All threads, as under SIGSTOP."""
        self._frozen_until = self.simulation.now + seconds
        self.sleep(seconds)

    def die(self):
        self.is_alive = False
        self.simulation.loop.switch()

    def unwind(self):
        self.is_alive = False
        for thread in self._threads:
            thread.throw()

    def _wake(self, sleeper, moment):
        """Of several alarms for one sleeper, the first takes the thread out of the list."""

        def ring():
            if self.simulation.now < self._frozen_until:
                self._wake(sleeper, self._frozen_until)
            elif sleeper and self.is_alive:
                sleeper.pop().switch()

        self.simulation.at(moment, ring)


class Link:
    """Messages take a while, and keep their order."""

    def __init__(self, process):
        self._process, self._simulation, self._last_arrival = process, process.simulation, 0

    def send(self, message):
        simulation, answer = self._simulation, Future()
        if self._process.is_alive:
            self._last_arrival = max(self._last_arrival, simulation.now + self._latency())
            deliver = partial(self._deliver, message, answer, self._last_arrival + POLL_SECONDS)
            simulation.at(self._last_arrival, deliver)
            simulation.at(self._last_arrival + POLL_SECONDS, deliver)
        return answer

    def request(self, message, timeout):
        answer = self.send(message)
        if not (self._process.is_alive and self._process.wait([answer], timeout)):
            raise CheckpointError("the coordinator has not answered")
        self._process.sleep(self._latency())
        return answer.result()

    def _deliver(self, message, answer, deadline):
        simulation = self._simulation
        if answer.done() or simulation.coordinator is None:
            return
        changed = simulation.coordinator.receive(message)
        reply, has_timed_out = simulation.coordinator.answer(message)
        while (changed or has_timed_out) and simulation.held:
            simulation.at(simulation.now, simulation.held.pop())
        if reply is None and simulation.now < deadline:
            simulation.held.append(partial(self._deliver, message, answer, deadline))
        else:
            answer.set_result(reply)

    def _latency(self):
        return self._simulation.rng.choice([0.001, 0.01, 0.2]) * self._simulation.rng.random()
