"""The snapshot is an immutable value that reads like a checkpoint, with separate consumers."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import (
    assert_same,
    contents,
    exported,
    fill,
    filled,
    on_threads,
    restored_value,
    steps_of,
    value_of,
)
from safetensors.torch import load
from training import Setup, Training

from orchestrator import Checkpointer, CheckpointError
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.ours.run import Attempt
from orchestrator.save.buffer import SnapshotBuffer
from orchestrator.save.files import SmallFile
from orchestrator.storage.memory import MemoryPath
from orchestrator.storage.nodes import Pooled
from orchestrator.tensors import devices
from orchestrator.tensors.regions import Box


@contextmanager
def snapshots_taken():
    taken, lend = [], SnapshotBuffer.lend

    def note(buffer, snapshot):
        taken.append(leased := lend(buffer, snapshot))
        return leased

    with patch.object(SnapshotBuffer, "lend", note):
        yield taken


def test_the_ranks_snapshots_read_like_the_checkpoint_that_they_become(run):
    trainings = [Training(Setup("plain", 1, model="gpt2"), seed=1) for _ in range(2)]
    for training in trainings:
        training.step(1)
    weights = trainings[0].full_state().weights

    def save(rank):
        with trainings[rank].checkpointer(run) as checkpoints:
            return Path(checkpoints.save(1).wait())

    with snapshots_taken() as taken:
        on_disk, _ = on_threads(2, save)
    for training in trainings:
        training.step(2)
    files = {str(name): data for name, data in contents(on_disk).items()}
    manifest = MemoryPath("m", {"m/manifest.json": SmallFile(files["manifest.json"])})
    del files[".orchestrator-attempt"]
    with taken[0].lease() as first, taken[1].lease() as second:
        folder = Pooled("snapshots", (first.folder, second.folder, manifest))
        assert {name: (folder / name).read() for name in folder.names()} == files
        checkpoint = Checkpoint(folder)
        checkpoint.as_source().verify()
        stored = checkpoint.model("model").tensors
        assert_same({n: devices.load(t, Box.whole(t.shape)) for n, t in stored.items()}, weights)


def value_in(snapshot):
    tensors = load((snapshot.folder / "rank-00000-model.safetensors").read())
    return value_of(tensor for name, tensor in tensors.items() if name.startswith("model/"))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_leased_snapshot_outlasts_later_saves_and_any_other_gives_its_memory_back(run, overlap):
    model = filled(1)
    optimizer = torch.optim.SGD(model.parameters())
    with (
        snapshots_taken() as taken,
        Checkpointer(run, model, optimizer, overlap=overlap) as checkpoints,
    ):
        checkpoints.save(1).wait()
        with taken[0].lease() as first:
            for step in (2, 3):
                fill(model, step)
                checkpoints.save(step).wait()
            assert value_in(first) == 1
            with pytest.raises(TypeError, match="read-only"):
                next(first.shards["rank-00000-model.safetensors"].chunks())[0] = 0
    with pytest.raises(ReferenceError), taken[1].lease():
        pass
    with taken[2].lease() as third:
        assert value_in(third) == 3


@pytest.mark.parametrize("obstacle", ["out", "out/model.safetensors/in the way"])
def test_an_export_that_fails_stops_neither_the_commit_nor_pruning(run, tmp_path, obstacle):
    (tmp_path / obstacle).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / obstacle).write_text("mine")

    def train(rank):
        model = filled(0)
        with Checkpointer(run, model, keep_last=1) as checkpoints:
            for step in (1, 2):
                fill(model, step)
                with pytest.raises(CheckpointError, match="checkpoint itself is committed"):
                    checkpoints.save(step, export=tmp_path / "out").wait()

    assert on_threads(2, train) == [None, None]
    assert steps_of(run) == [2] and restored_value(run, weights_only=True) == (2, 2)
    assert sorted(os.listdir(tmp_path)) == ["out", "run"]
    assert (tmp_path / obstacle).read_text() == "mine"


def test_pruning_that_fails_does_not_stop_the_export(run, tmp_path):
    with Checkpointer(run, filled(2), keep_last=1) as checkpoints:
        checkpoints.save(1).wait()
        with patch.object(Attempt, "delete", side_effect=PermissionError("not yours")):
            with pytest.raises(CheckpointError, match="(?s)'prune'.*not yours.*is committed"):
                checkpoints.save(2, export=tmp_path / "out").wait()
    assert steps_of(run) == [1, 2] and value_of(exported(tmp_path / "out").values()) == 2
