"""Real SIGKILLs and SIGSTOPs at random moments. `make chaos` runs the long version."""

import json
import os
import random
import signal
import threading
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest
import ray
import torch
import torch.distributed as dist
import xxhash
from nodes import cluster_in

import orchestrator

pytestmark = pytest.mark.release

STRIKES = int(os.environ.get("CHAOS_STRIKES", 10))
TIMEOUT = 4
HANG_SECONDS = 120
# How often each kind comes, after once in this order. A pause is a SIGSTOP within the time-out.
KINDS = {
    "kill rank": 36,
    "pause rank": 30,
    "stop rank": 8,
    "kill coordinator": 12,
    "kill node": 7,
    "stop coordinator": 4,
    "stop node": 3,
}


class Run:
    def __init__(self, seed):
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(300, 300), torch.nn.Dropout(), torch.nn.Linear(300, 300)]
        layers[0].requires_grad_(False)  # large enough to be linked from save to save
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        torch.manual_seed(seed + dist.get_rank())

    def step(self):
        batch = torch.randn(4, 300)
        self.optimizer.zero_grad()
        (self.model(batch) - batch).square().mean().backward()
        self.optimizer.step()

    def digest(self):
        moments = [value for state in self.optimizer.state.values() for value in state.values()]
        tensors = [*self.model.parameters(), *moments, torch.get_rng_state()]
        return xxhash.xxh3_64_hexdigest(b"".join(t.detach().numpy().tobytes() for t in tensors))


def train(folder):
    def note(event, **facts):
        with (folder / f"rank-{dist.get_rank()}.log").open("a") as log:
            log.write(json.dumps({"event": event, **facts}) + "\n")

    run, step = Run(seed=1), 0
    options = {"keep_last": 1, "timeout": TIMEOUT}
    with orchestrator.Checkpointer(
        folder / "run", run.model, run.optimizer, **options
    ) as checkpoints:
        coordinator = checkpoints._session.link.coordinator.__ray_call__.remote(
            lambda _: os.getpid()
        )
        node = ray.get_runtime_context().get_node_id()
        note("opened", pid=os.getpid(), node=node, coordinator=ray.get(coordinator))
        step = checkpoints.restore()
        note("restored", step=step, digest=run.digest())
        while not checkpoints.should_stop():
            run.step()
            step += 1
            checkpoints.wait()
            note("committed", step=step - 1)
            checkpoints.save(step)
            if (folder / "enough").exists():
                signal.raise_signal(signal.SIGTERM)
    return step, run.digest()


def train_unbroken(wanted):
    run, digests = Run(seed=1), {}
    for step in range(max(wanted) + 1):
        if step in wanted:
            digests[step] = run.digest()
        run.step()
    return digests


def events(folder, rank, *kinds):
    log = folder / f"rank-{rank}.log"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] in kinds]


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


class Striker:
    def __init__(self, nodes, folder):
        self.nodes, self.folder, self.rng = nodes, folder, random.Random(0)
        self.counts, self.slowest, self.struck = Counter(), 0, set()

    def strike(self, kind):
        ranks = self.wait_for_ranks()
        time.sleep(self.rng.choice([0.03, 0.3, 1.5]) * self.rng.random())  # some land in a restore
        victim, (action, target) = self.rng.choice(ranks), kind.split()
        node = next(n for n in self.nodes.cluster.worker_nodes if n.node_id == victim["node"])
        pids = [victim["coordinator" if target == "coordinator" else "pid"]]
        if target == "node":
            raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
            pids = [process.pid for process in (raylet, *raylet.children(recursive=True))]
        self.send(pids, signal.SIGKILL if action == "kill" else signal.SIGSTOP)
        self.counts[kind] += 1
        if action == "pause":
            time.sleep(TIMEOUT / 4)
            self.send(pids, signal.SIGCONT)
            return
        self.struck |= {pid for rank in ranks for pid in (rank["pid"], rank["coordinator"])}
        self.wait_for_ranks()
        if target == "node":
            self.send(pids, signal.SIGKILL)
            self.nodes.remove(node)
            self.nodes.add()

    def send(self, pids, number):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def wait_for_ranks(self):
        started = time.monotonic()
        while (waited := time.monotonic() - started) < HANG_SECONDS:
            ranks = [event for rank in (0, 1) for event in events(self.folder, rank, "opened")[-1:]]
            pids = {rank["pid"] for rank in ranks}
            if len(pids - self.struck) == 2 and not any(map(is_gone, pids)):
                self.slowest = max(self.slowest, waited)
                return ranks
            time.sleep(0.1)
        raise AssertionError(f"the job hangs, after {self.counts}")


@pytest.mark.timeout(120 + 60 * STRIKES)
def test_a_job_that_is_struck_again_and_again_ends_as_an_unbroken_one(tmp_path):
    with cluster_in(tmp_path) as nodes:
        for _ in range(3):
            nodes.add()
        results, striker = [], Striker(nodes, tmp_path)
        job = threading.Thread(
            target=lambda: results.extend(
                orchestrator.launch(train, tmp_path, ranks=2, max_restarts=2 * STRIKES)
            ),
            daemon=True,
        )
        job.start()
        drawn = striker.rng.choices(list(KINDS), list(KINDS.values()), k=STRIKES)
        for kind in [*KINDS, *drawn][:STRIKES]:
            striker.strike(kind)
        (tmp_path / "enough").touch()
        job.join(HANG_SECONDS)
        assert len(results) == 2, "the job should have ended"
        loads = [events(tmp_path, rank, "restored") for rank in (0, 1)]
        wanted = {results[0][0], *(load["step"] for own in loads for load in own)}
        unbroken = orchestrator.launch(train_unbroken, wanted, ranks=2)
        assert not [pid for pid in striker.struck if not is_gone(pid)], "processes were left behind"

    for rank, (step, digest) in enumerate(results):
        assert digest == unbroken[rank][step]
        assert all(load["digest"] == unbroken[rank][load["step"]] for load in loads[rank])
        steps = [event["step"] for event in events(tmp_path, rank, "committed", "restored")]
        assert steps == sorted(steps), "a commit was lost"
    assert len(list(tmp_path.glob("run/step-*"))) == 1
    print(f"\n{dict(striker.counts)}\n{len(loads[0])} restores and {results[0][0]} steps")
    print(f"the slowest recovery took {striker.slowest:.0f} s")
