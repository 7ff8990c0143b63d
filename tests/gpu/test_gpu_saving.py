"""Saves from a real GPU, with no Ray. TEST_DEVICE=cpu checks the tests' own logic without one."""

import os
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, exported, on_threads, value_of
from torch import nn

from orchestrator import Checkpointer, CheckpointError, read
from orchestrator.save import copying
from orchestrator.tensors import devices

DEVICE = os.environ.get("TEST_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"
pytestmark = pytest.mark.skipif(ON_GPU and not torch.cuda.is_available(), reason="no GPU")


def build(seed, **options):
    torch.manual_seed(seed)
    layers = (nn.Linear(512, 512), nn.BatchNorm1d(512), nn.Dropout(), nn.Linear(512, 512))
    model = nn.Sequential(*layers).to(DEVICE)
    return model, torch.optim.AdamW(model.parameters(), **options)


def steps(model, optimizer, count):
    losses = []
    for _ in range(count):
        loss = model(torch.randn(8, 512, device=DEVICE)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"memory_budget": 1}], ids=str)
def test_neither_saving_nor_resuming_changes_a_loss(run, options, fused):
    unbroken = steps(*build(1, fused=fused), 6)
    saving = build(1, fused=fused)
    with Checkpointer(run, *saving, **options) as checkpoints:
        before = steps(*saving, 3)
        checkpoints.save(3)
        assert before + steps(*saving, 3) == unbroken
    resumed = build(2, fused=fused)
    with Checkpointer(run, *resumed) as checkpoints:
        checkpoints.restore()
    assert steps(*resumed, 3) == unbroken[3:]


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_snapshot_follows_queued_work_and_precedes_the_next_step(run, overlap, own_stream):
    model = nn.ParameterList([torch.zeros(1 << 25, device=DEVICE)])
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model[0].grad = torch.full_like(model[0], -1)
    torch.get_device_module(DEVICE).synchronize()
    stream = torch.cuda.stream(torch.cuda.Stream()) if ON_GPU and own_stream else nullcontext()
    with stream, Checkpointer(run, model, optimizer, overlap=overlap) as checkpoints:
        for step in (1, 2, 3):
            if ON_GPU:
                torch.cuda._sleep(10**9)  # the step below is still queued at the call
            optimizer.step()
            checkpoints.save(step)
        optimizer.step()
        for step in (1, 2, 3):
            checkpoints.restore(step=step)
            assert value_of(model.parameters()) == step


def test_the_snapshot_is_pinned_and_reused(run):
    with Checkpointer(run, *build(1)) as checkpoints:
        buffers = []
        for step in (1, 2):
            checkpoints.save(step)
            buffers.append(checkpoints._saver.workspace.buffers._buffers[0].host)
    assert buffers[0] is buffers[1]
    assert buffers[0].bytes.is_pinned() == ON_GPU


def test_replicas_are_compared_on_the_device(run):
    models = [build(1)[0], build(1)[0]]

    def save(rank):
        with Checkpointer(run, models[rank]) as checkpoints:
            checkpoints.save(1)

    assert on_threads(2, save) == [None, None]
    models[1][0].weight.data[[0, 1]] = models[1][0].weight.data[[1, 0]]
    for error in on_threads(2, save):
        assert isinstance(error, CheckpointError) and "'model/0.weight'" in str(error)


