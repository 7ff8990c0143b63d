"""What a save does when a GPU's fast paths are closed, with CUDA's answers made up."""

import threading
from contextlib import nullcontext
from functools import partial
from unittest.mock import MagicMock, patch

import pytest
import torch
from helpers import filled, restored_value

from orchestrator import Checkpointer, CheckpointWarning
from orchestrator.save import copying, overlap
from orchestrator.tensors import devices


def copy_and_note(threads, target, source):
    threads.add(threading.get_ident())
    devices.copy_to_host(target, source)


def test_memory_that_cannot_be_pinned_is_used_as_it_is(run):
    runtime, threads = MagicMock(), []
    runtime.cudaHostRegister = lambda *_: threads.append(threading.get_ident()) or 2
    runtime.cudaGetErrorString.return_value = "out of memory"
    with (
        patch.object(devices, "current_gpu", return_value=torch.device("cuda", 0)),
        patch.multiple(torch.cuda, cudart=lambda: runtime, set_device=MagicMock()),
        pytest.warns(CheckpointWarning, match="could not be pinned .out of memory"),
        Checkpointer(run, filled(3)) as checkpoints,
    ):
        checkpoints.save(3)
    assert restored_value(run) == (3, 3) and not runtime.cudaHostUnregister.called
    assert len(threads) == 1 and threads != [threading.get_ident()]


@pytest.mark.parametrize(
    ("between_saves", "is_overlapped"),
    [("a step", True), ("a replay", False), ("a capture", False), ("capturable", False)],
)
def test_overlap_needs_a_step_that_runs_its_hooks(run, between_saves, is_overlapped):
    model, copiers = filled(1), set()
    optimizer = torch.optim.SGD(model.parameters())
    with (
        patch.object(overlap, "_is_on_gpu", return_value=True),
        patch.object(copying, "copy_to_host", partial(copy_and_note, copiers)),
        Checkpointer(run, model, optimizer, overlap=True) as checkpoints,
    ):
        checkpoints.save(1).wait()
        assert copiers == {threading.get_ident()}
        if between_saves != "a replay":
            optimizer.step()
        if between_saves == "a capture":
            with patch.object(overlap, "is_capturing", return_value=True):
                optimizer.step()
        optimizer.param_groups[0]["capturable"] = between_saves == "capturable"
        checkpoints.save(2).wait()
    assert (len(copiers) > 1) == is_overlapped


@pytest.mark.parametrize("is_older", [True, False])
def test_a_graph_that_is_older_than_the_checkpointer_could_hold_the_step(run, is_older):
    model, copiers = filled(1), set()
    optimizer = torch.optim.SGD(model.parameters())
    with (
        pytest.warns(CheckpointWarning, match="older CUDA graph") if is_older else nullcontext(),
        patch.object(torch.cuda.graph, "default_capture_stream", object() if is_older else None),
        patch.object(overlap, "_is_on_gpu", return_value=True),
        patch.object(copying, "copy_to_host", partial(copy_and_note, copiers)),
        Checkpointer(run, model, optimizer, overlap=True) as checkpoints,
    ):
        torch.cuda.graph.default_capture_stream = object()  # for the forward pass, say
        optimizer.step()
        checkpoints.save(1).wait()
    assert (copiers == {threading.get_ident()}) == is_older
