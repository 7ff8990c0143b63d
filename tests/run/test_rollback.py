"""`orchestrator rollback`, and the lines and forks that `list` shows."""

import math
import shutil
import threading
import time

import pytest
import torch
from helpers import (
    assert_refused,
    assert_same,
    command,
    contents,
    fill,
    filled,
    flip_byte,
    listed,
    on_threads,
    restored_value,
    save_steps,
    steps_of,
)
from torch.utils.data import DataLoader

import orchestrator
from orchestrator import Checkpointer, CheckpointError, ElasticSampler, list_checkpoints
from orchestrator.run import rollbacks
from orchestrator.tiers import retention


def roll_back(run, to):
    result = command("rollback", run, "--to", to)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_it_lasts_at_once_changes_no_checkpoint_and_can_be_undone(run, tmp_path):
    folders = save_steps(run, [20, 60, 100])
    before = [*map(contents, folders)]
    assert "1 checkpoint(s) are abandoned" in roll_back(run, 60)
    assert [restored_value(run) for _ in range(2)] == [(60, 60)] * 2
    assert orchestrator.read(run).step == 60
    assert [c.is_abandoned for c in list_checkpoints(run)] == [False, False, True]
    assert "rolled back to step 60" in command("list", run).stdout
    assert restored_value(shutil.copytree(run, tmp_path / "copy")) == (60, 60)
    roll_back(run, "100")
    assert restored_value(run) == (100, 100)
    assert [*map(contents, folders)] == before


def test_the_next_save_begins_a_line_that_names_where_it_was_forked(run):
    _, base, old = save_steps(run, [20, 60, 100])
    roll_back(run, base)
    save_steps(run, [70], resume=True)
    save_steps(run, [80], resume=True)
    assert restored_value(run) == (80, 80)
    assert [each["line"] for each in listed(run)] == [1, 1, 1, 2, 2]
    commits = list_checkpoints(run)
    fork = commits[-1].forked_from
    assert (fork.path, fork.step, fork.id) == (str(base), 60, commits[1].id)
    shown = command("list", run).stdout
    assert f"line 2 was forked from step 60, {base.name}" in shown and "100 (abandoned)" in shown
    roll_back(run, f"{old}/")
    assert restored_value(run) == (100, 100)
    assert [c.step for c in list_checkpoints(run) if c.is_abandoned] == [70, 80]


def test_a_fork_into_another_run_records_its_source(run, tmp_path):
    source, _ = save_steps(run, [1, 2])
    with Checkpointer(tmp_path / "fork", filled(0)) as checkpoints:
        checkpoints.save(checkpoints.restore(source) + 1)
    (entry,) = listed(tmp_path / "fork")
    assert entry["forked_from"] == {"path": str(source), "step": 1, "id": listed(run)[0]["id"]}


def test_prune_keeps_what_the_run_goes_on_from(run):
    save_steps(run, [1, 2, 3, 4])
    roll_back(run, 2)
    assert command("prune", run, "--keep-last", 1).exit_code == 0
    assert 2 in steps_of(run) and restored_value(run) == (2, 2)


def test_it_overrules_the_snapshots_before_it_and_not_those_after(run, tmp_path):
    def job(*snapshots, saves=()):
        with Checkpointer(run, model := filled(0), snapshot_path=tmp_path / "disk") as checkpoints:
            done = checkpoints.restore()
            for step in (*saves, *snapshots):
                fill(model, step)
                (checkpoints.save if step in saves else checkpoints.snapshot)(step).wait()
        return done

    job(61, 110, saves=[60])
    assert job() == 110
    roll_back(run, 60)
    assert [job(), job(65), job()] == [60, 60, 65]


def test_a_live_job_cannot_save_after_it(run):
    with Checkpointer(run, filled(1), keep_last=2) as checkpoints:
        checkpoints.save(1), checkpoints.save(2).wait()
        roll_back(run, 1)
        with pytest.raises(CheckpointError, match="has been rolled back to step 1"):
            checkpoints.save(3).wait()
    assert steps_of(run) == [1, 2] and restored_value(run)[0] == 1


def test_all_ranks_of_a_live_job_hear_of_it_without_a_save(run):
    def train(rank):
        with Checkpointer(run, filled(1), save_every=10_000) as checkpoints:
            checkpoints.save(1).wait()
            if rank == 0:
                roll_back(run, 1)
            for step in range(2, 2000):
                time.sleep(0.02)
                checkpoints.maybe_save(step)

    assert all("has been rolled back to step 1" in str(each) for each in on_threads(2, train))


