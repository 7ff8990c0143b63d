"""Replicas that rounding has moved apart are saved. Those that really differ are refused."""

from pathlib import Path

import pytest
import torch
from helpers import device, on_threads
from torch import nn

import orchestrator
from orchestrator import Checkpointer, CheckpointError
from orchestrator.save import comparing

SHAPES = [(), (7,), (64, 64), (1001, 333), (2100, 1024)]


def weight_of(shape, dtype):
    return (0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(dtype)


def rounded_otherwise(weight):
    """Every value is one unit in the last place away."""
    towards = torch.randn(weight.shape, generator=torch.Generator().manual_seed(1)).sign() * 9
    return torch.nextafter(weight, towards.to(weight.dtype))


def replica(weight, rank=None):
    """With a rank, it also holds half of a tensor, as under tensor parallelism."""
    weight = weight.to(device(), copy=True)
    model = nn.ParameterDict({"whole": nn.Parameter(weight, weight.is_floating_point())})
    if rank is not None:
        model["split"] = nn.Parameter(torch.ones(4, device=device()))
        orchestrator.declare(model["split"], shape=[8], offset=[4 * rank])
    return model


def save(run, models, optimizers=(None,) * 3, **options):
    def on_rank(rank):
        with Checkpointer(run, models[rank], optimizers[rank], **options) as checkpoints:
            checkpoints.save(1)

    return on_threads(len(models), on_rank)


def assert_refused(errors, words="rank 0 differs from rank 1"):
    for error in errors:
        assert isinstance(error, CheckpointError)
        assert "'model/whole' should be the same" in str(error) and words in str(error)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_one_of_the_drifted_replicas_is_saved(run, shape, dtype):
    weights = [weight := weight_of(shape, dtype), rounded_otherwise(weight)]
    assert save(run, [*map(replica, weights)]) == [None, None]
    assert any(map(orchestrator.read(run)["whole"].equal, weights))


CHANGES = {
    "one value": lambda w: w[700, 5].add_(1),
    "one new row": lambda w: w[-1].normal_(std=0.02),
    "two rows trade places": lambda w: w[:2].copy_(w[:2].flip(0)),
    "all signs": lambda w: w.neg_(),
    "a shift": lambda w: w.add_(0.002),
    "a step on other data": lambda w: w.add_(1e-3 * torch.randn_like(w).sign()),
    "a NaN": lambda w: w[3, 3].fill_(torch.nan),
    "an infinity": lambda w: w[3, 3].fill_(torch.inf),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("change", CHANGES)
def test_a_real_difference_is_refused(run, change, dtype):
    torch.manual_seed(0)
    models = [replica(weight_of(SHAPES[-1], dtype), rank) for rank in (0, 1)]
    CHANGES[change](models[1]["whole"].data)
    assert_refused(save(run, models), "rank 0 differs from rank 1 by more than rounding")


def test_only_the_rank_that_really_differs_is_named(run):
    weight = weight_of((64, 64), torch.float32)
    errors = save(run, [*map(replica, [weight, rounded_otherwise(weight), 2 * weight])])
    assert_refused(errors, "rank 0 differs from rank 2 by")


def test_ranks_that_get_the_same_gradients_are_held_closer(tmp_path):
    weight = weight_of((64, 64), torch.float32)
    weights = [weight, weight + 1e-4 * torch.randn_like(weight)]
    assert save(tmp_path / "split", [*map(replica, weights, (0, 1))]) == [None, None]
    assert_refused(save(tmp_path / "whole", [*map(replica, weights)]))


def test_integers_must_be_equal(run):
    weight = torch.full((100,), 10**6)
    assert_refused(save(run, [replica(weight), replica(weight + 1)]), "from rank 1. Check")


@pytest.mark.parametrize(("factor", "is_refused"), [(1 + 1e-5, False), (1.1, True)])
def test_short_sketches_of_a_large_job_tell_them_apart_too(run, monkeypatch, factor, is_refused):
    monkeypatch.setattr(comparing, "_ALL_VALUES", 1)
    weight = weight_of(SHAPES[-1], torch.float32)
    errors = save(run, [replica(weight), replica(factor * weight)])
    assert [error is not None for error in errors] == [is_refused] * 2


def trained(rank, is_split=True):
    model = replica(weight_of((64, 64), torch.float32), rank if is_split else None)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, rank)
    return model, optimizer


def train(model, optimizer, rank):
    for parameter in model.parameters():
        gradient = weight_of(parameter.shape, torch.float32) * (1 + 1e-6 * rank)
        parameter.grad = gradient.to(parameter.device)
    optimizer.step()


@pytest.mark.filterwarnings("ignore:.*number of ranks has changed")
@pytest.mark.parametrize("is_split", [True, False])
@pytest.mark.parametrize("overlap", [False, True])
def test_drifted_moments_resume_at_another_size(run, overlap, is_split):
    def on_rank(rank):
        with Checkpointer(run, *ranks[rank], overlap=overlap) as checkpoints:
            checkpoints.save(1)
            train(*ranks[rank], rank)
            return checkpoints.save(2).wait()

    ranks = [trained(rank, is_split) for rank in (0, 1)]
    folder, _ = on_threads(2, on_rank)
    model = replica(torch.zeros(64, 64))
    model.update({"split": nn.Parameter(torch.zeros(8))} if is_split else {})
    with Checkpointer(run, model, optimizer := torch.optim.AdamW(model.parameters())) as alone:
        assert alone.restore() == 2
    moments = [own.state[of["whole"]]["exp_avg"] for of, own in (*ranks, (model, optimizer))]
    assert not moments[0].equal(moments[1]) and any(map(moments[2].equal, moments[:2]))
    stored = sum(file.stat().st_size for file in Path(folder).glob("*-optimizer.*"))
    assert stored < 4 * moments[0].nbytes, "each rank has stored its own"


@pytest.mark.parametrize("is_split", [True, False])
@pytest.mark.parametrize(("dtype", "rate"), [(torch.float32, 1e-7), (torch.bfloat16, 2e-5)])
def test_fine_tuning_on_other_gradients_is_no_rounding(run, dtype, rate, is_split):
    torch.manual_seed(0)
    models = [replica(weight_of((64, 64), dtype), rank if is_split else None) for rank in (0, 1)]
    optimizers = [torch.optim.AdamW(model.parameters(), rate) for model in models]
    for model, optimizer in 3 * [*zip(models, optimizers, strict=True)]:
        model["whole"].grad = torch.randn_like(model["whole"])
        optimizer.step()
    assert_refused(save(run, models, optimizers), "and so do their gradients")


def test_state_that_follows_the_rounding_is_no_sign_of_other_gradients(run):
    models, optimizers = zip(*map(trained, (0, 1)), strict=True)
    for model, optimizer in zip(models, optimizers, strict=True):
        optimizer.state[model["whole"]]["compensation"] = 1e-9 * torch.randn(64, 64)
    models[1]["whole"].data.mul_(1 + 1e-5)
    assert save(run, models, optimizers) == [None, None]


def test_counts_of_steps_must_be_equal(run):
    models, optimizers = zip(*(trained(0, is_split=False) for _ in (0, 1)), strict=True)
    for rank, optimizer in enumerate(optimizers):
        optimizer.state[models[rank]["whole"]]["step"].fill_(10**6 + rank)
    assert save(run, models, optimizers) == [None, None]
    with Checkpointer(run, *trained(0, is_split=False)) as checkpoints:
        with pytest.raises(CheckpointError, match="differed by rank"):
            checkpoints.restore()
