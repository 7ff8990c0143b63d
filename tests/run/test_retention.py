"""Which checkpoints stay: under a job, and under `orchestrator prune`."""

import json
import math
import shutil
import threading

import numpy as np
import pytest
from helpers import (
    assert_refused,
    command,
    contents,
    filled,
    flip_byte,
    restored_value,
    save_steps,
    steps_of,
)

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning

LOSSES = {1: 5, 2: 1, 3: math.nan, 4: 4, 5: 2, 6: 6, 7: 7, 8: 8}


def save_with_losses(run, steps, **rules):
    with Checkpointer(run, filled(0), **rules) as checkpoints:
        checkpoints.restore()
        for step in steps:
            checkpoints.save(step, {"loss": LOSSES[step]})


@pytest.mark.parametrize(
    ("rules", "flags", "kept"),
    [
        ({"keep_last": 2}, "--keep-last 2", [7, 8]),
        ({"keep_best": ("loss", "min", 2)}, "--keep-best loss:min:2", [2, 5, 8]),
        ({"keep_best": ("loss", "max")}, "--keep-best loss:max", [8]),
        ({"keep_every": 3}, "--keep-every 3", [3, 6, 8]),
        (
            {"keep_last": 2, "keep_best": "loss:min", "keep_every": 4},
            "--keep-last 2 --keep-best loss:min --keep-every 4",
            [2, 4, 7, 8],
        ),
        ({}, "", list(LOSSES)),
    ],
)
def test_rules_combine_survive_restarts_and_keep_the_newest(tmp_path, rules, flags, kept):
    for steps in ([1, 2, 3], [4], [5, 6, 7, 8]):
        save_with_losses(tmp_path / "live", steps, **rules)
    save_with_losses(tmp_path / "later", LOSSES)
    assert command("prune", tmp_path / "later", *flags.split()).exit_code == 0
    assert steps_of(tmp_path / "live") == steps_of(tmp_path / "later") == kept


def test_what_is_not_ours_stays(run):
    first, second, _ = save_steps(run, [1, 2, 3])
    for name in ("notes", "step-00000001_e0_s9"):
        (run / name).mkdir()
        (run / name / "mine.txt").write_text("mine")
    shutil.copytree(first, run / "step-00000001_e1_s1 copy")
    (second / ".orchestrator-attempt").write_text(
        '{"format": "ray-checkpoint-orchestrator", "version": 4}'
    )
    save_steps(run, [4], resume=True, keep_last=1)
    command("prune", run, "--keep-last", 1)
    assert {path.name for path in run.iterdir()} == {
        *(".orchestrator", "notes", "step-00000001_e0_s9", "step-00000001_e1_s1 copy"),
        *(second.name, "step-00000004_e2_s1"),
    }


def test_a_dry_run_names_what_would_go_and_spares_a_save_in_flight(run):
    folders = save_steps(run, [1, 2, 3, 4])
    for unfinished in folders[1::2]:
        (unfinished / "manifest.json").unlink()
    before = contents(run)
    planned = json.loads(command("prune", run, "--keep-last", 1, "--dry-run", "--json").stdout)
    assert [(entry["step"], entry["debris"]) for entry in planned] == [(1, False), (2, True)]
    assert contents(run) == before
    command("prune", run, "--keep-last", 1)
    assert sorted(run.glob("step-*")) == folders[2:]


def test_what_a_move_by_a_copy_left_behind_goes_once_the_copy_is_gone(run):
    (left,) = save_steps(run, [1])
    shutil.copytree(left, run / "checkpoint-1" / left.name)
    (left / "manifest.json").unlink()
    with Checkpointer(run, filled(0)) as checkpoints:
        assert checkpoints.restore() == 1
        checkpoints.save(2).wait()
        assert left.exists()
        shutil.rmtree(run / "checkpoint-1")
        checkpoints.save(3).wait()
    assert not left.exists() and steps_of(run) == [2, 3]


def test_prune_never_trades_a_whole_checkpoint_for_a_damaged_one(run):
    *_, third = save_steps(run, [1, 2, 3])
    flip_byte(third / "rank-00000-model.safetensors", 4100)
    assert command("prune", run, "--keep-last", 1).exit_code == 0
    assert steps_of(run) == [2, 3]
    flip_byte(next(run.glob("step-00000002*/rank-00000-model.safetensors")), 4100)
    assert_refused(command("prune", run, "--keep-last", 1), "every checkpoint is damaged")


