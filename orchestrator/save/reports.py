"""What steps tell each other. They pass through the coordinator, which must not import torch."""

from dataclasses import dataclass

from orchestrator.formats.ours.run import Attempt
from orchestrator.storage import Location


@dataclass(frozen=True)
class Opened:
    mains: tuple[int, ...]  # as in `World`. Nodes may turn out to share a disk after all.
    folders: dict[str, str]  # the run's path, by node
    token: str
    epoch: int  # the latest that any node knows of


@dataclass(frozen=True)
class Choice:
    candidates: list[Attempt | Location]  # to restore from, best first
    is_warm_start: bool


@dataclass(frozen=True)
class Beginning:
    """What a main rank has prepared on its disk."""

    epoch: int
    created: str
    earlier: str | None  # the name of the commit whose files may be reused
    publishes: bool
    exported_from: dict[str, str]  # for an export: the checkpoint's folder, by node


@dataclass(frozen=True)
class Committed:
    path: str
    step: int | None  # None for an export alone
