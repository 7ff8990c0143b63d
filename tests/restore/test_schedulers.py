"""Schedulers follow their parameters. The oracle is the rates of an unbroken run."""

import pytest
import torch
from helpers import on_threads
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LinearLR, SequentialLR, StepLR

from orchestrator import Checkpointer, CheckpointError


def warm_up_and_decay(optimizer):
    phases = [LinearLR(optimizer, total_iters=3), LambdaLR(optimizer, lambda step: 0.5**step)]
    return SequentialLR(optimizer, phases, [3])


class Stages:
    """Each layer is a group with a rate of its own."""

    def __init__(self, *stages, schedule=warm_up_and_decay):
        self.parts = [nn.ModuleDict({name: nn.Linear(2, 2) for name in each}) for each in stages]
        self.optimizers = [
            torch.optim.SGD([{"params": m.parameters(), "lr": ord(n)} for n, m in part.items()])
            for part in self.parts
        ]
        self.by_session = [schedule(optimizer) for optimizer in self.optimizers]

    def open(self, run):
        state = {"scheduler": self.by_session[::-1]}  # their order must not matter
        return Checkpointer(run, self.parts, self.optimizers, state=state)

    def rates_after(self, steps):
        for scheduler in self.by_session * steps:
            scheduler.optimizer.step()
            scheduler.step()
        return {
            name: group["lr"]
            for part, optimizer in zip(self.parts, self.optimizers, strict=True)
            for name, group in zip(part, optimizer.param_groups, strict=True)
        }

    def save(self, run):
        self.rates_after(2)
        with self.open(run) as checkpoints:
            checkpoints.save(2)
        return self.rates_after(3)

    def resume(self, run):
        with self.open(run) as checkpoints:
            checkpoints.restore()
        return self.rates_after(3)


@pytest.mark.parametrize("saved", ["abc", "a bc"])
@pytest.mark.parametrize("resumed", ["abc", "cba", "bc a", "a b c", "ab c"])
def test_under_any_split_and_order(run, saved, resumed):
    unbroken = Stages(*saved.split()).save(run)
    assert Stages(*resumed.split()).resume(run) == unbroken


@pytest.mark.filterwarnings("ignore:.*number of ranks")
def test_when_stages_change_ranks(run):
    unbroken = on_threads(2, lambda rank: Stages(["a", "bc"][rank]).save(run))
    assert on_threads(2, lambda rank: Stages(["bc", "a"][rank]).resume(run)) == unbroken[::-1]
    assert Stages("abc").resume(run) == unbroken[0] | unbroken[1]


def test_schedules_that_differed_cannot_be_joined(run):
    def by_size(optimizer):
        return StepLR(optimizer, len(optimizer.param_groups))

    Stages("a", "bc", schedule=by_size).save(run)
    with pytest.raises(CheckpointError, match="joins schedulers that differed in step_size"):
        Stages("abc", schedule=by_size).resume(run)


def test_other_objects_that_differed_need_a_list_as_long(run):
    def checkpointer(*scales):
        scalers = [torch.amp.GradScaler("cpu", scale) for scale in scales]
        return Checkpointer(run, nn.Linear(1, 1), state={"scalers": scalers}), scalers

    with checkpointer(2, 4)[0] as checkpoints:
        checkpoints.save(1)
    checkpoints, scalers = checkpointer(1, 1)
    with checkpoints:
        checkpoints.restore()
    assert [scaler.get_scale() for scaler in scalers] == [2, 4]
    with checkpointer(1, 1, 1)[0] as checkpoints:
        with pytest.raises(CheckpointError, match="a list of 2 that differed, and has 3"):
            checkpoints.restore()


def test_a_state_dict_that_fails_is_named(run):
    (scheduler,) = Stages("a").by_session
    del scheduler._schedulers
    with Checkpointer(run, nn.Linear(1, 1), state={"schedule": scheduler}) as checkpoints:
        with pytest.raises(CheckpointError, match=r"state_dict\(\) of state\['schedule'\] failed"):
            checkpoints.save(1)
