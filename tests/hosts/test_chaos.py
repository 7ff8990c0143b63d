"""Signals, hangs, power cuts and partitions at random. `make chaos` runs the long version."""

import json
import os
import random
import signal
import statistics
import time
from collections import Counter, defaultdict
from contextlib import suppress

import psutil
import pytest
import ray
import torch
import torch.distributed as dist
import xxhash
from agents import flip_byte_in
from helpers import eventually, flip_byte
from nodes import is_alive_to_ray
from recovering import coordinator_actor, hold_the_gil, our_actors

import orchestrator
from orchestrator.util.threads import spawn

pytestmark = pytest.mark.release

TIMEOUT = 6
HANG_SECONDS = 150
WORKERS = 4
# How often each kind comes, after once in this order. A pause ends within the time-out.
KINDS = {
    "kill rank": 22,
    "hang python": 3,
    "hang native": 3,
    "kill agent": 8,
    "flip agent": 6,
    "kill standby": 6,
    "unplug node": 6,
    "cut node": 4,
    "split nodes": 4,
    "pause network": 8,
    "kill recovery": 8,
    "pause rank": 14,
    "stop rank": 4,
    "kill coordinator": 7,
    "unplug nodes": 2,
    "stop agent": 4,
    "stop standby": 4,
    "stop coordinator": 3,
    "stop node": 2,
}
LEAVE_SNAPSHOTS_WHOLE = {
    f"{action} {target}"
    for action in ("kill", "stop")
    for target in ("rank", "agent", "standby", "coordinator")
} | {"hang python", "hang native"}
STRIKES = int(os.environ.get("CHAOS_STRIKES", len(KINDS)))
SEED = int(os.environ.get("CHAOS_SEED", 0))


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


def train(folder, snapshot_path):
    def note(event, **facts):
        with (folder / f"rank-{dist.get_rank()}.log").open("a") as log:
            log.write(json.dumps({"event": event, **facts}) + "\n")

    run, step = Run(seed=1), 0
    options = {"keep_last": 2, "timeout": TIMEOUT, "snapshot_path": snapshot_path}
    options["step_timeout"] = 2 * TIMEOUT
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
            if (hang := folder / f"hang-{node}-{os.getpid()}").exists():
                hold_the_gil(3600) if hang.read_text() == "native" else time.sleep(3600)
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


