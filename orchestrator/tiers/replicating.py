"""The requests by which ranks have the agents complete a snapshot in memory.

They lie apart from the ranks' steps, so that an agent does not import torch to run them.
"""

from orchestrator.formats.ours.manifest import Manifest
from orchestrator.storage import Location
from orchestrator.tiers import transfer
from orchestrator.tiers.inventory import RunSettings, store_settings
from orchestrator.tiers.memory import Eviction, MemoryTier, SnapshotId


def fetch(
    memory: MemoryTier, eviction: Eviction, source: Location, files: transfer.Digests
) -> None:
    """Copy files of the new snapshot from another node."""
    memory.evict(eviction)
    previous = memory.folder(eviction.whole) if eviction.whole else None
    transfer.copy(files, source, memory.folder(eviction.new), previous)


def commit(
    memory: MemoryTier, snapshot: SnapshotId, manifest: Manifest, settings: RunSettings
) -> None:
    store_settings(memory, settings)
    transfer.commit(memory.folder(snapshot), manifest, {})
