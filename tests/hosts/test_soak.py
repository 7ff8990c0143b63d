"""No process of ours grows, however long a job runs."""

import os
import time

import psutil
import pytest
import torch.distributed as dist
from helpers import eventually, fill, filled
from recovering import our_actors

import orchestrator
from orchestrator.util.threads import spawn

pytestmark = pytest.mark.release

WARM = 6_000  # until then, malloc's pools of free memory grow in the coordinator
STEPS = WARM + int(os.environ.get("SOAK_STEPS", 8_000))
MOST_GROWTH = {"MiB": 10, "open files": 8, "threads": 8}


def train(folder):
    model = filled(0)
    with orchestrator.Checkpointer(folder / "run", model, keep_last=2) as checkpoints:
        for step in range(1, STEPS + 1):
            fill(model, step)
            (checkpoints.snapshot if step % 2 else checkpoints.save)(step)
            if step in (WARM, STEPS):
                checkpoints.wait()
                dist.barrier()
                (folder / f"at-{step}").touch()
                eventually((folder / f"seen-{step}").exists)


def measure(folder, step, job):
    eventually(lambda: job.done() or (folder / f"at-{step}").exists(), STEPS)
    assert not job.done(), job.result()
    time.sleep(2)  # for the last call's threads to end
    sizes = {
        (kind, each.pid): (each.memory_info().rss / 2**20, each.num_fds(), each.num_threads())
        for kind, processes in (our_actors() | {"Driver": [psutil.Process()]}).items()
        for each in processes
    }
    (folder / f"seen-{step}").touch()
    return sizes


@pytest.mark.timeout(300 + STEPS)
def test_no_process_grows_with_saves_and_snapshots(nodes, tmp_path):
    nodes.add_several(2)
    job = spawn(lambda: orchestrator.launch(train, tmp_path, ranks=2, max_restarts=1, standby=True))
    before, after = measure(tmp_path, WARM, job), measure(tmp_path, STEPS, job)
    job.result(60)
    assert before.keys() == after.keys()
    assert {kind for kind, _ in after} == {"Driver", "Coordinator", "Rank", "Standby", "NodeAgent"}
    growth = {
        (*process, what): round(now - then, 1)
        for process in after
        for what, then, now in zip(MOST_GROWTH, before[process], after[process], strict=True)
    }
    print(*(f"{key}: {grown}" for key, grown in growth.items()), sep="\n")
    assert not {key: grown for key, grown in growth.items() if grown > MOST_GROWTH[key[2]]}
