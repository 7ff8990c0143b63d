"""Sessions, runners and the coordinator under random delays and faults, on a fake clock."""

import errno
import os
import random
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import safetensors.torch
from dict_storage import DictPath, stored_in
from helpers import NODES, fill, filled, restored_value, value_of
from simulation import Process, Simulation

from orchestrator import Checkpointer, CheckpointError
from orchestrator.control import runner
from orchestrator.control.models import Traits
from orchestrator.control.plan import PlanBuilder
from orchestrator.control.world import World
from orchestrator.restore.plan import load_plan
from orchestrator.save.capture import CaptureRequest
from orchestrator.save.local import LocalRequest
from orchestrator.save.memory import MemoryRequest
from orchestrator.save.plan import export_plan, save_plan, snapshot_plan
from orchestrator.save.upload import Upload
from orchestrator.save.workspace import StagingOptions
from orchestrator.util.waiting import track_progress

pytestmark = pytest.mark.filterwarnings("ignore:.*number of ranks has changed")

SEEDS = int(os.environ.get("SIMULATIONS", 200))
TIMEOUT = 10
AFTER_COMMIT = (
    "begin_export",
    "find_staging",
    "consolidate",
    "delete_stale",
    "publish",
    "prune",
    "mark_uploaded",
)


def real_dag(rng):
    """Of a save, a snapshot, an export or a restore, with a random set of features."""
    adapters = rng.choice([(False, False), (True, False), (True, True)])
    traits = Traits(True, rng.random() < 0.5, *adapters)
    state = SimpleNamespace(traits=lambda: {"model": traits}, is_lazy=traits.is_lazy)
    options = StagingOptions(memory_budget=rng.choice([None, 1]))
    scope = CaptureRequest(SimpleNamespace(state=state, options=options), "save", 0)
    writer = SimpleNamespace(begin=named("begin"), prune=named("prune"), target=None)
    writer.retention, writer.mirrors, other = rng.random() < 0.5, rng.random() < 0.3, MagicMock()
    other.world.workers = rng.choice([{}, {"model": [1]}])
    match rng.choice(["save", "save", "save", "snapshot", "export", "restore"]):
        case "snapshot":
            memory = MemoryRequest(*[other] * 6)
            request = rng.choice([memory, LocalRequest(*[other] * 6)])
            return snapshot_plan("call", other, scope, request).steps.dag
        case "save":
            export, upload = rng.choice([other, None]), rng.choice([Upload(other, other), None])
            return save_plan("call", other, scope, writer, other, export, upload).steps.dag
        case "export":
            return export_plan("call", other, scope, other, other).steps.dag
    return load_plan("call", other, state, other, other, other, is_snapshot=rng.random() < 0.5).dag


def named(name):
    return type(name, (), {})


def ranks_named_in(message):
    listed = " ".join(re.findall(r"ranks? ([0-9, -]+) \(on", message))
    spans = re.findall(r"([0-9]+)(?:-([0-9]+))?", listed)
    return {rank for low, high in spans for rank in range(int(low), int(high or low) + 1)}


