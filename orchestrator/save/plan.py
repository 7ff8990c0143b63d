"""The plans of a save, a snapshot and an export. docs/architecture.md draws them."""

from collections.abc import Callable

from orchestrator.control.dag import ARRIVE, TRAINING, from_first_rank, from_own_main
from orchestrator.control.plan import TIMELINE, In, Output, Plan, PlanBuilder, combine
from orchestrator.control.rank import Rank
from orchestrator.control.world import FIRST, MAIN
from orchestrator.errors import CheckpointError
from orchestrator.export.plan import add_export, claim_staging
from orchestrator.export.steps import ExportRequest
from orchestrator.run.writer import RunWriter, SaveRequest, Target, agree_on_epoch
from orchestrator.save.adapters import AdapterWeights, gather, prompt_forward
from orchestrator.save.admission import admit
from orchestrator.save.capture import Scope, arrive, transfer
from orchestrator.save.commit import Contents, begin, commit, commit_to_scratch
from orchestrator.save.copying import Copier
from orchestrator.save.keeping import KeepRequest, copy, keep, seal
from orchestrator.save.mirror import mirror
from orchestrator.save.reports import (
    Outcome,
    Sealed,
    collect,
    first_fault,
    for_monitoring,
    share_outcome,
)
from orchestrator.save.snapshot import LiveShards, Snapshot, take_snapshot
from orchestrator.save.writing import (
    Streamed,
    resume_training,
    write_live,
    write_main,
    write_shards,
)
from orchestrator.storage import Location
from orchestrator.util.lease import Leased

KeepPlan = Callable[[str, Rank, Scope, RunWriter, KeepRequest], Plan[Outcome]]


def save_plan(
    call: str,
    rank: Rank,
    scope: Scope,
    writer: RunWriter,
    request: SaveRequest,
    export: ExportRequest | None,
) -> Plan[Outcome]:
    """Neither an export nor pruning can undo the commit."""
    plan = PlanBuilder(call, label=f"step-{request.step}")
    snapshot, unbuffered = _add_snapshot(plan, rank, scope)
    begun = plan.step(begin, writer, request, snapshot, on=MAIN)
    target = plan.decide(agree_on_epoch, begun).map(writer.target)
    contents = _add_writes(plan, snapshot, unbuffered, target)
    copies = []
    if writer.mirrors:
        copies.append(plan.step(mirror, rank, writer, target, contents, on=MAIN))
    committed = plan.step(
        commit, rank, writer, request, target, contents, TIMELINE, on=MAIN, after=copies
    )
    plan.milestone(committed, "The checkpoint itself is committed.")
    if export:
        folder = target.map(_folder_of)
        claim = claim_staging(plan, rank, export, folder, name="begin_export", after=committed)
        add_export(plan, rank, export, claim, folder, after=committed)
    outcome = plan.decide(share_outcome, committed)
    if writer.retention:
        plan.step(writer.prune, target, outcome.map(lambda outcome: outcome.held), on=MAIN)
    return plan.build(outcome)


def snapshot_plan(
    call: str, rank: Rank, scope: Scope, writer: RunWriter, request: KeepRequest
) -> Plan[Outcome]:
    plan = PlanBuilder(call)
    snapshot, _ = _add_snapshot(plan, rank, scope)
    return plan.build(_add_keeping(plan, rank, writer, request, snapshot))


def keep_plan(
    call: str, rank: Rank, scope: Scope, writer: RunWriter, request: KeepRequest
) -> Plan[Outcome]:
    """For the snapshot of a save. As a call of its own, it ends however slow the storage is."""
    plan = PlanBuilder(call)
    snapshot = plan.step(_snapshot_of, scope, name=ARRIVE, thread=TRAINING)
    return plan.build(_add_keeping(plan, rank, writer, request, snapshot))


