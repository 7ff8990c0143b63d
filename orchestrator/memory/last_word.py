"""The last word: once the ranks are gone, the keepers commit the newest snapshot to storage."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from orchestrator.control.keepers import Keepers
from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.ours.history import History
from orchestrator.formats.ours.manifest import Manifest
from orchestrator.formats.ours.run import MARK, Attempt, Run
from orchestrator.memory.finding import Kept, RunNote, Survey
from orchestrator.memory.folder import HeldFile
from orchestrator.storage import locate
from orchestrator.storage.keeper import RECORD, Keeper, PartId

_SLOWEST_STORAGE = 5e6  # bytes a second
_STORAGE_SECONDS = 120  # for what takes a few small requests


def commit_newest(survey: Survey, run: str) -> tuple[int, str] | None:
    """Returns the step and the folder, or None if storage has nothing to gain."""
    notes = filter(None, survey.keepers.ask_all(_note_of, run).values())
    note = max(notes, key=lambda note: note.job, default=None)
    kept = next(survey.whole(run, verify=True), None)
    if not (kept and note):
        raise CheckpointError("no snapshot is whole any more")
    keepers = replace(survey.keepers, timeout=_STORAGE_SECONDS)
    checkpoint = Checkpoint(kept.folder(keepers))
    # The ranks' nodes are known to see the storage. The driver's, which may have a copy, is not.
    of_ranks = checkpoint.manifest.nodes
    shares: dict[str, list[PartId]] = defaultdict(list)
    for rank, nodes in kept.holders:
        if rank != RECORD:
            writer = of_ranks[rank] if of_ranks[rank] in nodes else nodes[0]
            shares[writer].append(PartId(kept.id, rank))
    disks = list(shares)[:1] if note.is_shared else list(shares)
    if _is_committed(kept, keepers.only(disks) if note.is_shared else keepers, note):
        return None

    small_files = {name: checkpoint.read_file(name) for name in checkpoint.manifest.files}
    # An epoch of its own: a save that the ranks left unfinished may have taken any name in theirs.
    epoch = max(keepers.ask(node, _claim_epoch, note, node, kept.after[0]) for node in disks)
    manifest = replace(checkpoint.manifest, epoch=epoch, sequence=1)
    disks = [n for n in disks if keepers.ask(n, _begin, note, n, manifest, small_files)]
    writing = {
        node: keepers.links[node].submit(_write, note, node, manifest, parts)
        for node, parts in shares.items()
    }
    keepers.allowing(kept.size, _SLOWEST_STORAGE).collect(writing)
    folders = [keepers.ask(node, _commit, note, node, manifest) for node in disks]
    if note.is_shared:  # on the nodes' own disks, older ones may be the only ones with copies
        keepers.ask(disks[0], _prune, note, disks[0])
    return kept.step, folders[0] if disks[0] in of_ranks else f"{disks[0]}:{folders[0]}"


def _is_committed(kept: Kept, keepers: Keepers, note: RunNote) -> bool:
    found = filter(None, (keepers.ask(node, _newest_commit, note, node) for node in keepers.links))
    commit, writers = max(found, default=(None, []))
    if not commit or not (note.is_shared or keepers.links.keys() >= set(writers)):
        return False
    is_same = kept.after == (commit.epoch, commit.sequence) and kept.step == commit.step
    return is_same or not kept.is_newer_than(commit)


# The rest runs in the keepers, since the driver may not see the storage.


def _note_of(keeper: Keeper, run: str) -> RunNote | None:
    note: RunNote | None = keeper.notes.get(run)
    return note


def _newest_commit(keeper: Keeper, note: RunNote, node: str) -> tuple[Attempt, list[str]] | None:
    """And the nodes that wrote it."""
    commit = next((c for c in History(_run_on(note, node)).line() if not c.is_damaged), None)
    if not (commit and commit.is_finite):
        return None
    return commit.attempt, Manifest.read(commit.attempt.folder).nodes


def _claim_epoch(keeper: Keeper, note: RunNote, node: str, least: int) -> int:
    return _run_on(note, node).claim_epoch(note.job, least)


def _begin(
    keeper: Keeper, note: RunNote, node: str, manifest: Manifest, files: Mapping[str, bytes]
) -> bool:
    """False if this node shares its disk with one that has begun."""
    attempt = _attempt_on(note, node, manifest)
    if MARK in attempt.folder.names():
        return False
    Run(attempt.run).reclaim_epoch(attempt.epoch)
    attempt.begin(files, manifest.lineage)
    if note.has_hook and (note.is_shared or node == manifest.nodes[0]):
        Run(attempt.run).hook_marker(attempt.name).claim()
    for name, data in files.items():
        (attempt.folder / name).write([data])
    return True


def _write(
    keeper: Keeper, note: RunNote, node: str, manifest: Manifest, parts: Iterable[PartId]
) -> None:
    folder = _attempt_on(note, node, manifest).folder
    if not (folder / MARK).wait_until_visible():
        raise CheckpointError(f"{folder} is not the folder that the other nodes see")
    for part in (keeper.parts[key] for key in parts):
        for name in part.files:
            (folder / name).write(HeldFile(name, part).chunks())
    folder.sync()


def _commit(keeper: Keeper, note: RunNote, node: str, manifest: Manifest) -> str:
    attempt = _attempt_on(note, node, manifest)
    for parent in {(attempt.folder / name).parent for name in manifest.files}:
        parent.sync()
    attempt.commit(manifest)
    return str(attempt.folder)


def _prune(keeper: Keeper, note: RunNote, node: str) -> None:
    """The job's own last save stays: its script may look for that, as by the Trainer's links."""
    run = _run_on(note, node)
    spared = {commit.name for commit in run.commits()[-2:]} | run.awaiting_hook()
    for expired in note.retention.expired(History(run)):
        if expired.name not in spared:
            expired.delete()


def _run_on(note: RunNote, node: str) -> Run:
    return Run(locate(note.folders.get(node, note.run)))


def _attempt_on(note: RunNote, node: str, manifest: Manifest) -> Attempt:
    return Attempt(manifest.epoch, manifest.sequence, manifest.step, _run_on(note, node).folder)
