"""The plans of a save, a snapshot and an export. docs/architecture.md draws them."""

from typing import NamedTuple

from orchestrator.control.dag import ARRIVE, TRAINING, from_own_main, union_of_all
from orchestrator.control.plan import TIMELINE, In, Output, Plan, PlanBuilder, combine
from orchestrator.control.world import MAIN, NODE, RankInfo
from orchestrator.errors import CheckpointError
from orchestrator.export.plan import ExportRequest, add_export, claim_staging
from orchestrator.run.writer import RunWriter, SaveRequest, Target, agree_on_generation
from orchestrator.save.adapters import AdapterWeights, gather, prompt_forward
from orchestrator.save.capture import CaptureRequest, arrive, transfer
from orchestrator.save.commit import Contents, begin, commit, commit_to_scratch, mirror
from orchestrator.save.copying import Copier
from orchestrator.save.describing import Rendered, add_describing
from orchestrator.save.planning import GlobalPlan, make_global_plan
from orchestrator.save.reports import (
    Outcome,
    collect,
    for_monitoring,
    share_outcome,
)
from orchestrator.save.snapshot import LiveShards, Snapshot, add_fingerprints, take_snapshot
from orchestrator.save.tier import SnapshotRequest, Staged
from orchestrator.save.upload import Upload
from orchestrator.save.writing import (
    Streamed,
    add_streaming,
    write_main,
    write_shards,
)
from orchestrator.state.frozen import FrozenWeights
from orchestrator.storage import Location
from orchestrator.util.lease import Leased


class SavePlan(NamedTuple):
    """A plan, and what its steps on the training thread leave for the caller."""

    steps: Plan[Outcome]
    snapshot: Output[Leased[Snapshot]]
    agreed: Output[GlobalPlan] | None
    streamed: Output[Streamed] | None = None  # to the node's disk


class OfSave(NamedTuple):
    """What a save has left for its snapshot's call."""

    snapshot: Leased[Snapshot] | None  # None if the save has failed on this rank
    streamed: Streamed | None


class Copied(NamedTuple):
    snapshot: Output[Leased[Snapshot]]
    agreed: Output[GlobalPlan]
    unbuffered: Output[LiveShards] | None  # what a memory budget has no room for


def save_plan(
    call: str,
    rank: RankInfo,
    wanted: CaptureRequest,
    writer: RunWriter,
    request: SaveRequest,
    export: ExportRequest | None,
    upload: Upload | None = None,
) -> SavePlan:
    """Plan a save: copy, write and commit, and then export and prune, which cannot undo it."""
    plan = PlanBuilder(call, label=f"step-{request.step}")
    taken, agreed, unbuffered = add_snapshot(plan, rank, wanted)
    snapshot, streamed, rendered = taken, None, add_describing(plan, rank, taken)
    if upload:
        room = [plan.step(upload.make_room, on=NODE, after=[taken])] if unbuffered else []
        streamed, unbuffered = add_streaming(plan, unbuffered, upload.target, room), None
        snapshot = plan.step(upload.wait_for_disk, taken, streamed)
    begun = plan.step(begin, writer, request, snapshot, rendered, on=MAIN)
    target = plan.decide(agree_on_generation, begun).map(writer.target)
    contents = _add_writes(plan, snapshot, rendered, unbuffered, target)
    copies = []
    if writer.mirrors:
        copies.append(plan.step(mirror, rank, writer, target, contents, on=MAIN))
    committed = plan.step(
        commit, rank, writer, request, target, contents, TIMELINE, on=MAIN, after=copies
    )
    plan.milestone(committed, "The checkpoint itself is committed.")
    if upload:
        plan.step(upload.mark_uploaded, on=NODE, after=[committed])
    if export:
        folder = target.map(_folder_of)
        claim = claim_staging(plan, rank, export, folder, name="begin_export", after=committed)
        add_export(plan, rank, export, claim, folder, after=committed)
    outcome = plan.decide(share_outcome, committed)
    if writer.retention:
        plan.step(writer.prune, target, outcome.map(lambda outcome: outcome.held), on=MAIN)
    return SavePlan(plan.build(outcome), taken, agreed, streamed)


def snapshot_plan(
    call: str, rank: RankInfo, source: CaptureRequest | OfSave, request: SnapshotRequest
) -> SavePlan:
    """Plan putting a snapshot into its tier. `source` asks to take one, or is that of a save.

    For a save this is a call of its own, so that it ends however slow the storage is.
    """
    plan, agreed = PlanBuilder(call), None
    if isinstance(source, CaptureRequest):
        snapshot, agreed, unbuffered = add_snapshot(plan, rank, source)
        staged = Staged(snapshot, add_describing(plan, rank, snapshot), unbuffered)
    else:
        snapshot = plan.step(_check_taken, source.snapshot, name=ARRIVE, thread=TRAINING)
        staged = Staged(snapshot, add_describing(plan, rank, snapshot), streamed=source.streamed)
    return SavePlan(plan.build(request.add_steps(plan, staged)), snapshot, agreed)


