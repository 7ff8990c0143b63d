"""How ranks agree to stop early or to save: together, and at the same step."""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import NamedTuple

from orchestrator.control.dag import ARRIVE, TRAINING, Decision, DecisionContext
from orchestrator.control.plan import Plan, PlanBuilder
from orchestrator.control.stop import Stop
from orchestrator.run.schedule import Due


class Restarting(BaseException):
    """Ends a rank's function, after a save or a snapshot, so that the job can be placed again.

    Like KeyboardInterrupt, it passes a training loop's `except Exception`.
    """

    def __init__(self, is_resize: bool) -> None:
        super().__init__("the job is being placed again")
        self.is_resize = is_resize


class Gradients(IntEnum):
    """What a rank's gradients mean for a save that is due. The highest of all ranks counts."""

    USED = 0
    PENDING = 1  # the save waits for the optimizer's step
    NOT_WORTH_WAITING = 2


class Vote(NamedTuple):
    should_stop: bool
    due: Due | None = None
    has_failed: bool = False  # the save in flight
    hook_failure: str | None = None
    gradients: Gradients = Gradients.USED


def vote_plan(call: str, vote: Callable[[], Vote]) -> Plan[Vote]:
    plan = PlanBuilder(call)
    return plan.build(plan.decide(_count, plan.step(vote, name=ARRIVE, thread=TRAINING)))


def _count(votes: Mapping[int, Vote], context: DecisionContext) -> Decision[Vote]:
    stop = context.memory(Stop)
    stop.is_polled = True
    stop.is_requested |= any(vote.should_stop for vote in votes.values())
    has_failed = any(vote.has_failed for vote in votes.values())
    gradients, first = max(vote.gradients for vote in votes.values()), votes[0]
    return Decision(Vote(stop.is_requested, first.due, has_failed, first.hook_failure, gradients))
