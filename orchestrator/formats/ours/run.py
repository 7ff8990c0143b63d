"""A run's folder: its attempts at checkpoints, their order, and the epochs that fence jobs."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field

from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.manifest import FORMAT, MANIFEST, VERSION
from orchestrator.storage import Location

CONTROL = ".orchestrator"
MARK = ".orchestrator-attempt"
_DAMAGED = ".orchestrator-damaged"
_ATTEMPT = re.compile(r"step-([0-9]+)_e([0-9]+)_s([0-9]+)")
_EPOCH = re.compile(r"epoch-([0-9]+)")


@dataclass(frozen=True, order=True)
class Attempt:
    """One try at a save. Later ones sort last, whatever their step or their files' times."""

    epoch: int
    sequence: int
    step: int
    run: Location = field(compare=False)

    @classmethod
    def named(cls, name: str, run: Location) -> "Attempt | None":
        match = _ATTEMPT.fullmatch(name)
        attempt = cls(int(match[2]), int(match[3]), int(match[1]), run) if match else None
        return attempt if attempt and attempt.name == name else None

    @property
    def name(self) -> str:
        return f"step-{self.step:08}_e{self.epoch}_s{self.sequence}"

    @property
    def folder(self) -> Location:
        return self.run / self.name

    def begin(self) -> None:
        (self.folder / MARK).write([self._mark])
        self.folder.sync()  # or a power cut could keep the other files and lose the mark

    def is_committed(self) -> bool:
        return (self.folder / MANIFEST).is_file()

    def is_ours(self) -> bool:
        """Whether it bears our mark, in this version. We delete nothing else."""
        names = self.folder.names()
        if MARK not in names:
            return not names and self.folder.is_folder()
        mark = (self.folder / MARK).read()
        # A job that died while it wrote the mark has left nothing else.
        return mark == self._mark or (names == [MARK] and self._mark.startswith(mark))

    def is_marked_damaged(self) -> bool:
        return (self.folder / _DAMAGED).is_file()

    def mark_damaged(self) -> None:
        if self.is_ours():
            (self.folder / _DAMAGED).claim()

    def delete(self) -> None:
        """Manifest first and mark last, so that a crash leaves debris that we still recognise."""
        with suppress(FileNotFoundError):  # someone else is deleting it too
            (self.folder / MANIFEST).remove()
            self.folder.sync()
            for name in self.folder.names():
                if name != MARK:
                    (self.folder / name).remove()
            self.folder.sync()
            self.folder.remove()

    @property
    def _mark(self) -> bytes:
        return json.dumps({"format": FORMAT, "version": VERSION}).encode()


@dataclass(frozen=True)
class Run:
    folder: Location

    def exists(self) -> bool:
        return (self.folder / CONTROL).is_folder() or bool(self.attempts())

    def attempts(self) -> list[Attempt]:
        return sorted(filter(None, (Attempt.named(n, self.folder) for n in self.folder.names())))

    def commits(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts() if attempt.is_committed()]

    def newest_intact_commit(self) -> Attempt | None:
        newest_first = reversed(self.attempts())
        return next(
            (a for a in newest_first if a.is_committed() and not a.is_marked_damaged()), None
        )

    def latest_epoch(self) -> int:
        claims = map(_EPOCH.fullmatch, (self.folder / CONTROL).names())
        # A run that was copied without its hidden files still has epochs in its folders' names.
        named = [attempt.epoch for attempt in self.attempts()]
        return max([int(claim[1]) for claim in claims if claim] + named, default=0)

    def claim_epoch(self, after: int) -> int:
        epoch = after + 1
        while not self._claim(epoch).claim():
            epoch += 1
        return epoch

    def check_not_superseded(self, epoch: int) -> None:
        if self._claim(epoch + 1).is_file():
            raise CheckpointError(
                f"a newer job is saving to {self.folder}, so this one (epoch {epoch}) is "
                "superseded. Stop it, or give it a run folder of its own."
            )

    def _claim(self, epoch: int) -> Location:
        return self.folder / CONTROL / f"epoch-{epoch}"
