"""What a save asks of the device, by the simulated GPU's counts."""

import threading
from pathlib import Path

import pytest
import torch
from agents import JobWithAgents
from helpers import eventually, filled, on_threads, restored_value
from torch import nn

from orchestrator import Checkpointer, CheckpointWarning
from orchestrator.tensors.host_memory import STAGING_BYTES


class Layer(nn.Module):
    """It has a tensor of each kind."""

    def __init__(self, size):
        super().__init__()
        self.trained = nn.Parameter(torch.ones(size))
        self.frozen = nn.Parameter(torch.ones(size), requires_grad=False)
        self.register_buffer("constant", torch.ones(8))
        self.register_buffer("running", torch.ones(8))
        self.register_buffer("counts", torch.ones(8), persistent=False)


class Training:
    def __init__(self, layers, size, kind=torch.optim.AdamW, **options):
        self.model = nn.ModuleList(Layer(size) for _ in range(layers)).cuda()
        self.trained = [layer.trained for layer in self.model]
        self.optimizer = kind(self.trained, **options)

    def step(self):
        for layer in self.model:
            layer.trained.grad = torch.ones_like(layer.trained)
            layer.running += 1
            layer.counts += 1
        self.optimizer.step()

    def checkpointer(self, run, **options):
        return Checkpointer(run, self.model, self.optimizer, **options)


def later_save(simulator, run, ranks, state=lambda training: {}, **options):
    """Return what all ranks' second save has asked of the device."""
    barrier, seen = threading.Barrier(len(ranks), timeout=60), []

    def train(rank):
        own = ranks[rank]
        with own.checkpointer(run, state=state(own), **options) as checkpoints:
            own.step()
            checkpoints.save(1).wait()
            own.step()
            barrier.wait()
            with simulator.watch() as activity:
                barrier.wait()
                checkpoints.save(2).wait()
            seen.append(activity)

    assert on_threads(len(ranks), train) == [None] * len(ranks)
    return max(seen, key=lambda activity: len(activity.records))


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"save_frozen": False}], ids=str)
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_number_of_waits_does_not_grow_with_the_tensors(tmp_path, simulator, ranks, options):
    def waits(layers):
        job = [Training(layers, 1 << 13, fused=True) for _ in range(ranks)]
        seen = later_save(simulator, tmp_path / f"{layers}", job, averages, **options)
        return seen.waits.total() / ranks

    def averages(training):
        return {"ema": {str(n): each.detach().clone() for n, each in enumerate(training.trained)}}

    assert waits(4) == waits(12) <= 12


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("ranks", [1, 8])
def test_the_traffic_is_under_three_bytes_for_each_byte(run, simulator, ranks, overlap):
    job = [Training(layers=4, size=1 << 17) for _ in range(ranks)]
    seen, state = later_save(simulator, run, job, overlap=overlap), 4 * 4 * job[0].trained[0].nbytes
    print(f"{seen.traffic / ranks / state:.2f} bytes for each byte")
    assert state <= seen.traffic / ranks < 1.5 * state


SIZE = 1 << 18
OPTIMIZERS = [
    (torch.optim.AdamW, {}),
    (torch.optim.AdamW, {"amsgrad": True}),
    (torch.optim.SGD, {}),
    (torch.optim.SGD, {"momentum": 0.9}),
    (torch.optim.RMSprop, {"centered": True}),
]


def snapshot_buffers(seen):
    return [pinning.size for pinning in seen.pinnings if pinning.size != STAGING_BYTES]


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_memory_is_pinned_in_the_background_before_the_first_save(run, simulator, kind, options):
    training = Training(4, SIZE, kind, **options)
    with simulator.watch() as seen:
        with simulator.pinning_held() as begun:
            checkpoints = training.checkpointer(run)
            assert begun.wait(60)
            training.step()
        (size,) = eventually(lambda: snapshot_buffers(seen))
        with checkpoints:
            folder = checkpoints.save(1).wait()
    assert snapshot_buffers(seen) == [size]
    assert size < 1.05 * sum(file.stat().st_size for file in Path(folder).iterdir())
    assert seen.copied["to host, blocking"] < 4 * SIZE


def test_the_first_step_corrects_the_guess_at_an_optimizers_state(run, simulator):
    training = Training(4, SIZE, torch.optim.Rprop)
    with simulator.watch() as seen, training.checkpointer(run, save_every=2) as checkpoints:
        training.step()
        assert not checkpoints.maybe_save(1)
        eventually(lambda: max(snapshot_buffers(seen), default=0) > 4 * 4 * 4 * SIZE)
        with simulator.watch() as in_the_save:
            checkpoints.maybe_save(2).wait()
    assert not snapshot_buffers(in_the_save)


def test_after_a_restart_no_snapshot_has_to_pin(run, simulator):
    def train(rank):
        training = Training(4, SIZE)
        with training.checkpointer(run, snapshot_every=1) as checkpoints:
            first = checkpoints.restore()
            eventually(lambda: len(snapshot_buffers(seen)) == 4)  # two for each rank
            for step in range(first + 1, first + 4):
                training.step()
                checkpoints.maybe_save(step).wait()
        return first

    job = JobWithAgents()
    for restored in (0, 3):
        with simulator.watch() as seen:
            assert job.attempt("ab", train) == [restored] * 2
        assert len(snapshot_buffers(seen)) == 4


def test_memory_that_cannot_be_pinned_is_used_as_it_is(run, simulator):
    model = filled(3).cuda()
    with (
        simulator.pinning_fails(),
        pytest.warns(CheckpointWarning, match="could not be pinned"),
        Checkpointer(run, model) as checkpoints,
    ):
        checkpoints.save(3)
        assert (
            next(model.parameters()).sum().item() > 0
        )  # the driver's error has not reached training
    assert restored_value(run) == (3, 3)