class Striker:
    def __init__(self, nodes, folder, tier):
        self.tier = tier
        self.nodes, self.folder, self.rng = nodes, folder, random.Random(SEED)
        self.counts, self.seconds, self.struck = Counter(), defaultdict(list), set()

    def strike(self, kind):
        # Snapshots and copies take most of a step. Strikes that do not wait land in a restore.
        if has_settled := self.rng.random() < 0.75:
            self.wait_for("committed", more=2)
        time.sleep(self.rng.choice([0.03, 0.3, 1.5, 6]) * self.rng.random())
        ranks = self.wait_for_ranks()
        self.rng.shuffle(ranks)
        self.counts[kind] += 1
        print(f"strike {self.counts.total()}: {kind}", flush=True)
        hosts, struck_at = [self.nodes.with_id(rank["node"]) for rank in ranks], time.monotonic()
        if not self.hit(kind, ranks, hosts):
            return
        self.struck |= {(rank["node"], rank["pid"]) for rank in ranks}
        self.wait_for_ranks()
        self.seconds[kind].append(time.monotonic() - struck_at)
        if has_settled and kind in LEAVE_SNAPSHOTS_WHOLE:
            self.wait_for("committed")
            assert events(self.folder, 0, "restored")[-1]["tier"] == self.tier, kind
        self.repair(kind, hosts)

    def hit(self, kind, ranks, hosts):
        """Return whether the job has to restart."""
        action, target = kind.split()
        rank = self.nodes.process_of(ranks[0])
        number = signal.SIGKILL if action == "kill" else signal.SIGSTOP
        match action, target:
            case "pause", "rank":
                send([rank], signal.SIGSTOP), time.sleep(TIMEOUT / 4), send([rank], signal.SIGCONT)
                return False
            case "pause", "network":
                hosts[0].cut(), time.sleep(TIMEOUT / 4), hosts[0].heal()
                return False
            case "hang", _:
                (self.folder / "how").write_text(target)
                (self.folder / "how").rename(self.folder / "hang-{node}-{pid}".format(**ranks[0]))
            case "unplug", _:
                for host in hosts[: 1 + (target == "nodes")]:
                    host.power_off()
            case ("cut", _) | ("split", _):
                hosts[0].cut(hosts[1] if action == "split" else None)
            case "flip", _:  # before the copy is made, it spoils both
                self.flip_a_byte(ranks[0]["node"])
                send([rank], signal.SIGKILL)
            case (_, "agent") | (_, "standby"):
                send(
                    [self.one_of(["NodeAgent" if target == "agent" else "Standby"], ranks)], number
                )
                if self.rng.random() < 0.5:
                    return False
                send([rank], signal.SIGKILL)  # just when that one would be needed
            case _, "recovery":  # a rank, and then one of those that are to bring the job back
                send([rank], number)
                time.sleep(self.rng.choice([0.5, 3]) * self.rng.random())
                send([self.one_of(["Rank", "Standby", "NodeAgent"], ranks)], number)
            case _, "coordinator":
                send([psutil.Process(ranks[0]["coordinator"])], number)
            case _:
                send(hosts[0].processes() if target == "node" else [rank], number)
        return True

    def repair(self, kind, hosts):
        if kind in ("cut node", "split nodes"):
            time.sleep(self.rng.choice([0, 10]) * self.rng.random())  # its agent may yet commit
            for host in hosts:
                host.heal()
        elif kind in ("unplug node", "unplug nodes", "stop node"):
            for host in hosts[: 1 + (kind == "unplug nodes")]:
                host.power_off()
                self.nodes.workers.remove(host)
        # Ray may have given up a node that was cut off.
        self.nodes.add_several(WORKERS - sum(map(is_alive_to_ray, self.nodes.workers)))

    def wait_for(self, event, more=1):
        enough = len(events(self.folder, 0, event)) + more
        eventually(lambda: len(events(self.folder, 0, event)) >= enough, HANG_SECONDS, event)

    def one_of(self, kinds, ranks):
        def others():
            found = {process for kind in kinds for process in our_actors().get(kind, ())}
            return sorted(found - {*map(self.nodes.process_of, ranks)}, key=lambda p: p.pid)

        return self.rng.choice(eventually(others, HANG_SECONDS, kinds))

    def flip_a_byte(self, node):
        if self.tier == "local":
            with suppress(OSError, IndexError):  # the job has just deleted it, or has none yet
                newest = sorted(self.nodes.with_id(node).disk.glob("*/*/*/manifest.json"))[-1]
                file = self.rng.choice(sorted(newest.parent.glob("*.*")))
                flip_byte(file, int(self.rng.random() * file.stat().st_size))
            return

        def name():
            return [name for name in ray.util.list_named_actors() if f"agent-{node[:8]}" in name]

        agent, where = ray.get_actor(*eventually(name)), (self.rng.randrange(2), self.rng.random())
        with suppress(ValueError):  # it holds nothing yet
            ray.get(agent.__ray_call__.remote(lambda own: flip_byte_in(own._agent.memory, *where)))

    def wait_for_ranks(self):
        def running():
            ranks = [event for rank in (0, 1) for event in events(self.folder, rank, "opened")[-1:]]
            are_new = len({(rank["node"], rank["pid"]) for rank in ranks} - self.struck) == 2
            return are_new and all(map(self.nodes.process_of, ranks)) and ranks

        return eventually(running, HANG_SECONDS, f"a recovery, after {self.counts},")


def send(processes, number):
    for process in filter(None, processes):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.timeout(120 + 60 * STRIKES)
@pytest.mark.parametrize("tier", ["memory", "local"])
def test_a_job_that_is_struck_again_and_again_ends_as_an_unbroken_one(nodes, tmp_path, tier):
    nodes.add_several(WORKERS)
    striker, options = (
        Striker(nodes, tmp_path, tier),
        {"max_restarts": 3 * STRIKES, "standby": True},
    )
    path = nodes.local / "snapshots" if tier == "local" else None
    job = spawn(lambda: orchestrator.launch(train, tmp_path, path, ranks=2, **options))
    drawn = striker.rng.choices(list(KINDS), list(KINDS.values()), k=STRIKES)
    for kind in [*KINDS, *drawn][:STRIKES]:
        striker.strike(kind)
    (tmp_path / "enough").touch()
    results = job.result(HANG_SECONDS)
    loads = [events(tmp_path, rank, "restored") for rank in (0, 1)]
    wanted = {results[0][0], *(load["step"] for own in loads for load in own)}
    unbroken = orchestrator.launch(train_unbroken, wanted, ranks=2)

    for rank, (step, digest) in enumerate(results):
        assert digest == unbroken[rank][step]
        assert all(load["digest"] == unbroken[rank][load["step"]] for load in loads[rank])
        committed = 0
        for event in events(tmp_path, rank, "committed", "restored"):
            assert event["step"] >= committed, "a commit was lost"
            committed = event["step"] if event["event"] == "committed" else committed
    assert len(list(tmp_path.glob("run/step-*/manifest.json"))) == 2
    tiers = Counter(load["tier"] for load in loads[0])
    assert tiers[tier] > tiers["storage"]
    print(f"\n{dict(striker.counts)}\nrestores from {dict(tiers)}, and {results[0][0]} steps")
    for kind, seconds in striker.seconds.items():
        print(
            f"{kind}: back after {statistics.median(seconds):.0f} s, at most {max(seconds):.0f} s"
        )
