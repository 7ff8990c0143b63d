"""`list_checkpoints`, which describes the commits of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from orchestrator.formats.detect import is_ours, run_or_snapshots
from orchestrator.formats.ours.history import History, Record, records_of
from orchestrator.formats.ours.manifest import MANIFEST, Manifest, Metric
from orchestrator.formats.ours.run import Run, SaveAttempt
from orchestrator.formats.published.versions import versions_at
from orchestrator.launchers import find_mounts
from orchestrator.storage import Address, locate, path_on_other_nodes
from orchestrator.storage.pooled import Disks


@dataclass(frozen=True)
class ListedCheckpoint:
    step: int
    path: str
    id: str | None  # None if the commit is too damaged to tell
    parent: str | None
    metrics: Mapping[str, Metric] = field(compare=False)
    is_finite: bool
    is_current: bool = field(default=True, compare=False)
    is_abandoned: bool = field(default=False, compare=False)


def list_checkpoints(path: Address, *, shared_storage: bool = True) -> list[ListedCheckpoint]:
    """Return the committed checkpoints of the run at `path`, oldest first, or none without a run.

    One checkpoint counts as a run of one, and published versions count as checkpoints. With
    `shared_storage=False`, a rank also finds those on the other nodes' disks.
    """
    disks = Disks(None if shared_storage else find_mounts())
    folder = disks.pool(locate(path), {}, path_on_other_nodes(path))
    if itself := SaveAttempt.named(folder.name, folder.parent):
        return [_listed(record) for record in records_of(itself)[:1]]
    if versions := versions_at(folder):
        return [ListedCheckpoint(v.step, str(v.folder), v.name, None, {}, True) for v in versions]
    if is_ours(folder) and (folder / MANIFEST).is_file():  # it was renamed
        own = Manifest.read(folder)
        ids, is_finite = (own.lineage.id, own.lineage.parent), not own.non_finite
        return [ListedCheckpoint(own.step, str(folder), *ids, own.metrics, is_finite)]
    history = History(Run(run_or_snapshots(folder)))
    return [_listed(record, history) for record in history.oldest_first()]


def _listed(record: Record, history: History | None = None) -> ListedCheckpoint:
    return ListedCheckpoint(
        record.step,
        str(record.attempt.folder),
        record.id,
        record.parent,
        dict(record.metrics),
        record.is_finite,
        is_current=history is None or history.is_current(record),
        is_abandoned=history is not None and history.is_abandoned(record),
    )
