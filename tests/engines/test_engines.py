"""What is particular to an engine, or to several ranks."""

import json
import warnings
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, exported, filled, on_threads, value_of
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader
from training import Net, Setup, Training, deepspeed_config, import_deepspeed, train_and_save

from orchestrator import Checkpointer, CheckpointError
from orchestrator.storage.local import LocalPath


def roll_back_a_running_engine(setup, run):
    training = Training(setup, seed=1)
    with training.checkpointer(run) as checkpoints:
        training.steps(1, 2)
        with torch.no_grad():
            training.loss(9)  # leaves gathered weights behind in some engines
        checkpoints.save(2)
        expected = training.steps(3, 5)
        with torch.no_grad():
            training.loss(9)
        checkpoints.restore()
        counted = training.model.global_steps if training.is_deepspeed else 2
        return expected, training.steps(3, 5), counted


@pytest.mark.parametrize(
    "engine", ["zero0", "zero0+bf16", "zero2+bf16", "zero3+bf16", "fsdp1", "fsdp2"]
)
def test_an_engine_that_has_already_run_rolls_back_exactly(on_ranks, run, engine):
    for expected, again, counted in on_ranks(
        2, roll_back_a_running_engine, Setup(engine, dropout=0.2), run
    ):
        assert (again, counted) == (expected, 2)


def flat_fsdp1_round_trip(run):
    from torch.distributed.fsdp import FullyShardedDataParallel

    def build(seed):
        torch.manual_seed(seed)
        net = Net(0).requires_grad_()
        model = FullyShardedDataParallel(net, device_id=torch.device("cpu"))
        return model, torch.optim.Adam(model.parameters())

    def step(model, optimizer):
        optimizer.zero_grad()
        loss = model(torch.arange(5)[None], torch.arange(5)[None])["loss"]
        loss.backward()
        optimizer.step()
        return loss.item()

    first, second = build(1), build(2)
    step(*first)
    with Checkpointer(run, *first) as checkpoints:
        checkpoints.save(1)
    with Checkpointer(run, *second) as checkpoints:
        checkpoints.restore()
    return [[step(*training) for _ in range(2)] for training in (first, second)]


def test_fsdp1_without_original_parameters(on_ranks, run):
    for unbroken, resumed in on_ranks(2, flat_fsdp1_round_trip, run):
        assert resumed == unbroken


def save_a_strided_shard(run, out):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    model, mesh = nn.Module(), init_device_mesh("cpu", (2,))
    whole = torch.arange(24.0).view(2, 12)
    model.fused = nn.Parameter(distribute_tensor(whole, mesh, [_StridedShard(1, split_factor=3)]))
    with Checkpointer(run, model) as checkpoints:
        checkpoints.save(1, export=out)
        local = model.fused.to_local().detach().clone()
        model.fused.detach().zero_()
        checkpoints.restore()
    return torch.equal(model.fused.to_local(), local)


def test_a_shard_of_several_stripes(on_ranks, run, tmp_path):
    assert on_ranks(2, save_a_strided_shard, run, tmp_path / "out") == [True, True]
    assert_same(exported(tmp_path / "out"), {"fused": torch.arange(24.0).view(2, 12)})


