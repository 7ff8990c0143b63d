"""The Checkpointer in a lone process."""

import math
import os
import subprocess
import sys
import weakref

import pytest
import torch
from helpers import Box, eventually, filled, listed, on_threads, save_steps, steps_of
from torch import nn

from orchestrator import Checkpointer, CheckpointError, MainRankState, list_checkpoints


def python(code, **environment):
    environment = os.environ | environment
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )


def test_a_new_run_starts_at_zero_and_then_resumes(run):
    with Checkpointer(run, filled(3)) as checkpoints:
        assert (checkpoints.restore(), checkpoints.restored) == (0, None)
        path = checkpoints.save(3, metrics={"loss": torch.tensor(0.5), "bad": math.inf}).wait()
    with Checkpointer(run, filled(0)) as checkpoints:
        assert checkpoints.restore() == 3
        assert checkpoints.restored.path == path
        assert checkpoints.restored.metrics == {"loss": 0.5, "bad": math.inf}
    assert [(e["step"], e["path"], e["metrics"]) for e in listed(run)] == [
        (3, path, {"loss": 0.5, "bad": "inf"})
    ]


def test_list_checkpoints_has_the_commits_that_the_command_lists(run):
    assert list_checkpoints(run) == []
    *_, unfinished = save_steps(run, [5, 3, 4])
    (unfinished / "manifest.json").unlink()
    for shared in (True, False):
        commits = list_checkpoints(run, shared_storage=shared)
        assert [(c.step, c.path) for c in commits] == [(e["step"], e["path"]) for e in listed(run)]
        assert [commit.step for commit in commits] == [5, 3]
    assert list_checkpoints(commits[0].path) == commits[:1] and not list_checkpoints(unfinished)


@pytest.mark.filterwarnings("ignore:.*number of ranks has changed")
def test_the_main_ranks_state_carries_over_to_another_world_size(run):
    class Log(Box, MainRankState):
        pass

    def save(rank):
        with Checkpointer(run, filled(0), state={"log": Log(rank), "own": Box(rank)}) as saving:
            saving.save(1)

    assert on_threads(2, save) == [None, None]
    state = {"log": Log(), "own": Box()}
    with Checkpointer(run, filled(0), state=state) as checkpoints:
        checkpoints.restore(skip=["own"])
    assert (state["log"].value, state["own"].value) == (0, None)


def test_a_lone_process_never_imports_ray_and_commits_without_close(run):
    result = python(
        "import sys, torch, orchestrator\n"
        f"orchestrator.Checkpointer({str(run)!r}, torch.nn.Linear(999, 999)).save(4)\n"
        "assert 'ray' not in sys.modules"
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert listed(run)[0]["step"] == 4


def test_one_of_several_processes_never_acts_as_a_lone_rank(run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(CheckpointError, match="one of 2 ranks.*init_process_group"):
        Checkpointer(run, filled(0))
    assert not run.exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "gpt2"}, "must be a torch.nn.Module"),
        ({"state": {"step": 3}}, r"state\['step'\].*lacks state_dict"),
        ({"state": {"a/b": Box()}}, "without a slash"),
        ({"optimizer": torch.optim.SGD(filled(0).parameters())}, "belongs to none of the models"),
        ({"keep_last": 0}, "keep_last must be"),
        ({"keep_total": 0}, "keep_total must be"),
        ({"keep_total": 2, "keep_last": 2}, "pass only one of them"),
        ({"keep_best": ("loss", "lowest")}, "Write it like"),
        ({"timeout": 0}, "timeout must be"),
        ({"path": __file__}, "is a file"),
    ],
)
def test_bad_arguments_are_refused_on_opening(run, options, words):
    with pytest.raises(CheckpointError, match=words):
        Checkpointer(**{"path": run, "model": filled(0)} | options)


def test_bad_calls_are_refused(run):
    with Checkpointer(run, filled(0)) as checkpoints:
        for step in (-1, 1.5, "3", True):
            with pytest.raises(CheckpointError, match="step must be"):
                checkpoints.save(step)
        with pytest.raises(CheckpointError, match="pass step="):
            checkpoints.restore(2)
        with pytest.raises(CheckpointError, match=r"metrics\['loss'\]"):
            checkpoints.save(1, {"loss": torch.zeros(2)})
    with pytest.raises(CheckpointError, match="closed"):
        checkpoints.save(1)
    with Checkpointer(run, nn.Linear(1, 1, device="meta")) as checkpoints:
        with pytest.raises(CheckpointError, match="model/weight is a placeholder"):
            checkpoints.save(1)


def test_bad_metrics_on_one_rank_fail_that_save_on_all_and_no_other(run):
    def train(rank):
        with Checkpointer(run, filled(1)) as checkpoints:
            with pytest.raises(CheckpointError, match="rank 1.*must be one number"):
                checkpoints.save(1, {"loss": [1, 2] if rank else 1})
            checkpoints.save(2)

    assert on_threads(2, train) == [None, None]
    assert steps_of(run) == [2]


def test_closing_frees_the_copy_of_the_state_although_the_checkpointer_is_kept(run):
    with Checkpointer(run, filled(1)) as checkpoints:
        checkpoints.save(1)
        buffers = weakref.ref(checkpoints._rank.workspace.buffers)
    eventually(lambda: buffers() is None, 5)
