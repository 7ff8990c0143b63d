"""A rank's part in turning a checkpoint that was just committed into an export.

Where nodes share a destination, the ranks of one disk consolidate, and the others stand by.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from orchestrator.control.dag import Decision, DecisionContext, from_own_main
from orchestrator.control.progress import track_progress
from orchestrator.control.rank import Rank
from orchestrator.errors import CheckpointError, printable
from orchestrator.export.layout import ExportOptions, lay_out
from orchestrator.export.staging import Staging
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.source import Model
from orchestrator.storage import Location

log = logging.getLogger("orchestrator")


@dataclass(frozen=True)
class Claim:
    is_publisher: bool  # whether the ranks of this disk write the export
    checkpoints: dict[str, str]  # the folder that it is made from, by node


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


def begin_export(rank: Rank, request: ExportRequest, checkpoint: Location) -> Claim:
    return Claim(request.staging.begin(), {rank.node: str(checkpoint)})


def share_claims(claims: Mapping[int, Claim], context: DecisionContext) -> Decision[Claim]:
    # A request that is sent twice can lose the claim to itself.
    if not any(claim.is_publisher for claim in claims.values()):
        raise CheckpointError("no node could claim the export's staging folder; export again")
    folders = {node: path for own in claims.values() for node, path in own.checkpoints.items()}
    shared = {main: Claim(own.is_publisher, folders) for main, own in claims.items()}
    return from_own_main(shared, context)


def consolidate(
    rank: Rank, request: ExportRequest, claim: Claim, checkpoint: Location
) -> list[str]:
    """Stages this rank's share. Returns the names of all the files, or none if it stands by."""
    if not claim.is_publisher:
        return []
    folder, writers = rank.disks.pool(checkpoint, claim.checkpoints), rank.on_same_disk
    model = Checkpoint(folder, just_written=True).model(request.model)
    if request.write_own:
        return request.write_own(model, request) if rank.index == rank.main else []
    export = lay_out(model, request.options)
    for note in export.notes if rank.index == rank.main else ():
        log.warning("exporting %s: %s", printable(request.staging.destination), printable(note))
    share = export.share(writers.index(rank.index), len(writers), folder.readers(1))
    for name, chunks in share.items():
        request.staging.write(name, track_progress(chunks))
    return export.names


def delete_stale(request: ExportRequest, names: list[str]) -> None:
    for done in request.staging.delete_stale(names) if names else ():
        log.info("in %s, %s", printable(request.staging.destination), printable(done))


def publish(request: ExportRequest, names: list[str]) -> str:
    if names:
        request.staging.publish(names)
    log.info("exported %s", printable(request.staging.destination))
    return str(request.staging.destination)
