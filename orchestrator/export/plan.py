"""The steps of a plan that turn a checkpoint that was just committed into a model's folder.

Where nodes share a destination, the ranks of one disk consolidate, and the others stand by.
"""

import logging
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from orchestrator.control.dag import BACKGROUND, TRAINING, Decision, DecisionContext, from_own_main
from orchestrator.control.plan import In, Output, PlanBuilder
from orchestrator.control.world import MAIN, RankInfo
from orchestrator.errors import CheckpointError, printable
from orchestrator.export.destination import Destination, FiniteCheck, old_shards
from orchestrator.export.layout import ExportOptions, WeightFile, lay_out
from orchestrator.export.staging import Staging
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.source import Model
from orchestrator.storage import Location
from orchestrator.util.waiting import track_progress

log = logging.getLogger("orchestrator")


@dataclass(frozen=True)
class Claim:
    is_publisher: bool  # whether the ranks of this disk write the export
    checkpoints: dict[str, str]  # the folder that it is made from, by node
    present: tuple[str, ...] = ()  # as in `ExportOptions`


@dataclass(frozen=True)
class ExportRequest:
    staging: Staging
    model: str
    options: ExportOptions
    # For a model that writes its own folder: stages that, and returns the names of its files.
    write_own: Callable[[Model, "ExportRequest"], list[str]] | None = None

    def discard(self, claim: Claim) -> None:
        if claim.is_publisher:
            self.staging.discard()


def begin_export(rank: RankInfo, request: ExportRequest, checkpoint: Location) -> Claim:
    staging = request.staging
    return Claim(staging.begin(), {rank.node: str(checkpoint)}, old_shards(staging.destination))


def share_claims(claims: Mapping[int, Claim], context: DecisionContext) -> Decision[Claim]:
    # A request that is sent twice can lose the claim to itself.
    if not any(claim.is_publisher for claim in claims.values()):
        raise CheckpointError("no node could claim the export's staging folder; export again")
    folders = {node: path for own in claims.values() for node, path in own.checkpoints.items()}
    shared = {main: replace(own, checkpoints=folders) for main, own in claims.items()}
    return from_own_main(shared, context)


def consolidate(
    rank: RankInfo, request: ExportRequest, claim: Claim, checkpoint: Location
) -> list[str]:
    """Stage this rank's files. Return the names of all files, or none if the rank stands by."""
    if not claim.is_publisher:
        return []
    folder, writers = rank.disks.pool(checkpoint, claim.checkpoints), rank.on_same_disk
    model = Checkpoint(folder, just_written=True).model(request.model)
    if request.write_own:
        if rank.index != rank.main:
            return []
        return _checked(request.write_own(model, request), model, request.staging)
    export = lay_out(model, replace(request.options, present=claim.present))
    destination = Destination(request.staging.destination, export)
    if rank.index == rank.main:
        destination.check_replaces_the_like()
        for note in export.notes:
            log.warning("exporting %s: %s", printable(request.staging.destination), printable(note))
    share = destination.guarded().share(writers.index(rank.index), len(writers), folder.readers(1))
    for name, chunks in share.items():
        request.staging.write(name, track_progress(chunks))
    return export.names


def _checked(names: list[str], model: Model, staging: Staging) -> list[str]:
    """Check the files that a model has written itself against the destination's."""
    folder, written = staging.destination, staging.read_back(names)
    (destination := Destination(folder, written)).check_replaces_the_like()
    files = destination.guarded().weights if folder.names() else []
    if not written.weights and any((folder / name).is_file() for name in names):
        # Files of an unknown format cannot be read, so the model stands for the new ones.
        weights = {name: t for name, t in model.tensors.items() if name not in model.buffers}
        files = [FiniteCheck(folder, lambda: None).guard(WeightFile("", weights))]
    deque(track_progress(chunk for file in files for chunk in file.chunks(1)), maxlen=0)
    return names


def delete_stale(request: ExportRequest, names: list[str]) -> None:
    for done in request.staging.delete_stale(names) if names else ():
        log.info("in %s, %s", printable(request.staging.destination), printable(done))


def publish(request: ExportRequest, names: list[str]) -> str:
    if names:
        request.staging.publish(names)
    log.info("exported %s", printable(request.staging.destination))
    return str(request.staging.destination)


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
    """Add the steps that write and publish the export. They give its folder, on main ranks."""
    thread = TRAINING if request.write_own else BACKGROUND  # the user's code expects to be alone
    names = plan.step(consolidate, rank, request, claim, checkpoint, thread=thread, after=[after])
    deleted = plan.step(delete_stale, request, names, on=MAIN)
    return plan.step(publish, request, names, on=MAIN, after=[deleted])
