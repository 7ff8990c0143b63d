"""Ranks and disks that misbehave. Faults that need processes or nodes are in slow/."""

import errno
import os
import random
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from helpers import (
    exported,
    fill,
    filled,
    flip_byte,
    on_threads,
    restored_value,
    save_steps,
    steps_of,
    value_of,
)

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning, launch
from orchestrator.storage.local import LocalPath

NODES = ("alpha", "beta", "gamma")


def test_a_rank_that_skips_a_save_is_named_with_its_node_and_stack(run):
    others_failed = threading.Barrier(3)

    def loading_the_next_batch():
        others_failed.wait(30)

    def train(rank):
        with Checkpointer(run, filled(1), timeout=1) as checkpoints:
            if rank == 1:
                return loading_the_next_batch()
            try:
                checkpoints.save(5)
            finally:
                others_failed.wait(30)

    first, _, third = map(str, on_threads(3, train, NODES))
    assert first == third
    for words in ("save(step=5)", "'arrive'", "rank 1 (on beta)", "timeout=", "loading_the_next"):
        assert words in first
    assert not list(run.glob("*/manifest.json"))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("another step", "save(step=6)"),
        ("raises", "raised ValueError: bad batch"),
        ("leaves", "closed"),
    ],
)
def test_the_others_fail_at_once_when_they_can_know(run, fault, words):
    def train(rank):
        with Checkpointer(run, filled(1), timeout=1000) as checkpoints:
            if rank == 2 and fault == "raises":
                raise ValueError("bad batch")
            if rank < 2 or fault == "another step":
                checkpoints.save(5 + rank // 2)

    for error in on_threads(3, train, NODES)[:2]:
        assert isinstance(error, CheckpointError)
        assert words in str(error) and "rank 2 (on gamma)" in str(error)


def on_write(name, effect):
    """Pass the chunks of the files whose names start with `name` through `effect`."""
    write = LocalPath.write
    return patch.object(
        LocalPath,
        "write",
        lambda file, chunks: write(file, effect(chunks) if file.name.startswith(name) else chunks),
    )


def test_a_slow_save_that_makes_progress_is_no_time_out(run):
    def slowly(chunks):
        for chunk in chunks:
            time.sleep(0.4)
            yield chunk

    state = {"scheduler": torch.amp.GradScaler("cpu")}
    with (
        on_write("rank", slowly),
        Checkpointer(run, filled(1), state=state, timeout=1.5) as checkpoints,
    ):
        started = time.monotonic()
        checkpoints.save(1).wait()
    assert time.monotonic() - started > 3 and steps_of(run) == [1]


def test_a_stuck_disk_fails_every_rank_and_shows_where(run):
    release = threading.Event()

    def dead_mount(chunks):
        release.wait(60)
        yield from chunks

    def train(rank):
        with Checkpointer(run, filled(1), timeout=1) as checkpoints:
            checkpoints.save(1)

    with on_write("rank-00001", dead_mount):
        errors = on_threads(2, train, NODES[:2])
    release.set()
    for error in map(str, errors):
        assert "'write_shards'" in error and "rank 1 (on beta)" in error and "dead_mount" in error


def test_a_full_disk_on_one_rank_fails_all_at_their_next_call_and_loses_nothing(run):
    def full(chunks):
        raise OSError(errno.ENOSPC, "No space left on device")
        yield

    def train(rank):
        with Checkpointer(run, filled(2), keep_last=1) as checkpoints:
            checkpoints.save(2)
            with pytest.raises(CheckpointError, match=r"step=2.*rank 1 \(on beta\).*No space left"):
                checkpoints.save(3)
        return "told"

    save_steps(run, [1])
    with on_write("rank-00001", full):
        assert on_threads(2, train, NODES[:2]) == ["told"] * 2
    with pytest.warns(CheckpointWarning, match="number of ranks"):
        assert on_threads(2, lambda rank: restored_value(run)) == [(1, 1)] * 2
    save_steps(run, [4], keep_last=1)
    assert len(list(run.glob("step-*"))) == 1, "the debris should have been cleared"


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
    assert restored_value(run, step=600) == (600, 600)
    save_steps(run, [100])
    rng = random.Random(0)
    for path in run.rglob("*"):
        os.utime(path, (rng.randrange(10**9),) * 2)
    assert restored_value(run) == (100, 100)
    save_steps(run, [101], keep_last=2)
    assert steps_of(run) == [100, 101]


def test_a_resubmitted_job_fences_its_predecessor(run):
    with Checkpointer(run, filled(1), keep_last=1) as old:
        old.save(1).wait()
        with Checkpointer(run, filled(2)) as new:
            new.save(2).wait()
            with pytest.raises(CheckpointError, match="superseded"):
                old.save(9).wait()
            new.save(3)
    assert steps_of(run) == [1, 2, 3]


def test_a_predecessor_that_is_overtaken_while_it_writes_does_not_commit(run):
    writing, overtaken = threading.Event(), threading.Event()

    def pause_once(chunks):
        if not writing.is_set():
            writing.set()
            overtaken.wait(60)
        yield from chunks

    with on_write("rank-00000-state", pause_once), Checkpointer(run, filled(1), keep_last=1) as old:
        handle = old.save(9)
        writing.wait(60)
        save_steps(run, [2])
        overtaken.set()
        with pytest.raises(CheckpointError, match="superseded"):
            handle.wait()
    assert len(list(run.glob("step-*"))) == 1
    assert steps_of(run) == [2] and restored_value(run) == (2, 2)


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


def train_during_a_slow_export(run, out):
    group, release = dist.new_group(timeout=timedelta(seconds=1)), threading.Event()

    def held(chunks):
        release.wait(60)
        yield from chunks

    with on_write("model-", held), Checkpointer(run, filled(1)) as checkpoints:
        handle = checkpoints.export(out, max_shard_size=300)
        for _ in range(20):
            dist.all_reduce(torch.ones(()), group=group)
            time.sleep(0.1)
        published_early = handle.done() or out.exists()
        dist.barrier()
        release.set()
    return published_early


def test_an_export_may_outlast_the_training_groups_time_out(on_ranks, run, tmp_path):
    assert on_ranks(2, train_during_a_slow_export, run, tmp_path / "out") == [False, False]
    assert value_of(exported(tmp_path / "out").values()) == 1


def stop_when_one_rank_is_signalled(run):
    with Checkpointer(run, filled(1)) as checkpoints:
        for step in range(1, 100):
            if step == 3 and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            if checkpoints.should_stop():
                checkpoints.save(step)
                return step
    return None


def test_sigterm_on_one_rank_stops_all_at_the_same_step(run):
    assert launch(stop_when_one_rank_is_signalled, run, ranks=2) == [3, 3]
    assert steps_of(run) == [3]


def test_sigterm_still_ends_a_job_that_never_asks(run):
    code = (
        "import os, signal, sys, time, torch, orchestrator, orchestrator.run.sigterm\n"
        "orchestrator.run.sigterm._TIMEOUT_SECONDS = 0.2\n"
        "checkpoints = orchestrator.Checkpointer(sys.argv[1], torch.nn.Linear(1, 1))\n"
        "os.kill(os.getpid(), signal.SIGTERM)\n"
        "time.sleep(200)"
    )
    assert subprocess.run([sys.executable, "-c", code, run]).returncode == -signal.SIGTERM


def test_the_users_own_sigterm_handler_still_runs_and_is_put_back(run):
    heard = []
    previous = signal.signal(signal.SIGTERM, mine := lambda *_: heard.append(1))
    try:
        with Checkpointer(run, filled(0)) as checkpoints:
            assert not checkpoints.should_stop()
            signal.raise_signal(signal.SIGTERM)
            assert checkpoints.should_stop()
        assert heard == [1] and signal.getsignal(signal.SIGTERM) is mine
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_a_signal_reaches_the_checkpointer_that_is_still_open(run):
    first, second = (Checkpointer(run / name, filled(0)) for name in "ab")
    first.close()
    with second:
        signal.raise_signal(signal.SIGTERM)
        assert second.should_stop()