def test_prune_refuses_what_it_cannot_mean(run, tmp_path):
    first, _ = save_steps(run, [1, 2])
    assert_refused(command("prune", run, "--keep-best", "los:min"), "'los'")
    assert_refused(command("prune", first, "--keep-last", 1), "name its run")
    assert_refused(command("prune", tmp_path / "typo"), "does not exist")
    assert command("prune", run, "--keep-best", "loss").exit_code == 2
    assert steps_of(run) == [1, 2]


def test_prune_is_safe_beside_a_live_job(run):
    save_steps(run, [0])
    job = threading.Thread(target=lambda: save_steps(run, range(1, 61), resume=True, keep_last=3))
    job.start()
    while job.is_alive():
        result = command("prune", run, "--keep-last", 1)
        assert result.exit_code == 0, result.output
    assert restored_value(run) == (60, 60)


def test_a_mistyped_metric_is_pointed_out_and_costs_no_checkpoint(run):
    with pytest.warns(CheckpointWarning, match="ranks by 'los', but this save has 'loss'"):
        save_with_losses(run, [1, 2, 3], keep_best="los:min", keep_last=1)
    assert steps_of(run) == [1, 2, 3]


@pytest.mark.parametrize(("total", "kept"), [(1, [2, 8]), (3, [2, 7, 8])])
def test_the_best_counts_towards_keep_total(run, total, kept):
    save_with_losses(run, LOSSES, keep_total=total, keep_best="loss:min")
    assert steps_of(run) == kept


@pytest.mark.parametrize("best", ["accuracy", ("accuracy",), "accuracy:3", ("accuracy", 3)])
def test_keep_best_needs_a_direction(run, best):
    with pytest.raises(CheckpointError, match="lowest or highest"):
        Checkpointer(run, filled(0), keep_best=best)


def test_a_checkpoint_without_the_metric_stays_until_a_later_one_has_it(run):
    with Checkpointer(run, filled(0), keep_best="loss:min") as checkpoints:
        for step, metrics in enumerate([{"loss": 1}, {}, {"loss": math.nan}, {}], 1):
            checkpoints.save(step, metrics).wait()
        assert steps_of(run) == [1, 2, 3, 4]
        checkpoints.save(5, {"loss": 2})
    assert steps_of(run) == [1, 5]


def test_keep_every_keeps_one_for_each_interval_wherever_the_saves_fall(run):
    save_steps(run, [37, 74, 111, 148, 185, 222, 459, 496, 497], keep_every=100)
    assert steps_of(run) == [111, 222, 459, 497]


def test_counts_may_be_numpy_integers(run):
    two = np.int64(2)
    rules = {"keep_last": two, "keep_every": two * 2, "keep_best": ("loss", "min", two)}
    with Checkpointer(run, filled(0), save_every=two, timeout="10min", **rules) as checkpoints:
        for step in np.arange(1, 13):
            checkpoints.maybe_save(step, {"loss": step})
    assert steps_of(run) == [2, 4, 8, 10, 12]


def test_prune_keeps_the_best_whole_checkpoint_if_the_best_is_damaged(run):
    save_with_losses(run, LOSSES)
    flip_byte(next(run.glob("step-00000002*/rank-00000-model.safetensors")), 4100)
    assert command("prune", run, "--keep-best", "loss:min").exit_code == 0
    assert steps_of(run) == [5, 8]


def test_a_commit_that_a_trainer_is_still_copying_is_not_taken_for_a_dead_save(run):
    (commit,) = save_steps(run, [1])
    copy = run / "checkpoint-1" / commit.name
    shutil.copytree(commit, copy, ignore=shutil.ignore_patterns("manifest.json"))
    copied = contents(copy)
    save_steps(run, [2], resume=True)
    assert contents(copy) == copied


def test_rerunning_a_finished_job_keeps_its_earlier_steps(run):
    for _ in range(3):
        with Checkpointer(run, filled(1), save_every=10, keep_last=3) as checkpoints:
            for step in range(checkpoints.restore() + 1, 41):
                checkpoints.maybe_save(step)
            checkpoints.save(40)
        assert steps_of(run) == [20, 30, 40]
