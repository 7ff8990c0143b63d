"""Metrics and pins that come after the commit."""

import math
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import ROOT, assert_refused, command, contents, filled, listed, save_steps, steps_of

import orchestrator
from orchestrator import (
    Checkpointer,
    CheckpointError,
    CheckpointWarning,
    annotate,
    list_checkpoints,
)
from orchestrator.formats.ours.annotations import Annotations
from orchestrator.formats.ours.run import Run, SaveAttempt
from orchestrator.run import writer
from orchestrator.util.threads import spawn


def test_readers_give_later_metrics_and_the_commit_does_not_change(run):
    with Checkpointer(run, filled(1)) as checkpoints:
        folder = checkpoints.save(1, {"loss": 2.0, "note": "first"}).wait()
    before, weights = contents(folder), orchestrator.read(run)
    annotate(weights, {"score": torch.tensor(0.5), "loss": 1.0})
    annotate(list_checkpoints(run)[0], {"score": 0.75, "worst": math.inf})
    expected = {"loss": 1.0, "note": "first", "score": 0.75, "worst": math.inf}
    assert weights.metrics == orchestrator.read(folder).metrics == expected
    assert list_checkpoints(run)[0].metrics == list_checkpoints(folder)[0].metrics == expected
    assert contents(folder) == before and command("verify", run).exit_code == 0


def test_a_live_jobs_retention_goes_by_scores_and_pins(run):
    with Checkpointer(run, filled(1), keep_last=1, keep_best="score:max") as checkpoints:
        folders = [checkpoints.save(step).wait() for step in (1, 2, 3, 4)]
        assert steps_of(run) == [1, 2, 3, 4]  # the evaluator is behind
        for folder, score in zip(folders, [0.1, 0.9, 0.5], strict=False):
            annotate(folder, {"score": score})
        annotate(folders[0], pinned=True)
        checkpoints.save(5).wait()
        assert steps_of(run) == [1, 2, 4, 5]
        annotate(folders[0], pinned=False), annotate(folders[3], {"score": 1})
        checkpoints.save(6).wait()
    assert steps_of(run) == [4, 5, 6]
    assert len([*run.glob(".orchestrator/annotations/*")]) == 1


def test_a_pin_holds_against_prune_and_on_an_abandoned_line(run):
    folders = save_steps(run, [1, 2, 3])
    assert command("annotate", folders[2], "--pin", "--metric", "top 1 = 0.5").exit_code == 0
    command("rollback", run, "--to", 1)
    save_steps(run, [7, 8], resume=True, keep_last=1)
    assert command("prune", run, "--keep-last", 1).exit_code == 0
    assert [(e["step"], e["pinned"], e["metrics"]) for e in listed(run)] == [
        (3, True, {"top 1": 0.5}),
        (8, False, {}),
    ]
    assert "3 (abandoned, pinned)" in command("list", run).stdout


def test_evaluators_at_once_lose_no_metric(run):
    (folder,) = save_steps(run, [1])
    with ThreadPoolExecutor(8) as pool:
        [*pool.map(lambda n: annotate(folder, {f"task {n}": n}), range(16))]
    assert orchestrator.read(run).metrics == {f"task {n}": n for n in range(16)}


def test_a_pin_that_comes_after_the_job_has_chosen_still_holds(run):
    (first,) = save_steps(run, [1])

    def pin_first(commit, check, delete=writer.delete_unless_pinned):
        annotate(first, pinned=True)
        return delete(commit, check)

    with patch.object(writer, "delete_unless_pinned", pin_first):
        save_steps(run, [2], resume=True, keep_last=1)
    assert steps_of(run) == [1, 2]


def test_a_pin_that_comes_during_the_deletion_fails(run):
    (first,), pins, delete = save_steps(run, [1]), [], SaveAttempt.delete

    def pin_meanwhile(commit):
        if Path(str(commit.folder)) == first and not pins:
            pins.append(spawn(lambda: annotate(first, pinned=True)))
            while not Annotations(Run(commit.run)).is_pinned(commit):
                pass
        delete(commit)

    with patch.object(SaveAttempt, "delete", pin_meanwhile):
        save_steps(run, [2], resume=True, keep_last=1)
    with pytest.raises(CheckpointError, match="If the job has pruned it"):
        pins[0].result()
    assert not [*run.glob(".orchestrator/annotations/*")]


def test_follow_says_what_it_has_missed(run):
    with Checkpointer(run, filled(1), keep_last=1) as checkpoints:
        checkpoints.save(1).wait()
        assert next(following := orchestrator.follow(run)).step == 1
        checkpoints.save(2), checkpoints.save(3).wait()
        with pytest.warns(CheckpointWarning, match="missed .* between steps 1 and 3") as caught:
            assert next(following).step == 3
    assert caught[0].filename == __file__


def test_wrong_use_is_refused_with_the_next_step(run):
    (folder,) = save_steps(run, [1])
    assert_refused(command("annotate", run, "--pin"), "such as", folder)
    assert_refused(command("annotate", run / "step-00000002_e1_s2", "--pin"), "not a committed")
    for options in ([], ["--metric", "score"], ["--metric", "score=0,9"], ["--metric", "a=1,b=2"]):
        assert command("annotate", folder, *options).exit_code == 2
    with pytest.raises(CheckpointError, match="score"):
        annotate(folder, {"score": [1, 2]})
    assert list_checkpoints(run)[0].metrics == {}


def test_the_example_evaluator_scores_what_has_no_score(run, monkeypatch, capsys):
    model = torch.nn.Linear(8, 1)
    with Checkpointer(run, model, keep_best="validation_loss:min") as checkpoints:
        for step, weight in enumerate([0, 1, 3], 1):
            model.weight.data[:], model.bias.data[:] = weight, 0
            checkpoints.save(step)
    monkeypatch.setattr(sys, "argv", ["evaluate.py", str(run), "--timeout", "0.1"])
    for _ in range(2):
        runpy.run_path(ROOT / "examples/evaluate.py")
    assert capsys.readouterr().out.count("validation_loss") == 3
    assert command("prune", run, "--keep-best", "validation_loss:min").exit_code == 0
    assert steps_of(run) == [2, 3]


def test_a_commit_is_found_after_a_move_and_in_a_run_that_is_named_like_the_trainers(run, tmp_path):
    (folder,) = save_steps(run, [1])
    (run / "checkpoint-1").mkdir()
    folder.rename(run / "checkpoint-1" / folder.name)
    (other,) = save_steps(tmp_path / "checkpoint-5", [1])
    for commit in (folder, other):
        annotate(commit, pinned=True)
        assert list_checkpoints(commit.parent)[0].is_pinned
