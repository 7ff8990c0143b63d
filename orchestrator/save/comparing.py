"""The coordinator's check that replicas agree, but for rounding.

The ranks first send a fingerprint of each replica. Where those differ, they send sketches with the
report of their shards, and the sketches tell rounding from a real difference.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from orchestrator.control.dag import Decision, DecisionContext
from orchestrator.errors import DECLARE, CheckpointError, format_ranks
from orchestrator.save.assignment import Assigned, ReplicaGroup
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.info import TensorInfo

# How far replicas may be apart, as a share of their values' size.
_TIGHT = 2**-10
_LOOSE = 2**-5  # a few units in the last place of bfloat16
_ALL_VALUES = 1 << 22  # in the sketches of all ranks together
_FEWEST_VALUES = 8  # in one sketch

Fingerprints = dict[int, bytes]  # by group of replicas, eight bytes for each piece


class Doubts(NamedTuple):
    """The replicas whose fingerprints differ."""

    pieces: Mapping[int, list[int]]  # by group, as indices into its pieces
    most_values: int = 0  # for the sketch of each


class Sketches(NamedTuple):
    """One rank's sketches of the doubtful pieces in one group."""

    pieces: list[int]
    lengths: list[int]
    values: bytes  # float32

    @classmethod
    def of(cls, pieces: list[int], sketches: Sequence[Array], most_values: int) -> "Sketches":
        with np.errstate(all="ignore"):
            short = [_shorten(values, most_values).astype(np.float32) for values in sketches]
        return cls(pieces, [*map(len, short)], np.concatenate(short).tobytes())


def find_doubts(reports: Mapping[int, Fingerprints], context: DecisionContext) -> Decision[Doubts]:
    distinct: dict[int, set[bytes]] = defaultdict(set)
    for own in reports.values():
        for group, fingerprints in own.items():
            distinct[group].add(fingerprints)
    doubts = {}
    for group, seen in distinct.items():
        if len(seen) > 1:
            table = np.stack([np.frombuffer(each, np.uint64) for each in seen])
            doubts[group] = np.flatnonzero((table != table[0]).any(0)).tolist()
    by_rank = {rank: {g: doubts[g] for g in own if g in doubts} for rank, own in reports.items()}
    total = sum(len(pieces) for own in by_rank.values() for pieces in own.values())
    most = max(_FEWEST_VALUES, _ALL_VALUES // max(total, 1))
    return Decision(Doubts({}), {rank: Doubts(own, most) for rank, own in by_rank.items() if own})


def compare_replicas(
    reports: Mapping[int, Mapping[int, Sketches]], assigned: Assigned
) -> list[str]:
    """Return the optimizers and models whose state differs by rank, and was stored so."""
    per_rank = set()
    for number, group in enumerate(assigned.checks):
        if number not in reports[group.ranks[0]]:
            continue
        for info, others in _dissenters(group, [reports[rank][number] for rank in group.ranks]):
            fault = f"rank {group.ranks[0]} differs from {format_ranks(others)}"
            if not info.may_differ_by_rank:
                raise CheckpointError(
                    f"{info.key!r} should be the same on every rank that holds it, but {fault}"
                    f"{' by more than rounding' if info.may_drift else ''}. Keep replicas in "
                    f"step. Or are they experts, stages or slices? {DECLARE}"
                )
            if not assigned.is_per_rank:
                assigned.have_differed = True
                raise CheckpointError(
                    f"in {info.key!r}, {fault}, which was seen only after the snapshot. Save "
                    "again: from now on, each rank stores its own."
                )
            per_rank.add(info.component)
    return sorted(per_rank)


def _dissenters(
    group: ReplicaGroup, sketches: Sequence[Sketches]
) -> Iterator[tuple[TensorInfo, list[int]]]:
    """Yield each tensor that some ranks have otherwise than the group's first, and those ranks."""
    infos, lengths = [group.infos[index] for index in sketches[0].pieces], sketches[0].lengths
    starts = np.cumsum([0, *lengths[:-1]])
    table = np.stack([np.frombuffer(own.values, np.float32) for own in sketches])
    first = table[0]
    sizes = np.where(np.isfinite(first), np.abs(first), 0).astype(np.float64)
    usual = np.sqrt(np.add.reduceat(sizes**2, starts) / lengths)
    tolerances = [_tolerance(info, group.splits_model) for info in infos]
    limits = np.repeat(tolerances, lengths) * np.maximum(sizes, np.repeat(usual, lengths))
    with np.errstate(all="ignore"):
        is_near = (np.abs(table - first) <= limits) | (table == first)
    is_near |= np.isnan(table) & np.isnan(first)
    differs = ~np.logical_and.reduceat(is_near, starts, axis=1)
    for index in np.flatnonzero(differs.any(0)):
        yield infos[index], np.array(group.ranks)[differs[:, index]].tolist()


def _tolerance(info: TensorInfo, splits_model: bool) -> float:
    """Ranks that split a model each compute a replica's gradient, and often in half precision."""
    if not info.may_drift:
        return 0
    return _LOOSE if splits_model or info.dtype in ("BF16", "F16") else _TIGHT


def _shorten(values: Array, most: int) -> Array:
    """Add values up with random signs, which keeps distances in proportion to their size."""
    if len(values) <= most:
        return values
    rows = np.pad(values, (0, -len(values) % most)).reshape(-1, most)
    return np.asarray((rows * np.random.default_rng(0).choice([-1, 1], rows.shape)).sum(0))
