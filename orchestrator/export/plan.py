"""The steps of a plan that turn a checkpoint that was just committed into a model's folder.

Each main rank begins a staging folder. Where several share one, the first of them publishes it. The
ranks of its disk that see the folder consolidate, and the others stand by.
"""

import logging
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from orchestrator.control.dag import BACKGROUND, TRAINING, Decision, DecisionContext
from orchestrator.control.plan import In, Output, PlanBuilder
from orchestrator.control.world import MAIN, RankInfo
from orchestrator.errors import CheckpointError, printable
from orchestrator.export.destination import Destination, FiniteCheck, old_shards
from orchestrator.export.layout import ExportOptions, WeightFile, lay_out
from orchestrator.export.staging import Staging
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.ours.run import CONTROL, Run
from orchestrator.formats.source import Model
from orchestrator.storage import Location
from orchestrator.util.waiting import track_progress

log = logging.getLogger("orchestrator")


@dataclass(frozen=True)
class Claim:
    """A rank's part in an export."""

    publisher: int | None  # the main rank of the staging folder that this rank sees, if any
    checkpoints: dict[str, str]  # the folder that it is made from, by node
    present: tuple[str, ...] = ()  # as in `ExportOptions`
    share: tuple[int, int] | None = None  # its place among the writers, and their number
    is_seen_by_all: bool = True

    def by_way_of(self, runs: Mapping[str, str], path: str) -> "Claim":
        """Unless all ranks see the staging folder, have the checkpoint at `path` in their runs."""
        folders = {node: f"{run}/{path}" for node, run in runs.items()}
        return self if self.is_seen_by_all else replace(self, checkpoints=folders)


@dataclass(frozen=True)
class ExportRequest:
    staging: Staging
    model: str
    options: ExportOptions
    # For a model that writes its own folder: stages that, and returns the names of its files.
    write_own: Callable[[Model, "ExportRequest"], list[str]] | None = None

    @property
    def in_run(self) -> str:
        """The path of the scratch checkpoint within the run, if it has to lie there."""
        return f"{CONTROL}/{self.staging.name}"

    def delete_scratch(self, run: Run) -> None:
        self.staging.delete_leftovers(run.folder / CONTROL)


def find_staging(rank: RankInfo, request: ExportRequest, checkpoint: Location) -> Claim:
    staging = request.staging
    if rank.index == rank.main:
        first = min([rank.index, *staging.ranks()])
        return Claim(first, {rank.node: str(checkpoint)}, old_shards(staging.destination))
    with suppress(OSError):  # this host may have anything at that path
        if rank.main in (seen := staging.ranks()):
            return Claim(min(seen), {})
    return Claim(None, {})


def share_claims(claims: Mapping[int, Claim], context: DecisionContext) -> Decision[Claim]:
    folders = {node: path for own in claims.values() for node, path in own.checkpoints.items()}
    is_seen = all(own.publisher is not None for own in claims.values())
    idle, writing = Claim(None, folders, is_seen_by_all=is_seen), {}
    for main, ranks in context.world.disks.items():
        writers = [rank for rank in ranks if claims[rank].publisher == main]
        for index, rank in enumerate(writers if main in writers else ()):
            writing[rank] = Claim(
                main, folders, claims[main].present, (index, len(writers)), is_seen
            )
    return Decision(idle, writing)


def consolidate(
    rank: RankInfo, request: ExportRequest, claim: Claim, checkpoint: Location
) -> list[str]:
    """Stage this rank's files. Return the names of all files, or none if the rank stands by."""
    if not claim.share:
        if request.write_own and rank.world.workers and rank.describes(request.model):
            raise CheckpointError(
                f"{request.model!r} writes its own folder, so this worker must see "
                f"{request.staging.destination} as the driver does. Name a folder that they share."
            )
        return []
    if rank.index == rank.main and claim.share[1] < len(rank.on_same_disk):
        note = "the nodes do not all share %s, so it is written by %s alone"
        log.warning(note, printable(request.staging.destination), printable(rank.node))
    folder = rank.disks.pool(checkpoint, claim.checkpoints)
    model = Checkpoint(folder, just_written=True).model(request.model)
    if request.write_own:
        if not rank.describes(request.model):
            return []
        return _checked(request.write_own(model, request), model, request.staging)
    export = lay_out(model, replace(request.options, present=claim.present))
    destination = Destination(request.staging.destination, export)
    if rank.index == rank.main:
        destination.check_replaces_the_like()
        for note in export.notes:
            log.warning("exporting %s: %s", printable(request.staging.destination), printable(note))
    share = destination.guarded().share(*claim.share, folder.readers(1))
    for name, chunks in share.items():
        request.staging.write(name, track_progress(chunks))
    return export.names


def to_own_main(reports: Mapping[int, list[str]], context: DecisionContext) -> Decision[list[str]]:
    """Pass the names from the one worker that has staged files to the rank that publishes them."""
    return Decision([], {context.world.main_of(r): names for r, names in reports.items() if names})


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
    staging = request.staging
    begun = plan.step(lambda: staging.begin(rank.index), name=name, on=MAIN, after=[after])
    plan.on_failure(lambda _: staging.discard(), begun)
    found = plan.step(find_staging, rank, request, checkpoint, after=[begun])
    return plan.decide(share_claims, found)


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
    if request.write_own and rank.world.workers:
        names = plan.decide(to_own_main, names)
    deleted = plan.step(delete_stale, request, names, on=MAIN)
    if request.staging.destination.is_local:  # NFS would go on telling the others that it is absent
        plan.on_end(lambda folder: folder.names(), request.staging.destination)
    return plan.step(publish, request, names, on=MAIN, after=[deleted])
