"""The call in which the ranks agree on the frozen weights that a save may leave out."""

from orchestrator.control.dag import TRAINING, union_of_all
from orchestrator.control.plan import Plan, PlanBuilder
from orchestrator.state.frozen import FrozenWeights


def frozen_plan(call: str, frozen: FrozenWeights, is_lazy: bool) -> Plan[None]:
    plan = PlanBuilder(call)
    changed = plan.step(frozen.check, name="check_frozen", thread=TRAINING, collective=is_lazy)
    return plan.build(plan.decide(union_of_all, changed).map(frozen.give_up))
