"""Saves from a GPU, with no Ray."""

import gc
import threading
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, exported, filled, on_threads, value_of
from torch import nn

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning, read
from orchestrator.save import copying


def build(seed, **options):
    torch.manual_seed(seed)
    layers = (nn.Linear(512, 512), nn.BatchNorm1d(512), nn.Dropout(), nn.Linear(512, 512))
    model = nn.Sequential(*layers).cuda()
    return model, torch.optim.AdamW(model.parameters(), **options)


def steps(model, optimizer, count):
    losses = []
    for _ in range(count):
        loss = model(torch.randn(8, 512, device="cuda")).square().mean()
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
    model = nn.ParameterList([torch.zeros(1 << 23, device="cuda")])
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model[0].grad = torch.full_like(model[0], -1)
    torch.cuda.synchronize()
    stream = torch.cuda.stream(torch.cuda.Stream()) if own_stream else nullcontext()
    with stream, Checkpointer(run, model, optimizer, overlap=overlap) as checkpoints:
        for step in (1, 2, 3):
            torch.cuda._sleep(10**9)  # the step below is still queued at the call
            optimizer.step()
            checkpoints.save(step)
        optimizer.step()
        for step in (1, 2, 3):
            checkpoints.restore(step=step)
            assert value_of(model.parameters()) == step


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

    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(build(1)[0], mesh=init_device_mesh("cuda", (1,)))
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


@pytest.mark.gpus(4)
@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"memory_budget": 1}], ids=str)
def test_a_model_may_span_gpus_and_move_after_opening(run, options):
    model = nn.ParameterList([torch.zeros(1 << 16), torch.zeros(1 << 16)])
    with Checkpointer(run, model, **options) as checkpoints:
        for parameter, gpu in zip(model, ("cuda:2", "cuda:3"), strict=True):
            parameter.data = parameter.data.to(gpu).add_(5)
        checkpoints.save(1)
    assert value_of(read(run).values()) == 5


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"memory_budget": 1}], ids=str)
def test_no_context_is_opened_on_another_gpu(run, simulator, options):
    def train(rank):
        model = nn.Sequential(nn.Linear(256, 256).requires_grad_(False), nn.BatchNorm1d(256))
        optimizer = torch.optim.AdamW(filled_like(model).to("cuda:3").parameters())
        with Checkpointer(run, model, optimizer, **options) as checkpoints:
            for step in (1, 2):
                step_with_ones(optimizer)
                checkpoints.save(step)

    gc.collect()
    with simulator.watch() as seen:
        assert on_threads(2, train) == [None, None]
        gc.collect()  # which unpins
    assert seen.contexts == {3}


def filled_like(model):
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    return model


