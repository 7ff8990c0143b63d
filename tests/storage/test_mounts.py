"""File systems that are late, limited, or not as shared as they seem."""

import errno
import os
import threading
import time
from unittest.mock import patch

import pytest
from helpers import (
    NODES,
    exported,
    filled,
    on_threads,
    restored_value,
    steps_of,
    value_of,
)

from orchestrator import Checkpointer, CheckpointError
from orchestrator.storage.local import LocalPath


def test_a_mount_that_shows_files_late_and_can_neither_seek_rename_nor_link(run, tmp_path):
    born, write, size = {}, LocalPath.write, LocalPath.size

    def note_birth(file, chunks):
        write(file, chunks)
        born[file] = time.monotonic(), threading.get_ident()

    def size_once_visible(file):
        at, writer = born.get(file, (0, None))
        if writer != threading.get_ident() and time.monotonic() < at + 0.15:
            raise FileNotFoundError(errno.ENOENT, "not yet", str(file))
        return size(file)

    def train(rank):
        with Checkpointer(run, filled(4)) as checkpoints:
            checkpoints.save(4, export=tmp_path / "out")
            checkpoints.export(tmp_path / "out", max_shard_size=300)

    def refuse(*arguments):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    with (
        patch.multiple(LocalPath, write=note_birth, size=size_once_visible),
        patch.multiple(os, replace=refuse, rename=refuse, link=refuse, lseek=refuse, pwrite=refuse),
    ):
        assert on_threads(2, train) == [None, None]
    assert value_of(exported(tmp_path / "out").values()) == 4
    assert restored_value(run, weights_only=True) == (4, 4)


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


def test_a_mount_that_caches_a_files_absence_does_not_delay_fencing(run):
    stat = os.stat

    def cached_stat(path, **options):
        if str(path).endswith("epoch-2"):
            raise FileNotFoundError(errno.ENOENT, "as NFS remembers it", path)
        return stat(path, **options)

    with Checkpointer(run, filled(1)) as old:
        old.save(1).wait()
        with Checkpointer(run, filled(2)) as new:
            new.save(2)
        with (
            patch.object(os, "stat", cached_stat),
            pytest.raises(CheckpointError, match="superseded"),
        ):
            old.save(3).wait()
    assert steps_of(run) == [1, 2]


def not_permitted(*arguments, **keywords):
    raise PermissionError(errno.EPERM, "Operation not permitted")


def test_a_mount_that_cannot_delete_is_refused_on_opening(run):
    with patch.object(os, "unlink", not_permitted):
        with pytest.raises(CheckpointError, match="cannot be deleted.*--allow-delete"):
            Checkpointer(run, filled(0))


def test_a_mount_that_deletes_files_but_no_folders_is_pruned(run):
    with patch.multiple(os, rmdir=not_permitted, replace=not_permitted, link=not_permitted):
        with Checkpointer(run, filled(3), keep_last=1) as checkpoints:
            for step in (1, 2, 3):
                checkpoints.save(step)
    assert restored_value(run) == (3, 3)
    assert {file.parent.name for file in run.glob("step-*/*")} == {"step-00000003_e1_s3"}
