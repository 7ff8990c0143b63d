"""The arguments of a `Checkpointer`, parsed once into small values."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orchestrator.errors import CheckpointError
from orchestrator.run.hooks import Commit
from orchestrator.run.opening import StorageOptions
from orchestrator.run.schedule import Interval
from orchestrator.save.workspace import StagingOptions
from orchestrator.tiers.retention import Retention


@dataclass(frozen=True)
class Options:
    timeout: float
    storage: StorageOptions
    staging: StagingOptions
    retention: Retention
    save_every: Interval
    snapshot_every: Interval
    on_commit: Callable[[Commit], object] | None
    step_timeout: float | None
    reports: bool  # to Ray Train or Tune

    def __post_init__(self) -> None:
        hook: Any = self.on_commit
        if hook is not None and (not callable(hook) or inspect.iscoroutinefunction(hook)):
            raise CheckpointError(f"on_commit must be a plain function of one commit, not {hook!r}")

    @property
    def reads_disks(self) -> bool:
        """Whether ranks read from other nodes' own disks."""
        return bool(self.storage.snapshot_root) or not self.storage.is_shared
