"""Finds the checkpoint that a path means, and its format."""

from orchestrator.errors import CheckpointError
from orchestrator.formats.manifest import MANIFEST
from orchestrator.formats.ours import Checkpoint
from orchestrator.formats.run import MARK, Run
from orchestrator.formats.source import Source
from orchestrator.storage import Location


def is_ours(folder: Location) -> bool:
    names = folder.names()
    return MANIFEST in names or MARK in names


def checkpoints_of(folder: Location) -> list[Location]:
    """Our commits in a run, oldest first. One checkpoint is a run of one."""
    if (folder / MANIFEST).is_file():
        return [folder]
    if commits := Run(folder).commits():
        return [commit.folder for commit in commits]
    raise nothing_found(folder)


def single_checkpoint(folder: Location) -> Location:
    return checkpoints_of(folder)[-1]


def open_source(folder: Location) -> Source:
    return Checkpoint(single_checkpoint(folder)).as_source()


def nothing_found(folder: Location) -> CheckpointError:
    if Run(folder).exists():
        return CheckpointError(f"the run {folder} has no committed checkpoint yet")
    if folder.is_file():
        problem = "is a file"
    elif not folder.is_folder():
        problem = "does not exist"
    else:
        problem = "holds no checkpoint" if folder.names() else "is empty"
    return CheckpointError(f"{folder} {problem}; name a run's folder or one of its checkpoints")
