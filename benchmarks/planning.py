"""The work that grows with ranks times tensors: the first plan, and finding pieces in a restore."""

import json
import pickle
import time
import zlib

import numpy as np
from measuring import Report, sized

from orchestrator.control.dag import DecisionContext
from orchestrator.control.world import World
from orchestrator.formats.ours.catalog import Catalog
from orchestrator.save.assignment import SAVE, Holdings, StateSample, assign
from orchestrator.save.holders import RankPieces
from orchestrator.tensors.info import STATISTIC, TRAINABLE, TensorInfo
from orchestrator.tensors.pieces import Tiling
from orchestrator.tensors.regions import Box
from orchestrator.util.collector import without_collector

RANKS, TENSORS = sized((16384, 1000), (256, 10))
SHAPES = [(16384, 16384), (49152, 16384), (16384, 49152), (32768, 8192), (16384,)]


def rows_of(shape, part, parts):
    return Box.whole(shape).narrow(0, part * (shape[0] // parts), shape[0] // parts)


INFOS = [
    TensorInfo(f"model/layers.{n}.weight", TRAINABLE, "F32", SHAPES[n % len(SHAPES)], "F32")
    for n in range(TENSORS)
]


def sharded_rows(rank, ranks):
    regions = {shape: (rows_of(shape, rank, ranks),) for shape in SHAPES}
    return [(info, regions[info.shape]) for info in INFOS]


LINES = [json.dumps(info) for info in INFOS]


def pieces_with_experts(rank, is_sharded, groups):
    """As `RankPieces.of` gives it. Beside the dense layers, each of `groups` has twelve tensors."""
    shape, keys = (16384, 4096), [f"model/layers.{n}.experts.{rank % groups}" for n in range(6)]
    weights = [TensorInfo(key, TRAINABLE, "F32", shape, "F32") for key in keys]
    steps = [TensorInfo(f"optimizer/{key}/step", STATISTIC, "F32", (), "F32") for key in keys]
    text = "\n".join([*LINES, *map(json.dumps, weights + steps), ""])
    dense = [rows_of(each, rank, RANKS) if is_sharded else Box.whole(each) for each in SHAPES]
    regions = [*dense, rows_of(shape, rank // groups, RANKS // groups), Box.whole(())]
    cut_of = np.uint32([*range(len(SHAPES))] * (TENSORS // len(SHAPES)) + [5] * 6 + [6] * 6)
    return RankPieces(zlib.compress(text.encode(), 1), tuple(zip(regions)), cut_of.tobytes())


@without_collector
def first_plan(is_sharded, groups):
    """The coordinator's CPU time, pickling included."""
    all_pieces = (pieces_with_experts(rank, is_sharded, groups) for rank in range(RANKS))
    sent = [pickle.dumps(Holdings(SAVE, pieces, StateSample())) for pieces in all_pieces]
    started = time.process_time()
    reports = dict(enumerate(map(pickle.loads, sent)))
    decision = assign(reports, DecisionContext(World(("node",) * RANKS)))
    for rank in range(RANKS):
        pickle.dumps(decision.for_rank(rank))
    return time.process_time() - started


@without_collector
def find_pieces(text):
    """What one rank of a job half as large does in a restore, before it reads any tensor."""
    started = time.process_time()
    catalog = Catalog.decode(text)
    tilings = [
        Tiling("", shape, [region for _, region in layout])
        for shape, layout in zip(SHAPES, catalog.layouts, strict=True)
    ]
    for info, layout in catalog.tensors:
        assert len(tilings[layout].search(rows_of(info.shape, 7, RANKS // 2))) == 2
    return time.process_time() - started


if __name__ == "__main__":
    report = Report()
    layouts = [tuple((n, rows_of(shape, n, RANKS)) for n in range(RANKS)) for shape in SHAPES]
    text = Catalog([(info, SHAPES.index(info.shape)) for info in INFOS], layouts).encode()
    report.ratio("Finding a rank's pieces, 16,384 ranks", find_pieces(text), "the limit", 1, 1)
    report.ratio(
        "First plan, FSDP, 256 groups of experts", first_plan(True, 256), "the limit", 10, 1
    )
    report.ratio(
        "First plan, DDP, experts on every rank", first_plan(False, RANKS), "the limit", 10, 1
    )
