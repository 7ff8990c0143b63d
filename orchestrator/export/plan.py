"""The steps that turn a checkpoint into a model's folder, as a part of a plan."""

from orchestrator.control.dag import BACKGROUND, TRAINING
from orchestrator.control.plan import In, Output, PlanBuilder
from orchestrator.control.world import MAIN, RankInfo
from orchestrator.export.steps import (
    Claim,
    ExportRequest,
    begin_export,
    consolidate,
    delete_stale,
    publish,
    share_claims,
)
from orchestrator.storage import Location


def claim_staging(
    plan: PlanBuilder,
    rank: RankInfo,
    request: ExportRequest,
    checkpoint: In[Location],
    *,
    name: str,
    after: Output[object],
) -> Output[Claim]:
    claimed = plan.step(begin_export, rank, request, checkpoint, name=name, on=MAIN, after=[after])
    plan.on_failure(request.discard, claimed)
    return plan.decide(share_claims, claimed)


def add_export(
    plan: PlanBuilder,
    rank: RankInfo,
    request: ExportRequest,
    claim: Output[Claim],
    checkpoint: In[Location],
    *,
    after: Output[object],
) -> Output[str]:
    """Gives the export's folder, on the main ranks."""
    thread = TRAINING if request.write_own else BACKGROUND  # the user's code expects to be alone
    names = plan.step(consolidate, rank, request, claim, checkpoint, thread=thread, after=[after])
    deleted = plan.step(delete_stale, request, names, on=MAIN)
    return plan.step(publish, request, names, on=MAIN, after=[deleted])
