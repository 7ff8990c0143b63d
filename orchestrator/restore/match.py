"""What a restore is about to load, and where to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from orchestrator.formats.ours.manifest import Manifest, Metric
from orchestrator.restore.mismatches import Mismatches
from orchestrator.restore.models import ModelMatch
from orchestrator.state.optimizer import Entries


@dataclass(frozen=True)
class Restored:
    """The checkpoint that `restore` loaded."""

    step: int | None
    path: str
    metrics: dict[str, Metric]
    tier: str = "storage"  # or "memory"


@dataclass
class Match:
    restored: Restored
    is_weights_only: bool
    mismatches: Mismatches
    entries: Entries = field(default_factory=dict)  # where optimizers find their tensors
    verify_reads: Callable[[], None] = lambda: None  # as in `Source`
    models: list[ModelMatch] = field(default_factory=list)
    documents: dict[str, Any] = field(default_factory=dict)  # decoded, by name
    skip: frozenset[str] = frozenset()
    rates: list[tuple[dict[str, Any], Any]] = field(default_factory=list)  # for the live groups
    branches_rng: bool = False  # whether the run goes on, but with no saved RNG for this rank
    manifest: Manifest | None = None  # if it is ours
