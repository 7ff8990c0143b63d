"""`maybe_save`, and when things are due."""

import errno
import random
import signal
import threading
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from unittest.mock import patch

import pytest
from agents import JobWithAgents
from helpers import eventually, fill, filled, on_threads, on_write, steps_of

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning
from orchestrator.formats.ours.manifest import Uptime
from orchestrator.run.schedule import Interval, Schedule


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def saving(every, clock):
    return Schedule(Interval.parse("", every), Interval.parse("", None), clock)


def seconds_due(schedule, clock, seconds, stall=0.0):
    """With a step a second."""
    due, ended = [], Future()
    ended.set_result(None)
    for clock.now in range(1, seconds):
        if kind := schedule.due(clock.now):
            schedule.mark(kind, clock.now)
            schedule.measure(kind, stall, ended)
            due.append(clock.now)
    return due


@pytest.mark.parametrize(
    "every", [90, "90", "90s", " 90 S", "1.5min", "1.5 minutes", "0.025h", timedelta(seconds=90)]
)
def test_an_interval_however_it_is_typed(every):
    clock = Clock()
    assert seconds_due(saving(every, clock), clock, 300) == [90, 180, 270]


@pytest.mark.parametrize("every", [0, -5, 2.5, True, "", "soon", "0s", "-1h", "10 parsecs"])
def test_a_bad_interval_is_refused_before_anything_is_made(run, every):
    with pytest.raises(CheckpointError, match="save_every=.*'10min'"):
        Checkpointer(run, filled(0), save_every=every)
    assert not run.exists()


@pytest.mark.parametrize(("stall", "failures"), [(1, 100), (4, 100), (1, 400)])
def test_auto_takes_youngs_interval(stall, failures):
    clock, uptime = Clock(), 500_000
    schedule = saving("auto", clock)
    schedule.resume(0, 0, Uptime(uptime, failures))
    first, second = seconds_due(schedule, clock, 500, stall)[:2]
    assert first == 1, "the first save measures the cost"
    assert second - first == pytest.approx((2 * stall * uptime / failures) ** 0.5, abs=1.1)


@pytest.mark.parametrize("slowdown", [0, 0.1, 0.5, 1])
@pytest.mark.parametrize(("stall", "background"), [(0.01, 0.2), (0.2, 3), (2, 40)])
def test_automatic_snapshots_cost_under_three_percent_and_are_not_rare(stall, background, slowdown):
    """Each second in the background takes `slowdown` seconds from training."""
    clock, rng, lost, left, ended = Clock(), random.Random(0), 0, 0, None
    schedule = Schedule(Interval.parse("", None), Interval.parse("", "auto"), clock)
    for step in range(1, 30_000):
        seconds = rng.uniform(0.9, 1.1) + (60 if step % 1000 == 0 else 0)
        lost += (beside := min(left, seconds)) * slowdown
        clock.now, left = clock.now + beside, left - beside
        if ended and not left and not ended.done():
            ended.set_result(None)
        clock.now += seconds - beside + beside * slowdown
        schedule.add_step()
        if schedule.due(step):
            clock.now, lost, left, ended = clock.now + stall, lost + stall, background, Future()
            schedule.mark("snapshot", step)
            schedule.measure("snapshot", stall, ended)
    assert 0.004 < lost / clock.now < 0.03


def test_failures_are_remembered_from_job_to_job_but_stops_are_not(run):
    counted = []
    for is_stopped in (False, False, True, False):
        with Checkpointer(run, filled(0), save_every=1) as checkpoints:
            step = checkpoints.restore() + 1
            counted.append(checkpoints._rank.policy.schedule._failures)
            if is_stopped:
                signal.raise_signal(signal.SIGTERM)
            checkpoints.maybe_save(step)
    assert counted == [0, 1, 2, 2]


def test_steps_are_multiples_even_where_the_loop_steps_over_them(run):
    for steps in ([0, 1, 3, 3, 4, 7], [7, 8, 9]):
        with Checkpointer(run, filled(0), save_every=3) as checkpoints:
            checkpoints.restore()
            handles = [checkpoints.maybe_save(step, {"loss": 1}) for step in steps]
    assert steps_of(run) == [3, 7, 9] and [bool(each) for each in handles] == [False, False, True]


def test_so_they_are_in_a_loop_that_never_restores(run):
    with Checkpointer(run, filled(0), save_every=10) as checkpoints:
        for step in range(4, 25, 7):
            checkpoints.maybe_save(step)
    assert steps_of(run) == [11]


def test_ranks_whose_clocks_disagree_decide_alike(run):
    clocks = [Clock(), Clock(), Clock()]
    collective = threading.Barrier(3, timeout=60)

    def train(rank):
        with Checkpointer(run, filled(0)) as checkpoints:
            checkpoints._rank.policy.schedule = saving("10s", clocks[rank])
            saved = []
            for step in range(1, 14):
                clocks[rank].now += (2, 7, 0)[rank]
                collective.wait()
                if handle := checkpoints.maybe_save(step):
                    saved.append(handle.wait() and step)
            return saved

    first, *others = on_threads(3, train)
    # A rank that had passed the step on which the time ran out puts the save off to the next.
    assert others == [first] * 2 and first in ([5, 10], [5, 11], [6, 11], [6, 12])


def test_a_stop_is_saved_once_and_a_loop_that_ignores_it_is_told(run):
    with Checkpointer(run, filled(0)) as checkpoints:
        assert not checkpoints.maybe_save(1) and not checkpoints.stopped
        signal.raise_signal(signal.SIGTERM)
        assert checkpoints.maybe_save(2) and checkpoints.stopped
        with pytest.warns(CheckpointWarning, match="step 2 was saved.*stopped"):
            assert not checkpoints.maybe_save(3)
    assert steps_of(run) == [2]


def test_ray_trains_notice_of_preemption_is_a_stop():
    from ray.train.v2._internal.execution import context, preemption

    from orchestrator.actors.workers import _is_preempted as is_preempted

    assert not is_preempted()
    train = context.TrainContext.__new__(context.TrainContext)
    train.preemption_context = preemption.PreemptionContext()
    with patch.object(context, "_train_context", train):
        assert not is_preempted()
        train.preemption_context.preemption_info = preemption.PreemptionInfo(None, {"node": [0]})
        assert is_preempted()


def test_a_failed_save_is_raised_without_waiting_for_the_next(run):
    def full(chunks):
        raise OSError(errno.ENOSPC, "No space left on device")

    with on_write("rank-", full), Checkpointer(run, filled(0), save_every=1000) as checkpoints:
        eventually(checkpoints.maybe_save(1000).done)
        with pytest.raises(CheckpointError, match="step=1000.*No space left"):
            checkpoints.maybe_save(1001)


def test_snapshots_fill_the_steps_between_saves(run):
    def train(last, rank):
        model = filled(0)
        with Checkpointer(run, model, save_every=4, snapshot_every=1) as checkpoints:
            done = checkpoints.restore()
            for step in range(done + 1, last + 1):
                fill(model, step)
                checkpoints.maybe_save(step).wait()
            return done, checkpoints.restored and checkpoints.restored.tier

    job = JobWithAgents()
    job.attempt("ab", partial(train, 6))
    assert job.attempt("ab", partial(train, 9)) == [(6, "memory")] * 2
    assert steps_of(run) == [4, 8]
