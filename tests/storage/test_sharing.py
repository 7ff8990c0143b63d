"""Folders that are not as shared as they seem, or more so."""

import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from helpers import (
    NODES,
    assert_same,
    exported,
    filled,
    on_threads,
    on_write,
    save_steps,
    steps_of,
    value_of,
)
from mounts import on_hosts

import orchestrator
from orchestrator import Checkpointer, CheckpointError
from orchestrator.storage.local import LocalPath


def test_ranks_that_see_different_folders_are_told_on_opening(run):
    with patch.object(LocalPath, "wait_until_visible", return_value=False):
        errors = on_threads(2, lambda rank: Checkpointer(run, filled(0)))
    assert all("shared_storage=False" in str(error) for error in errors)


def test_nodes_that_turn_out_to_share_a_disk_write_it_once(run, tmp_path):
    def train(rank):
        with Checkpointer(run, filled(3), shared_storage=False, keep_last=1) as checkpoints:
            checkpoints.save(2)
            checkpoints.save(3, export=tmp_path / "out")
            return checkpoints.restore()

    assert on_threads(3, train, NODES) == [3] * 3
    assert steps_of(run) == [3] and value_of(exported(tmp_path / "out").values()) == 3


def test_nfs_that_does_not_check_on_opening_a_file_is_refused(tmp_path):
    table = {"/": "rw", f"{tmp_path}/nfs": "rw,vers=4.1,nocto", f"{tmp_path}/nfs/disk": "rw"}
    mounts = [SimpleNamespace(mountpoint=path, opts=options) for path, options in table.items()]
    with patch("psutil.disk_partitions", return_value=mounts):
        with pytest.raises(CheckpointError, match="nfs is mounted with nocto"):
            Checkpointer(tmp_path / "nfs/run", filled(0))
        for other in ("nfs2", "nfs/disk"):
            assert save_steps(tmp_path / other, [1])
        (tmp_path / "nfs2").rename(tmp_path / "nfs/old")
        with pytest.raises(CheckpointError, match="mounted with nocto"):
            save_steps(tmp_path / "nfs/old", [2], resume=True)


@pytest.fixture
def disks(tmp_path):
    """Two hosts' own disks."""
    for name in NODES[:2]:
        (tmp_path / name).mkdir()
    return [tmp_path / name for name in NODES[:2]]


WHOLE = {f"{name}.weight": torch.arange(96.0).reshape(12, 8) + ord(name) for name in "abc"}


def part_of_the_model(rank, ranks):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(8, 12 // ranks, False) for name in "abc"})
    for name, weight in model.named_parameters():
        weight.data = WHOLE[name].chunk(ranks)[rank].clone()
        orchestrator.declare(weight, shape=(12, 8), offset=(rank * 12 // ranks, 0))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("shared_storage", [True, False])
@pytest.mark.parametrize("call", ["export", "save"])
def test_an_export_to_a_folder_that_the_hosts_do_not_share_is_on_the_first(
    disks, run, call, shared_storage, caplog
):
    first, second = disks
    (second / "out").write_text("another file")

    def train(rank):
        model = part_of_the_model(rank, 4)
        with Checkpointer(run, model, shared_storage=shared_storage) as checkpoints:
            checkpoints.export(first / "out", max_shard_size=400).wait()
            if call == "save":
                checkpoints.save(1, export=first / "out").wait()

    on_hosts([first, second, first, second], train)
    assert_same(exported(first / "out"), WHOLE)
    assert os.listdir(first) == os.listdir(second) == ["out"]
    assert (second / "out").read_text() == "another file"
    assert not list(run.rglob(".orchestrator-export-*"))
    assert f"do not all share {first / 'out'}, so it is written by alpha alone" in caplog.text


@pytest.mark.slow
def test_nodes_with_disks_of_their_own_export_to_a_folder_that_one_of_their_ranks_lacks(
    disks, tmp_path
):
    """The ranks of alpha and beta share a run, and gamma has another."""
    (third := tmp_path / "gamma").mkdir()

    def train(rank):
        run, model = tmp_path / f"run-{rank // 2}", part_of_the_model(rank, 3)
        with Checkpointer(run, model, shared_storage=False) as checkpoints:
            checkpoints.export(disks[0] / "out").wait()

    on_hosts([*disks, third], train)
    assert_same([exported(disks[0] / "out"), exported(third / "out")], [WHOLE] * 2)
    assert not os.listdir(disks[1]) and not list(tmp_path.rglob(".orchestrator-export-*"))


@pytest.mark.slow
def test_a_failed_export_to_such_a_folder_leaves_nothing_in_the_run(disks, run):
    def full(chunks):
        raise OSError(28, "No space left on device")

    def train(rank):
        with Checkpointer(run, part_of_the_model(rank, 2)) as checkpoints:
            checkpoints.export(disks[0] / "out").wait()

    with on_write("model.", full), pytest.raises(CheckpointError, match="No space left"):
        on_hosts(disks, train)
    assert not list(run.parent.rglob(".orchestrator-export-*"))


@pytest.mark.slow
def test_publishing_to_a_folder_that_the_hosts_do_not_share_is_refused(disks, run):
    def train(rank):
        with Checkpointer(run, part_of_the_model(rank, 2)) as checkpoints:
            checkpoints.publish(1, disks[0] / "weights")

    with pytest.raises(CheckpointError, match="on rank 1.*storage that every node mounts"):
        on_hosts(disks, train)
    assert not [*disks[0].glob("weights/version-*")] and not os.listdir(disks[1])
