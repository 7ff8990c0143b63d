"""Pairs a checkpoint's tensors and documents with the live state. It changes nothing yet."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator.control.rank import Rank
from orchestrator.errors import CheckpointError, format_names, parsing, reading
from orchestrator.export.selection import usual_model
from orchestrator.formats.detect import is_ours, open_source
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.source import Model, Source
from orchestrator.restore.choosing import RestoreRequest
from orchestrator.restore.documents import StoredDocuments
from orchestrator.restore.folders import as_loaded, inside_wrapper
from orchestrator.restore.foreign.training import match_training
from orchestrator.restore.match import Match, Restored
from orchestrator.restore.mismatches import Mismatches
from orchestrator.restore.models import ModelMatch, match_model
from orchestrator.restore.optimizers import match_optimizers
from orchestrator.restore.schedulers import Scheduled
from orchestrator.restore.targets import Targets
from orchestrator.state.listed import items_of, states_in
from orchestrator.state.optimizer_set import OptimizerSet
from orchestrator.state.training_state import RNG
from orchestrator.storage import Location

_OPTIMIZER_FILE = re.compile(r"(.*[-_])?optim(izer|_states)?([-_].*)?(\.(pt|pth|bin))?")


def match(rank: Rank, targets: Targets, folder: Location, request: RestoreRequest) -> Match:
    with reading():
        if is_ours(folder) or not (folder.is_folder() or folder.is_file()):  # or was, until pruned
            return _match_ours(rank, targets, Checkpoint(folder), request)
        return _match_foreign(rank, targets, folder, request)


def _match_ours(
    rank: Rank, targets: Targets, checkpoint: Checkpoint, request: RestoreRequest
) -> Match:
    checkpoint.open_ahead(rank.index)
    manifest, mismatches = checkpoint.manifest, Mismatches(request.strict)
    restored = Restored(manifest.step, str(checkpoint.folder), manifest.metrics)
    found = Match(restored, request.weights_only, mismatches, checkpoint.entries)
    found.uptime = manifest.uptime
    if manifest.non_finite:
        mismatches.notes.add(f"it has diverged: {format_names(manifest.non_finite)} are not finite")
    stored = StoredDocuments(checkpoint, rank, targets.gpu)
    models = {name: checkpoint.model(name) for name in manifest.models}
    used = _match_models(found, targets, models, stored)
    if not found.is_weights_only:
        _match_documents(found, targets, stored)
        mismatches.unused |= models.keys() - used
    if per_rank := set(manifest.per_rank) & {
        *used,
        *(n.partition("/")[2] for n in found.documents),
    }:
        if len(manifest.nodes) == rank.world.size and _is_sharded_as_saved(found, checkpoint):
            checkpoint.read_as(rank.index)
        else:
            mismatches.from_first_rank |= per_rank
    return found


def _is_sharded_as_saved(found: Match, checkpoint: Checkpoint) -> bool:
    return all(
        checkpoint.entries[weight.info.key][1].tiling.has(region)
        for model in found.models
        for weight, _ in model.weights
        if weight.info.key in checkpoint.entries
        for region, _ in weight.pieces
    )


def _match_foreign(
    rank: Rank, targets: Targets, folder: Location, request: RestoreRequest
) -> Match:
    source, main_models = open_source(folder), targets.state.main_models
    models = dict(source.models)
    if len(main_models) == 1 and (usual := usual_model(source)):
        models.setdefault(main_models[0], usual)
    restored = Restored(source.step, str(folder), {})
    found = Match(restored, not request.resume, Mismatches(request.strict))
    found.verify_reads = source.verify_reads
    found.mismatches.notes.update(source.notes)
    used = [models[name] for name in _match_models(found, targets, models, None)]
    if request.resume:
        match_training(found, rank, targets, source, request.step)
        found.mismatches.unused |= {n for n, model in source.models.items() if model not in used}
        source.verify_reads()  # of the small state, before it is believed
    elif targets.state.torch_optimizers and not request.weights_only and _has_optimizer(source):
        found.mismatches.notes.add(
            "only the weights were loaded. The source's optimizer is another tool's, so this one "
            "and the step start afresh. Pass resume=True to continue that run or, if this is "
            "meant, weights_only=True."
        )
    return found


def _has_optimizer(source: Source) -> bool:
    of_models = {id(t) for model in source.models.values() for t in model.tensors.values()}
    others = [name for name, tensor in source.tensors.items() if id(tensor) not in of_models]
    beside = filter(_OPTIMIZER_FILE.fullmatch, source.folder.names())
    return any("optim" in name for name in (*others, *source.state, *beside))


def _match_models(
    found: Match, targets: Targets, models: Mapping[str, Model], stored: StoredDocuments | None
) -> set[str]:
    """Returns the names of the stored models that were used."""
    main_models, used = targets.state.main_models, set()
    for name, live in targets.models.items():
        saved_as = next(iter(models)) if len(models) == 1 and main_models == [name] else name
        if saved_as in models:
            used.add(saved_as)
            prefix = f"{name}/" if len(targets.models) > 1 else ""
            own = ModelMatch(live, models[saved_as], models[saved_as], prefix)
            if not stored:
                own.inside, own.stored = inside_wrapper(live, own.stored)
                tensors, own.optional = as_loaded(live, own.stored, found.mismatches)
                own.stored = replace(own.stored, tensors=tensors)
            match_model(own, (stored, saved_as) if stored else None, found.mismatches)
            found.models.append(own)
        elif stored and not found.is_weights_only:
            found.mismatches.missing.add(name)
        elif name not in main_models:
            fault = f"it has no model {name!r}, but {format_names(models)}"
            found.mismatches.conflicts |= set() if found.is_weights_only else {fault}
        else:
            raise CheckpointError(
                f"{found.restored.path} has no model {name!r}. Name one of its models, as in "
                f"Checkpointer(run, {{NAME: model}}): {format_names(models)}"
            )
    return used


def _match_documents(found: Match, targets: Targets, stored: StoredDocuments) -> None:
    mismatches, scheduled = found.mismatches, []
    for name, value in targets.documents.items():
        kind, _, key = name.partition("/")
        if name not in stored.names:
            mismatches.missing |= {key} if kind != "engine" else set()
        elif isinstance(value, OptimizerSet):
            versions = {r: stored.read(name, r, value.packages) for r in stored.versions(name)}
            scheduled.append(match_optimizers(found, name, value, versions, stored.is_own(name)))
        elif (state := _regrouped(name, value, scheduled, stored)) is not None:
            found.documents[name] = state
        elif kind == "engine" or stored.is_own(name) or len(stored.versions(name)) == 1:
            found.documents[name] = state = stored.read(name, stored.versions(name)[0])
            if (saved := len(states_in(state, live := len(items_of(value))))) != live:
                fault = f"state[{key!r}] was a list of {saved} that differed, and has {live} here"
                mismatches.refusals.add(fault)
        else:
            mismatches.dropped_rank_state.add("RNG" if name == RNG else key)
    for kind in ("optimizer/", "state/"):
        mismatches.unused |= {n for n in stored.under(kind) if kind + n not in targets.documents}


def _regrouped(name: str, value: Any, scheduled: list[Scheduled], stored: StoredDocuments) -> Any:
    for each in scheduled:
        if each.has_moved(value) and all(stored.is_of(name, rank) for rank in each.saved):
            with parsing(name):
                return each.regrouped(name.partition("/")[2], partial(stored.read, name))
    return None
