"""Lists and deletes the snapshots on one disk."""

import logging
import math
from collections.abc import Collection
from contextlib import suppress

from orchestrator.errors import printable
from orchestrator.formats.ours.run import Run, SaveAttempt, snapshot_folders
from orchestrator.storage import Location
from orchestrator.storage.local import LocalPath
from orchestrator.storage.node_disk import FolderLock, remove_if_empty
from orchestrator.util.waiting import track_progress

GENERATION = 0  # of every snapshot's name. No checkpoint of a run has it.

log = logging.getLogger("orchestrator")


def snapshots_in(folder: Location) -> list[SaveAttempt]:
    """List the snapshots on one disk, whole or not, oldest first."""
    named = (each for each in Run(folder).attempts() if each.generation == GENERATION)
    return [each for each in named if not (each.within or each.folder.is_link())]


def delete_older(folder: LocalPath, sequence: float, spared: Collection[int] = ()) -> None:
    """Delete the snapshots before that one. Those of a newer job thus outlast an older job."""
    for snapshot in track_progress(snapshots_in(folder)):
        if snapshot.sequence < sequence and snapshot.sequence not in spared:
            snapshot.delete()


def delete_if_unused(
    folder: LocalPath, sequence: float = math.inf, is_foreign: bool = False
) -> None:
    """Delete a run's snapshots before that one, and their folder, unless a job has it open."""
    with suppress(OSError):  # it is another user's, or has just gone
        lock = FolderLock(folder)
        with lock.exclusive() as is_unused:
            if is_unused and is_foreign and snapshots_in(folder):
                log.warning("deleting the snapshots in %s, whose job has ended", printable(folder))
            if is_unused:
                delete_older(folder, sequence)
                remove_if_empty(folder)
        lock.release()


def delete_other_runs(own: LocalPath, in_use: str = "") -> None:
    """Delete those of runs that no job has open, except the one that has the path `in_use`."""
    for folder in snapshot_folders(own.parent):
        if folder != own and not in_use.startswith(f"{folder}/"):
            delete_if_unused(own.parent / folder.name, is_foreign=True)