def test_fsdp2_over_nccl_resumes_on_the_cpu(run, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    backend = "cpu:gloo,cuda:nccl" if ON_GPU else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(build(1)[0], mesh=init_device_mesh(DEVICE, (1,)))
        optimizer = torch.optim.AdamW(model.parameters())
        with Checkpointer(run, model, optimizer) as checkpoints:
            steps(model, optimizer, 2)
            checkpoints.save(2, export=tmp_path / "out")
        whole = {
            n: t.full_tensor() if hasattr(t, "placements") else t
            for n, t in model.state_dict().items()
        }
    finally:
        dist.destroy_process_group()
    weights, on_cpu = {name: tensor.cpu() for name, tensor in whole.items()}, build(2)[0].cpu()
    with Checkpointer(run, on_cpu, torch.optim.AdamW(on_cpu.parameters())) as checkpoints:
        assert checkpoints.restore() == 2
    assert_same(dict(on_cpu.state_dict()), weights)
    assert_same(exported(tmp_path / "out"), weights)


@pytest.fixture
def hashed_on_device():
    """Without a GPU, the same operations run on the CPU."""
    with (
        patch.object(devices, "is_on_device", lambda tensor: True),
        patch.object(copying, "is_on_device", lambda tensor: True),
    ):
        yield


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8], ids=str)
def test_the_hash_on_the_device_sees_changes_that_sums_miss(hashed_on_device, dtype):
    torch.manual_seed(0)
    weight = (10 * torch.randn(1024, 1024, device=DEVICE)).to(dtype)
    one_bit, crossed = weight.clone(), weight.clone()
    one_bit.view(torch.uint8)[-1, -1] ^= 0x80
    crossed.view(torch.uint8)[:2, :32:16] += torch.tensor([[1, 255], [255, 1]]).to(
        DEVICE, torch.uint8
    )
    changed = [-weight, 2 * weight, weight.flip(0), weight.flip(1), weight.T, one_bit, crossed]
    assert len({devices.fingerprint(each) for each in (weight, *changed)}) == len(changed) + 1
    odd = weight.view(-1)[1:40_000]
    assert devices.fingerprint(odd) == devices.fingerprint(odd.clone())


@pytest.mark.parametrize("overlap", [False, True])
def test_a_frozen_weight_crosses_the_bus_only_when_it_has_changed(hashed_on_device, run, overlap):
    model, optimizer = build(1)
    frozen, moved, expected = model[0].weight.requires_grad_(False), [], {}
    with (
        patch.object(copying, "copy_to_host", wraps=devices.copy_to_host) as copy,
        Checkpointer(run, model, optimizer, overlap=overlap) as checkpoints,
    ):
        for step in range(1, 6):
            steps(model, optimizer, 1)
            if step in (3, 4):
                frozen.data.neg_()
            copy.reset_mock()
            checkpoints.save(step).wait()
            moved.append(any(c.args[1].data_ptr() == frozen.data_ptr() for c in copy.mock_calls))
            expected[step] = {name: t.clone() for name, t in model.state_dict().items()}
        for step, weights in expected.items():
            checkpoints.restore(step=step)
            assert_same(dict(model.state_dict()), weights)
    assert moved == [True, False, True, True, False]


def test_a_frozen_weight_that_changes_between_hash_and_copy_fails_one_save(hashed_on_device, run):
    model, optimizer = build(1)
    frozen, copy = model[0].weight.requires_grad_(False), devices.copy_to_host

    def change_first(host, live):
        if live.data_ptr() == frozen.data_ptr():
            frozen.data.neg_()
        copy(host, live)

    with Checkpointer(run, model, optimizer, overlap=True) as checkpoints:
        checkpoints.save(1)
        steps(model, optimizer, 1)
        frozen.data.mul_(2)
        with patch.object(copying, "copy_to_host", change_first):
            with pytest.raises(CheckpointError, match="'model/0.weight' changed"):
                checkpoints.save(2).wait()
        frozen.data.neg_()
        checkpoints.save(3)
    assert torch.equal(read(run)["0.weight"], frozen.cpu())


@pytest.mark.skipif(not ON_GPU, reason="CUDA graphs need a GPU")
def test_overlap_saves_the_weights_before_a_replayed_step(run):
    model = nn.ParameterList([torch.zeros(1 << 26, device=DEVICE)])
    optimizer, graph = torch.optim.SGD(model.parameters(), lr=1), torch.cuda.CUDAGraph()
    model[0].grad = torch.full_like(model[0], -1)
    with torch.cuda.graph(graph):
        optimizer.step()
    with Checkpointer(run, model, optimizer, overlap=True) as checkpoints:
        for step in (1, 2, 3):
            (optimizer.step if step == 2 else graph.replay)()  # as for an epoch's short last batch
            checkpoints.save(step)
        graph.replay()
        for step in (1, 2, 3):
            checkpoints.restore(step=step)
            assert value_of(model.parameters()) == step