def export_plan(call: str, rank: Rank, scope: Scope, export: ExportRequest) -> Plan[Outcome]:
    """The ranks' pieces meet in a checkpoint in a scratch folder."""
    plan = PlanBuilder(call, label="export")
    snapshot, unbuffered = _add_snapshot(plan, rank, scope)

    def scratch(_: object) -> Target:  # it asks the storage, which only a step may do
        return Target.scratch(export.staging.folder / f"checkpoint-{rank.main}")

    wanted = snapshot.map(scratch).map(_folder_of)
    claim = claim_staging(plan, rank, export, wanted, name="begin", after=snapshot)
    target = claim.map(scratch)  # it exists once the staging folder is claimed
    contents = _add_writes(plan, snapshot, unbuffered, target)
    committed = plan.step(commit_to_scratch, rank, target, contents, name="commit", on=MAIN)
    published = add_export(plan, rank, export, claim, target.map(_folder_of), after=committed)
    return plan.build(plan.decide(from_own_main, published).map(Outcome))


def _folder_of(target: Target) -> Location:
    return target.folder


def _snapshot_of(scope: Scope) -> Leased[Snapshot]:
    if not scope.snapshot:
        raise CheckpointError("the save has failed")
    return scope.snapshot


def _add_snapshot(
    plan: PlanBuilder, rank: Rank, scope: Scope
) -> tuple[Output[Leased[Snapshot]], Output[LiveShards] | None]:
    """The steps that hold up training. Under a memory budget, some shards are left over."""
    if scope.is_lazy:  # the pieces are known only once the device has run
        capture = plan.step(transfer, scope, thread=TRAINING, collective=True)
    else:
        capture = plan.step(arrive, scope, thread=TRAINING)
    assignment = plan.decide(admit, capture.map(lambda c: c.arrival)).map(scope.accept)
    adapters: In[AdapterWeights] = AdapterWeights()
    if scope.has_adapters:
        adapters = plan.step(gather, capture, assignment, thread=TRAINING, collective=True)
    if scope.has_prompts:
        adapters = plan.step(prompt_forward, capture, adapters, thread=TRAINING, collective=True)
    copier = Copier()
    taken = plan.step(
        take_snapshot, rank, capture, assignment, adapters, copier, name="snapshot", thread=TRAINING
    )
    plan.head_start(taken, copier.copy_ahead, capture)
    plan.decide(for_monitoring, taken.map(lambda taken: taken.paused))
    unbuffered = taken.map(lambda taken: taken.unbuffered) if scope.has_budget else None
    return taken.map(lambda taken: taken.snapshot), unbuffered


def _add_keeping(
    plan: PlanBuilder,
    rank: Rank,
    writer: RunWriter,
    request: KeepRequest,
    snapshot: Output[Leased[Snapshot]],
) -> Output[Outcome]:
    adopted = plan.step(keep, rank, request, snapshot)
    shards = plan.decide(collect, adopted.map(lambda adopted: adopted.report))
    sealed = plan.step(seal, rank, writer, request, snapshot, shards, TIMELINE, on=FIRST)
    copied = plan.step(copy, rank, request, snapshot, adopted)

    def outcome(record: Sealed, without_copy: str | None) -> Outcome:
        return Outcome(record.path, without_copy=without_copy or record.without_copy)

    return combine(outcome, plan.decide(from_first_rank, sealed), plan.decide(first_fault, copied))


def _add_writes(
    plan: PlanBuilder,
    snapshot: Output[Leased[Snapshot]],
    unbuffered: Output[LiveShards] | None,
    target: Output[Target],
) -> Output[Contents]:
    streamed: In[Streamed | None] = None
    if unbuffered:
        stored = plan.step(write_live, unbuffered, target)
        streamed = plan.step(resume_training, unbuffered, stored, name="carry_on", thread=TRAINING)
    shards = plan.decide(collect, plan.step(write_shards, snapshot, target, streamed))
    small_files = plan.step(write_main, snapshot, target, on=MAIN)
    return combine(Contents, shards, small_files)
