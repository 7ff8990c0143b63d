"""Plans: typed functions as steps, whose inputs are their edges.

    plan = PlanBuilder("count()")
    counts = plan.step(count_files, folder, on=MAIN)   # stays on the ranks that computed it
    total = plan.decide(add_up, counts)                # at the coordinator, for every rank
    return plan.build(total)

Every rank builds the same plan. One that could hang is refused while it is built.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeAlias, TypedDict, TypeVar, Unpack, overload

from orchestrator.control.dag import (
    ARRIVE,
    BACKGROUND,
    TRAINING,
    Dag,
    Decision,
    DecisionContext,
    Step,
    Thread,
)
from orchestrator.control.messages import Timeline
from orchestrator.control.world import EVERY_RANK, Role
from orchestrator.errors import CheckpointError

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
F = TypeVar("F")
R = TypeVar("R")
T_co = TypeVar("T_co", covariant=True)


@dataclass
class Results:
    """What one rank has learnt so far of one call, by step."""

    values: dict[str, Any] = field(default_factory=dict)
    decisions: dict[str, Any] = field(default_factory=dict)
    timeline: Timeline = field(default_factory=dict)

    def get(self, output: "Output[R] | None") -> R | None:
        """Its value, if this rank has that by now."""
        if output and output.values <= {*self.values} and output.decisions <= {*self.decisions}:
            return output.read(self)
        return None


@dataclass(frozen=True)
class Output(Generic[T_co]):
    """A value that will exist once some steps are done. Giving it to a step makes an edge."""

    read: Callable[[Results], T_co]
    values: frozenset[str] = frozenset()  # the steps whose return values it is made of
    decisions: frozenset[str] = frozenset()  # and those whose decisions it is made of

    def map(self, function: Callable[[T_co], R]) -> "Output[R]":
        """`function` must be quick. It runs on the rank, whenever the value is used."""
        return Output(lambda results: function(self.read(results)), self.values, self.decisions)


def combine(function: Callable[[A, B], R], first: Output[A], second: Output[B]) -> Output[R]:
    return Output(
        lambda results: function(first.read(results), second.read(results)),
        first.values | second.values,
        first.decisions | second.decisions,
    )


# As an input: when each step so far began, and when each rank finished it.
TIMELINE: Output[Timeline] = Output(lambda results: results.timeline)

In: TypeAlias = Output[A] | A


class StepOptions(TypedDict, total=False):
    on: Role  # by default, every rank
    thread: Thread  # by default, a background thread
    collective: bool
    after: Sequence[Output[object]]  # to wait for, besides the inputs
    is_local: bool  # whether it may start on a rank before the others have got that far
    name: str  # by default, the function's


class Task(NamedTuple):
    """A rank's side of a step."""

    step: Step
    ancestors: frozenset[str]
    run: Callable[[Results], Any]
    report: Callable[[Results], Any] = lambda results: None
    head_start: Callable[[Results], object] | None = None
    is_local: bool = False
    is_dropped: bool = False  # its value, once training goes on


class Cleanup(NamedTuple):
    needs: frozenset[str]  # it runs on the ranks that have finished these steps
    run: Callable[[Results], object]
    only_on_failure: bool


@dataclass(frozen=True)
class Plan(Generic[R]):
    dag: Dag
    tasks: tuple[Task, ...]
    cleanups: tuple[Cleanup, ...]
    result: Output[R]


