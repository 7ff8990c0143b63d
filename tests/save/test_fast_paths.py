"""Reuse, overlap and the memory budget change how a save runs, and never what it holds."""

import errno
import fcntl
import os
import shutil
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import assert_same, command, device, exported, flip_byte, on_write
from safetensors.torch import load_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from training import Setup, Training, restore_and_train

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning
from orchestrator.save import copying
from orchestrator.storage.local import LocalPath
from orchestrator.tensors.host_memory import HostBuffer

FROZEN = "rank-00000-frozen.safetensors"


def half_frozen(seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(512, 512).requires_grad_(False), nn.Linear(512, 512)
    return nn.Sequential(*layers).to(device())


def inode(folder, name):
    return os.stat(Path(folder, name)).st_ino


def assert_restores(run, model):
    loaded = half_frozen(seed=9)
    with Checkpointer(run, loaded) as checkpoints:
        checkpoints.restore()
    assert_same(loaded.state_dict(), model.state_dict())


def test_an_unchanged_file_is_stored_once_and_outlives_its_first_checkpoint(run):
    model, inodes = half_frozen(), []
    for step in (1, 2, 3):  # each in a job of its own
        with Checkpointer(run, model, keep_last=1) as checkpoints:
            checkpoints.restore()
            model[1].weight.data += 1
            folder = checkpoints.save(step).wait()
        inodes.append((inode(folder, FROZEN), Path(folder, FROZEN).stat().st_mtime_ns))
    assert len(set(inodes)) == 1
    assert_restores(run, model)


@pytest.mark.parametrize("place", [0, -1])
def test_a_frozen_tensor_that_changes_through_data_is_written_again(run, place):
    model = half_frozen()
    with Checkpointer(run, model, keep_last=1) as checkpoints:
        first, version = checkpoints.save(1).wait(), model[0].weight._version
        model[0].weight.data[place, place] += 1
        assert model[0].weight._version == version
        kept = shutil.copytree(first, run / "kept", copy_function=os.link)
        assert inode(checkpoints.save(2).wait(), FROZEN) != inode(kept, FROZEN)
    assert_restores(run, model)


@pytest.mark.parametrize("saves_in_a_job", [1, 9])
@pytest.mark.parametrize("place", [10_000, 500_000, 1_000_000])
def test_a_file_that_has_rotted_is_replaced_within_eight_links(run, place, saves_in_a_job):
    model = half_frozen()
    for first in range(0, 9, saves_in_a_job):
        with Checkpointer(run, model, keep_last=1) as checkpoints:
            checkpoints.restore(skip=["model"])  # to load it would find the rot
            for step in range(first, first + saves_in_a_job):
                folder = checkpoints.save(step).wait()
                if not step:
                    flip_byte(Path(folder, FROZEN), place)
    assert command("verify", folder).exit_code == 0


def test_little_of_an_unchanged_file_is_read_back(run):
    model, reads, real = half_frozen(), [], LocalPath.read_into
    with Checkpointer(run, model) as checkpoints:
        first, _ = (checkpoints.save(step).wait() for step in (1, 2))
        with patch.object(LocalPath, "read_into", lambda *a: (reads.append(a), real(*a))):
            assert inode(checkpoints.save(3).wait(), FROZEN) == inode(first, FROZEN)
    read = sum(len(out) for file, _, out in reads if file.name == FROZEN)
    assert 0 < read <= 0.15 * Path(first, FROZEN).stat().st_size


def test_a_damaged_checkpoint_is_not_reused(run):
    model = half_frozen()
    with Checkpointer(run, model, reuse=False) as checkpoints:
        first, second = (checkpoints.save(step).wait() for step in (1, 2))
    assert inode(first, FROZEN) != inode(second, FROZEN)
    flip_byte(Path(second, "tensors.json"), 5)
    expected = inode(first, FROZEN), Path(first, FROZEN).stat().st_mtime_ns
    with Checkpointer(run, model, keep_last=1) as checkpoints, pytest.warns(CheckpointWarning):
        checkpoints.restore()
        third = checkpoints.save(2).wait()
    assert (inode(third, FROZEN), Path(third, FROZEN).stat().st_mtime_ns) == expected


def test_exports_never_link_and_storage_need_not_be_able_to(run, tmp_path):
    model = half_frozen()
    with Checkpointer(run, model) as checkpoints:
        checkpoints.save(1, export=tmp_path / "out").wait()
        with patch("os.link", side_effect=OSError(errno.EMLINK, "Too many links")):
            for step in (2, 3):
                checkpoints.save(step, export=tmp_path / "out").wait()
    assert {path.stat().st_nlink for path in tmp_path.rglob("*.safetensors")} == {1}
    assert_restores(run, model)


def test_lora_weights_are_stored_once_in_the_adapter(run):
    training = Training(Setup("plain", 1, model="llama", peft="lora"), seed=1)
    with training.checkpointer(run) as checkpoints:
        training.step(1)
        folder = Path(checkpoints.save(1).wait())
    weights = [name for file in folder.glob("*.safetensors") for name in load_file(file)]
    assert len([name for name in weights if "lora_" in name and name.endswith("weight")]) == 8
    flip_byte(folder / "adapter_model.safetensors", -1)
    with pytest.raises(CheckpointError, match="adapter_model.safetensors is damaged"):
        restore_and_train(training.setup, run)


def test_storage_that_refuses_direct_io_is_written_through_the_page_cache(run):
    model, write = half_frozen(), os.write

    def refuse_direct(file, data):
        if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return write(file, data)

    with patch("os.write", refuse_direct), Checkpointer(run, model) as checkpoints:
        checkpoints.save(1)
    assert_restores(run, model)


@contextmanager
def late_copies(before_copying):
    """Holds up the first copy that is made off the training thread."""
    copy, training, waited = copying.copy_to_host, threading.current_thread(), []

    def late(host, live):
        if threading.current_thread() is not training and not waited:
            waited.append(before_copying())
        copy(host, live)

    with patch.object(copying, "copy_to_host", late):
        yield waited


def overlap_with_training(setup, run):
    training = Training(setup, seed=1)
    with training.checkpointer(run, overlap=True) as checkpoints:
        training.steps(1, 2)
        at_call, returned = training.full_state(), threading.Event()
        with late_copies(lambda: (returned.wait(30), time.sleep(0.5))[0]) as waited:
            handle = checkpoints.save(2)
            returned.set()
            later = training.steps(3, 4)
            handle.wait()
    assert waited == [True], "save should have returned before the copy"
    return at_call, later


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "fsdp1", "zero2+bf16", "zero3"])
def test_with_overlap_every_value_is_as_at_the_call(on_ranks, run, engine):
    (at_call, later), _ = on_ranks(2, overlap_with_training, Setup(engine), run)
    (restored, resumed), _ = on_ranks(2, restore_and_train, Setup(engine), run)
    assert_same(restored.weights | restored.optimizer, at_call.weights | at_call.optimizer)
    assert resumed == later


