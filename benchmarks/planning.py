"""The work that grows with ranks times tensors: the first plan, and finding pieces in a restore."""

from orchestrator.tensors.info import TRAINABLE, TensorInfo
from orchestrator.tensors.regions import Box

RANKS, TENSORS = 16384, 1000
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
