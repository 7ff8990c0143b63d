"""Commits a snapshot to the run's storage, when the ranks that took it are gone."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar, cast

from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.annotations import delete_unless_pinned
from orchestrator.formats.ours.history import History
from orchestrator.formats.ours.manifest import Lineage, Manifest
from orchestrator.formats.ours.rollback import rollback_check
from orchestrator.formats.ours.run import MARK, Run, SaveAttempt
from orchestrator.storage import Location, locate
from orchestrator.tiers.inventory import RunSettings
from orchestrator.tiers.transfer import Digests, commit, copy
from orchestrator.util.waiting import retrying_for

Method = TypeVar("Method", bound=Callable[..., object])


def _retrying(method: Method) -> Method:
    """Retry a store's errors for as long as the job's own saves do."""

    @wraps(method)
    def run(self: "RunOnNode", *arguments: object) -> object:
        with retrying_for(self._settings.timeout, limit=self._settings.timeout):
            return method(self, *arguments)

    return cast(Method, run)


class RunOnNode:
    """Its methods must run on that node, since another may not see the same storage."""

    def __init__(self, settings: RunSettings, node: str) -> None:
        self._settings, self._node = settings, node

    @_retrying
    def newest_commit(self) -> tuple[SaveAttempt, list[str]] | None:
        """The current line's newest commit, and the nodes that wrote it."""
        newest = next((c for c in History(self._run).line() if not c.is_damaged), None)
        if not (newest and newest.is_finite):
            return None
        return newest.attempt, Manifest.read(newest.attempt.folder).nodes

    @_retrying
    def has_abandoned(self, generation: int, lineage: Lineage) -> bool:
        return History(self._run).abandons_snapshot(generation, lineage)

    @_retrying
    def claim_generation(self, least: int) -> int:
        return self._run.claim_generation(self._settings.job, least)

    @_retrying
    def clear(self, manifest: Manifest) -> None:
        self._run.check_not_superseded(manifest.generation)
        if (attempt := self.attempt(manifest)).is_ours() and not attempt.is_committed():
            attempt.delete()

    @_retrying
    def begin(self, manifest: Manifest) -> bool:
        """False if this node shares its disk with one that has begun."""
        attempt, settings = self.attempt(manifest), self._settings
        if MARK in attempt.folder.names():
            return False
        self._run.reclaim_generation(attempt.generation)
        attempt.begin(manifest.files, manifest.lineage)
        if settings.has_hook and (settings.is_shared or self._node == manifest.nodes[0]):
            self._run.hook_marker(attempt.name).claim()
        return True

    @_retrying
    def write(self, manifest: Manifest, source: Location, files: Digests) -> None:
        folder = self.attempt(manifest).folder
        if not (folder / MARK).wait_until_visible():
            raise CheckpointError(f"{folder} is not the folder that the other nodes see")
        copy(files, source, folder)
        folder.sync()

    @_retrying
    def commit(self, manifest: Manifest, shards: Digests) -> str:
        attempt = self.attempt(manifest)
        commit(attempt.folder, manifest, shards, attempt.check_current)
        return str(attempt.folder)

    @_retrying
    def prune(self) -> None:
        """The job's own last save stays, since its script may look for that."""
        check, spared = rollback_check(self._run.folder), self._run.commits()[-2:]
        for expired in self._settings.retention.deletable(History(self._run), spared.__contains__):
            delete_unless_pinned(expired, check)

    @property
    def _run(self) -> Run:
        return Run(locate(self._settings.folders.get(self._node, self._settings.run)))

    def attempt(self, manifest: Manifest) -> SaveAttempt:
        return SaveAttempt(manifest.generation, manifest.sequence, manifest.step, self._run.folder)
