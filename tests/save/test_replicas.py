"""Replicas whose optimizer state differs, as under local SGD."""

import os

import pytest
import torch
from helpers import assert_refused, assert_same, command, filled, flip_byte, on_threads
from torch import nn

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning, declare


def replica(gradient):
    model = filled(1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    step(model, optimizer, gradient)
    return model, optimizer


def step(model, optimizer, gradient):
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, gradient)
    optimizer.step()


def moments(replicas):
    return [optimizer.state_dict()["state"] for _, optimizer in replicas]


def restored(run, size, **options):
    def resume(rank):
        with Checkpointer(run, *replicas[rank]) as checkpoints:
            checkpoints.restore(**options)

    replicas = [replica(9) for _ in range(size)]
    assert on_threads(size, resume) == [None] * size
    return moments(replicas)


def test_each_rank_gets_its_own_back(run):
    def train(rank):
        with Checkpointer(run, *replicas[rank]) as checkpoints:
            equal = checkpoints.save(1).wait()
            step(*replicas[rank], rank)
            return equal, checkpoints.save(2).wait()

    replicas = [replica(1) for _ in range(3)]
    (equal, differing), *_ = on_threads(3, train)
    last = "rank-00002-optimizer.safetensors"
    assert os.path.getsize(f"{equal}/{last}") < os.path.getsize(f"{differing}/{last}")
    assert_same(restored(run, 3), moments(replicas))
    with Checkpointer(run, *replica(9)) as checkpoints:
        with pytest.raises(CheckpointError, match="'optimizer' differed by rank.*strict=False"):
            checkpoints.restore()
    with pytest.warns(CheckpointWarning) as said:
        assert_same(restored(run, 2, strict=False), moments(replicas[:1] * 2))
    assert any("rank 0's values" in str(warning.message) for warning in said)
    flip_byte(f"{differing}/{last}", -400)
    assert_refused(command("verify", run), last)


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_new_difference_fails_no_save(run, overlap, is_split):
    def train(rank):
        models = {"model": replicas[rank][0], "other": half_of(rank) if is_split else nn.Module()}
        with Checkpointer(run, models, replicas[rank][1], overlap=overlap) as checkpoints:
            checkpoints.save(1)
            step(*replicas[rank], rank)
            checkpoints.save(2).wait()
            step(*replicas[rank], 9)
            checkpoints.restore()

    def half_of(rank):
        return nn.ParameterList([declare(nn.Parameter(torch.ones(1)), shape=[2], offset=[rank])])

    replicas, unbroken = [replica(1), replica(1)], [replica(1), replica(1)]
    assert on_threads(2, train) == [None, None]
    for rank in (0, 1):
        step(*unbroken[rank], rank)
    assert_same(moments(replicas), moments(unbroken))


def test_a_new_difference_in_one_of_many_tensors_fails_one_save(run):
    def train(rank):
        model = nn.ParameterList(torch.ones(2) for _ in range(100))
        step(model, optimizer := torch.optim.Adam(model.parameters()), 1)
        with Checkpointer(run, model, optimizer) as checkpoints:
            checkpoints.save(1)
            (moment := optimizer.state[model[1]]["exp_avg"]).fill_(rank)
            with pytest.raises(Exception, match="exp_avg.*rank 0 differs from rank 1.*Save again"):
                checkpoints.save(2).wait()
            checkpoints.save(2).wait()
            moment.fill_(9)
            checkpoints.restore()
        return optimizer.state[model[1]]["exp_avg"].tolist()

    assert on_threads(2, train) == [[0, 0], [1, 1]]
