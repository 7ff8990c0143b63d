"""Which checkpoint a restore takes, and what it does when that is damaged or does not fit."""

import errno
import os
import random
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import (
    assert_same,
    fill,
    filled,
    flip_byte,
    on_threads,
    restored_value,
    save_steps,
    steps_of,
    value_of,
)
from torch import nn
from training import Setup, Training

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning


def test_restore_picks_a_step(run):
    save_steps(run, [1, 2, 3])
    assert restored_value(run, step=2) == (2, 2)
    with pytest.raises(CheckpointError, match="no checkpoint of step 9; it has: 3, 2, 1"):
        restored_value(run, step=9)


def test_a_warm_start_is_used_only_while_the_run_is_empty(run, tmp_path):
    first, _ = save_steps(tmp_path / "other", [4, 5])
    assert restored_value(run, source=tmp_path / "other") == (5, 5)
    assert restored_value(run, source=tmp_path / "other", step=4) == (4, 4)
    assert restored_value(run, source=first, weights_only=True) == (0, 4)
    with pytest.raises(CheckpointError, match="does not exist"):
        restored_value(run, source=tmp_path / "typo")
    save_steps(run, [1])
    with pytest.warns(CheckpointWarning, match="passed over the source .*other"):
        assert restored_value(run, source=first, weights_only=True) == (1, 1)


def test_weights_only_leaves_the_optimizer_and_rng_alone(run):
    saved = Training(Setup("plain", 1), seed=1)
    with saved.checkpointer(run) as checkpoints:
        saved.step(1)
        checkpoints.save(1)
    fresh = Training(Setup("plain", 1), seed=2)
    rng = torch.get_rng_state()
    with fresh.checkpointer(run) as checkpoints:
        checkpoints.restore(weights_only=True)
    assert_same(fresh.model.state_dict(), saved.model.state_dict())
    assert not fresh.optimizer.state and fresh.scheduler.last_epoch == 0
    assert_same(torch.get_rng_state(), rng)


def test_a_mismatch_lists_the_names_and_loads_nothing(run):
    def layers(**sizes):
        return nn.ModuleDict({name: nn.Linear(size, 1, bias=False) for name, size in sizes.items()})

    saved = layers(same=1, gone=1, grown=1)
    with Checkpointer(run, saved) as checkpoints:
        checkpoints.save(1)
    model = layers(same=1, new=1, grown=2)
    before = model["same"].weight.item()
    pattern = r"missing.*'new.weight'.*unexpected.*'gone.weight'"
    pattern += r".*'grown.weight' \(\[1, 1\] saved, \[1, 2\]"
    with Checkpointer(run, model) as checkpoints, pytest.raises(CheckpointError, match=pattern):
        checkpoints.restore()
    assert model["same"].weight.item() == before

    model = layers(same=1, new=1)
    with (
        Checkpointer(run, model) as checkpoints,
        pytest.warns(CheckpointWarning, match="new.weight"),
    ):
        assert checkpoints.restore(strict=False) == 1
    assert model["same"].weight.item() == saved["same"].weight.item()


def test_another_kind_of_optimizer_is_refused(run):
    with Training(Setup("plain", 1), seed=1).checkpointer(run) as checkpoints:
        checkpoints.save(1)
    with Training(Setup("plain", 1, optimizer="sgd"), seed=1).checkpointer(run) as checkpoints:
        with pytest.raises(CheckpointError, match="is SGD, but Adam was saved"):
            checkpoints.restore()


def test_damage_that_one_rank_finds_moves_all_ranks_back(run):
    def train(rank, steps):
        model = filled(0)
        with Checkpointer(run, model, keep_last=2) as checkpoints:
            found = checkpoints.restore(), value_of(model.parameters())
            return found, [fill(model, s) and checkpoints.save(s).wait() for s in steps]

    (_, (_, newest)), _ = on_threads(2, lambda rank: train(rank, [1, 2]))
    flip_byte(Path(newest, "rank-00001-state.safetensors"), 4100)
    with pytest.warns(CheckpointWarning, match="passed over a damaged.*rank-00001-state"):
        assert [found for found, _ in on_threads(2, lambda rank: train(rank, [3]))] == [(1, 1)] * 2
    assert steps_of(run) == [1, 2, 3], "the damaged one should not count towards keep_last=2"


def test_a_run_with_nothing_whole_never_starts_again_from_zero(run):
    for folder in save_steps(run, [1, 2]):
        (folder / "rank-00000-model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="found no checkpoint that loads"):
        restored_value(run)


def test_a_read_error_is_not_taken_for_damage(run):
    save_steps(run, [1, 2])
    with patch("os.preadv", side_effect=OSError(errno.EIO, "Input/output error")):
        with pytest.raises(CheckpointError, match="Input/output error"):
            restored_value(run)
    assert restored_value(run) == (2, 2)


def test_the_latest_commit_wins_after_a_rollback_whatever_the_times(run):
    save_steps(run, [600, 700])
    with Checkpointer(run, model := filled(0)) as checkpoints:
        assert checkpoints.restore(step=600) == 600
        fill(model, 100)
        checkpoints.save(100)
    rng = random.Random(0)
    for path in run.rglob("*"):
        os.utime(path, (rng.randrange(10**9),) * 2)
    assert restored_value(run) == (100, 100)
    save_steps(run, [101], resume=True, keep_last=2)
    assert steps_of(run) == [100, 101]
