"""Generations, by which the newest job that writes to a folder fences the older ones."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from orchestrator.errors import CheckpointError
from orchestrator.storage import Location

_CLAIM = re.compile(r"epoch-([0-9]+)")
_JOB = re.compile(r"job-([0-9]+)-([0-9]+)")


@dataclass(frozen=True, order=True)
class Job:
    """Orders the jobs of a folder by when they opened it."""

    generation_seen: int
    opened_at: int  # nanoseconds; clocks matter only between jobs that saw the same generation

    @property
    def name(self) -> str:
        return f"job-{self.generation_seen}-{self.opened_at}"


@dataclass(frozen=True)
class Fenced(ABC):
    """A folder that one job at a time writes to."""

    folder: Location

    control_name: ClassVar[str]  # of the hidden folder that holds the claims

    @property
    def control(self) -> Location:
        return self.folder / self.control_name

    def latest_generation(self) -> int:
        # A folder that was copied without its hidden files has generations in its entries' names.
        return max([_last_claim(self.control.names()), *self._generations_in_names()])

    def claim_generation(self, job: Job, least: int = 1) -> int:
        """Claim a generation, which fences older jobs. Raise if a newer job opened the folder."""
        self.folder.check_mount()
        control = self.control
        (control / job.name).claim()
        generation, is_claimed = max(job.generation_seen, least - 1), False
        while True:
            # A job announces itself before it claims, and looks for rivals afterwards too. So the
            # older of two gives way even on Mountpoint, where both can win one claim.
            names = control.names()
            others = [Job(int(m[1]), int(m[2])) for m in map(_JOB.fullmatch, names) if m]
            if any(other > job for other in others):
                (control / job.name).remove()
                raise self._superseded("this one")
            if is_claimed:
                break
            generation = max(generation, _last_claim(names)) + 1
            is_claimed = self._claim(generation).claim()
        for older in (other for other in others if other < job):
            (control / older.name).remove()
        return generation

    def has_generation(self, generation: int) -> bool:
        return self._claim(generation).is_listed()

    def reclaim_generation(self, generation: int) -> None:
        self._claim(generation).claim()

    def check_not_superseded(self, generation: int) -> None:
        if _last_claim(self.control.names()) > generation:
            raise self._superseded(f"this one (generation {generation})")

    @abstractmethod
    def _generations_in_names(self) -> Iterable[int]: ...

    @abstractmethod
    def _superseded(self, who: str) -> CheckpointError: ...

    def _claim(self, generation: int) -> Location:
        return self.control / f"epoch-{generation}"


def _last_claim(names: Iterable[str]) -> int:
    return max((int(claim[1]) for claim in map(_CLAIM.fullmatch, names) if claim), default=0)