def test_overlap_copies_at_once_what_no_optimizer_guards(run, tmp_path):
    model, ema, changed = nn.BatchNorm1d(4), nn.Linear(2, 2), threading.Event()
    optimizer = torch.optim.SGD(model.parameters())
    at_call = [{n: t.clone() for n, t in each.state_dict().items()} for each in (model, ema)]
    with Checkpointer(run, model, optimizer, state={"ema": ema}) as checkpoints:
        with late_copies(lambda: changed.wait(30)):
            checkpoints.save(1, overlap=True)
            model(torch.randn(3, 4))  # moves the running mean
            ema.weight.data.zero_()
            changed.set()
    assert not optimizer._optimizer_step_pre_hooks
    for name, expected in zip(("model", "ema"), at_call, strict=True):
        command("consolidate", run, tmp_path / name, "--select", name)
        assert_same(exported(tmp_path / name), expected)


@pytest.mark.parametrize(
    "change", [lambda m: m(torch.tensor([0])), lambda m: m.weight.data.mul_(2)]
)
def test_a_weight_that_changes_during_the_overlap_fails_the_save(run, change):
    model, changed = nn.Embedding(4, 4, max_norm=0.1), threading.Event()
    with Checkpointer(run, model, torch.optim.SGD(model.parameters()), overlap=True) as checkpoints:
        with late_copies(lambda: changed.wait(30)):
            handle = checkpoints.save(1)
            change(model)  # the forward pass rescales the row in place
            changed.set()
            with pytest.raises(
                CheckpointError, match="'model/weight' changed before the optimizer"
            ):
                handle.wait()


def save_within(setup, run, budget):
    training, sizes, allocate = Training(setup, seed=1), [], HostBuffer.__init__
    spy = patch.object(
        HostBuffer, "__init__", lambda *call: sizes.append(call[1]) or allocate(*call)
    )
    with spy, training.checkpointer(run, memory_budget=budget) as checkpoints:
        training.steps(1, 2)
        at_call = training.full_state()
        checkpoints.save(2)
        training.steps(3, 4)
    return at_call, sizes


@pytest.mark.parametrize(("engine", "budget"), [("zero3", 1), ("fsdp2", 20_000), ("ddp", 10**9)])
def test_a_memory_budget_holds_and_so_do_the_values(on_ranks, run, engine, budget):
    (at_call, sizes), _ = on_ranks(2, save_within, Setup(engine), run, budget)
    (restored, _), _ = on_ranks(2, restore_and_train, Setup(engine), run)
    assert_same(restored.weights | restored.optimizer, at_call.weights | at_call.optimizer)
    assert len(sizes) == 1 and sizes[0] <= budget


class Allocations(TorchDispatchMode):
    def __init__(self, sizes):
        super().__init__()
        self.sizes = sizes

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and not operation.is_view:
            self.sizes.append(result.nbytes)
        return result


def test_a_budget_streams_large_and_strided_tensors(run):
    def build(seed):
        torch.manual_seed(seed)
        return nn.ParameterList([torch.randn(1500, 1500).t(), torch.randn(9)[::2], torch.ones(0)])

    def measure(chunks):
        with Allocations(sizes):
            yield from chunks

    saved, loaded, sizes = build(1), build(2), []
    with on_write("rank-", measure), Checkpointer(run, saved, memory_budget="1 MiB") as checkpoints:
        checkpoints.save(1)
    assert max(sizes) <= 8 << 20 < saved[0].nbytes
    with Checkpointer(run, loaded) as checkpoints:
        checkpoints.restore()
    assert_same(loaded.state_dict(), saved.state_dict())
    with pytest.raises(CheckpointError, match="leave out memory_budget"):
        Checkpointer(run, saved, memory_budget="1 MiB", overlap=True)
