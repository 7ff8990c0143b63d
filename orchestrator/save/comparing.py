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
from orchestrator.save.assignment import Assigned
from orchestrator.save.distances import Distances, Sketches
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.info import TensorInfo

_ALL_VALUES = 1 << 22  # in the sketches of all ranks together
_FEWEST_VALUES = 8  # in one sketch
# The slots that follow the gradients. Others, such as Kahan's compensation, follow the rounding.
_MOMENTA = ("exp_avg", "momentum_buffer")

Fingerprints = dict[int, bytes]  # by group of replicas, eight bytes for each piece
Sketched = tuple[list[int], Sketches]  # some pieces of a group, as indices, and their sketches


class Unequal(NamedTuple):
    """The replicas whose fingerprints differ between ranks."""

    pieces: Mapping[int, list[int]]  # by group, as indices into its pieces
    most_values: int = 0  # for the sketch of each


def find_unequal(
    reports: Mapping[int, Fingerprints], context: DecisionContext
) -> Decision[Unequal]:
    distinct: dict[int, set[bytes]] = defaultdict(set)
    for own in reports.values():
        for group, fingerprints in own.items():
            distinct[group].add(fingerprints)
    unequal = {}
    for group, seen in distinct.items():
        if len(seen) > 1:
            table = np.stack([np.frombuffer(each, np.uint64) for each in seen])
            unequal[group] = np.flatnonzero((table != table[0]).any(0)).tolist()
    by_rank = {rank: {g: unequal[g] for g in own if g in unequal} for rank, own in reports.items()}
    total = sum(len(pieces) for own in by_rank.values() for pieces in own.values())
    most = max(_FEWEST_VALUES, _ALL_VALUES // max(total, 1))
    return Decision(Unequal({}), {rank: Unequal(own, most) for rank, own in by_rank.items() if own})


def compare_replicas(
    reports: Mapping[int, Mapping[int, Sketched]], assigned: Assigned
) -> list[str]:
    """Return the optimizers and models whose state differs by rank, and was stored so."""
    drifted: dict[str, str] = {}  # who differs, by the key of a weight
    differing: list[tuple[TensorInfo, str]] = []
    for number, group in enumerate(assigned.checks):
        if number not in reports[group.ranks[0]]:
            continue
        indices, _ = reports[group.ranks[0]][number]
        distances = Distances([reports[r][number][1] for r in group.ranks], group.splits_model)
        infos = [group.infos[index] for index in indices]
        is_state = [info.may_differ_by_rank for info in infos]
        differs = np.where(is_state, distances.differ_as_state(), distances.differ_as_weights())
        differing += _name_ranks(infos, group.ranks, differs)
        for info, fault in _name_ranks(infos, group.ranks, distances.differ_at_all()):
            drifted[info.key] = fault
    for info, fault in differing:
        if not info.may_differ_by_rank:
            raise _refusal(info.key, f"{fault} by more than rounding" if info.may_drift else fault)
        # In fine-tuning, weights that are not kept in step may be no further apart than rounding.
        weight, _, slot = info.name.rpartition("/")
        if slot in _MOMENTA and info.may_drift and weight in drifted:
            raise _refusal(weight, f"{drifted[weight]}, and so do their gradients")
    if differing and not assigned.is_per_rank:
        assigned.have_differed = True
        raise CheckpointError(
            f"in {differing[0][0].key!r}, {differing[0][1]}, which was found too late for this "
            "save. Save again: from now on, each rank stores its own copy of that state."
        )
    return sorted({info.component for info, _ in differing})


def _name_ranks(
    infos: Sequence[TensorInfo], ranks: Sequence[int], differs: Array
) -> Iterator[tuple[TensorInfo, str]]:
    for index in np.flatnonzero(differs.any(0)).tolist():
        others = np.array(ranks)[differs[:, index]].tolist()
        yield infos[index], f"rank {ranks[0]} differs from {format_ranks(others)}"


def _refusal(key: str, fault: str) -> CheckpointError:
    return CheckpointError(
        f"{key!r} should be the same on every rank that holds it, but {fault}. Check that their "
        f"gradients are averaged, as DDP does. {DECLARE}"
    )
