"""What the ranks report once they have written, and how the coordinator joins those reports."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from orchestrator.control.dag import Decision, DecisionContext, from_own_main
from orchestrator.formats.ours.manifest import NonFinite
from orchestrator.formats.ours.shard import FileDigest
from orchestrator.save.assignment import SAVE, Assignments
from orchestrator.save.comparing import Sketched, compare_replicas
from orchestrator.tensors.pieces import Omitted, digests_of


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


class Scanned(NamedTuple):
    """The values that one rank has found not to be finite."""

    found: NonFinite
    expected: NonFinite


class Written(NamedTuple):
    """One rank's report of the shards that it has written."""

    shards: StoredFiles
    sketches: dict[int, Sketched]  # of the unequal replicas, by group
    state_digests: dict[str, str | None]
    stall: float
    scanned: Scanned = Scanned({}, {})
    purpose: str = SAVE
    omitted: Omitted = {}  # noqa: RUF012 (it is never changed)
    lacks_gradients: bool = False


class Paused(NamedTuple):
    """How long one rank's training has waited for a snapshot."""

    step: int | None  # None for an export
    stall: float


class Collected(NamedTuple):
    """All ranks' reports, joined for one main rank's manifest."""

    shards: dict[str, FileDigest]
    on_this_disk: StoredFiles
    state_ranks: dict[str, list[int]]  # as in the manifest, like the next three
    per_rank: list[str]
    non_finite: list[str]
    expected_non_finite: NonFinite
    stall: float
    slowest_rank: int
    omitted: dict[str, str]
    lacks_gradients: bool


class Committed(NamedTuple):
    """One main rank's report of a commit. Its bytes are those on that rank's own disk."""

    path: str
    step: int
    stall: float
    slowest_rank: int
    written_bytes: int
    reused_bytes: int
    warnings: tuple[str, ...] = ()
    held: tuple[str, ...] = ()  # the commits that `on_commit` is not done with
    is_finite: bool = True


class CommittedSnapshot(NamedTuple):
    """Rank 0's report that a snapshot is whole."""

    path: str
    step: int
    stall: float


class Outcome(NamedTuple):
    """What a save, a snapshot or an export gives its caller."""

    path: str
    warnings: tuple[str, ...] = ()
    without_copy: str | None = None  # why some part of a snapshot is on one node alone
    held: tuple[str, ...] = ()  # for the main ranks but rank 0, which knows better
    is_finite: bool = True


def collect(reports: Mapping[int, Written], context: DecisionContext) -> Decision[Collected]:
    """Check that replicas agree, then tell the main ranks what their manifest is to say."""
    in_order = [reports[rank] for rank in sorted(reports)]
    assigned = context.memory(Assignments).by_purpose[reports[0].purpose]
    per_rank = compare_replicas({rank: own.sketches for rank, own in reports.items()}, assigned)
    shards = StoredFiles.join(written.shards for written in in_order).digests
    values: dict[str, dict[str | None, int]] = defaultdict(dict)
    for rank, written in enumerate(in_order):
        for name, digest in written.state_digests.items():
            values[name].setdefault(digest, rank)
    state_ranks = {name: [] if None in by else [*by.values()] for name, by in values.items()}
    diverged, expected = _judge([written.scanned for written in in_order])
    stall = max(written.stall for written in in_order)
    *_, slowest = reports  # they are in the order in which they came
    omitted = digests_of(written.omitted for written in in_order)
    lacks_gradients = any(written.lacks_gradients for written in in_order)
    common = Collected(
        shards,
        StoredFiles({}),
        state_ranks,
        per_rank,
        diverged,
        expected,
        stall,
        slowest,
        omitted,
        lacks_gradients,
    )
    return Decision(
        by_rank={
            main: common._replace(on_this_disk=StoredFiles.join(reports[r].shards for r in ranks))
            for main, ranks in context.world.disks.items()
        }
    )


def share_outcome(reports: Mapping[int, Committed], context: DecisionContext) -> Decision[Outcome]:
    warnings = tuple(dict.fromkeys(note for main in reports.values() for note in main.warnings))
    common = Outcome(reports[0].path, is_finite=reports[0].is_finite)
    outcomes = {
        r: common._replace(path=own.path, held=reports[0].held) for r, own in reports.items()
    }
    decision = from_own_main(outcomes, context)
    return Decision(decision.shared, {**decision.by_rank, 0: common._replace(warnings=warnings)})


def first_fault(
    reports: Mapping[int, str | None], context: DecisionContext
) -> Decision[str | None]:
    return Decision(next(filter(None, reports.values()), None))


def for_monitoring(reports: Mapping[int, object], context: DecisionContext) -> Decision[None]:
    return Decision()


def _judge(scans: Sequence[Scanned]) -> tuple[list[str], NonFinite]:
    """The first keys that have diverged, and what is expected. Pieces may move between ranks."""
    # Sorted, so that "nan" takes the place of "inf".
    expected = dict(sorted({item for scan in scans for item in scan.expected.items()}))
    found = (item for scan in scans for item in scan.found.items())
    diverged = {key: kind for key, kind in found if expected.get(key) not in (kind, "nan")}
    return [*diverged][:8], expected
