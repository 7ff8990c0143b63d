"""The emergency save: once the ranks are gone, the agents commit the newest snapshot to storage."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import TypeVar, cast

from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.catalog import writer_of
from orchestrator.formats.ours.history import History
from orchestrator.formats.ours.manifest import Manifest
from orchestrator.formats.ours.run import MARK, Run, SaveAttempt
from orchestrator.formats.ours.shard import FileDigest
from orchestrator.storage import Location, locate
from orchestrator.tiers.agent import Agents
from orchestrator.tiers.inventory import Inventory, RunSettings, WholeSnapshot
from orchestrator.tiers.memory import MemoryTier
from orchestrator.tiers.transfer import Digests, commit, copy
from orchestrator.util.waiting import retrying_for

Method = TypeVar("Method", bound=Callable[..., object])

_SLOWEST_STORAGE = 5e6  # bytes a second
_STORAGE_SECONDS = 120  # for what takes a few small requests


def commit_newest(
    inventory: Inventory, run: str, may_have_successor: bool = False
) -> tuple[int, str] | None:
    """Returns the step and the folder, or None if storage has nothing to gain.

    With `may_have_successor`, the commit fences nobody, and all later states sort after it.
    """
    found = filter(None, inventory.agents.ask_all(_settings_of, run).values())
    settings = max(found, key=lambda each: each.job, default=None)
    snapshot = next(inventory.whole(run, verify=True), None)
    if not (snapshot and settings):
        raise CheckpointError("no snapshot is whole any more")
    retrying = settings.timeout if locate(settings.run).has_slow_requests else 0
    agents = replace(inventory.agents, timeout=_STORAGE_SECONDS + retrying)
    manifest = Manifest.read(snapshot.folder(agents))
    shares = _shards_by_node(snapshot, manifest)
    on = {node: _RunOnNode(settings, node) for node in agents.handles}
    disks = list(shares)[:1] if settings.is_shared else list(shares)
    if _is_committed(snapshot, agents.only(disks) if settings.is_shared else agents, settings):
        return None

    if may_have_successor:  # it keeps the snapshot's own place, which a dead save may have taken
        agents.collect({n: agents.handles[n].submit(on[n].clear, manifest) for n in disks})
    else:  # a generation of its own, since an unfinished save may have taken any name in the ranks'
        claims = (agents.ask(n, on[n].claim_generation, snapshot.after[0]) for n in disks)
        manifest = replace(manifest, generation=max(claims), sequence=1)
    if not (disks := [node for node in disks if agents.ask(node, on[node].begin, manifest)]):
        raise CheckpointError("another agent is committing this snapshot")
    writing = {}
    for node, shards in shares.items():
        files, source = (
            shards | (manifest.files if node in disks else {}),
            snapshot.folder(agents, node),
        )
        writing[node] = agents.handles[node].submit(on[node].write, manifest, source, files)
    agents.allowing(snapshot.size, _SLOWEST_STORAGE).collect(writing)
    folders = [
        agents.ask(n, on[n].commit, manifest, manifest.shards if settings.is_shared else shares[n])
        for n in disks
    ]
    if settings.is_shared:  # on the nodes' own disks, older ones may be the only ones with copies
        agents.ask(disks[0], on[disks[0]].prune)
    return snapshot.step, folders[0] if disks[0] in manifest.nodes else f"{disks[0]}:{folders[0]}"


def _shards_by_node(
    snapshot: WholeSnapshot, manifest: Manifest
) -> dict[str, dict[str, FileDigest]]:
    """Give each shard to a node, its rank's if possible: the driver's may not see the storage."""
    shares: dict[str, dict[str, FileDigest]] = defaultdict(dict)
    for name, nodes in snapshot.holders:
        if (rank := writer_of(name)) is not None:
            node = manifest.nodes[rank] if manifest.nodes[rank] in nodes else nodes[0]
            shares[node][name] = manifest.shards[name]
    return shares


def _is_committed(snapshot: WholeSnapshot, agents: Agents, settings: RunSettings) -> bool:
    found = (agents.ask(n, _RunOnNode(settings, n).newest_commit) for n in agents.handles)
    newest, writers = max(filter(None, found), default=(None, []))
    if not newest or not (settings.is_shared or agents.handles.keys() >= set(writers)):
        return False
    is_same = (
        snapshot.after == (newest.generation, newest.sequence) and snapshot.step == newest.step
    )
    return is_same or not snapshot.is_at_least_as_new_as(newest)


def _settings_of(memory: MemoryTier, run: str) -> RunSettings | None:
    settings: RunSettings | None = memory.settings.get(run)
    return settings


def _retrying(method: Method) -> Method:
    """Retry a store's errors for as long as the job's own saves do."""

    @wraps(method)
    def run(self: "_RunOnNode", *arguments: object) -> object:
        with retrying_for(self._settings.timeout, limit=self._settings.timeout):
            return method(self, *arguments)

    return cast(Method, run)


class _RunOnNode:
    """Its methods run in that node's agent, since the driver may not see the storage."""

    def __init__(self, settings: RunSettings, node: str) -> None:
        self._settings, self._node = settings, node

    @_retrying
    def newest_commit(self, _: MemoryTier) -> tuple[SaveAttempt, list[str]] | None:
        """The current line's newest commit, and the nodes that wrote it."""
        newest = next((c for c in History(self._run).line() if not c.is_damaged), None)
        if not (newest and newest.is_finite):
            return None
        return newest.attempt, Manifest.read(newest.attempt.folder).nodes

    @_retrying
    def claim_generation(self, _: MemoryTier, least: int) -> int:
        return self._run.claim_generation(self._settings.job, least)

    @_retrying
    def clear(self, _: MemoryTier, manifest: Manifest) -> None:
        self._run.check_not_superseded(manifest.generation)
        if (attempt := self._attempt(manifest)).is_ours() and not attempt.is_committed():
            attempt.delete()

    @_retrying
    def begin(self, _: MemoryTier, manifest: Manifest) -> bool:
        """False if this node shares its disk with one that has begun."""
        attempt, settings = self._attempt(manifest), self._settings
        if MARK in attempt.folder.names():
            return False
        self._run.reclaim_generation(attempt.generation)
        attempt.begin(manifest.files, manifest.lineage)
        if settings.has_hook and (settings.is_shared or self._node == manifest.nodes[0]):
            self._run.hook_marker(attempt.name).claim()
        return True

    @_retrying
    def write(self, _: MemoryTier, manifest: Manifest, source: Location, files: Digests) -> None:
        folder = self._attempt(manifest).folder
        if not (folder / MARK).wait_until_visible():
            raise CheckpointError(f"{folder} is not the folder that the other nodes see")
        copy(files, source, folder)
        folder.sync()

    @_retrying
    def commit(self, _: MemoryTier, manifest: Manifest, shards: Digests) -> str:
        attempt = self._attempt(manifest)
        commit(attempt.folder, manifest, shards, attempt.check_current)
        return str(attempt.folder)

    @_retrying
    def prune(self, _: MemoryTier) -> None:
        """The job's own last save stays, since its script may look for that."""
        spared = self._run.commits()[-2:]
        for expired in self._settings.retention.deletable(History(self._run), spared.__contains__):
            expired.delete()

    @property
    def _run(self) -> Run:
        return Run(locate(self._settings.folders.get(self._node, self._settings.run)))

    def _attempt(self, manifest: Manifest) -> SaveAttempt:
        return SaveAttempt(manifest.generation, manifest.sequence, manifest.step, self._run.folder)