class OneCall:
    """The steps of a real plan, with work that only takes time and fails."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        nodes = tuple(sorted(rng.choices("abc", k=rng.randint(1, 7))))
        self.world = World(nodes).with_a_disk_per_node() if rng.random() < 0.5 else World(nodes)
        self.steps = {step.name: step for step in real_dag(rng).steps}
        self.fault_rate = rng.choice([0, 0, 0.02, 0.1])
        # Random faults seldom let a call get far, so some have one alone, in a late step.
        self.aimed_at = None if self.fault_rate else rng.choice([None, *list(self.steps)[-2:]])
        self.faults = []  # (rank, step, kind)
        self.started, self.finished, self.side_by_side = defaultdict(set), defaultdict(set), set()
        self.outcomes = Simulation(seed, nodes).run(self.rank)

    def fault(self, process, step, *kinds):
        if self.rng.random() >= self.fault_rate and (process.rank, step) != (0, self.aimed_at):
            return None
        self.faults.append((process.rank, step, kind := self.rng.choice(kinds)))
        if kind == "die":
            process.die()
        elif kind == "raise":
            raise ValueError("raised")
        elif kind in ("freeze", "stick"):
            (process.freeze if kind == "freeze" else process.sleep)(10 * TIMEOUT)
        return kind

    def rank(self, process):
        session = process.context.open_session(self.world, "run", TIMEOUT)
        process.sleep(self.rng.uniform(0, TIMEOUT / 2))
        fault = self.fault(process, "arrive", "die", "leave", "freeze", "stick", "other call")
        if fault == "leave":
            session.leave("left")
            process.die()
        plan, outputs = PlanBuilder(f"call{process.rank}" if fault == "other call" else "call"), {}
        for name, step in self.steps.items():
            options = {"on": step.on, "thread": step.thread, "collective": step.collective}
            after = [outputs[before] for before in step.after]
            outputs[name] = plan.step(self.work, process, step, name=name, after=after, **options)
        return runner.run(session, plan.build(outputs["arrive"]))

    def work(self, process, step):
        rank = process.rank
        for name in step.after:
            assert self.has_passed(name), f"{step.name} is running too early"
        running = (name for name in self.steps if rank in self.started[name] - self.finished[name])
        self.side_by_side |= {frozenset([name, step.name]) for name in running}
        self.started[step.name].add(rank)
        if step.name == "arrive":
            self.fault(process, step.name, "raise")
        else:
            for _ in track_progress(range(self.rng.choice([1, 1, 1, 12]))):  # slow, but moving
                process.sleep(self.rng.uniform(0, TIMEOUT / 3))
            self.fault(process, step.name, "die", "freeze", "stick", "raise")
        self.finished[step.name].add(rank)

    def has_passed(self, name):
        return self.finished[name] == set(self.world.ranks(self.steps[name].on))


@pytest.mark.timeout(60 + SEEDS / 5)
def test_every_rank_ends_and_all_with_the_same_outcome():
    seen, side_by_side = Counter(), set()
    for seed in range(SEEDS):
        call = OneCall(seed)
        side_by_side |= call.side_by_side
        if not call.outcomes:
            continue
        (outcome,) = {error and (type(error), str(error)) for error in call.outcomes.values()}
        if not call.faults:
            assert outcome is None and all(map(call.has_passed, call.steps)), seed
            seen["success"] += 1
            continue
        if outcome is None:  # only if all were late together, or a lone rank made another call
            ranks, _, kinds = map(set, zip(*call.faults, strict=True))
            assert len(ranks) == call.world.size and kinds <= {"freeze", "stick", "other call"}, (
                seed
            )
            assert all(map(call.has_passed, call.steps)), seed
            continue
        kind, message = outcome
        assert kind is CheckpointError and "too early" not in message, (seed, message)
        seen[message.split(" ", 1)[1][:9]] += 1
        if len(call.faults) == 1:
            ((rank, step, fault),) = call.faults
            assert rank in ranks_named_in(message), (seed, message)
            # Exporting and pruning have separate outcomes.
            other = "publish" if step == "prune" else "prune"
            if other in call.steps and fault in ("raise", "stick") and step in AFTER_COMMIT:
                assert call.has_passed(other), (seed, message)
                seen["separate"] += 1
    assert seen.keys() == {
        "success",
        "separate",
        "timed out",
        "failed at",
        "cannot pa",
        "was calle",
    }
    assert {frozenset(["write_shards", "write_main"]), frozenset(["consolidate", "prune"])} < (
        side_by_side
    )


@dataclass(frozen=True, repr=False)
class TroubledPath(DictPath):
    """Each change takes a while. Some fail or get stuck, and some are the last of their rank."""

    fault_rate: float = 0

    is_local = True  # so that no real threads read ahead

    def write(self, chunks):
        self._trouble()
        super().write(chunks)

    def remove(self):
        self._trouble()
        super().remove()

    def _trouble(self):
        process = Process.current()
        rng = process.simulation.rng
        process.sleep(rng.uniform(0, 0.3))
        match rng.random() < self.fault_rate and rng.choice(["fail", "fail", "stick", "die"]):
            case "fail":
                raise OSError(errno.EIO, "Input/output error", self.path)
            case "stick":
                process.sleep(rng.uniform(1, 3) * TIMEOUT)
            case "die":
                process.die()


def train_on_troubled_storage(seed):
    rng = random.Random(seed)
    root = TroubledPath("store", fault_rate=rng.choice([0, 0.01, 0.03]))
    options = {"keep_last": 1, "timeout": TIMEOUT, "memory_budget": rng.choice([None, 1])}
    exports, told = rng.choices([None, "out"], k=3), defaultdict(list)

    def train(process):
        model = filled(0)
        with Checkpointer("run", model, **options) as checkpoints:
            for step, export in enumerate(exports, 1):
                fill(model, step)
                try:
                    handle = checkpoints.save(step, export=export)
                    fill(model, -1)
                    told[process.rank].append((step, handle.wait()))
                except CheckpointError as error:
                    told[process.rank].append((step, str(error)))

    with stored_in(root):
        alive = Simulation(seed, NODES[: rng.randint(1, 3)]).run(train)
    return DictPath(root.path, root.files), root.fault_rate, alive, told


@pytest.mark.timeout(60 + SEEDS / 5)
def test_no_commit_that_a_real_checkpointer_was_told_of_is_lost():
    seen = Counter()
    for seed in range(SEEDS // 4):
        root, fault_rate, alive, told = train_on_troubled_storage(seed)
        assert all(end is None or type(end) is CheckpointError for end in alive.values()), alive
        assert len({tuple(told[rank]) for rank in alive}) <= 1, (seed, told)
        news = [item for own in told.values() for item in own]
        saved = {step for step, text in news if text.startswith("store/") or "is committed" in text}
        assert fault_rate or saved == {1, 2, 3}, seed
        with stored_in(root):
            step, value = restored_value("run")
        assert step >= max(saved, default=0) and value == (step or -1), seed
        if (weights := root / "out/model.safetensors").is_file():
            assert value_of(safetensors.torch.load(weights.read()).values()) in (1, 2, 3), seed
        seen.update(
            word for word in ("timed out", "failed at", "is committed") if word in str(news)
        )
    assert len(seen) == 3


def notices_of(caplog, work, training):
    """Each line that two ranks log during one call, whose step `write` is `work` on rank 1."""
    simulation = Simulation(0, NODES[:2])

    def rank(process):
        session = process.context.open_session(World(NODES[:2]), "run", timeout=600)
        plan = PlanBuilder("save(step=5)")
        written = plan.step(work if process.rank else id, process, name="write")
        future, _ = runner.start(session, plan.build(written))
        process.sleep(training)
        future.result()

    assert simulation.run(rank) == {0: None, 1: None}
    return caplog.messages


def slow_but_moving(process):
    for _ in track_progress(range(50)):
        process.sleep(1)


@pytest.mark.parametrize("training", [0, 1000])
def test_a_stuck_step_is_named_after_30_seconds_and_then_less_often(caplog, training):
    notices = notices_of(caplog, lambda process: process.sleep(200), training)
    pattern = r"save\(step=5\) is waiting for rank 1 \(on beta\) at 'write' \((\d+) s so far.*600 s"
    first, second, third = (int(re.match(pattern, notice)[1]) for notice in notices)
    assert 30 <= first <= 36 and 60 <= second <= 80 and 120 <= third <= 170


@pytest.mark.parametrize(("training", "count"), [(0, 1), (1000, 0)])
def test_a_slow_step_that_moves_is_named_only_if_training_waits_for_it(caplog, training, count):
    assert len(notices_of(caplog, slow_but_moving, training)) == count


def test_a_silent_coordinator_fails_every_rank_on_time():
    simulation = Simulation(0, NODES)

    def train(process):
        with Checkpointer("run", filled(1), timeout=TIMEOUT) as checkpoints:
            process.sleep(5)
            simulation.coordinator = None
            checkpoints.save(1)

    with stored_in(TroubledPath("store")):
        errors = simulation.run(train)
    assert ["has not answered" in str(error) for error in errors.values()] == [True] * 3
    assert simulation.now < 4 * TIMEOUT