def refusal(run, feature):
    deepspeed = import_deepspeed()
    model, config = filled(0), deepspeed_config("zero1")
    optimizer = torch.optim.Adam(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    if feature == "NVMe":  # a real one needs libaio and minutes of compiling
        engine._config.zero_config.offload_param = (
            deepspeed.runtime.zero.offload_config.DeepSpeedZeroOffloadParamConfig(device="nvme")
        )
    with pytest.raises(CheckpointError) as refused:
        Checkpointer(run, model if feature == "Pass the engine" else engine)
    return str(refused.value)


@pytest.mark.parametrize("feature", ["NVMe", "Pass the engine"])
def test_what_cannot_be_saved_rightly_is_refused_on_opening(on_ranks, run, feature):
    assert all(feature in message for message in on_ranks(2, refusal, run, feature))


def factored_state_into_flat_shards(run):
    training = Training(Setup("zero2", optimizer="adafactor"), seed=1)
    with training.checkpointer(run) as checkpoints, pytest.raises(CheckpointError) as refused:
        checkpoints.restore()
    return str(refused.value)


def test_optimizer_state_that_cannot_be_mapped_is_refused(on_ranks, run):
    train_and_save(Setup("plain", 1, optimizer="adafactor"), run)
    for message in on_ranks(2, factored_state_into_flat_shards, run):
        assert "'blocks.0.down.weight'" in message and "cannot be mapped" in message


def test_replicas_are_written_once_and_evenly(run):
    def save(rank):
        with Checkpointer(
            run, nn.Sequential(*(filled(1, layers=4) for _ in range(6)))
        ) as checkpoints:
            return Path(checkpoints.save(1).wait())

    folder, *_ = on_threads(3, save)
    catalog = json.loads((folder / "tensors.json").read_text())
    writers = [catalog["layouts"][row[-1]] for row in catalog["tensors"] if "weight" in row[0]]
    assert all(len(layout) == 1 for layout in writers)
    assert [sum(layout[0][0] == rank for layout in writers) for rank in range(3)] == [8, 8, 8]


def test_different_bytes_under_a_replicated_name_are_an_error_on_every_rank(run):
    def save(rank):
        model = nn.ModuleDict({"shared": filled(1), "own": filled(rank == 2)})
        with Checkpointer(run, model) as checkpoints:
            checkpoints.save(1)

    for error in on_threads(3, save):
        assert "'model/own.0.weight'" in str(error) and "differs from rank 2" in str(error)
    assert not list(run.glob("*/manifest.json"))


def test_ranks_may_hold_different_layers(run):
    def round_trip(rank):
        saved, loaded = (nn.ModuleDict({f"stage{rank}": filled(v)}) for v in (rank + 1, 0))
        with Checkpointer(run, saved) as checkpoints:
            checkpoints.save(1)
        with Checkpointer(run, loaded) as checkpoints:
            checkpoints.restore()
        return value_of(loaded.parameters())

    assert on_threads(2, round_trip) == [1, 2]


def with_a_loader(run, size, save, skip=()):
    training = Training(Setup("ddp", size), seed=int(save))
    loader = StatefulDataLoader(range(dist.get_rank(), 100, size))
    state = {"scheduler": training.scheduler, "data": loader}
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        Checkpointer(run, training.model, training.optimizer, state=state) as checkpoints,
    ):
        try:
            checkpoints.restore(skip=skip)
        except CheckpointError as error:
            return str(error)
        first = next(iter(loader)).item()
        if save:
            training.step(1)
            checkpoints.save(1)
    ours = [str(w.message) for w in caught if w.category.__name__ == "CheckpointWarning"]
    return first, training.scheduler.last_epoch, ours


def test_a_change_of_world_size_refuses_what_cannot_carry_over(on_ranks, run):
    on_ranks(2, with_a_loader, run, 2, save=True)
    assert on_ranks(2, with_a_loader, run, 2, save=False) == [(2, 1, []), (3, 1, [])]
    for refusal in on_ranks(3, with_a_loader, run, 3, save=False):
        assert "skip=['data']" in refusal and "scheduler" not in refusal
    results = on_ranks(3, with_a_loader, run, 3, save=False, skip="data")
    firsts, epochs, caught = zip(*results, strict=True)
    assert (firsts, epochs) == ((0, 1, 2), (1, 1, 1))
    ((warning,), *others) = caught
    assert "seeded anew" in warning and others == [[], []]


def bytes_read_of_a_large_weight(run, save):
    from torch.distributed.fsdp import fully_shard

    model, counts, read = fully_shard(nn.Linear(1024, 6000, bias=False)), [], LocalPath.read_into
    spy = patch.object(
        LocalPath, "read_into", lambda *call: counts.append(len(call[2])) or read(*call)
    )
    with Checkpointer(run, model) as checkpoints, spy, warnings.catch_warnings(action="ignore"):
        checkpoints.save(1) if save else checkpoints.restore()
    return sum(counts) / model.weight.to_local().nbytes


def test_each_rank_reads_only_what_it_needs(on_ranks, run):
    on_ranks(2, bytes_read_of_a_large_weight, run, save=True)
    assert all(
        1 <= share < 1.15 for share in on_ranks(3, bytes_read_of_a_large_weight, run, save=False)
    )
