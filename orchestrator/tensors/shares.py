"""A tensor's digest as a sum over its pieces, so that it is the same however they are cut."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.pieces import Readable, chunk_boxes, read_raw
from orchestrator.tensors.regions import Box, Region, Shape

Shares = Mapping[Region, int]
Omitted = Mapping[str, tuple[Shape, Shares]]  # one rank's pieces of some tensors, by name


def share_of(box: Box, bits: Array) -> int:
    """Each element's bits, times an odd number for each of its indices, modulo 2**64."""
    total = _mix(bits.astype(np.uint64).reshape(*box.size, 1))[..., 0]
    for axis in reversed(range(len(box.size))):
        indices = np.arange(box.start[axis], box.start[axis] + box.size[axis], dtype=np.uint64)
        total = total @ (_mix(indices + np.uint64((axis + 1) << 48)) | np.uint64(1))
    return int(total)


def digests_of(ranks: Iterable[Omitted]) -> dict[str, str]:
    """A replica counts once. Replicas that differ count apart, and so match nothing."""
    pieces: dict[tuple[str, Shape], set[tuple[Region, int]]] = defaultdict(set)
    for omitted in ranks:
        for name, (shape, shares) in omitted.items():
            pieces[name, shape].update(shares.items())
    return {
        name: f"{'x'.join(map(str, shape))}:{sum(share for _, share in own) % (1 << 64):016x}"
        for (name, shape), own in sorted(pieces.items(), key=lambda item: item[0])
    }


def digest_of(tensor: Readable) -> str:
    shares: Shares = {box: share_of(box, read_raw(tensor, box)) for box in chunk_boxes(tensor)}
    return digests_of([{"": (tensor.shape, shares)}])[""]


def _mix(values: Array) -> Array:
    values *= np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> np.uint64(32)
    return values
