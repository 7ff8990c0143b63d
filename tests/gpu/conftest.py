"""These tests use real GPUs if torch was built for them, and else those of `simulated_gpu`."""

import gc

import pytest
import simulated_gpu


@pytest.fixture
def simulator():
    if not simulated_gpu.is_installed():
        pytest.skip("only the simulated GPU has counters and faults")
    return simulated_gpu


@pytest.fixture(autouse=True)
def fresh_gpus(request):
    """Each test starts on GPU 0, with no queued work and no trace of a CUDA graph."""
    import torch  # pytest reads this file before the simulated GPU is installed

    if (mark := request.node.get_closest_marker("gpus")) and mark.args[
        0
    ] > torch.cuda.device_count():
        pytest.skip(f"this needs {mark.args[0]} GPUs")
    yield
    for device in filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())):
        torch.cuda.synchronize(device)
    torch.cuda.set_device(0)
    if torch.cuda.graph.default_capture_stream is not None:
        torch.cuda.graph.default_capture_stream = None
        gc.collect()
        torch.cuda.empty_cache()


def pytest_collection_modifyitems(items):
    for item in items:
        if "nccl" in item.name and simulated_gpu.is_installed():
            item.add_marker(pytest.mark.skip(reason="NCCL needs a real GPU"))
