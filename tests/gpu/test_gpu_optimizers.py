"""Optimizers that keep part of their state on the GPU and part on the host resume exactly."""

import fused_adams as fused
import pytest
import torch
from helpers import assert_same
from torch import nn

from orchestrator import Checkpointer, CheckpointError

pytestmark = pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")


def offloading(groups, minimal_size=64, **options):
    optim = pytest.importorskip("torchao.optim")
    return optim.CPUOffloadOptimizer(groups, minimal_size=minimal_size, lr=2**-6, **options)


def plain(groups):
    return torch.optim.AdamW(groups, lr=2**-6, fused=True)


class Job:
    """By default, its two weights are offloaded and its two biases stay on the GPU."""

    def __init__(self, make=offloading, seed=0, **options):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).cuda()
        first, _, second = self.model
        groups = [
            {"params": [*first.parameters()]},
            {"params": [*second.parameters()], "lr": 2**-8, "weight_decay": 0.5},
        ]
        self.optimizer = make(groups, **options)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.5**step)

    def backward(self, batch):
        inputs = torch.randn(5, 8, generator=torch.Generator().manual_seed(batch))
        self.model(inputs.cuda()).square().sum().backward()
        return self

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return self

    def train(self, start, stop):
        for step in range(start, stop):
            self.backward(step).step()
        return self

    def open(self, run, **options):
        state = {"scheduler": self.scheduler}
        return Checkpointer(run, self.model, self.optimizer, state=state, **options)

    def save(self, run, step):
        with self.open(run) as checkpoints:
            checkpoints.save(step)
        return self

    def restore(self, run, *source, **options):
        with self.open(run) as checkpoints:
            checkpoints.restore(*source, **options)
        return self

    def weights(self):
        return {name: tensor.cpu() for name, tensor in self.model.state_dict().items()}


@pytest.mark.parametrize(
    "options", [{}, {"offload_gradients": True}, {"minimal_size": 1}], ids=["some", "grads", "all"]
)
def test_cpu_offload_resumes_exactly_with_its_state_on_the_host(run, options):
    old = Job(**options).train(0, 3).save(run, 3).train(3, 6)
    new = Job(seed=1, **options).restore(run)
    for inner in new.optimizer.optim_dict.values():
        ((_, state),) = inner.state.items()
        assert [tensor.device.type for tensor in state.values()] == ["cpu"] * 3
    assert_same(new.train(3, 6).weights(), expected := old.weights())
    assert_same(old.backward(9).restore(run).train(3, 6).weights(), expected)  # a rollback


def test_cpu_offload_waits_for_an_overlapping_copy(run):
    old = Job()
    with old.open(run, overlap=True) as checkpoints:
        old.train(0, 3)
        checkpoints.save(3)
        old.train(3, 6)
    assert_same(Job(seed=1).restore(run).train(3, 6).weights(), old.weights())


@pytest.mark.parametrize("way", ["weights_only", "skip", "warm start"])
def test_the_host_copies_follow_weights_that_are_restored_alone(run, tmp_path, way):
    weights = Job().train(0, 3).save(run, 3).weights()
    torch.save(weights, tmp_path / "weights.pt")
    new = Job(seed=1)
    if way == "warm start":
        new.restore(tmp_path / "next", tmp_path / "weights.pt")
    else:
        options = {"skip": ["optimizer", "scheduler"]} if way == "skip" else {"weights_only": True}
        new.restore(run, **options)

    def built_on_them(groups):
        parameters = (parameter for group in groups for parameter in group["params"])
        for parameter, values in zip(parameters, weights.values(), strict=True):
            parameter.detach().copy_(values)
        return offloading(groups)

    assert_same(new.train(0, 2).weights(), Job(built_on_them).train(0, 2).weights())


@pytest.mark.parametrize(("old", "new"), [(offloading, plain), (plain, offloading)])
def test_cpu_offload_trades_state_with_adamw(run, old, new):
    expected = Job(old).train(0, 3).save(run, 3).train(3, 6).weights()
    # A real GPU's kernel rounds otherwise than the host's.
    torch.testing.assert_close(Job(new, seed=1).restore(run).train(3, 6).weights(), expected)


@pytest.mark.parametrize(
    ("old", "new"), [(offloading, plain), (plain, offloading), (offloading,) * 2]
)
def test_cpu_offload_trades_state_through_torch_save(run, tmp_path, old, new):
    job, file = Job(old).train(0, 3), tmp_path / "checkpoint.pt"
    state = {name: getattr(job, name).state_dict() for name in ("model", "optimizer", "scheduler")}
    torch.save(state | {"step": 3}, file)
    resumed = Job(new, seed=1).restore(run, file, resume=True)
    torch.testing.assert_close(resumed.train(3, 6).weights(), job.train(3, 6).weights())


@pytest.mark.parametrize("minimal_size", [64, 1])
def test_cpu_offload_resumes_between_a_backward_and_its_step(run, minimal_size):
    old = Job(minimal_size=minimal_size)
    with old.open(run) as checkpoints:
        old.train(0, 2).backward(2)
        checkpoints.save(2)
    new = Job(seed=1, minimal_size=minimal_size).restore(run)
    assert_same(new.step().train(3, 5).weights(), old.step().train(3, 5).weights())


def test_gradients_that_have_left_the_gpu_are_not_lost_in_silence(run):
    old = Job(offload_gradients=True)
    with old.open(run) as checkpoints:
        old.train(0, 2).backward(2)
        checkpoints.save(2)
    with pytest.raises(CheckpointError, match="middle of gradient accumulation"):
        Job(offload_gradients=True).restore(run)


@pytest.mark.parametrize("kind", [fused.ApexAdam, fused.EngineAdam])
def test_a_capturable_fused_adam_gets_its_count_on_the_gpu(tmp_path, kind):
    def capturable(groups):
        groups[1]["lr"] = torch.tensor(groups[1]["lr"])
        return kind(groups, lr=2**-6, capturable=True, master_weights=True)

    for old, new in [(plain, capturable), (capturable, plain)]:
        run = tmp_path / old.__name__
        expected = Job(old).train(0, 3).save(run, 3).train(3, 6).weights()
        torch.testing.assert_close(Job(new, seed=1).restore(run).train(3, 6).weights(), expected)
