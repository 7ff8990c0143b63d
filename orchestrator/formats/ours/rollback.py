"""The file by which a run's current line ends at an earlier checkpoint, until the next save."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass

from orchestrator.errors import ROLLED_BACK, CheckpointError, DamageError, parsing
from orchestrator.formats import limits
from orchestrator.formats.ours.manifest import Lineage
from orchestrator.storage import Location

# Not hidden, so that a copy of the run has it, and the listing of its checkpoints shows it.
_NAME = re.compile(r"rollback-e([1-9][0-9]*)\.json")


@dataclass(frozen=True)
class Rollback:
    generation: int  # it overrules the commits and snapshots of this one, and of those before
    step: int
    lineage: Lineage  # of the checkpoint that it goes to

    @classmethod
    def read(cls, run: Location, generation: int) -> "Rollback":
        try:
            with parsing(file := _file(run, generation)):
                document = limits.read_json(file)
                return cls(generation, int(document["step"]), Lineage.decode(document["lineage"]))
        except DamageError as error:
            raise DamageError(f"{error}. Delete it, and roll back again.") from None

    def write(self, run: Location) -> None:
        document = {"step": self.step, "lineage": asdict(self.lineage)}
        _file(run, self.generation).write_atomic(json.dumps(document).encode())

    def abandons(self, generation: int, lineage: Lineage) -> bool:
        """Return whether a snapshot that a job of that generation took is left behind."""
        return generation <= self.generation and not self.lineage.descends_from(lineage)

    def describe(self, run: Location) -> str:
        return (
            f"{run} {ROLLED_BACK} {self.step}, so this job cannot go on. Start it again, and it "
            "resumes from there."
        )


def last_rollback(names: Iterable[str]) -> int:
    """Give the generation of the last rollback among a run's entries, or 0."""
    return max((int(match[1]) for match in map(_NAME.fullmatch, names) if match), default=0)


def rollback_check(run: Location) -> Callable[[], None]:
    """Make a function that raises if the run has been rolled back since this call."""
    seen = last_rollback(run.names())

    def check() -> None:
        if last_rollback(run.names()) != seen:
            raise CheckpointError(f"{run} has just been rolled back, so pruning has stopped")

    return check


def _file(run: Location, generation: int) -> Location:
    return run / f"rollback-e{generation}.json"
