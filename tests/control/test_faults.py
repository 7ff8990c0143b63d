"""Ranks and disks that misbehave. Faults that need processes or nodes are in actors/."""

import errno
import threading
import time
from datetime import timedelta

import helpers
import pytest
import torch
import torch.distributed as dist
from helpers import (
    NODES,
    exported,
    filled,
    on_write,
    restored_value,
    save_steps,
    steps_of,
    value_of,
)

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning


@pytest.fixture(params=[helpers.on_threads, helpers.on_a_store])
def on_threads(request):
    return request.param


def test_a_rank_that_skips_a_save_is_named_with_its_node_and_stack(on_threads, run):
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
def test_the_others_fail_at_once_when_they_can_know(on_threads, run, fault, words):
    def train(rank):
        with Checkpointer(run, filled(1), timeout=1000) as checkpoints:
            if rank == 2 and fault == "raises":
                raise ValueError("bad batch")
            if rank < 2 or fault == "another step":
                checkpoints.save(5 + rank // 2)

    for error in on_threads(3, train, NODES)[:2]:
        assert isinstance(error, CheckpointError)
        assert words in str(error) and "rank 2 (on gamma)" in str(error)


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


def test_a_stuck_disk_fails_every_rank_and_shows_where(on_threads, run):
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


def test_a_full_disk_on_one_rank_fails_all_at_their_next_call_and_loses_nothing(on_threads, run):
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
    save_steps(run, [4], resume=True, keep_last=1)
    assert len(list(run.glob("step-*"))) == 1, "the debris should have been cleared"


def train_during_a_slow_export(run, out):
    dist.barrier()
    group, release = dist.new_group(timeout=timedelta(seconds=3)), threading.Event()

    def held(chunks):
        release.wait(60)
        yield from chunks

    with on_write("model-", held), Checkpointer(run, filled(1)) as checkpoints:
        handle = checkpoints.export(out, max_shard_size=300)
        dist.barrier()
        for _ in range(35):
            dist.all_reduce(torch.ones(()), group=group)
            time.sleep(0.1)
        published_early = handle.done() or out.exists()
        dist.barrier()
        release.set()
    return published_early


def test_an_export_may_outlast_the_training_groups_time_out(on_ranks, run, tmp_path):
    assert on_ranks(2, train_during_a_slow_export, run, tmp_path / "out") == [False, False]
    assert value_of(exported(tmp_path / "out").values()) == 1
