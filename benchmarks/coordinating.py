"""The real scheduler, catalog and manifest, driven by 1,024 simulated ranks with 1,000 tensors."""

import pickle
import statistics
import time
from dataclasses import dataclass

import torch
from measuring import MIB, Report

from orchestrator.control.coordinator import Coordinator
from orchestrator.control.messages import Arrive, Finished, Join, Poll
from orchestrator.formats.ours.catalog import Catalog, shard_name
from orchestrator.formats.ours.manifest import Manifest
from orchestrator.formats.ours.shard import FileDigest
from orchestrator.monitoring.health import Health
from orchestrator.run.retention import Retention
from orchestrator.run.writer import Begun, RunWriter
from orchestrator.save.admission import Arrival
from orchestrator.save.assignment import SAVE, Offer, Offering
from orchestrator.save.capture import Scope
from orchestrator.save.commit import SaveRequest
from orchestrator.save.plan import save_plan
from orchestrator.save.reports import Committed, Paused, StoredFiles, Written
from orchestrator.save.workspace import Workspace
from orchestrator.state.training_state import TrainingState
from orchestrator.tensors.info import TRAINABLE, TensorInfo
from orchestrator.tensors.pieces import Tiling
from orchestrator.tensors.regions import Box

TENSORS = 1000
SHAPES = [(8192, 8192), (28672, 8192), (8192, 28672), (1024, 8192), (8192,)]


@dataclass
class Cost:
    seconds: float = 0
    bytes: int = 0
    largest_answer: int = 0  # to a rank that is not the main one


def dag_of_a_save(step):
    """Its steps never run, so they need no rank and no storage."""
    scope = Scope(Workspace(TrainingState(torch.nn.Module(), None, {}), {}, None, 2), SAVE, 0)
    writer = RunWriter(None, None, Retention(), True, None, "")
    request = SaveRequest(step, step, {}, 0)
    return save_plan(f"save(step={step})", None, scope, writer, request, None).dag


class Ranks:
    def __init__(self, size):
        self.size = size
        nodes = tuple(f"10.0.{rank // 2048}.{rank // 8}/0123abcd" for rank in range(size))
        self._coordinator = Coordinator(nodes, lambda join: Health(join.run).watch)
        self._cost = Cost()
        self._send(Join(0, rank, "/run", 600, ()) for rank in range(size))

    def save(self, call):
        self._cost, dag, everyone = Cost(), dag_of_a_save(call), range(self.size)
        offers = (self._offer(rank) if call == 1 else None for rank in everyone)
        self._send(
            Arrive(0, r, call, dag, Arrival(Offering(SAVE, offer, {})))
            for r, offer in enumerate(offers)
        )
        reports = {
            "snapshot": lambda rank: Paused(call, 0.1),
            "begin": lambda rank: Begun(1, call, call, "now", None),
            "write_shards": self._written,
            "commit": lambda rank: Committed("/run/step", call, 0.1, 0, 0, 0),
        }
        for step in dag.steps[1:]:
            ranks = self._coordinator.schedulers[0].world.ranks(step.on)
            main, *_ = self._send(Poll(0, rank, call, step.name) for rank in ranks)
            if admission := main.decisions.get("arrive"):
                self.assignment = admission.assignment or self.assignment
            if step.name == "commit":
                self.manifest = self._manifest(main)
            report = reports.get(step.name, lambda rank: None)
            self._send(Finished(0, rank, call, step.name, report(rank)) for rank in ranks)
        assert not any(end.failure for end in self._send(Poll(0, r, call, None) for r in everyone))
        return self._cost

    def _send(self, messages):
        """Through pickle, as over the network. Only the coordinator's own work is timed."""
        sent = [pickle.dumps(message) for message in messages]
        received = list(map(pickle.loads, sent))
        started = time.perf_counter()
        answers = [self._coordinator.handle(message)[0] for message in received]
        self._cost.seconds += time.perf_counter() - started
        sizes = [len(pickle.dumps(answer)) for answer in answers]
        self._cost.bytes += sum(map(len, sent)) + sum(sizes)
        self._cost.largest_answer = max(self._cost.largest_answer, *sizes[1:], 0)
        return answers

    def _offer(self, rank):
        tensors = []
        for index in range(TENSORS):
            shape = SHAPES[index % len(SHAPES)]
            rows = shape[0] // self.size
            info = TensorInfo(f"model/layers.{index}.weight", TRAINABLE, "F32", shape, "F32")
            tensors.append((info, (Box.whole(shape).narrow(0, rank * rows, rows),)))
        return Offer.of(tensors)

    def _written(self, rank):
        kinds = ("model", "optimizer", "state")
        shards = {shard_name(rank, kind): FileDigest(10**9, "0123456789abcdef") for kind in kinds}
        return Written(StoredFiles(shards), {}, {"state/scheduler": "0123456789abcdef"}, 0.1)

    def _manifest(self, reply):
        shards, _, shared, *_ = reply.decisions["write_shards"]
        nodes, count = list(self._coordinator.nodes), self.assignment.parameters
        return Manifest(1, 1, 1, "now", {}, nodes, count, {}, shared, shards, {}, reply.timeline)


def find_pieces(size):
    """What one rank of a job half as large does in a restore, before it reads any tensor."""

    def rows(shape, rank, ranks):
        return Box.whole(shape).narrow(0, rank * (shape[0] // ranks), shape[0] // ranks)

    shapes = [(max(shape[0], size), *shape[1:]) for shape in SHAPES]
    shapes = [(shape[0] - shape[0] % size, *shape[1:]) for shape in shapes]
    layouts = [tuple((rank, rows(shape, rank, size)) for rank in range(size)) for shape in shapes]
    kinds = [index % len(shapes) for index in range(TENSORS)]
    infos = [
        (TensorInfo(f"model/{n}", TRAINABLE, "F32", shapes[k], "F32"), k)
        for n, k in enumerate(kinds)
    ]
    text, started = Catalog(infos, layouts).encode(), time.process_time()
    catalog = Catalog.decode(text)
    tilings = [
        Tiling("", shape, [region for _, region in layout])
        for shape, layout in zip(shapes, catalog.layouts, strict=True)
    ]
    for info, kind in catalog.tensors:
        assert len(tilings[kind].search(rows(info.shape, 7, size // 2))) == 2
    return time.process_time() - started


if __name__ == "__main__":
    report, traffic = Report("coordinating"), {}
    for size in (128, 1024):
        ranks = Ranks(size)
        first, *later = (ranks.save(call) for call in range(1, 7))
        traffic[size] = later[-1].bytes / MIB
    seconds = statistics.median(cost.seconds for cost in later)
    report.ratio("First plan, 1,024 ranks", first.seconds, "the limit", 10, 1)
    report.ratio("Later save, coordinator's time", seconds, "the limit", 0.1, 1)
    report.ratio(
        "Later save, traffic", traffic[1024], "8 x that of 128 ranks", 8 * traffic[128], 1.05, "MiB"
    )
    report.ratio("Finding a rank's pieces, 16,384 ranks", find_pieces(16384), "the limit", 1, 1)
    report.figure("Largest answer to a rank but the main", f"{first.largest_answer:9} bytes")
    report.figure("manifest.json", f"{len(ranks.manifest.encode()) / 1024:9.0f} KiB")
    report.figure("tensors.json", f"{len(ranks.assignment.catalog) / 1024:9.0f} KiB")