@pytest.mark.filterwarnings("ignore::orchestrator.CheckpointWarning")
def test_what_a_job_could_not_go_on_from_is_refused(run, tmp_path):
    _, damaged = save_steps(run, [1, 2])
    with Checkpointer(run, model := filled(0)) as checkpoints:
        checkpoints.restore()
        fill(model, math.nan) and checkpoints.save(3)
    flip_byte(damaged / "manifest.json", -9)
    before = contents(run)
    assert_refused(command("rollback", run, "--to", 7), "no checkpoint of step 7", "3, 2")
    assert_refused(command("rollback", run, "--to", 2), "is damaged")
    assert_refused(command("rollback", run, "--to", 3), "is not finite")
    assert_refused(command("rollback", tmp_path / "none", "--to", 1), "none")
    assert contents(run) == before


def test_a_follower_goes_back_with_the_run(run):
    save_steps(run, [1, 2])
    following = orchestrator.follow(run, timeout=5, newest_only=True)
    assert next(following).step == 2
    roll_back(run, 1)
    assert next(following).step == 1
    save_steps(run, [5], resume=True)
    assert next(following).step == 5


def test_after_a_spike_the_skipped_batches_and_the_new_rate_survive_restarts(run):
    data = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))

    def build(lr):
        torch.manual_seed(0)
        return (model := torch.nn.Linear(4, 1)), torch.optim.AdamW(model.parameters(), lr)

    def learn(model, optimizer, batch):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    def job(stop, lr, **skip):
        model, optimizer = build(lr)
        with Checkpointer(run, model, optimizer, save_every=2) as checkpoints:
            done = checkpoints.restore(skip=["lr"])
            sampler = ElasticSampler(data, 8, start=done, stop=stop, **skip)
            for step, batch in enumerate(DataLoader(data, batch_sampler=sampler), done + 1):
                learn(model, optimizer, batch)
                checkpoints.maybe_save(step)
        return model.state_dict()

    job(10, 0.1)
    roll_back(run, 6)
    *_, last = (job(stop, 0.01, skip={6: 3}) for stop in (7, 9, 12))

    model, optimizer = build(0.1)
    for number, indices in enumerate(ElasticSampler(data, 8, stop=15), 1):
        optimizer.param_groups[0]["lr"] = 0.1 if number <= 6 else 0.01
        if number not in (7, 8, 9):
            learn(model, optimizer, data[indices])
    assert_same(last, model.state_dict())


def test_a_follower_that_is_behind_misses_nothing_of_the_line(run):
    save_steps(run, [20])
    assert next(following := orchestrator.follow(run, timeout=0.2)).step == 20
    save_steps(run, [40, 60, 100], resume=True)
    roll_back(run, 60)
    assert [next(following).step for _ in range(2)] == [40, 60]
    roll_back(run, 100)
    assert [weights.step for weights in following] == [100]


def test_a_deletion_that_waited_for_on_commit_does_not_take_the_target(run):
    may_return = threading.Event()
    options = {"keep_last": 1, "on_commit": lambda commit: may_return.wait()}
    with Checkpointer(run, filled(1), **options) as checkpoints:
        checkpoints.save(60), checkpoints.save(100).wait()
        roll_back(run, 60)
        may_return.set()
    assert restored_value(run)[0] == 60


def test_a_prune_that_has_chosen_already_does_not_take_the_target(run, monkeypatch):
    def choose(*arguments, prunable=retention.prunable):
        chosen = prunable(*arguments)
        rollbacks.roll_back(arguments[0], 60)
        return chosen

    save_steps(run, [60, 100])
    monkeypatch.setattr(retention, "prunable", choose)
    assert_refused(command("prune", run, "--keep-last", 1), "rolled back")
    assert restored_value(run) == (60, 60)


@pytest.mark.filterwarnings("ignore::orchestrator.CheckpointWarning")
def test_the_run_that_this_one_was_copied_from_does_not_undo_it(run, tmp_path):
    save_steps(old := tmp_path / "old", [60, 100])
    roll_back(shutil.copytree(old, run), 60)
    assert restored_value(run, source=old) == (60, 60)
