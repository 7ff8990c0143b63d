"""What the coordinator knows of a plan: its steps, who runs them, and what it decides on them."""

import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

from orchestrator.control.world import Role, World

T = TypeVar("T")

ARRIVE = "arrive"  # the first step of every plan, at which the ranks meet


class Thread(Enum):
    TRAINING = "training"
    BACKGROUND = "background"


TRAINING, BACKGROUND = Thread.TRAINING, Thread.BACKGROUND


@dataclass(frozen=True)
class Decision(Generic[T]):
    """The coordinator's answer to the reports of a step."""

    shared: T | None = None  # for the ranks that have no answer of their own
    by_rank: Mapping[int, T] = field(default_factory=dict)

    def for_rank(self, rank: int) -> T | None:
        return self.by_rank.get(rank, self.shared)


class DecisionContext:
    """What the coordinator's decisions have to go by, besides the reports."""

    def __init__(self, world: World, *memories: object) -> None:
        self.world = world
        self._memories: dict[type, Any] = {type(memory): memory for memory in memories}

    def memory(self, kind: type[T]) -> T:
        """The one object of this class, which lasts from call to call."""
        if kind not in self._memories:
            self._memories[kind] = kind()
        memory: T = self._memories[kind]
        return memory


def from_first_rank(reports: Mapping[int, T], context: DecisionContext) -> Decision[T]:
    return Decision(reports[0])


def from_all_ranks(reports: Mapping[int, T], context: DecisionContext) -> Decision[dict[int, T]]:
    return Decision(dict(reports))


def union_of_all(reports: Mapping[int, set[T]], context: DecisionContext) -> Decision[set[T]]:
    return Decision(set[T]().union(*reports.values()))


def from_own_main(reports: Mapping[int, T], context: DecisionContext) -> Decision[T]:
    mains = context.world.mains
    return Decision(reports[0], {rank: reports[main] for rank, main in enumerate(mains)})


class Step(NamedTuple):
    name: str
    on: Role
    thread: Thread
    collective: bool
    after: tuple[str, ...]  # the nearest steps that it waits for
    decisions: tuple[str, ...]  # the steps whose decisions it takes
    wants_timeline: bool
    decide: Callable[[Any, DecisionContext], Decision[Any]] | None = None


class Dag(NamedTuple):
    """All ranks must arrive with equal ones."""

    call: str  # as the user made it
    steps: tuple[Step, ...]  # in an order that can run
    decisions: tuple[str, ...]  # those that the call's result takes
    label: str | None  # its name in the dashboard; without one it is not shown
    # A step, and what to add to the message of a failure once that step has passed.
    milestone: tuple[str, str] | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_dag, (pickle.dumps(tuple(self)),)

    def still_wanted(self, failed: Iterable[str]) -> set[str]:
        """The steps that still lead to an outcome. Each step that none waits for is an outcome."""
        doomed = set(failed)
        for step in self.steps:
            if doomed.intersection(step.after):
                doomed.add(step.name)
        awaited = {name for step in self.steps for name in step.after}
        wanted = {step.name for step in self.steps} - awaited - doomed
        for step in reversed(self.steps):
            if step.name in wanted:
                wanted.update(step.after)
        return wanted


@lru_cache(maxsize=16)
def _unpickle_dag(data: bytes) -> Dag:
    """Once, and not for every rank that arrives with it."""
    return Dag(*pickle.loads(data))
