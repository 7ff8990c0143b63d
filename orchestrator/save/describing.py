"""The steps that bring the models' small files from a driver's workers to the main ranks.

In any other job, the main ranks hold all models, and make those files themselves.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from orchestrator.control.dag import Decision, DecisionContext
from orchestrator.control.plan import In, Output, PlanBuilder
from orchestrator.control.world import MAIN, RankInfo
from orchestrator.util.lease import Leased

if TYPE_CHECKING:  # the coordinator imports this module, and must do without torch
    from orchestrator.save.snapshot import Snapshot

Rendered = Mapping[str, Mapping[str, bytes]]  # by model, and by the file's name in an export


def add_describing(
    plan: PlanBuilder, rank: RankInfo, snapshot: "Output[Leased[Snapshot]]"
) -> In[Rendered | None]:
    return plan.decide(to_main_ranks, plan.step(render, snapshot)) if rank.world.workers else None


def render(leased: "Leased[Snapshot]") -> Rendered:
    """Make the small files of the models whose group this rank is the first of."""
    with leased.lease() as snapshot:
        return snapshot.rendered


def to_main_ranks(reports: Mapping[int, Rendered], context: DecisionContext) -> Decision[Rendered]:
    joined = {model: files for rank in sorted(reports) for model, files in reports[rank].items()}
    return Decision({}, dict.fromkeys(context.world.ranks(MAIN), joined))
