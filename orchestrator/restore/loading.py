"""The steps that change the live state: fill its tensors, then hand over the documents."""

from contextlib import closing

from orchestrator.control.progress import track_progress
from orchestrator.control.rank import Rank
from orchestrator.restore.matching import Match
from orchestrator.restore.targets import Targets
from orchestrator.state.optimizer import OptimizerState
from orchestrator.state.training_state import load_document
from orchestrator.storage import Location
from orchestrator.tensors.devices import boxed, load_into, wait_for_gpus
from orchestrator.util.threads import prefetch_map


def load(rank: Rank, targets: Targets, folder: Location, matched: Match) -> None:
    tensors = list(matched.weights)
    for name in matched.documents:
        if isinstance(optimizer := targets.documents[name], OptimizerState):
            tensors += optimizer.prepare(matched.entries)
    chunks = (
        (target, stored, box)
        for pieces, stored in tensors
        for region, view in pieces
        for box, target in boxed(region, view, stored.shape)
    )
    loading = prefetch_map(lambda chunk: load_into(*chunk), chunks, folder.readers(rank.cores))
    with closing(loading):  # so that no read outlasts this step
        for _ in track_progress(loading):
            pass
    matched.verify_reads()


def apply(targets: Targets, matched: Match) -> None:
    wait_for_gpus(targets.views)
    for engine in targets.state.engines.values():
        engine.after_load()
    for name, saved in matched.documents.items():
        load_document(targets.documents[name], saved)
