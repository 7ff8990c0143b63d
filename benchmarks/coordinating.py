"""The CPU time of the real coordinator actor, with 1,024 ranks on 128 nodes.

Each rank is a thread of this process, with the real link, heartbeats and runner. Only what its
steps report is made up, for 1,000 tensors.
"""

import os
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import psutil
import ray
import torch
from measuring import Report, sized, start_ray
from planning import TENSORS, sharded_rows

from orchestrator.actors.cluster import driver_context
from orchestrator.actors.coordinator import CoordinatorActor, JobAttempt
from orchestrator.actors.nodes import Node
from orchestrator.context import RankContext
from orchestrator.control import runner
from orchestrator.control.link import Link
from orchestrator.control.plan import Output
from orchestrator.control.sync_point import SyncPointClient
from orchestrator.control.world import CALLERS, RankInfo, World
from orchestrator.formats.ours.catalog import shard_name
from orchestrator.formats.ours.manifest import Manifest, Uptime
from orchestrator.formats.ours.shard import FileDigest
from orchestrator.run.writer import Begun, RunWriter, SaveRequest
from orchestrator.save.assignment import SAVE, Holdings, StateSample
from orchestrator.save.capture import CaptureRequest
from orchestrator.save.estimate import SizeEstimate
from orchestrator.save.holders import RankPieces
from orchestrator.save.plan import save_plan
from orchestrator.save.planning import LocalPlan
from orchestrator.save.reports import Committed, Paused, StoredFiles, Written
from orchestrator.save.workspace import StagingOptions, Workspace
from orchestrator.state.given import Given
from orchestrator.state.training_state import TrainingState
from orchestrator.storage.pooled import Disks
from orchestrator.tiers.retention import Retention

SAVES = 8


@cache
def plan_of_a_save(step):
    """Its steps are replaced, so they need no rank and no storage."""
    state = TrainingState({CALLERS: Given(torch.nn.Module())})
    workspace = Workspace(state, None, StagingOptions(), 2, SizeEstimate(0, 0, 0))
    capture = CaptureRequest(workspace, SAVE, 0)
    writer = RunWriter(None, None, Retention(last=1), True, None, "", False, {})
    request = SaveRequest(step, step, writer.next_lineage(), {}, 0, Uptime())
    rank = RankInfo(0, World(("here",)), Disks())
    return save_plan(f"save(step={step})", rank, capture, writer, request, None).steps


def pretend_to_save(session, step, pieces):
    """Returns all that the rank was told."""
    rank, digest = session.rank.index, "0123456789abcdef"
    kinds = ("model", "optimizer", "state")
    files = StoredFiles({shard_name(rank, kind): FileDigest(10**9, digest) for kind in kinds})
    reports = {
        "arrive": LocalPlan(Holdings(SAVE, pieces, StateSample())),
        "snapshot": Paused(step, 0.1),
        "fingerprint": {},
        "begin": Begun(1, step, step, "now", None),
        "write_shards": Written(files, {}, {"state/scheduler": digest, "rng": None}, 0.1),
        "commit": Committed("/run/step", step, 0.1, 0, 0, 0),
    }

    def pretending(task):
        report = reports.get(task.step.name)
        return task._replace(run=lambda _: None, report=lambda _: report, head_start=None)

    plan = plan_of_a_save(step)
    told = Output(lambda results: results)
    return runner.run(session, replace(plan, tasks=[*map(pretending, plan.tasks)], result=told))


class Job:
    def __init__(self, size):
        nodes = tuple(Node(f"10.0.0.{rank // 8}", "0123abcd") for rank in range(size))
        self.world = World(tuple(node.name for node in nodes))
        self._actor = CoordinatorActor.remote("benchmark", driver_context())
        endpoint = ray.get(self._actor.begin.remote(JobAttempt(0, nodes), None))
        self._process = psutil.Process(
            ray.get(self._actor.__ray_call__.remote(lambda _: os.getpid()))
        )
        links = [Link.to(endpoint, rank) for rank in range(len(nodes))]
        contexts = [RankContext(rank, self.world.nodes, link) for rank, link in enumerate(links)]
        self._threads = ThreadPoolExecutor(size)
        self.sessions = [context.open_session(self.world, "/run", 600) for context in contexts]
        self._sync_points = [SyncPointClient(each, lambda: False) for each in self.sessions]

    def cost(self, work):
        """The actor's CPU seconds while every rank does `work(session)`, and their results."""
        before = sum(self._process.cpu_times()[:2])
        results = list(self._threads.map(work, self.sessions))
        return sum(self._process.cpu_times()[:2]) - before, results

    def saves(self):
        """The cost of the first and of a later one, and what the ranks were told in the first."""
        all_pieces = [
            RankPieces.of(sharded_rows(rank, self.world.size)) for rank in range(self.world.size)
        ]
        first, told = self.cost(lambda own: pretend_to_save(own, 0, all_pieces[own.rank.index]))
        later, _ = self.cost(lambda own: [pretend_to_save(own, n + 1, None) for n in range(SAVES)])
        return first, later / SAVES, told

    def steps(self, steps):
        """The share of a core, while ranks make so many steps with nothing due."""

        def train(session):
            for _ in range(steps):
                assert not self._sync_points[session.rank.index].is_sync_point(
                    "maybe_save()", False
                )
                time.sleep(sized(10, 0.5) / steps)

        began_at = time.monotonic()
        return self.cost(train)[0] / (time.monotonic() - began_at)

    def close(self):
        self.cost(lambda session: session.leave("is done"))
        ray.kill(self._actor)


def sizes_of_files(world, told):
    assignment, collected = told.decisions["arrive"].assignment, told.decisions["write_shards"]
    fields = (assignment.parameters, {}, collected.state_ranks, collected.shards, {}, told.timeline)
    return len(Manifest(1, 1, 1, "now", {}, list(world.nodes), *fields).encode()), len(
        assignment.catalog
    )


if __name__ == "__main__":
    report = Report()
    start_ray()
    sys.setswitchinterval(60)  # or thousands of threads spend their time asking for the GIL
    job = Job(sized(1024, 16))
    first, later, told = job.saves()
    report.ratio("A later save, 1,024 ranks", later, "the limit", 0.385, 1)
    report.figure(f"The first, with its plan for {TENSORS:,} tensors", f"{first:9.3f} s")
    slow, fast = (100 * job.steps(steps) for steps in (10, 100))
    report.ratio("Nothing due at 10 steps a second", fast, "1 step a second", slow, unit="%")
    largest = max(len(pickle.dumps(each.decisions)) for each in told[1:])
    report.figure("All answers to a rank but the main one", f"{largest:9} bytes")
    for name, size in zip(
        ("manifest.json", "tensors.json"), sizes_of_files(job.world, told[0]), strict=True
    ):
        report.figure(name, f"{size / 1024:9.0f} KiB")
    job.close()
