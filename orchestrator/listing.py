"""`list_checkpoints` and `annotate`, which tell of a run's commits and add to that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.errors import CheckpointError
from orchestrator.formats.detect import is_ours, run_or_snapshots
from orchestrator.formats.ours.annotations import Annotations, is_in_its_run, outlasts_deletion
from orchestrator.formats.ours.history import History, Record, annotated, records_of
from orchestrator.formats.ours.manifest import MANIFEST, Fork, Manifest, Metric, parse_metrics
from orchestrator.formats.ours.pointer import POINTER, pointed_at
from orchestrator.formats.ours.run import Run, SaveAttempt, holds_commits
from orchestrator.formats.published.versions import versions_at
from orchestrator.launchers import find_mounts
from orchestrator.storage import Address, Location, locate, path_on_other_nodes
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
    is_pinned: bool = field(default=False, compare=False)
    forked_from: Fork | None = field(default=None, compare=False)


def list_checkpoints(path: Address, *, shared_storage: bool = True) -> list[ListedCheckpoint]:
    """Return the committed checkpoints of the run at `path`, oldest first, or none without a run.

    One checkpoint counts as a run of one, and published versions count as checkpoints. With
    `shared_storage=False`, a rank also finds those on the other nodes' disks.
    """
    disks = Disks(None if shared_storage else find_mounts())
    folder = disks.pool(locate(path), {}, path_on_other_nodes(path))
    if itself := SaveAttempt.at(folder):
        return [_listed(annotated(r, Annotations(Run(itself.run)))) for r in records_of(itself)[:1]]
    if versions := versions_at(folder):
        return [ListedCheckpoint(v.step, str(v.folder), v.name, None, {}, True) for v in versions]
    if is_ours(folder) and (folder / MANIFEST).is_file():  # it was renamed
        own = Manifest.read(folder)
        ids, is_finite = (own.lineage.id, own.lineage.parent), not own.non_finite
        return [ListedCheckpoint(own.step, str(folder), *ids, own.metrics, is_finite)]
    history = History(Run(run_or_snapshots(folder)))
    return [_listed(record, history) for record in history.oldest_first]


def annotate(
    checkpoint: Any, metrics: Mapping[str, Any] | None = None, pinned: bool | None = None
) -> None:
    """Add metrics to a commit, or pin it so that it is never pruned. Any process may do so.

    `checkpoint` is the commit's path, or something that has it as `.path`. A metric that the
    commit has is replaced. `pinned=False` takes a pin away.
    """
    if isinstance(checkpoint, int):
        raise CheckpointError("annotate() takes a checkpoint's path, as list_checkpoints gives it")
    parsed, commit = parse_metrics(metrics), _commit_at(locate(checkpoint))
    if not parsed and pinned is None:
        raise CheckpointError("annotate() needs metrics, or pinned=True or False")
    if is_in_its_run(commit):
        Annotations(Run(commit.run)).add(commit, parsed, None if pinned is None else bool(pinned))
        if outlasts_deletion(commit):
            return
        Annotations(Run(commit.run)).remove(commit)
    raise CheckpointError(
        f"{commit.folder} is not a committed checkpoint. If the job has pruned it, raise its "
        "keep_last, or pin a checkpoint before you evaluate it."
    )


def _commit_at(folder: Location) -> SaveAttempt:
    folder = pointed_at(folder) if POINTER in folder.names() else folder
    if named := SaveAttempt.at(folder):
        return named
    inside = Run(folder).commits()
    if holds_commits(folder) and inside:
        return _commit_at(inside[-1].folder)
    example = f", such as {inside[-1].folder}" if inside else ""
    raise CheckpointError(f"{folder} is not a checkpoint in a run. Name one of those{example}.")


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
        is_pinned=record.is_pinned,
        forked_from=record.lineage.forked_from if record.lineage else None,
    )
