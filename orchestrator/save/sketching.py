"""A rank's side of comparing replicas: it condenses them on their own devices."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import prod

import numpy as np
from torch import Tensor

from orchestrator.formats.ours.shard import checksum
from orchestrator.save.assignment import Assignment, StateSample
from orchestrator.save.buffer import LivePiece
from orchestrator.save.distances import Sketches
from orchestrator.save.holders import PieceId
from orchestrator.tensors.fingerprints import Sketch, fingerprints, sketches
from orchestrator.tensors.live import LiveTensor

# How many pieces of floats a sample has, when the rank's pieces are new and after that.
_AT_FIRST, _LATER = 512, 32
_VALUES = 16  # for each


def sketch_pieces(pieces: Iterable[LivePiece]) -> dict[PieceId, Sketch]:
    """Condense replicas for their comparison, with a fixed number of waits for the device."""
    floats: dict[PieceId, Tensor] = {}
    exact: dict[PieceId, Tensor] = {}
    for info, region, view in pieces:
        (floats if info.may_drift else exact)[info.key, region] = view
    found = [*sketches([*floats.values()]), *map(Sketch, fingerprints([*exact.values()]))]
    return dict(zip([*floats, *exact], found, strict=True))


def sample_state(
    tensors: Sequence[LiveTensor], last: Assignment | None, ranks: int
) -> tuple[dict[PieceId, Sketch], StateSample]:
    """Sample the replicas that each rank would have to store if they differed, before the copy.

    State that differs by rank mostly does so throughout. All of it is compared after the copy.
    """
    if last and last.is_per_rank:
        return {}, StateSample()
    # Whole tensors and parts are apart, because more ranks may hold the former.
    groups: dict[tuple[bool, bool], list[LivePiece]] = defaultdict(list)
    for live in tensors:
        info = live.info
        if info.may_differ_by_rank and (
            info.key in last.replicated if last else _may_have_replicas(live, ranks)
        ):
            for region, view in live.pieces:
                groups[info.may_drift, region.size == info.shape].append(
                    LivePiece(info, region, view)
                )
    for kind in (kind for kind in groups if kind[0]):
        count = min(len(pieces := groups[kind]), _LATER if last else _AT_FIRST)
        groups[kind] = [pieces[i] for i in np.linspace(0, len(pieces) - 1, count, dtype=int)]
    found = sketch_pieces(piece for pieces in groups.values() for piece in pieces)
    digests, sketched = {}, {}
    for (may_drift, _), pieces in groups.items():
        own = [(info, found[info.key, region]) for info, region, _ in pieces]
        key = checksum(repr([(info.key, region) for info, region, _ in pieces]).encode())
        if may_drift:
            sketched[key] = Sketches.of(((info, each.values()) for info, each in own), _VALUES)
        else:
            digests[key] = checksum(*(each.fingerprint for _, each in own))
    return found, StateSample(digests, sketched)


def _may_have_replicas(live: LiveTensor, ranks: int) -> bool:
    """Whether this rank holds well over an even share, as it does if two hold each piece."""
    return sum(view.numel() for _, view in live.pieces) * ranks > 1.5 * prod(live.info.shape)
