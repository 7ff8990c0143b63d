"""A plan is a DAG of steps, and each step says who runs it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from orchestrator.errors import CheckpointError, format_ranks

ARRIVE = "arrive"


class Role(Enum):
    EVERY_RANK = "every rank"
    MAIN = "main rank"  # rank 0, or the first rank of each node when disks are not shared
    FIRST = "rank 0"


class Thread(Enum):
    TRAINING = "training"
    BACKGROUND = "background"


@dataclass(frozen=True)
class World:
    """The ranks that take part, by the node that each runs on."""

    nodes: tuple[str, ...]
    mains: tuple[int, ...] = ()  # for each rank, the first that shares its disk; none if all do

    @classmethod
    def with_a_disk_per_node(cls, nodes: tuple[str, ...]) -> "World":
        firsts: dict[str, int] = {}
        return cls(nodes, tuple(firsts.setdefault(node, rank) for rank, node in enumerate(nodes)))

    @cached_property
    def size(self) -> int:
        return len(self.nodes)

    @cached_property
    def disks(self) -> dict[int, list[int]]:
        """The ranks that write to the same storage, by the main rank among them."""
        groups: dict[int, list[int]] = {}
        for rank in range(self.size):
            groups.setdefault(self.main_of(rank), []).append(rank)
        return groups

    def main_of(self, rank: int) -> int:
        return self.mains[rank] if self.mains else 0

    def ranks(self, who: Role) -> Collection[int]:
        if who is Role.MAIN:
            return self.disks.keys()
        return range(self.size if who is Role.EVERY_RANK else 1)

    def name(self, ranks: Sequence[int]) -> str:
        nodes = list(dict.fromkeys(self.nodes[rank] for rank in sorted(ranks)))
        where = ", ".join(nodes) if len(nodes) <= 4 else f"{len(nodes)} nodes"
        return f"{format_ranks(ranks)} (on {where})"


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


def all_reports(reports: Reports, world: World, memory: dict[str, Any]) -> Decision:
    return Decision(dict(reports))


def own_mains_report(reports: Reports, world: World, memory: dict[str, Any]) -> Decision:
    return Decision(reports[0], {rank: reports[main] for rank, main in enumerate(world.mains)})


class Step(NamedTuple):
    name: str
    who: Role
    thread: Thread
    after: tuple[str, ...] = ()
    collective: bool = False
    decide: Decide = first_report
    wants_timeline: bool = False


@dataclass(frozen=True)
class Plan:
    """Steps in an order that can run. A plan that could hang is refused here."""

    call: str  # as the user made it; all ranks must have made the same one
    steps: tuple[Step, ...]
    result: str = ARRIVE  # the step whose decision the call returns
    label: str | None = None  # its name in the dashboard; without one it is not shown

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
                step.who is not Role.EVERY_RANK or step.thread is not Thread.TRAINING
            ):
                raise self._refusal(step, "must run on the training thread of every rank")
            if step.collective:
                if last_collective and last_collective not in ancestors[step.name]:
                    raise self._refusal(step, f"has no fixed order with {last_collective!r}")
                last_collective = step.name
        if self.result not in ancestors:
            raise CheckpointError(f"the plan for {self.call} has no step {self.result!r}")

    def __getitem__(self, name: str) -> Step:
        return self._by_name[name]

    @cached_property
    def _by_name(self) -> dict[str, Step]:
        return {step.name: step for step in self.steps}

    def _refusal(self, step: Step, reason: str) -> CheckpointError:
        return CheckpointError(f"the plan for {self.call} is refused: {step.name!r} {reason}")
