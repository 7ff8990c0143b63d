"""`maybe_save` waits for no rank, and yet all act at one step. On a fake clock."""

import os
import re
import time
from collections import Counter
from contextlib import suppress
from unittest.mock import patch

import pytest
from dict_storage import DictPath, stored_in
from helpers import NODES, eventually, filled, on_a_store, on_threads, steps_of
from simulation import Simulation

from orchestrator import Checkpointer, CheckpointError
from orchestrator.control.messages import Heartbeat, Listen

SEEDS = int(os.environ.get("SIMULATIONS", 200)) // 4


def simulate(seed, train, **options):
    """`train(process, checkpoints)` on three ranks."""

    def as_rank(process):
        with Checkpointer("run", filled(0), timeout=100, **options) as checkpoints:
            return train(process, checkpoints)

    with stored_in(DictPath("store")):
        return list(Simulation(seed, NODES).run(as_rank).values())


@pytest.mark.parametrize("every", [1000, "1h"])
def test_a_step_with_nothing_due_neither_waits_nor_sends(every):
    def train(process, checkpoints):
        sent, send = Counter(), process.context.link.send
        process.context.link.send = lambda message: sent.update([type(message)]) or send(message)
        process.sleep(20 * process.rank)
        began_at = process.simulation.now
        assert not any(checkpoints.maybe_save(step) for step in range(1, 1000))
        took = process.simulation.now - began_at
        return took, sent.keys() - {Listen, Heartbeat}, sent[Listen] < 30

    assert simulate(0, train, save_every=every) == [(0, set(), True)] * 3


@pytest.mark.parametrize("cause", ["a rank", "the coordinator"])
def test_ranks_that_drift_apart_stop_at_one_step(cause):
    def train(process, checkpoints):
        simulation, pace = process.simulation, process.simulation.rng.uniform(0.1, 0.5)
        if cause == "a rank" and process.rank == simulation.rng.choice([process.rank, 2]):
            moment = simulation.rng.uniform(1, 9)
            process.context.is_preempted = lambda: simulation.now > moment
        elif cause == "the coordinator":
            simulation.at(5, lambda: setattr(simulation.coordinator.stop, "is_requested", True))
        for step in range(1, 10_000):
            process.sleep(pace)
            if handle := checkpoints.maybe_save(step):
                return step, checkpoints.stopped, handle.wait()
        return None

    for seed in range(SEEDS):
        first, *others = simulate(seed, train)
        assert others == [first] * 2 and first[1] and f"step-{first[0]:08}" in first[2], seed


def test_a_stop_during_a_long_step_is_saved_at_its_end():
    def train(process, checkpoints):
        process.context.is_preempted = lambda: process.rank == 2 and process.simulation.now > 70
        for step in range(1, 10):
            process.sleep(50 + process.rank)
            if checkpoints.maybe_save(step):
                return step
        return None

    assert simulate(0, train) == [2, 2, 2]


def test_a_rank_that_ends_first_fails_only_those_that_check_more_often():
    def train(process, checkpoints):
        for step in range(1, 6 if process.rank == 2 else 5):
            process.sleep(process.rank)
            checkpoints.maybe_save(step)

    *done, error = simulate(0, train)
    assert done == [None, None] and isinstance(error, CheckpointError)
    assert "maybe_save(step=5)" in str(error) and "has closed its Checkpointer" in str(error)


def test_a_rank_that_never_checks_is_named():
    def train(process, checkpoints):
        process.context.is_preempted = lambda: True
        return process.sleep(500) if process.rank == 1 else checkpoints.maybe_save(1)

    first, _, last = simulate(0, train)
    for error in (first, last):
        assert "maybe_save(step=1) failed: timed out after 100 s, waiting for rank 1" in str(error)


@pytest.mark.parametrize("extra", [0, 1])
def test_without_ray_a_rank_may_still_check_once_rank_0_has_closed(run, extra):
    def train(rank):
        with Checkpointer(run, filled(0), save_every=100) as checkpoints:
            for step in range(1, 5 + rank * extra):
                checkpoints.maybe_save(step)
                if rank == 1:
                    eventually(checkpoints._rank.session.link._lost.done)
                    time.sleep(0.05)

    first, second = on_a_store(2, train)
    assert first is None
    assert re.search("step=5.*rank 0.*has closed", str(second)) if extra else second is None


def test_a_check_that_is_interrupted_still_counts(run):
    def train(rank):
        with Checkpointer(run, filled(0)) as checkpoints:
            with patch.object(checkpoints._rank.policy._sync_points, "_keep_listening") as listen:
                listen.side_effect = KeyboardInterrupt if rank else None
                with suppress(KeyboardInterrupt):
                    checkpoints.maybe_save(1)
            checkpoints._rank.context.is_preempted = lambda: True
            return checkpoints.maybe_save(2).wait()

    first, second = on_threads(2, train)
    assert first == second and steps_of(run) == [2]


def test_ranks_that_count_different_steps_are_refused(run):
    for error in on_threads(2, lambda rank: Checkpointer(run, filled(0), save_every=1 + rank)):
        assert "ranks 0 and 1 differ in save_every" in str(error)
