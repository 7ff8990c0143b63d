"""Saves in the middle of gradient accumulation. The oracle is an unbroken run."""

import os
import signal
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, on_threads, steps_of
from torch import nn

from orchestrator import Checkpointer, CheckpointError

EVERY = 4  # batches for each of the optimizer's steps


def batch(index, rank=0):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(100 * index + rank))


def train(run, last, call="maybe_save", zeroing="after", overflows=(), signalled=None, **options):
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", enabled=bool(overflows))
    state = options.pop("state", {"scaler": scaler})
    with Checkpointer(run, model, optimizer, state=state, **options) as checkpoints:
        for index in range(checkpoints.restore() + 1, last + 1):
            if zeroing == "before" and index % EVERY == 1:
                optimizer.zero_grad()
            loss = model(batch(index)).square().sum() * (torch.inf if index in overflows else 1)
            scaler.scale(loss).backward()
            if index % EVERY == 0:
                scaler.step(optimizer)
                scaler.update()
                if zeroing != "before":
                    optimizer.zero_grad(set_to_none=zeroing == "after")
            if index == signalled:
                os.kill(os.getpid(), signal.SIGTERM)
            getattr(checkpoints, call)(index)
            if checkpoints.stopped:
                break
    return model.state_dict()


@pytest.mark.parametrize("zeroing", ["after", "before", "in place"])
@pytest.mark.parametrize(("call", "saved"), [("maybe_save", [4]), ("save", [1, 2, 3, 4, 5, 6, 7])])
def test_a_resumed_run_equals_an_unbroken_one(run, tmp_path, call, saved, zeroing):
    train(run, 7, call, zeroing, save_every=3)
    assert steps_of(run) == saved
    assert_same(train(run, 12, call, zeroing), train(tmp_path / "unbroken", 12, zeroing=zeroing))


def test_a_stop_waits_for_the_optimizers_step(run):
    train(run, 12, signalled=5)
    assert steps_of(run) == [8]


@pytest.mark.parametrize("zeroing", ["after", "before"])
@pytest.mark.parametrize("options", [{}, {"state": {}}], ids=["with scaler", "without"])
def test_a_step_that_the_scaler_skipped_is_a_step(run, zeroing, options):
    train(run, 12, zeroing=zeroing, overflows=[8], save_every=EVERY, **options)
    assert steps_of(run) == [4, 8, 12]


def test_a_loop_that_always_has_new_gradients_is_still_saved(run):
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters())
    with Checkpointer(run, model, optimizer, save_every=5) as checkpoints:
        for index in range(1, 8):
            optimizer.step()
            model(batch(index)).sum().backward()  # as a GAN's generator does to the discriminator
            checkpoints.maybe_save(index)
    assert steps_of(run) == [6]


def test_an_optimizer_that_is_replaced_does_not_hold_saves_up(run):
    model = nn.Linear(4, 2)
    optimizers = {"main": torch.optim.SGD(model.parameters())}
    with Checkpointer(run, model, optimizers, save_every=2) as checkpoints:
        for index in range(1, 7):
            if index == 3:
                optimizers["main"] = torch.optim.Adam(model.parameters())
            model.zero_grad()
            model(batch(index)).sum().backward()
            optimizers["main"].step()
            checkpoints.maybe_save(index)
    assert steps_of(run) == [2, 4, 6]


def test_one_optimizer_may_accumulate_while_another_steps(run, tmp_path):
    def train(run, last):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 2))
        optimizers = [torch.optim.SGD(layer.parameters(), 0.01) for layer in model]
        with Checkpointer(run, model, optimizers, save_every=5) as checkpoints:
            for index in range(checkpoints.restore() + 1, last + 1):
                model(batch(index)).sum().backward()
                for optimizer in optimizers[: 1 if index % EVERY else 2]:
                    optimizer.step()
                    optimizer.zero_grad()
                checkpoints.maybe_save(index)
        return model.state_dict()

    train(run, 7)
    assert steps_of(run) == [6]
    assert_same(train(run, 8), train(tmp_path / "unbroken", 8))


