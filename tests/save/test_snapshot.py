"""The snapshot is an immutable value, with separate consumers."""

import ctypes
import json
import mmap
import os
import threading
import time
import weakref
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import (
    exported,
    fill,
    filled,
    on_threads,
    on_write,
    restored_value,
    steps_of,
    value_of,
)
from safetensors.torch import load

import orchestrator
from orchestrator import Checkpointer, CheckpointError
from orchestrator.formats.ours.run import SaveAttempt
from orchestrator.save.buffer import BufferPool, SnapshotBuffer
from orchestrator.tensors import host_memory
from orchestrator.util.shared_memory import LIBC


@contextmanager
def snapshots_taken():
    taken, lend = [], SnapshotBuffer.lend

    def note(buffer, snapshot):
        taken.append(leased := lend(buffer, snapshot))
        return leased

    with patch.object(SnapshotBuffer, "lend", note):
        yield taken


def value_in(snapshot):
    tensors = load(b"".join(snapshot.shards["rank-00000-model.safetensors"].chunks()))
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
        with patch.object(SaveAttempt, "delete", side_effect=PermissionError("not yours")):
            with pytest.raises(CheckpointError, match="(?s)'prune'.*not yours.*is committed"):
                checkpoints.save(2, export=tmp_path / "out").wait()
    assert steps_of(run) == [1, 2] and value_of(exported(tmp_path / "out").values()) == 2


def resident_bytes(host):
    pages = (ctypes.c_ubyte * -(-len(host.view) // mmap.PAGESIZE))()
    LIBC.mincore(ctypes.c_void_p(host.bytes.data_ptr()), ctypes.c_size_t(len(host.view)), pages)
    return mmap.PAGESIZE * sum(page & 1 for page in pages)


def test_the_first_save_finds_its_memory_ready_and_gives_back_what_it_does_not_need(run):
    model = torch.nn.Linear(2048, 2048, bias=False)
    optimizer, size = torch.optim.AdamW(model.parameters()), model.weight.nbytes
    with (
        patch.object(host_memory, "spawn", lambda work: work()),
        Checkpointer(run, model, optimizer) as checkpoints,
    ):
        (buffer,) = checkpoints._rank.workspace.buffers._buffers
        assert resident_bytes(host := buffer.host) >= 3 * size
        checkpoints.save(0).wait()  # before the optimizer has any state
        assert buffer.host is host and size <= resident_bytes(host) < 1.2 * size
    assert torch.equal(orchestrator.read(run)["weight"], model.weight)


def test_a_save_in_flight_keeps_no_replaced_weight_alive(run):
    model, disk_is_back = torch.nn.Linear(4, 4), threading.Event()
    old, values = weakref.ref(model.weight), model.weight.detach().clone()
    with (
        on_write("rank-", lambda chunks: disk_is_back.wait(60) and chunks),
        Checkpointer(run, model) as checkpoints,
    ):
        checkpoints.save(1)
        model.weight = torch.nn.Parameter(torch.zeros(4, 4))
        is_alive = old() is not None
        disk_is_back.set()
    assert not is_alive and torch.equal(orchestrator.read(run)["weight"], values)


def test_a_cpu_job_without_an_optimizer_reserves_no_memory(run):
    with Checkpointer(run, torch.nn.Linear(1, 1)) as checkpoints:
        checkpoints.restore()
        assert checkpoints._rank.workspace.buffers.size == 0


def test_sparse_optimizer_state_is_refused_by_name(run):
    model = torch.nn.Embedding(4, 4, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    with Checkpointer(run, model, optimizer, save_every=1) as checkpoints:
        model(torch.tensor([1])).sum().backward()
        optimizer.step()
        with pytest.raises(CheckpointError, match="momentum_buffer.*only dense tensors"):
            checkpoints.maybe_save(1)


def test_no_step_of_a_timeline_ends_before_it_begins(run):
    def train(rank):
        with Checkpointer(run, filled(1)) as checkpoints:
            is_slow[id(checkpoints._rank.workspace.buffers)] = rank
            return checkpoints.save(1).wait()

    def take(pool, is_shared):
        time.sleep(0.1 * is_slow[id(pool)])
        return real(pool, is_shared)

    is_slow, real = {}, BufferPool.take
    with patch.object(BufferPool, "take", take):
        folder, _ = on_threads(2, train)
    timeline = json.loads(Path(folder, "manifest.json").read_text())["timeline"]
    assert all(end >= start for start, ends in timeline.values() for _, end in ends)
