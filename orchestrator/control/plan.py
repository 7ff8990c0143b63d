"""A plan is a DAG of steps, and each step says who runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any

from orchestrator.errors import CheckpointError, name_ranks

ARRIVE = "arrive"


class Who(Enum):
    EVERY_RANK = "every rank"
    MAIN = "main rank"  # rank 0, or the first rank of each node when disks are not shared


class Thread(Enum):
    TRAINING = "training"
    BACKGROUND = "background"


@dataclass(frozen=True)
class World:
    """The ranks that take part, by the node that each runs on."""

    nodes: tuple[str, ...]
    shared_storage: bool = True

    @property
    def size(self) -> int:
        return len(self.nodes)

    @cached_property
    def disks(self) -> list[list[int]]:
        """The ranks, grouped by the storage that they write to."""
        groups: dict[str | None, list[int]] = {}
        for rank, node in enumerate(self.nodes):
            groups.setdefault(None if self.shared_storage else node, []).append(rank)
        return list(groups.values())

    def ranks(self, who: Who) -> Sequence[int]:
        return range(self.size) if who is Who.EVERY_RANK else [group[0] for group in self.disks]

    def name(self, ranks: Sequence[int]) -> str:
        nodes = list(dict.fromkeys(self.nodes[rank] for rank in sorted(ranks)))
        where = ", ".join(nodes) if len(nodes) <= 4 else f"{len(nodes)} nodes"
        return f"{name_ranks(ranks)} (on {where})"


@dataclass(frozen=True)
class Decision:
    """What the steps that come after a step are told about it."""

    shared: Any = None
    by_rank: Mapping[int, Any] = field(default_factory=dict)

    def for_rank(self, rank: int) -> Any:
        return self.by_rank.get(rank, self.shared)


Reports = Mapping[int, Any]
# Runs in the coordinator once all reports of a step are in. The dict outlives the plan.
Decide = Callable[[Reports, World, dict[str, Any]], Decision]


def first_report(reports: Reports, world: World, memory: dict[str, Any]) -> Decision:
    return Decision(reports[min(reports)])


@dataclass(frozen=True)
class Step:
    name: str
    who: Who
    thread: Thread
    after: tuple[str, ...] = ()
    collective: bool = False
    decide: Decide = first_report


@dataclass(frozen=True)
class Plan:
    """Steps in an order that can run. A plan that could hang is refused here."""

    call: str  # as the user made it; all ranks must have made the same one
    steps: tuple[Step, ...]
    result: str = ARRIVE  # the step whose decision the call returns

    def __post_init__(self) -> None:
        ancestors: dict[str, set[str]] = {}
        last_collective = None
        for step in self.steps:
            if step.name in ancestors:
                raise self._refusal(step, "appears twice")
            if unknown := set(step.after) - ancestors.keys():
                raise self._refusal(step, f"needs {sorted(unknown)}, which must come before it")
            ancestors[step.name] = set(step.after).union(*(ancestors[s] for s in step.after))
            if step.name != ARRIVE and ARRIVE not in ancestors[step.name]:
                raise self._refusal(step, f"could run before every rank has reached {ARRIVE!r}")
            if (step.collective or step.name == ARRIVE) and (
                step.who is not Who.EVERY_RANK or step.thread is not Thread.TRAINING
            ):
                raise self._refusal(step, "must run on the training thread of every rank")
            if step.collective:
                if last_collective and last_collective not in ancestors[step.name]:
                    raise self._refusal(step, f"has no fixed order with {last_collective!r}")
                last_collective = step.name
        if self.result not in ancestors:
            raise CheckpointError(f"the plan for {self.call} has no step {self.result!r}")

    def __getitem__(self, name: str) -> Step:
        return next(step for step in self.steps if step.name == name)

    def _refusal(self, step: Step, reason: str) -> CheckpointError:
        return CheckpointError(f"the plan for {self.call} is refused: {step.name!r} {reason}")
