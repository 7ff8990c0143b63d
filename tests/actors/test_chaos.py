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
from agents import flip_byte_in
from helpers import eventually
from nodes import cluster_in
from recovering import coordinator_actor, our_actors

import orchestrator

pytestmark = pytest.mark.release

TIMEOUT = 4
HANG_SECONDS = 150
# How often each kind comes, after once in this order. A pause is a SIGSTOP within the time-out.
KINDS = {
    "kill rank": 22,
    "kill agent": 8,
    "flip agent": 6,
    "kill standby": 6,
    "kill node": 7,
    "kill recovery": 8,
    "pause rank": 14,
    "stop rank": 5,
    "kill coordinator": 7,
    "kill nodes": 3,
    "stop agent": 4,
    "stop standby": 4,
    "stop coordinator": 3,
    "stop node": 3,
}
STRIKES = int(os.environ.get("CHAOS_STRIKES", len(KINDS)))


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
    options = {"keep_last": 2, "timeout": TIMEOUT}
    with orchestrator.Checkpointer(
        folder / "run", run.model, run.optimizer, **options
    ) as checkpoints:
        coordinator = coordinator_actor().__ray_call__.remote(lambda _: os.getpid())
        node = ray.get_runtime_context().get_node_id()
        note("opened", pid=os.getpid(), node=node, coordinator=ray.get(coordinator))
        first = step = checkpoints.restore()
        tier = checkpoints.restored and checkpoints.restored.tier
        note("restored", step=step, digest=run.digest(), tier=tier)
        while not has_had_enough(folder):
            run.step()
            step += 1
            if step % 4 == 1:
                checkpoints.save(step)
            else:
                checkpoints.snapshot(step)
            if step % 4 == 3 and step > first + 2:
                checkpoints.wait()
                note("committed", step=step - 2)
    return step, run.digest()


def has_had_enough(folder):
    dist.all_reduce(seen := torch.tensor(int((folder / "enough").exists())))
    return bool(seen)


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
        # Snapshots and copies take most of a step. Strikes that do not wait land in a restore.
        if has_settled := self.rng.random() < 0.75:
            self.wait_for("committed", more=2)
        time.sleep(self.rng.choice([0.03, 0.3, 1.5, 6]) * self.rng.random())
        ranks = self.wait_for_ranks()
        self.rng.shuffle(ranks)
        action, target = kind.split()
        number = signal.SIGKILL if action == "kill" else signal.SIGSTOP
        self.counts[kind] += 1
        pids, nodes = [ranks[0]["coordinator" if target == "coordinator" else "pid"]], []
        if target in ("node", "nodes"):
            struck = {rank["node"] for rank in ranks[: 1 + (target == "nodes")]}
            nodes = [node for node in self.nodes.cluster.worker_nodes if node.node_id in struck]
            raylets = [psutil.Process(n.all_processes["raylet"][0].process.pid) for n in nodes]
            pids = [p.pid for raylet in raylets for p in (raylet, *raylet.children(recursive=True))]
        elif action == "flip":
            self.flip_a_byte(ranks[0]["node"])
        elif target in ("agent", "standby"):
            self.send(
                [self.one_of([{"agent": "NodeAgent", "standby": "Standby"}[target]], ranks)], number
            )
            if self.rng.random() < 0.5:
                return  # otherwise a rank goes too, just when that one would be needed
        if action == "pause":
            self.send(pids, signal.SIGSTOP)
            time.sleep(TIMEOUT / 4)
            self.send(pids, signal.SIGCONT)
            return
        self.send(pids, signal.SIGKILL if target in ("agent", "standby") else number)
        self.struck |= {rank["pid"] for rank in ranks}
        if target == "recovery":  # and then one of those that are to bring the job back
            time.sleep(self.rng.choice([0.5, 3]) * self.rng.random())
            self.send([self.one_of(["Rank", "Standby", "NodeAgent"], ranks)], signal.SIGKILL)
        self.wait_for_ranks()
        # A byte that flips before the copy is made spoils both, and then storage may be the newest.
        is_in_memory = target in ("rank", "agent", "standby", "coordinator") and action != "flip"
        if has_settled and is_in_memory:
            self.wait_for("committed")
            assert events(self.folder, 0, "restored")[-1]["tier"] == "memory", kind
        for node in nodes:
            self.send(pids, signal.SIGKILL)
            self.nodes.remove(node)
            self.nodes.add()

    def wait_for(self, event, more=1):
        enough = len(events(self.folder, 0, event)) + more
        eventually(lambda: len(events(self.folder, 0, event)) >= enough, HANG_SECONDS, event)

    def one_of(self, kinds, ranks):
        def others():
            pids = {process.pid for kind in kinds for process in our_actors().get(kind, ())}
            return sorted(pids - {rank["pid"] for rank in ranks})

        return self.rng.choice(eventually(others, HANG_SECONDS, kinds))

    def flip_a_byte(self, node):
        def name():
            return [name for name in ray.util.list_named_actors() if f"agent-{node[:8]}" in name]

        agent, where = ray.get_actor(*eventually(name)), (self.rng.randrange(2), self.rng.random())
        with suppress(ValueError):  # it holds nothing yet
            ray.get(agent.__ray_call__.remote(lambda own: flip_byte_in(own._agent.memory, *where)))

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
        for _ in range(4):
            nodes.add()
        results, striker = [], Striker(nodes, tmp_path)
        job = threading.Thread(
            target=lambda: results.extend(
                orchestrator.launch(
                    train, tmp_path, ranks=2, max_restarts=3 * STRIKES, standby=True
                )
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
        eventually(lambda: not our_actors(), 30, "the end of every process")

    for rank, (step, digest) in enumerate(results):
        assert digest == unbroken[rank][step]
        assert all(load["digest"] == unbroken[rank][load["step"]] for load in loads[rank])
        committed = 0
        for event in events(tmp_path, rank, "committed", "restored"):
            assert event["step"] >= committed, "a commit was lost"
            committed = event["step"] if event["event"] == "committed" else committed
    assert len(list(tmp_path.glob("run/step-*/manifest.json"))) == 2
    tiers = Counter(load["tier"] for load in loads[0])
    assert tiers["memory"] > tiers["storage"]
    print(f"\n{dict(striker.counts)}\nrestores from {dict(tiers)}, and {results[0][0]} steps")
    print(f"the slowest recovery took {striker.slowest:.0f} s")
