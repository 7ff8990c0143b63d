"""`on_commit`."""

import subprocess
import sys
import threading

import pytest
from helpers import command, eventually, filled, on_a_store, on_threads, save_steps, steps_of

from orchestrator import Checkpointer, CheckpointError, list_checkpoints


@pytest.mark.parametrize("on_link", [on_threads, on_a_store])
def test_it_runs_once_for_each_commit_on_the_main_rank(on_link, run, tmp_path):
    def train(rank):
        def record(commit):
            assert threading.current_thread() is not training
            calls.append((commit.step, commit.metrics, command("verify", commit.path).exit_code))

        calls, training = [], threading.current_thread()
        with Checkpointer(run, filled(0), on_commit=record, keep_last=1) as checkpoints:
            for step in (1, 2, 3):
                checkpoints.save(step, {"loss": step / 2})
            checkpoints.export(tmp_path / "out")
        return calls

    assert on_link(2, train) == [[(step, {"loss": step / 2}, 0) for step in (1, 2, 3)], []]
    assert steps_of(run) == [3]


def test_a_slow_one_holds_its_checkpoint_but_not_the_training(run):
    release = threading.Event()
    options = {"on_commit": lambda commit: release.wait(60), "keep_last": 1}
    with Checkpointer(run, filled(0), **options) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step).wait()
        held = steps_of(run)
        release.set()
    assert held == [1, 2, 3] and steps_of(run) == [3]


@pytest.mark.parametrize(
    ("call", "every", "saved"),
    [("save", None, [1, 2]), ("maybe_save", 2, [1, 2]), ("maybe_save", 5, [1])],
)
def test_its_exception_reaches_the_loop_of_every_rank_but_costs_no_save(run, call, every, saved):
    def upload(commit):
        if commit.step == 1:
            raise ConnectionError("the bucket is gone")

    collective = threading.Barrier(2, timeout=60)

    def train(rank):
        with Checkpointer(run, filled(0), on_commit=upload, save_every=every) as checkpoints:
            checkpoints.save(1).wait()
            eventually(lambda: rank or checkpoints._rank.hook.failure())
            getattr(checkpoints, call)(2)
            collective.wait()  # rank 1 may have passed that step before rank 0 said anything
            checkpoints.maybe_save(3)

    for error in on_threads(2, train):
        assert isinstance(error, CheckpointError)
        assert "on_commit of step 1 raised ConnectionError: the bucket is gone" in str(error)
    assert steps_of(run) == saved


def test_the_last_one_fails_the_close(run):
    with pytest.raises(CheckpointError, match="ZeroDivisionError") as raised:
        with Checkpointer(run, filled(0), on_commit=lambda commit: 1 / 0) as checkpoints:
            checkpoints.save(1)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_a_stuck_one_does_not_hang_the_close(run):
    release = threading.Event()
    options = {"on_commit": lambda commit: release.wait(60), "timeout": 1}
    with pytest.raises(CheckpointError, match="on_commit of step 1 has not returned"):
        with Checkpointer(run, filled(0), **options) as checkpoints:
            checkpoints.save(1)
    release.set()


def test_a_call_that_raised_is_made_again_by_the_next_job_and_only_then_is_it_pruned(run):
    def upload(commit):
        if commit.step == 1:
            raise ConnectionError

    with pytest.raises(CheckpointError, match="on_commit of step 1"):
        save_steps(run, [1, 2], on_commit=upload, keep_last=1)
    assert command("prune", run, "--keep-last", 1).exit_code == 0 and steps_of(run) == [1, 2]
    save_steps(run, [2], resume=True, keep_last=1)  # a job that has no hook
    calls = []
    save_steps(run, [3], resume=True, on_commit=calls.append, keep_last=1)
    save_steps(run, [], resume=True, on_commit=calls.append)
    assert [commit.step for commit in calls] == [1, 3] and steps_of(run) == [3]


def test_a_call_that_a_kill_cut_short_is_made_again(run):
    job = (
        "import os, sys, torch, orchestrator\n"
        "options = {'on_commit': lambda commit: os._exit(9)}\n"
        "orchestrator.Checkpointer(sys.argv[1], torch.nn.Linear(1, 1), **options).save(7, {'a': 1})"
    )
    assert subprocess.run([sys.executable, "-c", job, run]).returncode == 9
    calls = []
    Checkpointer(run, filled(0), on_commit=calls.append).close()
    (commit,) = list_checkpoints(run)
    assert [(c.id, c.path, c.metrics) for c in calls] == [(commit.id, commit.path, {"a": 1})]


def test_a_slow_one_does_not_delete_what_a_rollback_has_gone_back_to(run):
    release = threading.Event()
    options = {"on_commit": lambda commit: release.wait(60), "keep_last": 2}
    with Checkpointer(run, filled(0), **options) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step)
        checkpoints.restore(step=1)
        release.set()
        checkpoints.wait()
        checkpoints.save(5)
    assert steps_of(run) == [1, 5]
