"""`launch` and the ranks' surroundings."""

import logging
import os
import sys
import threading
import time
from unittest.mock import patch

import numpy as np
import pytest
import ray
import torch
import torch.distributed as dist
from helpers import eventually, filled
from recovering import coordinator_actor

import orchestrator
from orchestrator.actors import cluster


def surroundings():
    total = torch.ones(())
    dist.all_reduce(total)
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    is_main_thread = threading.current_thread() is threading.main_thread()
    return [os.environ[name] for name in names], total.item(), is_main_thread


def test_ranks_get_torchruns_variables_and_a_ready_group(on_ranks):
    assert on_ranks(2, surroundings) == [([rank, rank, "2", "2", "0"], 2, True) for rank in "01"]


def test_a_cluster_without_room_says_what_it_lacks():
    options = {"ranks": np.int64(2), "max_restarts": np.int32(1), "placement_timeout": "10min"}
    with pytest.raises(
        orchestrator.CheckpointError, match="2 ranks need 2 GPU, but the cluster has 0"
    ):
        orchestrator.launch(print, accelerator="gpu", **options)
    assert cluster.is_embedded()


@pytest.mark.parametrize(
    "options",
    [
        {"ranks": 0},
        {"ranks": (3, 2)},
        {"ranks": "1:2"},
        {"max_restarts": -1},
        {"max_restarts": True},
        {"accelerator": "npu"},
        {"placement_timeout": "soon"},
        {"placement_timeout": -1},
    ],
)
def test_bad_arguments(options):
    with pytest.raises(orchestrator.CheckpointError, match=next(iter(options))):
        orchestrator.launch(print, **options)


def test_the_first_cause_reaches_the_caller_while_another_rank_is_stuck(run):
    def train():
        with orchestrator.Checkpointer(run, filled(1)) as checkpoints:
            checkpoints.save(1)
            if dist.get_rank() == 1:
                raise ValueError("bad batch")
            time.sleep(600)

    with pytest.raises(ValueError, match="bad batch") as raised:
        orchestrator.launch(train, ranks=2)
    assert "on rank 1" in str(raised.value.__cause__)
    assert list(run.glob("*/manifest.json")), "the save in flight should have been drained"


def test_a_function_may_name_torchs_odd_modules(on_ranks):
    def uses_them():
        return torch.backends.cudnn.benchmark, torch.ops.aten.neg(torch.ones(())).item()

    assert on_ranks(2, uses_them) == [(False, -1)] * 2


def test_what_cannot_be_sent_to_the_ranks_is_refused_before_they_start():
    with pytest.raises(orchestrator.CheckpointError, match="cannot be sent.*lock"):
        orchestrator.launch(print, threading.Lock(), max_restarts=3)


def coordinator_has_torch(run):
    with orchestrator.Checkpointer(run, filled(1), keep_last=1) as checkpoints:
        checkpoints.save(1, export=run / "out")
        checkpoints.restore(), checkpoints.should_stop()
    ask = coordinator_actor().__ray_call__.remote
    return ray.get(ask(lambda _: "torch" in sys.modules))


def test_the_coordinator_never_spends_seconds_importing_torch(on_ranks, run):
    assert on_ranks(4, coordinator_has_torch, run) == [False] * 4


def logging_after_a_save(run):
    with orchestrator.Checkpointer(run, filled(1)) as checkpoints:
        checkpoints.save(1)
    log = logging.getLogger("orchestrator")
    return log.level, log.handlers, log.propagate


def test_the_jobs_log_shows_a_save_though_the_ranks_logging_is_untouched(on_ranks, run, capfd):
    assert on_ranks(4, logging_after_a_save, run) == [(logging.NOTSET, [], True)] * 4
    eventually(lambda: f" s, {run}/step-" in capfd.readouterr().out)


def open_in_a_group_of_one(run):
    with patch.object(dist, "get_world_size", return_value=1):
        with pytest.raises(orchestrator.CheckpointError, match="of 2 in its job.*of 1 in its"):
            orchestrator.Checkpointer(run, filled(1))


def test_a_group_that_is_not_the_whole_job_is_refused(on_ranks, run):
    on_ranks(2, open_in_a_group_of_one, run)


def test_a_second_group_is_explained_and_the_advice_works(tmp_path):
    def train():
        dist.destroy_process_group()
        dist.init_process_group("gloo")
        with orchestrator.Checkpointer(tmp_path / "run", torch.nn.ReLU()) as checkpoints:
            checkpoints.save(1)
        dist.init_process_group("gloo")

    with pytest.raises(ValueError, match="call torch.distributed.destroy_process_group"):
        orchestrator.launch(train, ranks=2)
    assert len(orchestrator.list_checkpoints(tmp_path / "run")) == 1


def test_ray_client_is_refused_with_the_next_step(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:10001")
    with pytest.raises(orchestrator.CheckpointError, match="Ray Client.*ray job submit"):
        orchestrator.launch(print)
