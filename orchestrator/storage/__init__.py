"""Where bytes are kept."""

import os
from pathlib import Path

from orchestrator.errors import CheckpointError
from orchestrator.storage.base import Location
from orchestrator.storage.local import LocalPath

__all__ = ["Address", "Location", "locate", "locate_for_writing"]

Address = str | os.PathLike[str]


def locate(address: Address) -> Location:
    """The place that a user means by a path or a URI."""
    text = os.fspath(address).removeprefix("file://")
    if not text.strip():
        raise CheckpointError("the path is empty; name a folder")
    if "://" in text:
        raise CheckpointError(f"{text} is not on a file system; name a local or mounted folder")
    return LocalPath(Path(os.path.realpath(os.path.expanduser(text))))


def locate_for_writing(address: Address) -> Location:
    location = locate(address)
    if "/runtime_resources/working_dir_files/" in str(location):
        raise CheckpointError(
            f"{os.fspath(address)!r} lies inside the job's --working-dir ({location}), a per-node "
            "cache that Ray deletes when the job ends. Give an absolute path on durable storage."
        )
    return location
