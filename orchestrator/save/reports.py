"""What the ranks report once they have written, and the coordinator's check of their replicas."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from orchestrator.control.dag import Decision, DecisionContext, from_own_main
from orchestrator.errors import CheckpointError, format_ranks
from orchestrator.formats.ours.shard import FileDigest
from orchestrator.save.assignment import Assignments, PieceId

_FINGERPRINT_BYTES = 8


class StoredFiles(NamedTuple):
    digests: dict[str, FileDigest]
    reused_bytes: int = 0  # linked from the previous checkpoint

    @classmethod
    def join(cls, parts: Iterable["StoredFiles"]) -> "StoredFiles":
        digests, reused = {}, 0
        for part in parts:
            digests.update(part.digests)
            reused += part.reused_bytes
        return cls(digests, reused)

    @property
    def written_bytes(self) -> int:
        return sum(digest.size for digest in self.digests.values()) - self.reused_bytes


class Written(NamedTuple):
    """By one rank."""

    shards: StoredFiles
    fingerprints: dict[int, bytes]
    state_digests: dict[str, str]
    stall: float


class Collected(NamedTuple):
    """From all ranks, for one main rank."""

    shards: dict[str, FileDigest]
    on_this_disk: StoredFiles
    shared_state: list[str]
    stall: float
    slowest_rank: int


class Committed(NamedTuple):
    """By one main rank, whose bytes are those on its own disk."""

    path: str
    step: int
    stall: float
    slowest_rank: int
    written_bytes: int
    reused_bytes: int


def collect(reports: Mapping[int, Written], context: DecisionContext) -> Decision[Collected]:
    """Check that replicas agree, then tell the main ranks of the shards and the shared state."""
    for group, (ranks, pieces) in enumerate(context.memory(Assignments).current.checks):
        prints = {rank: reports[rank].fingerprints[group] for rank in ranks}
        if len(set(prints.values())) > 1:
            raise _disagreement(pieces, prints)
    shards = StoredFiles.join(reports[rank].shards for rank in sorted(reports)).digests
    shared = [
        name
        for name, digest in reports[0].state_digests.items()
        if all(written.state_digests.get(name) == digest for written in reports.values())
    ]
    stall = max(written.stall for written in reports.values())
    *_, slowest = reports  # they are in the order in which they came
    return Decision(
        by_rank={
            main: Collected(
                shards, StoredFiles.join(reports[r].shards for r in ranks), shared, stall, slowest
            )
            for main, ranks in context.world.disks.items()
        }
    )


def share_path(reports: Mapping[int, Committed], context: DecisionContext) -> Decision[str]:
    return from_own_main({main: committed.path for main, committed in reports.items()}, context)


def _disagreement(pieces: Sequence[PieceId], prints: dict[int, bytes]) -> CheckpointError:
    first = min(prints)

    def dissenters(index: int) -> list[int]:
        part = slice(index * _FINGERPRINT_BYTES, (index + 1) * _FINGERPRINT_BYTES)
        return [rank for rank in prints if prints[rank][part] != prints[first][part]]

    index = next(filter(dissenters, range(len(pieces))))
    key, others = pieces[index][0], dissenters(index)
    return CheckpointError(
        f"{key!r} should be the same on every rank that holds it, but rank {first} differs from "
        f"{format_ranks(others)}. Keep replicas in step, or give each rank's own weights a name of "
        "their own or make them a DTensor."
    )
