"""How ranks stop early: together, and at the same step."""

from collections.abc import Mapping

from orchestrator.control.coordinator import Stop
from orchestrator.control.dag import ARRIVE, TRAINING, Decision, DecisionContext
from orchestrator.control.plan import Plan, PlanBuilder


class Restarting(BaseException):
    """Ends a rank's function, after a save or a snapshot, so that the job can be placed again.

    Like KeyboardInterrupt, it passes a training loop's `except Exception`.
    """

    def __init__(self, is_resize: bool) -> None:
        super().__init__("the job is being placed again")
        self.is_resize = is_resize


def stop_plan(is_signalled: bool) -> Plan[bool]:
    plan = PlanBuilder("should_stop()")
    signalled = plan.step(lambda: is_signalled, name=ARRIVE, thread=TRAINING)
    return plan.build(plan.decide(_anyone, signalled))


def _anyone(reports: Mapping[int, bool], context: DecisionContext) -> Decision[bool]:
    stop = context.memory(Stop)
    stop.is_polled = True
    if any(reports.values()):
        stop.is_requested = True
    return Decision(stop.is_requested)
