"""Checkpointers in Ray actors that the user has started, and has put into groups."""

from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import ray
import torch.distributed as dist
from helpers import fill, filled, free_port, steps_of, value_of
from torch.distributed.fsdp import fully_shard

import orchestrator
from orchestrator import Checkpointer, CheckpointError
from orchestrator.actors import cluster

pytestmark = pytest.mark.slow

PATIENCE = timedelta(minutes=2)


@ray.remote(num_cpus=0)
class Worker:
    def __init__(self, driver):
        driver.apply()  # so that it can import this file

    def call(self, function, *arguments):
        return function(*arguments)


@pytest.fixture(scope="module")
def workers(on_ranks):  # among the tests that leave an embedded Ray behind
    cluster.connect()
    actors = [Worker.remote(cluster.driver_context()) for _ in range(4)]
    yield actors
    for actor in actors:
        ray.kill(actor)


def in_a_new_group(address, rank, function, *arguments):
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2, timeout=PATIENCE)
    try:
        return function(*arguments)
    finally:
        dist.barrier()
        dist.destroy_process_group()


def start(pair, function, *arguments, address=None):
    address = address or f"tcp://127.0.0.1:{free_port()}"
    return [
        worker.call.remote(in_a_new_group, address, rank, function, *arguments)
        for rank, worker in enumerate(pair)
    ]


def save_two_runs(folder, value):
    models = [fully_shard(filled(value + index)) for index in (0, 1)]
    with Checkpointer(folder / "0", models[0]) as one, Checkpointer(folder / "1", models[1]) as two:
        for step in (1, 2, 3):
            one.save(step), two.save(step)


def test_groups_save_side_by_side_also_once_they_are_made_again(workers, tmp_path):
    a, b, c, d = workers
    for turn, pairs in enumerate([[(a, b), (c, d)], [(a, b), (d, c)]]):
        values, addresses = (100 * turn + 10, 100 * turn + 20), (None, f"file://{tmp_path}/g{turn}")
        calls = []
        for pair, value, address in zip(pairs, values, addresses, strict=True):
            calls += start(pair, save_two_runs, tmp_path / str(value), value, address=address)
        ray.get(calls)
        for value, index in ((value, index) for value in values for index in (0, 1)):
            run = tmp_path / str(value) / str(index)
            assert steps_of(run) == [1, 2, 3]
            assert value_of(orchestrator.read(run).values()) == value + index


def miss_one_and_save(run):
    if dist.get_rank() == 0:
        with pytest.raises(CheckpointError, match="rank 1 did not open"):
            Checkpointer(run, filled(1), timeout=0.5)
    dist.barrier()
    with Checkpointer(run, filled(2)) as checkpoints:
        checkpoints.save(2)


def test_a_checkpointer_that_one_rank_has_missed_spoils_no_later_one(workers, run):
    ray.get(start(workers[:2], miss_one_and_save, run))
    assert steps_of(run) == [2]


def test_a_group_may_include_the_driver(workers, tmp_path):
    address = f"file://{tmp_path}/store"
    theirs = start(workers[:1], save_two_runs, tmp_path, 5, address=address)
    in_a_new_group(address, 1, save_two_runs, tmp_path, 5)
    ray.get(theirs)
    assert value_of(orchestrator.read(tmp_path / "1").values()) == 6


def train_until_preempted(run):
    from ray.train.v2._internal.execution import context

    notices, model = SimpleNamespace(preemption_info=None), filled(0)
    own = SimpleNamespace(preemption_context=notices)
    with patch.object(context, "get_train_context", lambda: own):
        with pytest.raises(CheckpointError, match="stopped early"):
            with Checkpointer(run, model, report=False) as checkpoints:
                for step in range(1, 9):
                    notices.preemption_info = "soon" if step >= 3 else None
                    dist.barrier()
                    checkpoints.maybe_save(fill(model, step) and step)
                    if checkpoints.stopped:
                        break


def test_a_loop_that_returns_after_a_preemption_does_not_pass_for_finished(workers, run):
    ray.get(start(workers[:2], train_until_preempted, run))
    assert steps_of(run) == [3]
