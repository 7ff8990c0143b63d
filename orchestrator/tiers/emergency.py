"""The emergency save: once the ranks are gone, the agents commit the newest snapshot to storage."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.catalog import writer_of
from orchestrator.formats.ours.manifest import Manifest
from orchestrator.formats.ours.shard import FileDigest
from orchestrator.storage import locate
from orchestrator.tiers.agent import Agents
from orchestrator.tiers.committing import RunOnNode
from orchestrator.tiers.inventory import Inventory, MemorySnapshot, RunSettings
from orchestrator.tiers.memory import MemoryTier

R = TypeVar("R")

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
    snapshot = replace(snapshot, agents=agents)
    manifest = Manifest.read(snapshot.folder())
    shares = _shards_by_node(snapshot, manifest)
    on = {node: RunOnNode(settings, node) for node in agents.handles}
    disks = list(shares)[:1] if settings.is_shared else list(shares)
    if _is_committed(snapshot, agents.only(disks) if settings.is_shared else agents, settings):
        return None
    generation, lineage = snapshot.after[0], snapshot.lineage
    if any(agents.ask(node, _call, on[node].has_abandoned, generation, lineage) for node in disks):
        return None

    if may_have_successor:  # it keeps the snapshot's own place, which a dead save may have taken
        agents.collect({n: agents.handles[n].submit(_call, on[n].clear, manifest) for n in disks})
    else:  # a generation of its own, since an unfinished save may have taken any name in the ranks'
        claims = (agents.ask(n, _call, on[n].claim_generation, snapshot.after[0]) for n in disks)
        manifest = replace(manifest, generation=max(claims), sequence=1)
    if not (disks := [node for node in disks if agents.ask(node, _call, on[node].begin, manifest)]):
        raise CheckpointError("another agent is committing this snapshot")
    writing = {}
    for node, shards in shares.items():
        files, source = (
            shards | (manifest.files if node in disks else {}),
            snapshot.folder(node),
        )
        writing[node] = agents.handles[node].submit(_call, on[node].write, manifest, source, files)
    agents.allowing(snapshot.size, _SLOWEST_STORAGE).collect(writing)
    folders = [
        agents.ask(
            n, _call, on[n].commit, manifest, manifest.shards if settings.is_shared else shares[n]
        )
        for n in disks
    ]
    if settings.is_shared:  # on the nodes' own disks, older ones may be the only ones with copies
        agents.ask(disks[0], _call, on[disks[0]].prune)
    return snapshot.step, folders[0] if disks[0] in manifest.nodes else f"{disks[0]}:{folders[0]}"


def _shards_by_node(
    snapshot: MemorySnapshot, manifest: Manifest
) -> dict[str, dict[str, FileDigest]]:
    """Give each shard to a node, its rank's if possible: the driver's may not see the storage."""
    shares: dict[str, dict[str, FileDigest]] = defaultdict(dict)
    for name, nodes in snapshot.holders:
        if (rank := writer_of(name)) is not None:
            node = manifest.nodes[rank] if manifest.nodes[rank] in nodes else nodes[0]
            shares[node][name] = manifest.shards[name]
    return shares


def _is_committed(snapshot: MemorySnapshot, agents: Agents, settings: RunSettings) -> bool:
    found = (agents.ask(n, _call, RunOnNode(settings, n).newest_commit) for n in agents.handles)
    newest, writers = max(filter(None, found), default=(None, []))
    if not newest or not (settings.is_shared or agents.handles.keys() >= set(writers)):
        return False
    is_same = snapshot.after == newest.position and snapshot.step == newest.step
    return is_same or not snapshot.is_at_least_as_new_as(newest)


def _call(memory: MemoryTier, method: Callable[..., R], *arguments: object) -> R:
    """Run in an agent, since the driver may not see the storage."""
    return method(*arguments)


def _settings_of(memory: MemoryTier, run: str) -> RunSettings | None:
    settings: RunSettings | None = memory.settings.get(run)
    return settings