class PlanBuilder:
    def __init__(self, call: str, label: str | None = None) -> None:
        self._call = call
        self._label = label
        self._tasks: dict[str, Task] = {}
        self._cleanups: list[Cleanup] = []
        self._milestone: tuple[str, str] | None = None

    # One overload for each number of inputs is how mypy gets to check them.
    # fmt: off
    @overload
    def step(self, function: Callable[[], R], /, **options: Unpack[StepOptions]) -> Output[R]: ...
    @overload
    def step(self, function: Callable[[A], R], a: In[A], /,
             **options: Unpack[StepOptions]) -> Output[R]: ...
    @overload
    def step(self, function: Callable[[A, B], R], a: In[A], b: In[B], /,
             **options: Unpack[StepOptions]) -> Output[R]: ...
    @overload
    def step(self, function: Callable[[A, B, C], R], a: In[A], b: In[B], c: In[C], /,
             **options: Unpack[StepOptions]) -> Output[R]: ...
    @overload
    def step(self, function: Callable[[A, B, C, D], R], a: In[A], b: In[B], c: In[C], d: In[D], /,
             **options: Unpack[StepOptions]) -> Output[R]: ...
    @overload
    def step(self, function: Callable[[A, B, C, D, E], R], a: In[A], b: In[B], c: In[C], d: In[D],
             e: In[E], /, **options: Unpack[StepOptions]) -> Output[R]: ...
    @overload
    def step(self, function: Callable[[A, B, C, D, E, F], R], a: In[A], b: In[B], c: In[C],
             d: In[D], e: In[E], f: In[F], /, **options: Unpack[StepOptions]) -> Output[R]: ...
    # fmt: on
    def step(
        self, function: Callable[..., R], /, *inputs: object, **options: Unpack[StepOptions]
    ) -> Output[R]:
        """Call `function(*inputs)` once the steps behind its inputs are done on all their ranks."""
        name, on = options.get("name") or function.__name__, options.get("on", EVERY_RANK)
        if not self._tasks and name != ARRIVE:
            self.step(lambda: None, name=ARRIVE, thread=TRAINING)
        outputs = [each for each in inputs if isinstance(each, Output)]
        for output in outputs:
            self._check_available(output, on, name)
        edges = [*outputs, *options.get("after", ())]
        awaited = {source for edge in edges for source in edge.values | edge.decisions}
        awaited |= self._tasks.keys() & {ARRIVE}
        implied = frozenset[str]().union(*(self._tasks[each].ancestors for each in awaited))
        step = Step(
            name,
            on,
            options.get("thread", BACKGROUND),
            options.get("collective", False),
            after=tuple(each for each in self._tasks if each in awaited - implied),
            decisions=tuple(sorted({source for each in outputs for source in each.decisions})),
            wants_timeline=any(output is TIMELINE for output in outputs),
        )
        is_local = options.get("is_local", False)
        task = Task(step, implied | awaited, _bind(function, inputs), is_local=is_local)
        self._check_cannot_hang(task)
        self._tasks[name] = task
        return Output(lambda results: results.values[name], values=frozenset([name]))

    def decide(
        self, function: Callable[[Mapping[int, A], DecisionContext], Decision[R]], report: Output[A]
    ) -> Output[R]:
        """Send what one step gave on each rank to the coordinator, which answers by `function`.

        The step passes only if `function` returns. The coordinator imports its module and those of
        the reports, so they must not import torch.
        """
        (name,) = report.values
        task = self._tasks[name]
        if task.step.decide or report.decisions:
            raise self._refusal(name, "can make one report, of its own value")
        step = task.step._replace(decide=function)
        self._tasks[name] = task._replace(step=step, report=report.read)
        return Output(lambda results: results.decisions[name], decisions=frozenset([name]))

    def head_start(self, step: Output[object], function: Callable[[A], object], a: In[A]) -> None:
        """Have a step's thread call `function(a)` while it waits for that step's release."""
        (name,) = step.values
        self._tasks[name] = self._tasks[name]._replace(head_start=_bind(function, [a]))

    def drop(self, step: Output[object]) -> None:
        """Let go of a value that only the training thread takes, as soon as training goes on."""
        (name,) = step.values
        self._tasks[name] = self._tasks[name]._replace(is_dropped=True)

    def on_end(self, function: Callable[[A], object], value: In[A]) -> None:
        """Run once the plan has ended, wherever `value` exists. It cannot change the outcome."""
        needs = value.values if isinstance(value, Output) else frozenset()
        self._cleanups.append(Cleanup(needs, _bind(function, [value]), only_on_failure=False))

    def on_failure(self, function: Callable[[A], object], value: Output[A]) -> None:
        """Like `on_end`, but only if some step has failed."""
        self._cleanups.append(Cleanup(value.values, _bind(function, [value]), only_on_failure=True))

    def milestone(self, passed: Output[object], note: str) -> None:
        """Have any failure after this step say what has been achieved all the same."""
        (name,) = passed.values | passed.decisions
        self._milestone = (name, note)

    def build(self, result: Output[R]) -> Plan[R]:
        """The call returns `result` once every step is done."""
        self._check_available(result, EVERY_RANK, "the result")
        tasks = tuple(self._tasks.values())
        steps, decisions = tuple(task.step for task in tasks), tuple(sorted(result.decisions))
        dag = Dag(self._call, steps, decisions, self._label, self._milestone)
        return Plan(dag, tasks, tuple(self._cleanups), result)

    def _check_available(self, output: Output[object], on: Role, user: str) -> None:
        for source in output.values:
            if not self._tasks[source].step.on.includes(on):
                raise self._refusal(user, f"takes {source!r} on ranks that do not run it")

    def _check_cannot_hang(self, task: Task) -> None:
        step = task.step
        if step.name in self._tasks:
            raise self._refusal(step.name, "appears twice")
        meets_the_others = step.collective or step.name == ARRIVE
        if meets_the_others and (step.on is not EVERY_RANK or step.thread is not TRAINING):
            raise self._refusal(step.name, "must run on the training thread of every rank")
        follows_others = any(self._tasks[each].step.on is not EVERY_RANK for each in step.after)
        needs_others = step.decisions or step.collective or step.wants_timeline or follows_others
        if task.is_local and needs_others:
            raise self._refusal(step.name, "needs the other ranks, and cannot be local")
        # A step that failed beside a collective could turn one rank back while another is inside.
        for name, other in self._tasks.items():
            if (step.collective or other.step.collective) and name not in task.ancestors:
                raise self._refusal(step.name, f"has no fixed order with {name!r}")

    def _refusal(self, name: str, reason: str) -> CheckpointError:
        return CheckpointError(f"the plan for {self._call} is refused: {name!r} {reason}")


def _bind(function: Callable[..., R], inputs: Sequence[object]) -> Callable[[Results], R]:
    return lambda results: function(
        *(each.read(results) if isinstance(each, Output) else each for each in inputs)
    )