def step_with_ones(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
    optimizer.step()


def test_frozen_weights_that_move_to_a_gpu_are_still_left_out(run):
    model = nn.Sequential(nn.Linear(512, 512).requires_grad_(False), nn.Linear(2, 2))
    with Checkpointer(run, model, save_frozen=False) as checkpoints:
        model.cuda()
        unchanged = checkpoints.save(1).wait()
        model[0].weight.data[5, 5] += 1
        changed = checkpoints.save(2).wait()
    assert [any(Path(each).glob("*-frozen.*")) for each in (unchanged, changed)] == [False, True]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_frozen_weight_crosses_the_bus_only_when_it_has_changed(run, simulator, overlap):
    model = nn.ParameterList([torch.randn(1024, 1024), torch.ones(4)]).cuda()
    frozen, moved, expected = model[0].requires_grad_(False), [], {}
    optimizer = torch.optim.AdamW(model.parameters())
    with Checkpointer(run, model, optimizer, overlap=overlap) as checkpoints:
        for step in range(1, 6):
            step_with_ones(optimizer)
            if step in (3, 4):
                frozen.data.neg_()
            with simulator.watch() as seen:
                folder = checkpoints.save(step).wait()
            moved.append(seen.copied.total() >= frozen.nbytes)
            expected[folder] = {
                name: t.to("cpu", copy=True) for name, t in model.state_dict().items()
            }
    for folder, weights in expected.items():
        assert_same(dict(read(folder)), weights)
    assert moved == [True, False, True, True, False]


def test_a_frozen_weight_that_changes_between_hash_and_copy_fails_one_save(run):
    model, optimizer = build(1)
    frozen, copy = model[0].weight.requires_grad_(False), copying.copy_to_host

    def change_first(host, live):
        if live.data_ptr() == frozen.data_ptr():
            frozen.data[1, 1].neg_()  # which no sample sees
        copy(host, live)

    with Checkpointer(run, model, optimizer, overlap=True) as checkpoints:
        checkpoints.save(1)
        steps(model, optimizer, 1)
        frozen.data.mul_(2)
        with patch.object(copying, "copy_to_host", change_first):  # only to time the change
            with pytest.raises(CheckpointError, match="'model/0.weight' changed"):
                checkpoints.save(2).wait()
        frozen.data[1, 1].neg_()
        checkpoints.save(3)
    assert torch.equal(read(run)["0.weight"], frozen.cpu())


def copies_in_the_background(simulator, checkpoints):
    with simulator.watch() as seen:
        checkpoints.save(9).wait()
    return seen.copies != seen.on(threading.current_thread()).copies


@pytest.mark.parametrize(
    ("since_opening", "is_overlapped"),
    [("a step", True), ("no step", False), ("a capture", False), ("capturable", False)],
)
def test_overlap_needs_a_step_that_runs_its_hooks(run, simulator, since_opening, is_overlapped):
    optimizer = torch.optim.SGD((model := filled(1).cuda()).parameters())
    with Checkpointer(run, model, optimizer, overlap=True) as checkpoints:
        if since_opening != "no step":
            optimizer.step()
        if since_opening == "a capture":
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                optimizer.step()
        optimizer.param_groups[0]["capturable"] = since_opening == "capturable"
        assert copies_in_the_background(simulator, checkpoints) == is_overlapped


def test_overlap_works_with_an_allocator_that_lists_no_pools(run, simulator):
    optimizer = torch.optim.SGD((model := filled(1).cuda()).parameters())
    refusal = RuntimeError("Calling snapshot with backend:cudaMallocAsync is not meaningful")
    with (
        patch.object(torch.cuda, "memory_snapshot", side_effect=refusal),
        Checkpointer(run, model, optimizer, overlap=True) as checkpoints,
    ):
        optimizer.step()
        assert copies_in_the_background(simulator, checkpoints)


@pytest.mark.parametrize("is_older", [True, False])
def test_a_graph_that_is_older_than_the_checkpointer_could_hold_the_step(run, simulator, is_older):
    def capture_the_forward_pass():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            pass

    optimizer = torch.optim.SGD((model := filled(1).cuda()).parameters())
    if is_older:
        capture_the_forward_pass()
    with (
        pytest.warns(CheckpointWarning, match="older CUDA graph") if is_older else nullcontext(),
        Checkpointer(run, model, optimizer, overlap=True) as checkpoints,
    ):
        capture_the_forward_pass()
        optimizer.step()
        assert copies_in_the_background(simulator, checkpoints) != is_older


@pytest.mark.filterwarnings("ignore:overlap=True has no effect")
def test_overlap_saves_the_weights_before_a_replayed_step(run):
    model = nn.ParameterList([torch.zeros(1 << 24, device="cuda")])
    optimizer, graph = torch.optim.SGD(model.parameters(), lr=1), torch.cuda.CUDAGraph()
    model[0].grad = torch.full_like(model[0], -1)
    with torch.cuda.graph(graph):
        optimizer.step()
    with Checkpointer(run, model, optimizer, overlap=True) as checkpoints:
        for step in (1, 2, 3):
            (optimizer.step if step == 2 else graph.replay)()  # as for an epoch's short last batch
            checkpoints.save(step)
        graph.replay()
    assert [value_of(read(each).values()) for each in sorted(run.glob("step-*"))] == [1, 2, 3]


def test_a_save_that_overtakes_the_pinning_keeps_its_values(run):
    model = nn.ParameterList([torch.ones(1, device="cuda"), torch.full((1 << 25,), 1.1)])
    with Checkpointer(run, model) as checkpoints:
        model.cpu()  # so that the save has no reason to wait
        checkpoints.save(1)
    assert read(run)["1"].equal(model[1])


@pytest.mark.parametrize("overlap", [False, True])
def test_a_first_save_in_inference_mode_does_not_spoil_the_next(run, overlap):
    model, optimizer = build(1)
    with Checkpointer(run, model, optimizer, overlap=overlap) as checkpoints:
        steps(model, optimizer, 1)
        with torch.inference_mode():
            checkpoints.save(1).wait()
        model[0].bias.data.fill_(7)
        checkpoints.save(2)
    assert value_of([read(run)["0.bias"]]) == 7


@pytest.mark.parametrize("move", [nn.Module.cpu, nn.Module.half])
def test_a_model_may_be_moved_or_cast_during_an_overlapped_copy(run, move):
    (model, optimizer), copy, moved = build(1), copying.copy_to_host, threading.Event()

    def copy_late(host, live):
        assert threading.current_thread() is threading.main_thread() or moved.wait(60)
        copy(host, live)

    with Checkpointer(run, model, optimizer, overlap=True) as checkpoints:
        steps(model, optimizer, 1)
        expected = {name: each.cpu() for name, each in model.state_dict().items()}
        with patch.object(copying, "copy_to_host", copy_late):  # only to time the move
            handle = checkpoints.save(1)
            move(model)
            moved.set()
            handle.wait()
    assert_same(dict(read(run)), expected)


def test_published_weights_are_those_at_the_call(run, tmp_path):
    model, optimizer = build(1, lr=1)  # so that no version is a patch, which would need zstandard
    with Checkpointer(run, model, optimizer) as checkpoints:
        for step in range(3):
            steps(model, optimizer, 1)
            handle = checkpoints.publish(step, tmp_path / "published", dtype="bf16")
            expected = model[0].weight.detach().bfloat16().cpu()
            steps(model, optimizer, 1)
            assert torch.equal(read(handle.wait())["0.weight"], expected)