def export_plan(
    call: str, rank: RankInfo, wanted: CaptureRequest, writer: RunWriter, export: ExportRequest
) -> SavePlan:
    """The ranks' pieces meet in a scratch checkpoint: in the staging folder, or else in the run."""
    plan = PlanBuilder(call, label="export")
    snapshot, agreed, unbuffered = add_snapshot(plan, rank, wanted)

    def staged(_: object) -> Target:  # it asks the storage, which only a step may do
        return Target.scratch(export.staging.folder / f"checkpoint-{rank.main}")

    in_run = Target.scratch(writer.run.folder / export.in_run)
    folder, path = snapshot.map(staged).map(_folder_of), f"{export.in_run}/{in_run.attempt.name}"
    claim = claim_staging(plan, rank, export, folder, name="begin", after=snapshot)
    claim = claim.map(lambda claim: claim.by_way_of(writer.folders, path))
    target = claim.map(lambda claim: staged(claim) if claim.is_seen_by_all else in_run)
    contents = _add_writes(plan, snapshot, add_describing(plan, rank, snapshot), unbuffered, target)
    committed = plan.step(commit_to_scratch, rank, target, contents, name="commit", on=MAIN)
    published = add_export(plan, rank, export, claim, target.map(_folder_of), after=committed)
    plan.step(export.delete_scratch, writer.run, name="delete_scratch", on=MAIN, after=[published])
    plan.on_failure(lambda _: export.delete_scratch(writer.run), snapshot)
    return SavePlan(
        plan.build(plan.decide(from_own_main, published).map(Outcome)), snapshot, agreed
    )


def _folder_of(target: Target) -> Location:
    return target.folder


def _check_taken(snapshot: Leased[Snapshot] | None) -> Leased[Snapshot]:
    if not snapshot:
        raise CheckpointError("the save has failed")
    return snapshot


def add_snapshot(plan: PlanBuilder, rank: RankInfo, wanted: CaptureRequest) -> Copied:
    """Add the steps that hold up training."""
    traits = wanted.workspace.state.traits()
    models = [each for name, each in traits.items() if wanted.only in (None, name)]
    if any(model.is_lazy for model in models):  # the pieces are known once the device has run
        capture = plan.step(transfer, wanted, thread=TRAINING, collective=True)
    else:
        capture = plan.step(arrive, wanted, thread=TRAINING)
    agreed = plan.decide(make_global_plan, capture.map(lambda capture: capture.local_plan))
    assignment = agreed.map(lambda agreed: wanted.plan_cache.accept(agreed.assignment))
    adapters: In[AdapterWeights] = AdapterWeights()
    if any(model.has_adapters for model in models):
        adapters = plan.step(gather, rank, capture, assignment, thread=TRAINING, collective=True)
    if any(model.learns_prompts for model in models):
        adapters = plan.step(
            prompt_forward, rank, capture, assignment, adapters, thread=TRAINING, collective=True
        )
    copier = Copier()
    taken = plan.step(
        take_snapshot, rank, capture, assignment, adapters, copier, name="snapshot", thread=TRAINING
    )
    plan.head_start(taken, copier.copy_ahead, capture)
    plan.drop(capture)  # it would keep alive the tensors that training replaces or offloads
    plan.decide(for_monitoring, taken.map(lambda taken: taken.paused))
    if rank.world.workers:  # so that a failed copy raises at the call, and the stall is known
        plan.step(lambda: None, name="wait_for_workers", thread=TRAINING, after=[taken])
    has_budget = wanted.workspace.options.memory_budget is not None
    unbuffered = taken.map(lambda taken: taken.unbuffered) if has_budget else None
    return Copied(taken.map(lambda taken: taken.snapshot), agreed, unbuffered)


def _add_writes(
    plan: PlanBuilder,
    snapshot: Output[Leased[Snapshot]],
    rendered: In[Rendered | None],
    unbuffered: Output[LiveShards] | None,
    target: Output[Target],
) -> Output[Contents]:
    streamed: In[Streamed | None] = add_streaming(plan, unbuffered, target)
    unequal = add_fingerprints(plan, snapshot)
    shards = plan.decide(collect, plan.step(write_shards, snapshot, target, streamed, unequal))
    small_files = plan.step(write_main, snapshot, rendered, target, on=MAIN)
    return combine(Contents, shards, small_files)


def frozen_plan(call: str, frozen: FrozenWeights, is_lazy: bool) -> Plan[None]:
    """The ranks agree on the frozen weights that a save may leave out."""
    plan = PlanBuilder(call)
    changed = plan.step(frozen.check, name="check_frozen", thread=TRAINING, collective=is_lazy)
    return plan.build(plan.decide(union_of_all, changed).map(frozen.give_up))