def test_a_restore_discards_the_gradients_of_the_steps_that_it_takes_back(run):
    model = nn.Linear(4, 2)
    with Checkpointer(run, model, torch.optim.SGD(model.parameters())) as checkpoints:
        checkpoints.save(1)
        (model(batch(1)).sum() * torch.nan).backward()
        checkpoints.restore()
    assert model.weight.grad is None


def test_a_checkpoint_without_its_gradients_does_not_displace_the_last_exact_one(run):
    model = nn.Embedding(4, 2, sparse=True)  # whose gradients are not saved
    with Checkpointer(run, model, torch.optim.SGD(model.parameters()), keep_last=1) as checkpoints:
        checkpoints.save(1)
        model(torch.tensor([1])).sum().backward()
        checkpoints.save(2)
        checkpoints.save(3)
        with pytest.raises(CheckpointError, match="could not be saved .step= can name an earlier"):
            checkpoints.restore()
    assert steps_of(run) == [1, 3]


@pytest.mark.filterwarnings("ignore:.*number of ranks has changed")
def test_gradients_that_differ_by_rank_are_refused_at_another_world_size(run):
    def open_run():
        model = nn.Linear(4, 2, bias=False)
        nn.init.ones_(model.weight)
        return model, Checkpointer(run, model, torch.optim.SGD(model.parameters()))

    def save(rank):
        model, checkpoints = open_run()
        with checkpoints:
            model(batch(1, rank)).sum().backward()
            checkpoints.save(1)

    assert on_threads(2, save) == [None, None]
    model, checkpoints = open_run()
    with checkpoints:
        with pytest.raises(CheckpointError, match=r"accumulation.*skip=\['gradients'\]"):
            checkpoints.restore()
        assert checkpoints.restore(skip=["gradients"]) == 1 and model.weight.grad is None


def train_sharded(run, engine, last, call):
    """The weights, or the refusal."""
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    if engine == "zero2":
        import deepspeed

        config = {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": EVERY}
        config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 64}
        model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    elif engine == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif engine == "fsdp1":
        from torch.distributed.fsdp import FullyShardedDataParallel

        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
    else:
        from torch.distributed.fsdp import fully_shard

        optimizer = torch.optim.Adam(fully_shard(model).parameters(), 0.1)
    given = None if engine == "zero2" else optimizer
    with Checkpointer(run, model, given, save_every=3) as checkpoints:
        try:
            done = checkpoints.restore()
        except CheckpointError as refusal:
            return str(refusal)
        for index in range(done + 1, last + 1):
            is_step = index % EVERY == 0
            if engine == "fsdp2 without sync":
                model.set_requires_gradient_sync(is_step)
            with model.no_sync() if engine == "ddp" and not is_step else nullcontext():
                loss = model(batch(index, dist.get_rank())).square().sum()
                model.backward(loss) if engine == "zero2" else loss.backward()
            if engine == "zero2":
                model.step()
            elif is_step:
                optimizer.step()
                optimizer.zero_grad()
            getattr(checkpoints, call)(index)
    with torch.no_grad():
        return model(batch(0))


def interrupt(folder, engine):
    results = {"unbroken": train_sharded(folder / "unbroken", engine, 8, "maybe_save")}
    for call in ("maybe_save", "save"):
        train_sharded(folder / call, engine, 6, call)
        results[call] = train_sharded(folder / call, engine, 8, call)
    return results


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2", "fsdp2 without sync", "zero2"])
def test_on_several_ranks_the_resume_is_exact_or_refused(on_ranks, tmp_path, engine):
    results, _ = on_ranks(2, interrupt, tmp_path, engine)
    assert_same(results["maybe_save"], results["unbroken"])
    if engine in ("ddp", "fsdp2"):
        assert_same(results["save"], results["unbroken"])
    else:
        assert "gradients that could not be saved" in results["save"]
