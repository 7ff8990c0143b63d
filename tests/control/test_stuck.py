"""Steps that take too long, with real ranks and a real coordinator on a fake clock."""

import random
from collections import defaultdict
from concurrent.futures import Future
from itertools import count
from unittest.mock import Mock

import pytest
from dict_storage import DictPath, stored_in
from helpers import NODES, filled
from simulation import Process, Simulation

from orchestrator import Checkpointer, CheckpointError
from orchestrator.control.pace import StepClock
from orchestrator.run.writer import RunWriter
from orchestrator.util.threads import spawn

HOUR = 3600


class Job:
    """`pause(process, step)` is a rank's work in a step, after which the ranks meet."""

    def __init__(self, pause, steps=20, seed=0, **options):
        self.simulation = Simulation(seed, NODES, limit=4 * HOUR)
        self._pause, self._steps, self._options, self._meetings = pause, steps, options, {}
        with stored_in(DictPath("store")):
            self.ends = self.simulation.run(self._train)
        self.aborted = {p.rank: p.aborted for p in self.simulation.processes if p.aborted}

    def _train(self, process):
        with Checkpointer("run", filled(1, layers=1), **self._options) as checkpoints:
            process.sleep(100)  # setting up may take any time
            for step in range(checkpoints.restore() + 1, self._steps + 1):
                self._pause(process, step)
                self._all_reduce(process, step)
                checkpoints.maybe_save(step)
        return step

    def _all_reduce(self, process, step):
        arrivals = self._meetings.setdefault(step, [Future() for _ in NODES])
        arrivals[process.rank].set_result(None)
        process.wait(arrivals)


def warnings_in(caplog):
    return [each for each in caplog.messages if "has made no step" in each]


@pytest.mark.parametrize("step_timeout", [None, "2min"])
def test_an_hour_of_steps_with_uneven_pauses_ends_no_job(step_timeout, caplog):
    rng = random.Random(0)
    seconds = [rng.choice([3, 4, 4, 5, 6]) for _ in range(600)]
    for step in range(40, 600, 40):  # evaluations, which rank 0 makes alone
        seconds[step] = rng.uniform(80, 110)

    def pause(process, step):
        own = seconds[step - 1]
        process.sleep(own if process.rank == 0 else min(own, 5) * rng.random())

    job = Job(pause, 600, step_timeout=step_timeout, save_every=100)
    assert job.ends == dict.fromkeys(range(3), 600) and job.simulation.now > HOUR
    assert len(warnings_in(caplog)) == 1


def test_by_default_a_pause_of_an_hour_is_told_once_and_then_learned(caplog):
    job = Job(lambda process, step: process.sleep(HOUR if step % 8 == 0 else 1), timeout=60)
    assert job.ends == dict.fromkeys(range(3), 20)
    (warning,) = warnings_in(caplog)
    assert "since step 7, where a step usually takes 1." in warning and "step_timeout" in warning


def test_a_first_step_that_compiles_is_no_news_and_teaches_nothing(caplog):
    Job(lambda process, step: process.sleep({1: 300, 10: 60}.get(step, 1)))
    (warning,) = warnings_in(caplog)
    assert "since step 9" in warning


@pytest.mark.parametrize("seed", range(3))
def test_past_step_timeout_every_rank_exits(seed):
    began = []

    def pause(process, step):
        if (process.rank, step) == (1, 10):
            began.append(process.now())
            process.sleep(HOUR)
        process.sleep(0.1)

    job = Job(pause, seed=seed, step_timeout="5s")
    assert not job.ends
    for moment, reason in job.aborted.values():
        assert 5 < moment - began[0] < 9
        assert "since step 9, which is past step_timeout (5 s)" in reason


@pytest.mark.parametrize("step_timeout", [None, 5])
def test_a_rank_that_holds_the_gil_is_named(step_timeout, caplog):
    def pause(process, step):
        process.freeze(60) if (process.rank, step) == (2, 10) else process.sleep(0.1)

    job = Job(pause, step_timeout=step_timeout)
    assert "rank 2 (on gamma) gave no sign of life" in warnings_in(caplog)[0]
    assert len(job.aborted) == (3 if step_timeout else 0)


def test_a_slow_save_is_not_a_slow_step(monkeypatch):
    def begin_slowly(self, *arguments, begin=RunWriter.begin):
        Process.current().sleep(60)
        return begin(self, *arguments)

    monkeypatch.setattr(RunWriter, "begin", begin_slowly)
    job = Job(lambda process, step: process.sleep(1), 4, step_timeout=5, save_every=1)
    assert job.ends == dict.fromkeys(range(3), 4) and job.simulation.now > 300


def test_a_wait_on_another_thread_does_not_stop_the_clock():
    clock = StepClock(count(0, 500).__next__, on_start=lambda: None)
    clock.note(1)
    spawn(lambda: clock.enter(is_wait=True)).result()
    assert clock.read().idle == 500
    clock.enter(is_wait=True)
    assert clock.read().idle == 0


def test_a_rank_that_never_comes_to_a_report_is_named(monkeypatch):
    """As Ray Train's does, this report waits for all ranks, with no time-out."""
    arrivals = defaultdict(lambda: [Future() for _ in NODES])

    def report(commit, step, metrics):
        arrivals[step][Process.current().rank].set_result(None)
        Process.current().wait(arrivals[step])

    def train(process):
        with Checkpointer("run", filled(1), step_timeout=5) as checkpoints:
            checkpoints.save(1)
            if process.rank == 0:
                checkpoints.wait()
            checkpoints.save(2)
            process.sleep(HOUR * (process.rank == 1))

    monkeypatch.setattr("orchestrator.rank.find_reporter", lambda callers: Mock(report=report))
    with stored_in(DictPath("store")):
        (simulation := Simulation(0, NODES)).run(train)
    assert [*arrivals] == [1]
    assert all("rank 1 (on beta) did not" in each.aborted[1] for each in simulation.processes)


@pytest.mark.parametrize("wrong", [0, -1, "soon", True])
def test_a_step_timeout_that_is_no_time_is_refused(run, wrong):
    with pytest.raises(CheckpointError, match="step_timeout"):
        Checkpointer(run, filled(1), step_timeout=wrong)
