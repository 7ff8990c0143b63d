"""The simulated GPU keeps the rules of CUDA that the other tests rely on."""

import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.usefixtures("simulator")


def settled(value):
    tensor = torch.full((4,), float(value), device="cuda")
    torch.cuda.synchronize()
    return tensor


def test_training_gives_the_cpu_s_numbers():
    torch.manual_seed(0)
    layers = nn.Embedding(9, 8), nn.Conv1d(5, 5, 1), nn.BatchNorm1d(5), nn.LayerNorm(8), nn.GELU()
    model, tokens, losses = nn.Sequential(*layers), torch.randint(8, (3, 5)), {}
    for device in ("cpu", "cuda:2"):
        own, inputs = copy.deepcopy(model).to(device), tokens.to(device)
        optimizer = torch.optim.SGD(own.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            loss = nn.functional.cross_entropy(own(inputs).flatten(0, 1), inputs.flatten() % 7)
            loss.backward()
            optimizer.step()
        losses[device] = loss.item()
    assert losses["cuda:2"] == pytest.approx(losses["cpu"], rel=1e-6)


@pytest.mark.parametrize("waits", [False, True])
def test_a_side_stream_sees_new_values_only_if_it_waits(waits):
    tensor, side = settled(1), torch.cuda.Stream()
    tensor.add_(1)
    assert (tensor * 2).is_cuda  # a kernel with a result does not hurry the stream
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert tensor.sum().item() == (8 if waits else 4)


def test_a_copy_to_pinned_memory_arrives_with_its_event_and_no_sooner():
    tensor, first, second = settled(1), *(torch.zeros(4, pin_memory=True) for _ in range(2))
    first.copy_(tensor, non_blocking=True)
    (event := torch.cuda.Event()).record()
    second.copy_(tensor, non_blocking=True)
    assert not first.any()
    event.synchronize()
    assert event.query() and first.all() and not second.any()
    assert [torch.cuda.current_stream().query() for _ in range(2)] == [False, True]


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_copy_from_pinned_memory_reads_it_late(is_pinned):
    host = torch.ones(4, pin_memory=is_pinned)
    tensor = host.to("cuda", non_blocking=True)
    host.fill_(2)
    assert tensor[0].item() == (2 if is_pinned else 1)


def test_devices_do_not_mix():
    tensor = settled(1)
    for other in (tensor.cpu(), tensor.to("cuda:1")):
        assert other.tolist() == [1] * 4
        with pytest.raises(RuntimeError, match="same device"):
            tensor + other
    with pytest.raises(TypeError):
        tensor.numpy()
    assert torch.empty(4, device="cuda").isnan().all()


def test_each_device_has_a_generator_that_moves_at_the_launch():
    torch.manual_seed(1)
    host, states = torch.get_rng_state(), torch.cuda.get_rng_state_all()
    first = nn.functional.dropout(torch.ones(64, device="cuda:3"))
    moved = [not a.equal(b) for a, b in zip(states, torch.cuda.get_rng_state_all(), strict=True)]
    assert moved == [index == 3 for index in range(8)]
    second = nn.functional.dropout(torch.ones_like(first))
    torch.cuda.set_rng_state(states[3], 3)
    assert nn.functional.dropout(torch.ones_like(first)).equal(first) and not first.equal(second)
    assert torch.get_rng_state().equal(host)


def test_contexts_open_as_on_cuda_12(simulator):
    with simulator.watch() as seen:
        torch.ones(4, device="cuda:3", requires_grad=True).sum().backward()
        with torch.cuda.device(3), torch.cuda.stream(side := torch.cuda.Stream()):
            assert torch.accelerator.current_stream() == side
            assert ThreadPoolExecutor().submit(torch.cuda.current_device).result() == 0
        assert seen.contexts == {3}
        with torch.cuda.stream(side):
            assert torch.cuda.current_device() == 3
    assert seen.contexts == {0, 3}


def test_the_counters(simulator):
    tensor, pinned = settled(1), torch.empty(4, pin_memory=True)
    with simulator.watch() as seen:
        pinned.copy_(tensor + tensor, non_blocking=True)
        assert not seen.waits and (seen.read, seen.written) == (48, 16)
        tensor.copy_(torch.ones(4))
        tensor[0].item()
        torch.accelerator.synchronize()
        torch.cuda.current_stream().synchronize()
    assert seen.waits == {"copy": 1, "value": 1, "device": 1, "stream": 1}
    assert seen.kernels["aten::add"] == 1
    assert seen.copied == {"to host, pinned": 16, "to device, blocking": 16}


def test_pinning_can_fail_and_be_held_up(simulator):
    memory, runtime = torch.zeros(64, dtype=torch.uint8), torch.cuda.cudart()
    arguments = memory.data_ptr(), 64, 0
    with simulator.pinning_fails():
        assert runtime.cudaGetErrorString(runtime.cudaHostRegister(*arguments)) == "out of memory"
        with pytest.raises(RuntimeError, match="out of memory"):
            memory.pin_memory()
    thread = threading.Thread(target=runtime.cudaHostRegister, args=arguments)
    with simulator.watch() as seen, simulator.pinning_held() as begun:
        thread.start()
        assert begun.wait(30) and not memory.is_pinned()
    thread.join()
    assert memory.is_pinned() and [(each.size, each.thread) for each in seen.pinnings] == [
        (64, thread)
    ]
    assert runtime.cudaHostUnregister(memory.data_ptr()) == 0 and not memory.is_pinned()


def test_a_graph_runs_only_when_it_is_replayed():
    tensor, graph = settled(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        tensor.add_(1)
    assert tensor[0].item() == 0 and not torch.cuda.is_current_stream_capturing()
    graph.replay()
    graph.replay()
    assert tensor[0].item() == 2
    assert any(any(each["segment_pool_id"]) for each in torch.cuda.memory_snapshot())


def test_tensors_can_be_copied_and_pickled():
    tensor, file = torch.arange(6, device="cuda:1")[2:], io.BytesIO()
    torch.save(tensor, file)
    for other in (copy.deepcopy(tensor), torch.load(io.BytesIO(file.getvalue()))):
        assert other.device == tensor.device and other.tolist() == [2, 3, 4, 5]
