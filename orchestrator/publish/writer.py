"""Rank 0's dealings with the folder that it publishes to: claiming it, committing and pruning."""

import logging
import time
from collections import deque
from itertools import groupby
from operator import attrgetter

from orchestrator.errors import CheckpointError, describe, printable
from orchestrator.formats.detect import is_taken
from orchestrator.formats.ours.generations import Job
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
from orchestrator.util.threads import prefetch_map
from orchestrator.util.units import format_size
from orchestrator.util.waiting import track_progress

log = logging.getLogger("orchestrator")

_STRIDE = 7919  # a prime, by which the checks go all over a chain that grows
_DELETED_AT_ONCE = 16  # after each version, since the next one waits for that


class VersionWriter:
    def __init__(self, publication: Publication) -> None:
        self._publication, self._token = publication, new_token()
        self._generation = self._sequence = 0
        # From the last full version to the newest, each with the names of its files.
        self._chain: dict[Version, set[str]] = {}
        self._size = 0  # see `Base`
        self._expired: list[Version] = []

    def begin(self) -> Begun:
        publication = self._publication
        if not self._generation:
            self._check_is_free()
            job = Job(publication.latest_generation(), time.time_ns())
            self._generation = publication.claim_generation(job)
        self._sequence += 1
        self._delete_incomplete(listed := publication.versions())
        if not (self._chain and self._chain.keys() <= {*listed} and self._has_its_files()):
            self._chain = {}
            publication.check_not_superseded(self._generation)
            publication.reclaim_generation(self._generation)
        last = max(self._chain, default=None)
        base = Base(last.name, last.sequence, len(self._chain) - 1, self._size) if last else None
        return Begun(self._generation, self._sequence, self._token, base)

    def commit(self, version: Version, link: Link) -> None:
        """Write the manifest, which makes the folder a version."""
        check_written(version.folder, link.stored)
        if link.stored:  # or nothing has changed, and there is no folder yet
            version.folder.sync()
        self._publication.check_not_superseded(self._generation)
        # If the write fails, it may have taken effect. A full version is right either way.
        chain, self._chain, manifest = self._chain, {}, link.manifest.encode()
        (version.folder / VERSION_MANIFEST).write_atomic(manifest)
        size = len(manifest) + sum(link.stored.values())
        self._chain = ({} if version.is_full else chain) | {
            version: {*link.stored, VERSION_MANIFEST}
        }
        self._size = len(manifest) if version.is_full else self._size + size
        log.info("published %s, %s", printable(version.folder), format_size(size))

    def prune(self, version: Version) -> None:
        """Keep the previous full version and its patches, for those who are reading them."""
        try:
            if version.is_full:
                older = [each for each in self._publication.versions() if each < version]
                previous = newest_committed(older)
                incomplete = [each for each in older if not previous or each > previous]
                self._expired = incomplete + (unneeded(older, previous) if previous else [])
            due, self._expired = self._expired[:_DELETED_AT_ONCE], self._expired[_DELETED_AT_ONCE:]
            for _, alike in groupby(due, attrgetter("is_full")):  # so that a base goes last
                deleting = prefetch_map(Version.delete, [*alike], version.home.readers(1))
                deque(track_progress(deleting), maxlen=0)
        except OSError as error:
            log.warning("could not delete an old version: %s", printable(describe(error)))

    def _has_its_files(self) -> bool:
        """Look into the chain's two ends, and into one more version in turn."""
        chain = [*self._chain]

        def has_them(version: Version) -> bool:
            return self._chain[version].issubset(version.folder.names())

        chosen = {chain[0], chain[-1], chain[self._sequence * _STRIDE % len(chain)]}
        return all([*prefetch_map(has_them, chosen, self._publication.folder.readers(1))])

    def _delete_incomplete(self, listed: list[Version]) -> None:
        """Before writing, so that a version that filled the disk does not starve the next.

        The job that this one has just taken over from may be about to commit, so `prune` has its.
        """
        for each in reversed([each for each in listed if each.generation <= self._generation]):
            if each in self._chain or each.is_committed():
                return
            if each.generation != self._generation - 1:
                each.delete()

    def _check_is_free(self) -> None:
        folder = self._publication.folder
        if folder.is_file() or folder.parent.is_file():
            raise CheckpointError(f"{folder} is or lies in a file; publish to a folder")
        if not self._publication.exists() and is_taken(folder):
            raise CheckpointError(
                f"{folder} holds a run or a model; publish to a folder of its own"
            )
