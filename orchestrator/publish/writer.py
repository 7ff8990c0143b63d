"""Rank 0's dealings with the folder that it publishes to: claiming it, committing and pruning."""

import logging
import time

from orchestrator.errors import CheckpointError, printable
from orchestrator.formats.detect import holds_checkpoint, is_ours
from orchestrator.formats.ours.generations import Job
from orchestrator.formats.ours.run import Run
from orchestrator.formats.published.chain import Link
from orchestrator.formats.published.versions import (
    VERSION_MANIFEST,
    Publication,
    Version,
    newest_committed,
    unneeded,
)
from orchestrator.publish.choosing import Base, Begun
from orchestrator.storage import new_token
from orchestrator.tiers.transfer import check_written
from orchestrator.util.units import format_size
from orchestrator.util.waiting import track_progress

log = logging.getLogger("orchestrator")


class VersionWriter:
    def __init__(self, publication: Publication) -> None:
        self._publication, self._token = publication, new_token()
        self._generation = self._sequence = 0
        self._chain: list[Version] = []  # from the last full version to the newest
        self._size = 0  # see `Base`

    def begin(self) -> Begun:
        publication = self._publication
        if not self._generation:
            self._check_is_free()
            job = Job(publication.latest_generation(), time.time_ns())
            self._generation = publication.claim_generation(job)
        self._delete_incomplete(listed := publication.versions())
        if not {*self._chain} <= {*listed}:  # someone has deleted a base
            self._chain = []
        if not self._chain:
            publication.check_not_superseded(self._generation)
            publication.reclaim_generation(self._generation)
        self._sequence += 1
        last = self._chain[-1] if self._chain else None
        base = Base(last.name, last.sequence, len(self._chain) - 1, self._size) if last else None
        return Begun(self._generation, self._sequence, self._token, base)

    def commit(self, version: Version, link: Link) -> None:
        """Write the manifest, which makes the folder a version."""
        check_written(version.folder, link.stored)
        if link.stored:  # or nothing has changed, and there is no folder yet
            version.folder.sync()
        self._publication.check_not_superseded(self._generation)
        # If the write fails, it may have taken effect. A full version is right either way.
        chain, self._chain, manifest = self._chain, [], link.manifest.encode()
        (version.folder / VERSION_MANIFEST).write_atomic(manifest)
        size = len(manifest) + sum(link.stored.values())
        self._chain = [version] if version.is_full else [*chain, version]
        self._size = len(manifest) if version.is_full else self._size + size
        log.info("published %s, %s", printable(version.folder), format_size(size))

    def prune(self, version: Version) -> None:
        """Keep the previous full version and its patches, for those who are reading them."""
        older = [v for v in self._publication.versions() if v < version] if version.is_full else []
        if previous := newest_committed(older):
            for each in track_progress(unneeded(older, previous)):
                each.delete()

    def _delete_incomplete(self, listed: list[Version]) -> None:
        """Before writing, so that a version that filled the disk does not starve the next."""
        for each in reversed([each for each in listed if each.generation <= self._generation]):
            if each in self._chain or each.is_committed():
                return
            each.delete()

    def _check_is_free(self) -> None:
        folder = self._publication.folder
        if folder.is_file() or folder.parent.is_file():
            raise CheckpointError(f"{folder} is or lies in a file; publish to a folder")
        if not self._publication.exists() and (
            is_ours(folder) or Run(folder).exists() or holds_checkpoint(folder)
        ):
            raise CheckpointError(
                f"{folder} holds a run or a model; publish to a folder of its own"
            )
