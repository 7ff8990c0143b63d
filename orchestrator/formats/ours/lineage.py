"""A checkpoint's identity, and what it descends from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.formats.ours.shard import checksum

# The run and the branch of all commits of formats 1 and 2, which therefore form one line.
UNRECORDED = ""


@dataclass(frozen=True)
class Lineage:
    """A branch is what one job saves between two restores.

    `forks` is a version vector. Unlike a chain of parents, it still tells an ancestor once the
    commits in between have been pruned.
    """

    id: str
    parent: str | None = field(compare=False)
    run: str  # the same for all that descend from one fresh start
    branch: str
    number: int  # counts the branch's saves and snapshots
    forks: Mapping[str, int] = field(default_factory=dict, compare=False)  # the last numbers

    @classmethod
    def start(cls, branch: str) -> "Lineage":
        """Where a job stands that has restored nothing. `branch` is random."""
        return cls("", None, branch, branch, 0)

    @classmethod
    def unrecorded(cls, id: str, generation: int, sequence: int) -> "Lineage":
        """For a commit of format 1 or 2."""
        return cls(id, None, UNRECORDED, UNRECORDED, generation << 32 | sequence)

    @classmethod
    def decode(cls, document: Mapping[str, Any]) -> "Lineage":
        id, run, branch = (str(document[name]) for name in ("id", "run", "branch"))
        parent = None if document["parent"] is None else str(document["parent"])
        forks = {str(name): int(number) for name, number in document["forks"].items()}
        return cls(id, parent, run, branch, int(document["number"]), forks)

    def fork(self, branch: str) -> "Lineage":
        """Where a job stands that has restored this checkpoint."""
        return replace(
            self, branch=branch, number=0, forks={**self.forks, self.branch: self.number}
        )

    def child(self, parent: str | None) -> "Lineage":
        """The branch's next save or snapshot. Every rank derives the same id."""
        number = self.number + 1
        id = checksum(f"{self.branch}-{number}".encode())
        return replace(self, id=id, parent=parent, number=number)

    def descends_from(self, other: "Lineage") -> bool:
        """A checkpoint descends from itself too."""
        last = self.number if other.branch == self.branch else self.forks.get(other.branch, -1)
        return other.number <= last
